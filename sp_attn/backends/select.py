"""Choosing kernels for a call from the backends' declared capabilities."""

import warnings
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from sp_attn.backends import ascend, cudnn, fa2, fa3, fa4, flashinfer, hopper, reference, torch_flash, triton, trtllm
from sp_attn.backends.base import Backend, Capabilities, Feature
from sp_attn.backends.switches import Switches
from sp_attn.errors import UnsupportedError

ALL_BACKENDS: tuple[Backend, ...] = tuple(
    backend
    for module in (fa3, hopper, cudnn, fa4, fa2, triton, torch_flash, flashinfer, trtllm, ascend, reference)
    for backend in module.BACKENDS
)
BACKEND_NAMES = tuple(dict.fromkeys(backend.name for backend in ALL_BACKENDS))

# The order in which `auto` tries backends. Plain maths is too slow to be picked unasked on an accelerator.
_HOPPER_ORDER = ("fa3", "hopper", "cudnn", "fa4", "fa2", "triton", "torch", "flashinfer", "trtllm")
# Ours does not divide a row's keys among SMs, as FlashAttention does for a decode step.
_HOPPER_ORDER_WITH_CACHE = ("fa3", "cudnn", "fa4", "fa2", "hopper", "triton", "torch", "flashinfer", "trtllm")
_CUDNN_FIRST_ARCHS = (90, 100, 103)  # on other GPUs PyTorch itself prefers its flash kernel to cuDNN
_OTHER_NEW_GPU_ORDER = ("fa4", "fa2", "torch", "cudnn", "triton", "flashinfer", "trtllm")
_OLDER_GPU_ORDER = ("fa2", "torch", "fa3", "cudnn", "triton", "fa4", "flashinfer")
_ORDER_BY_DEVICE = {"cpu": ("torch", "reference"), "npu": ("ascend",)}
_RAGGED_BY_DEVICE = {"cuda": ("hopper", "triton")}  # kernels that take many small blocks of a `Mask` in one call

_FEATURE_REFUSALS = {
    Feature.WINDOW: "does not support window_size",
    Feature.SOFTCAP: "does not support softcap",
    Feature.KEY_MASK: "does not support attn_mask (key_mask)",
    Feature.BANDED_KEY_MASK: "does not support attn_mask (key_mask) together with causal or window_size",
    Feature.PATTERN: "does not support a mask with scattered pairs",
    Feature.DROPOUT: "does not support dropout_p",
    Feature.SKIP_SOFTMAX: "does not support skip_softmax",
    Feature.VIDEO_SPARSE: "does not support video sparse attention (sparse)",
    Feature.BACKWARD: "has no backward",
    Feature.DETERMINISTIC_BACKWARD: "has no deterministic backward",
    Feature.FP8_BY_HEAD: "does not support Quantization(kernel='fp8')",
    Feature.FP8_BY_ROW: "does not support Quantization(kernel='fp8') with key_mask, mask, cu_seqlens or softcap",
    Feature.INT8: "does not support Quantization(kernel='int8')",
}
_BACKWARD_FEATURES = Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD
UNUSABLE = "cannot be used as it is installed"


class Needs(NamedTuple):
    """What a call asks of a kernel."""

    device: str
    arch: int | None  # CUDA compute capability, 90 for 9.0
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: Feature
    shapes_repeat: bool = True  # False for packed documents and a growing cache
    grouped_heads: bool = False  # fewer KV heads than query heads
    switches: Switches = Switches()
    has_cache: bool = False  # so a call may have a few rows and many keys


class Choice(NamedTuple):
    backend: Backend
    capabilities: Capabilities  # of the installed build

    def __hash__(self) -> int:
        return id(self.backend)


class Selection(NamedTuple):
    forward: Choice
    backward: Choice | None
    passed_over: tuple[str, ...]  # why each backend that `auto` prefers was refused
    ragged: Choice | None = None  # for the small blocks of a `Mask`, in both passes
    patterned: Choice | None = None  # likewise, for those with scattered pairs


def objections(capabilities: Capabilities, needs: Needs) -> list[str]:
    """Every reason why a kernel cannot serve a call."""
    can, found = capabilities, []
    wanted = needs.features
    if _must_repeat_by_switch(can, needs):
        wanted |= Feature.DETERMINISTIC_BACKWARD
    lacking = wanted & ~can.features_at(needs.arch, needs.head_dim, needs.grouped_heads)
    if Feature.KEY_MASK in lacking:
        lacking &= ~Feature.BANDED_KEY_MASK
    found += [_feature_refusal(feature, can, needs) for feature in lacking]
    if needs.head_dim != needs.value_dim:
        pairs, archs = can.mixed_head_dims, can.mixed_head_dims_archs
        on_this_gpu = archs is None or needs.arch is None or needs.arch in archs
        if not on_this_gpu or (pairs is not None and (needs.head_dim, needs.value_dim) not in pairs):
            found.append(f"unsupported head dim {needs.head_dim} with value head dim {needs.value_dim}")
    elif can.head_dims is not None and needs.head_dim not in can.head_dims:
        found.append(f"unsupported head dim {needs.head_dim} (it takes {_listed(sorted(can.head_dims))})")
    sparse = Feature.VIDEO_SPARSE in needs.features
    if sparse and needs.head_dim not in (can.sparse_head_dims or (needs.head_dim,)):
        found.append(f"unsupported head dim {needs.head_dim} for sparse (it takes {can.sparse_head_dims})")
    dtypes = can.dtypes_for_sparse if sparse else can.dtypes
    if needs.dtype not in dtypes:
        found.append(f"does not support dtype {needs.dtype} (it takes {', '.join(map(str, dtypes))})")
    if needs.device not in can.devices:
        found.append(f"runs on {' or '.join(can.devices)}, not on {needs.device}")
    elif needs.arch is not None and can.archs is not None and needs.arch not in can.archs:
        found.append(f"does not run on this GPU (compute capability {needs.arch / 10})")
    return found


def _must_repeat_by_switch(capabilities: Capabilities, needs: Needs) -> bool:
    """Whether `torch.use_deterministic_algorithms` asks for something that the kernel does not do by itself."""
    switches = needs.switches
    by_itself = capabilities.follows_deterministic_switch and not switches.warn_only
    return switches.deterministic and Feature.BACKWARD in needs.features and not by_itself


def _feature_refusal(feature: Feature, capabilities: Capabilities, needs: Needs) -> str:
    refusal = _FEATURE_REFUSALS[feature]
    if feature in capabilities.features:  # the call falls into a gap
        heads = " with grouped heads" if needs.grouped_heads else ""
        refusal += f" at head dim {needs.head_dim}{heads} on this device"
    if feature not in needs.features:
        refusal += ", which torch.use_deterministic_algorithms(True) asks for"
    return refusal


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 12 else [*numbers[:3], "...", numbers[-1]]))


def installed(backend: Backend) -> Capabilities | str:
    """What the installed build can do, or why there is none."""
    try:
        return backend.probe(backend.capabilities)
    except (ImportError, OSError, RuntimeError) as error:  # a broken extension raises any of these
        state = "is not available" if isinstance(error, ModuleNotFoundError) else UNUSABLE
        return f"{state} ({error})" + (f"; to get it, {backend.install}" if backend.install else "")


@lru_cache(maxsize=256)
def select(name: str, needs: Needs) -> Selection:
    """The kernels for a call, or an `UnsupportedError` that says what would work."""
    found = _search(name, needs)
    if isinstance(found, Selection):
        for reason in found.passed_over:
            if UNUSABLE in reason and not reason.startswith(f"{found.forward.backend.name} "):
                warnings.warn(f"sp_attn passes over a kernel that it would prefer: {reason}", stacklevel=1)
        return found
    if needs.switches.warn_only:
        lenient = needs._replace(switches=needs.switches._replace(deterministic=False, warn_only=False))
        selection = select(name, lenient)
        warnings.warn(f"sp_attn's gradients may differ between runs: {'; '.join(found)}", stacklevel=1)
        return selection
    if_named = needs._replace(switches=needs.switches._replace(cudnn=True, flash=True))
    working = [other for other in BACKEND_NAMES if isinstance(_search(other, if_named), Selection)]
    if working:
        remedy = "These would work: " + ", ".join(f"backend={other!r}" for other in working) + "."
    else:
        remedy = "No installed backend would; change what is named above."
    subject = "no backend can" if name == "auto" else f"backend={name!r} cannot"
    raise UnsupportedError(f"{subject} run this call:\n  " + "\n  ".join(found) + f"\n{remedy}")


def select_for_mask(name: str, needs: Needs) -> Selection:
    """Under `auto`, the fastest kernels take a mask's large blocks, and a ragged one the rest."""
    order = _RAGGED_BY_DEVICE.get(needs.device, ()) if name == "auto" else ()
    able, _ = _first_able(order, needs)
    if able is None:
        return select(name, needs)
    in_blocks = needs._replace(features=needs.features & ~Feature.PATTERN)
    ragged, _ = _first_able(order, in_blocks)
    return select(name, in_blocks)._replace(ragged=ragged, patterned=None if in_blocks == needs else able)


def _search(name: str, needs: Needs) -> Selection | list[str]:
    order = _auto_order(needs)
    if name == "auto" and not order:
        return [f"none is tried on a {needs.device} device; move q, k and v to a GPU, an NPU or the CPU"]
    forward_needs = needs._replace(features=needs.features & ~_BACKWARD_FEATURES)
    forward, refused = _first_able(order if name == "auto" else (name,), forward_needs)
    if forward is None or Feature.BACKWARD not in needs.features:
        return Selection(forward, None, tuple(refused)) if forward else refused
    if name != "auto" and Feature.BACKWARD in forward.capabilities.features:
        order = (name,)  # only a forward-only build is paired with another backend
    backward, refused_backward = _first_able(order, needs)
    refused_backward = [f"for the backward, {reason}" for reason in refused_backward]
    return Selection(forward, backward, (*refused, *refused_backward)) if backward else refused_backward


def _auto_order(needs: Needs) -> tuple[str, ...]:
    if needs.arch is None:
        return _ORDER_BY_DEVICE.get(needs.device, ())
    order: tuple[str, ...] = _OLDER_GPU_ORDER
    if needs.arch in _CUDNN_FIRST_ARCHS:
        order = _HOPPER_ORDER_WITH_CACHE if needs.has_cache else _HOPPER_ORDER
    elif needs.arch >= 90:
        order = _OTHER_NEW_GPU_ORDER
    # cuDNN plans each new shape for longer than most calls take.
    return order if needs.shapes_repeat else tuple(sorted(order, key=lambda name: name == "cudnn"))


def _first_able(names: tuple[str, ...], needs: Needs) -> tuple[Choice | None, list[str]]:
    refused: list[str] = []
    turned_off = needs.switches.turned_off()
    for name in names:
        if name in turned_off:
            refused.append(f"{name} is turned off by {turned_off[name]}, or by sdpa_kernel")
            continue
        builds = [backend for backend in ALL_BACKENDS if backend.name == name]
        for backend in [build for build in builds if needs.device in build.capabilities.devices] or builds:
            reasons = objections(backend.capabilities, needs)  # declared facts first: they need no import
            if not reasons:
                build = installed(backend)
                if isinstance(build, str):
                    reasons = [build]
                elif not (reasons := objections(build, needs)):
                    repeats = _must_repeat_by_switch(build, needs)
                    return Choice(_deterministic(backend) if repeats else backend, build), refused
            refused.append(f"{backend.name} ({backend.label}): {'; '.join(reasons)}")
    return None, refused


@cache
def _deterministic(backend: Backend) -> Backend:
    """`backend`, with its kernels built as under `deterministic=True`."""
    return replace(backend, kernel=lambda blocks, params: backend.kernel(blocks, params._replace(deterministic=True)))
