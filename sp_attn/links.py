"""The speed of the links between ranks, which `auto` plans for."""

import math
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class Link:
    """A message takes `latency + bytes / bandwidth`, in seconds and bytes per second."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        if not isinstance(self.latency, Real) or not 0 <= self.latency < math.inf:
            raise ValueError(f"latency must be a number of seconds, 0 or more; got {self.latency!r}")
        if not isinstance(self.bandwidth, Real) or not 0 < self.bandwidth < math.inf:
            raise ValueError(f"bandwidth must be a positive number of bytes per second; got {self.bandwidth!r}")
        object.__setattr__(self, "latency", float(self.latency))
        object.__setattr__(self, "bandwidth", float(self.bandwidth))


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
        if not isinstance(self.ranks_per_node, int) or self.ranks_per_node < 1:
            raise ValueError(f"ranks_per_node must be an integer, 1 or more; got {self.ranks_per_node!r}")
