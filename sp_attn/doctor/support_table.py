"""Backends' capabilities in words, for the doctor and the docs."""

from collections.abc import Collection, Iterable

import torch

from sp_attn.backends.base import Backend, Capabilities, Feature, Gap

_FEATURE_NAMES = {
    Feature.WINDOW: "window",
    Feature.SOFTCAP: "softcap",
    Feature.KEY_MASK: "key mask",
    Feature.BANDED_KEY_MASK: "causal key mask",
    Feature.PATTERN: "scattered mask",
    Feature.DROPOUT: "dropout",
    Feature.SKIP_SOFTMAX: "skip-softmax",
    Feature.VIDEO_SPARSE: "video sparse",
    Feature.BACKWARD: "backward",
    Feature.DETERMINISTIC_BACKWARD: "deterministic backward",
    Feature.FP8_BY_HEAD: "FP8 by head",
    Feature.FP8_BY_ROW: "FP8 by row",
    Feature.INT8: "INT8",
}
_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
_MOST_LISTED = 16


def describe_hardware(capabilities: Capabilities) -> str:
    archs = "" if capabilities.archs is None else f" {_archs(capabilities.archs)}"
    return ", ".join(kind.upper() + (archs if kind == "cuda" else "") for kind in capabilities.devices)


def describe(capabilities: Capabilities) -> dict[str, str]:
    features = {feature: _FEATURE_NAMES[feature] for feature in capabilities.features}
    for feature in features:
        if gaps := [_gap(gap) for gap in capabilities.gaps if gap.feature == feature]:
            features[feature] += f" (not {' or '.join(gaps)})"
    if capabilities.sparse_head_dims is not None:
        dtypes = _dtypes(capabilities.dtypes_for_sparse)
        features[Feature.VIDEO_SPARSE] += f" ({dtypes}; head dims {_numbers(capabilities.sparse_head_dims)})"
    return {
        "Hardware": describe_hardware(capabilities),
        "dtypes": _dtypes(capabilities.dtypes),
        "Head dims": _numbers(capabilities.head_dims) + _mixed_head_dims(capabilities),
        "Features": ", ".join(features.values()) or "none",
    }


def markdown(backends: Iterable[Backend]) -> str:
    rows = [
        {
            "`backend`": f"`{backend.name}`",
            "Kernel": backend.label,
            **describe(backend.capabilities),
            "Checked on": backend.ran_on or "not run on hardware",
        }
        for backend in backends
    ]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _gap(gap: Gap) -> str:
    conditions = [
        gap.head_dims and f"at head dim {_numbers(gap.head_dims)}",
        gap.grouped_heads and "with grouped heads",
        gap.archs and f"on {_archs(gap.archs)}",
    ]
    return " ".join(str(condition) for condition in conditions if condition)


def _dtypes(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(_DTYPE_NAMES[dtype] for dtype in dtypes)


def _archs(archs: Collection[int]) -> str:
    if isinstance(archs, range):
        last = f"{archs[-1] // 10}x" if archs[-1] % 10 == 9 else archs[-1]
        return f"SM{archs[0]} to SM{last}"
    return "/".join(f"SM{arch}" for arch in archs)


def _numbers(values: Collection[int] | None) -> str:
    if values is None:
        return "any"
    if isinstance(values, range) and values:
        return f"{values[0]} to {values[-1]}" + (f" in steps of {values.step}" if values.step > 1 else "")
    return ", ".join(map(str, values))


def _mixed_head_dims(capabilities: Capabilities) -> str:
    pairs, archs = capabilities.mixed_head_dims, capabilities.mixed_head_dims_archs
    if pairs is None or len(pairs) > _MOST_LISTED:
        return "; may be unequal"
    where = "" if archs is None else f" on {_archs(archs)}"
    return "".join(f"; {query}/{value}{where}" for query, value in pairs)
