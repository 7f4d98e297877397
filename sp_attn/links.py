"""The speed of the links between ranks, which `auto` plans for."""

import os
import sys
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, cast

from sp_attn.support.json_file import Node, read_json

PROFILE_VERSION = 1
_MOST_SECONDS = 1e30  # for a message or a byte, so that the planner's sums stay finite


def _is_finite_number(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, Real) and abs(cast(float, value)) <= sys.float_info.max


@dataclass(frozen=True)
class Link:
    """A message takes `latency + bytes / bandwidth`, in seconds and bytes per second."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        if not _is_finite_number(self.latency) or self.latency < 0:
            raise ValueError(f"latency must be a number of seconds, 0 or more; got {self.latency!r}")
        if not _is_finite_number(self.bandwidth) or self.bandwidth <= 0:
            raise ValueError(f"bandwidth must be a positive number of bytes per second; got {self.bandwidth!r}")
        if self.latency > _MOST_SECONDS or self.bandwidth < 1 / _MOST_SECONDS:
            raise ValueError(
                f"a link needs a latency of at most {_MOST_SECONDS:g} s and a bandwidth of at least "
                f"{1 / _MOST_SECONDS:g} bytes per second; got {self.latency!r} and {self.bandwidth!r}"
            )
        object.__setattr__(self, "latency", float(self.latency))
        object.__setattr__(self, "bandwidth", float(self.bandwidth))

    def __str__(self) -> str:
        return f"{self.latency * 1e6:,.1f} us + {self.bandwidth / 1e9:.4g} GB/s"


@dataclass(frozen=True)
class Links:
    """Links inside a node and between nodes. Each run of `ranks_per_node` ranks of the group is one node."""

    intra: Link = Link(15e-6, 300e9)  # NVLink 4, all-to-all among 8
    inter: Link = Link(25e-6, 45e9)  # 400 Gb/s InfiniBand
    ranks_per_node: int = 8

    def __post_init__(self) -> None:
        for name in ("intra", "inter"):
            if not isinstance(getattr(self, name), Link):
                raise TypeError(f"{name} must be a Link(latency, bandwidth); got {getattr(self, name)!r}")
        if type(self.ranks_per_node) is not int or self.ranks_per_node < 1:
            raise ValueError(f"ranks_per_node must be an integer, 1 or more; got {self.ranks_per_node!r}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Links":
        """Read a profile, as `python -m sp_attn.bench --measure-links FILE` writes it."""
        return read_json(Path(path).expanduser(), "a link profile", _parse_profile)


def _parse_profile(profile: Node) -> Links:
    version = profile.required("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be the integer {PROFILE_VERSION}; got {version!r}")
    if version > PROFILE_VERSION:
        raise ValueError(
            f"version is {version}, but this sp_attn reads version {PROFILE_VERSION}; upgrade sp_attn, or write the "
            "profile again with `-m sp_attn.bench --measure-links FILE`"
        )
    intra, inter = (_parse_link(profile.child(name)) for name in ("intra", "inter"))
    return Links(intra, inter, profile.required("ranks_per_node"))


def _parse_link(link: Node) -> Link:
    latency, bandwidth = link.required("latency"), link.required("bandwidth")
    try:
        return Link(latency, bandwidth)
    except ValueError as error:  # which starts with the field's name
        raise ValueError(f"{link.key}.{error}") from None
