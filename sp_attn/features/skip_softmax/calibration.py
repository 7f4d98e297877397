"""The sparsity curves that ModelOpt writes into a checkpoint's `config.json`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from sp_attn.features.skip_softmax.controls import checked_curve
from sp_attn.support.json_file import Node, parse_json, read_json

SECTION = "sparse_attention_config"
SCALE = "threshold_scale_factor"
FORMULA = "a*exp(b*target_sparsity)"
FIRST_EXPERT, SECOND_EXPERT = EXPERTS = ("transformer", "transformer_2")


class Curve(NamedTuple):
    """One expert's `factor = a * exp(b * sparsity)`, and the patterns of the layers that it leaves dense."""

    a: float | None  # None where the checkpoint has patterns alone
    b: float | None
    ignore: tuple[str, ...] = ()

    @property
    def pair(self) -> tuple[float, float] | None:
        return None if self.a is None or self.b is None else (self.a, self.b)

    def ignores(self, name: str) -> bool:
        """`name` starts with the expert's, which a pattern may leave out."""
        full_names = (name, name.replace("._orig_mod.", "."))  # torch.compile adds this level
        names = {*full_names, *(full.removeprefix(f"{e}.") for full in full_names for e in EXPERTS)}
        patterns = (*self.ignore, *(f"{pattern}.*" for pattern in self.ignore))
        return any(fnmatchcase(spelling, pattern) for spelling in names for pattern in patterns)


@dataclass(frozen=True)
class SkipCalibration:
    """A checkpoint's curves by expert (`transformer`, `transformer_2`). False when it has none."""

    by_expert: Mapping[str, Curve]

    @classmethod
    def load(cls, folder_or_dict: str | os.PathLike[str] | Mapping[str, Any]) -> "SkipCalibration":
        """Read a pipeline's folder, one transformer's folder or `config.json`, or such a file's contents.

        A dict may also be the `sparse_attention_config` section alone.
        """
        if isinstance(folder_or_dict, Mapping):
            config = folder_or_dict if SECTION in folder_or_dict else {SECTION: folder_or_dict}
            curves = {FIRST_EXPERT: parse_json(config, "the calibration dict", _find_curve)}
        elif isinstance(folder_or_dict, str | os.PathLike):
            curves = _read_checkpoint(Path(folder_or_dict).expanduser())
        else:
            raise TypeError(f"expected a model folder or a config dict; got {type(folder_or_dict).__name__}")
        return cls({expert: curve for expert, curve in curves.items() if curve is not None})

    def __bool__(self) -> bool:
        return any(curve.pair for curve in self.by_expert.values())

    def for_layer(self, name: str) -> tuple[float, float] | None:
        """The `(a, b)` of a layer such as `transformer.blocks.3.attn1`; None if ignored or uncalibrated."""
        curve = self._curve_over(name)
        return None if curve is None or self.ignores(name) else curve.pair

    def ignores(self, name: str) -> bool:
        """Whether the layer's expert lists it, or a module above it, under `ignore`."""
        curve = self._curve_over(name)
        return curve is not None and curve.ignores(name)

    def _curve_over(self, name: str) -> Curve | None:
        experts = [expert for expert in self.by_expert if f"{name}.".startswith(f"{expert}.")]
        return self.by_expert[max(experts, key=len)] if experts else None


def _read_checkpoint(path: Path) -> dict[str, Curve | None]:
    first, second = (path / expert / "config.json" for expert in EXPERTS)
    if os.path.lexists(first):
        curves = {FIRST_EXPERT: _read(first)}
        if curves[FIRST_EXPERT] is not None and os.path.lexists(second):
            curves[SECOND_EXPERT] = _read(second)
        return curves
    file = path / "config.json" if path.is_dir() else path
    if not os.path.lexists(file):
        raise ValueError(f"found neither {first} nor {file}; pass the local folder of a pipeline or of its transformer")
    expert = SECOND_EXPERT if file.absolute().parent.name == SECOND_EXPERT else FIRST_EXPERT
    return {expert: _read(file)}


def _read(file: Path) -> Curve | None:
    return read_json(file, SECTION, _find_curve)


def _find_curve(config: Node) -> Curve | None:
    section = config.child(SECTION)
    group = _find_group(section.child("config_groups"))
    scale = group.child(SCALE) if group.child(SCALE).fields else section.child(SCALE)
    formula = scale.fields.get("formula")
    if formula is not None and "".join(str(formula).split()) != FORMULA:
        raise ValueError(f"{scale.key}.formula is {formula!r}; only {FORMULA!r} is supported")
    pair = scale.child("coefficients") if scale.child("coefficients").fields else scale.child("prefill")
    a, b = pair.fields.get("a"), pair.fields.get("b")
    ignore = group.fields.get("ignore")
    if ignore is None:
        ignore = ()
    if not isinstance(ignore, list | tuple) or not all(isinstance(pattern, str) for pattern in ignore):
        raise ValueError(f"{group.key}.ignore must be a list of layer name patterns; got {ignore!r}")
    if a is None or b is None:
        return Curve(None, None, tuple(ignore)) if ignore else None
    return Curve(*checked_curve(pair.key, a, b), tuple(ignore))


def _find_group(groups: Node) -> Node:
    for group in map(groups.child, groups.fields):
        if group.fields.get("algorithm") == "skip_softmax" or group.fields.get(SCALE):
            return group
    return Node(None, groups.key)
