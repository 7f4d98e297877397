"""From a call's arguments to a `Request`: validated, free of tensors, and the same on every rank."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sp_attn.backends.base import FLOAT_DTYPES, Feature
from sp_attn.backends.select import Needs, Selection, select, select_for_mask
from sp_attn.backends.switches import Switches
from sp_attn.call.compatibility import Trait, refuse_conflicts
from sp_attn.call.masking import MaskKind, geometry_of
from sp_attn.call.options import Options
from sp_attn.comm.group import Group
from sp_attn.errors import UnsupportedError
from sp_attn.kv_cache import check_fit
from sp_attn.layout import Layout, placement_in
from sp_attn.plan.geometry.placement import Placement, from_lengths
from sp_attn.plan.geometry.ranges import NOTHING, Range
from sp_attn.plan.geometry.striped_mask import StripedMask
from sp_attn.support.checks import flag
from sp_attn.support.devices import arch_of
from sp_attn.support.limits import Limit

# Under a larger scale, the rounding of a score of ordinary inputs can overflow a GPU kernel's exponential.
_LARGEST_GPU_SCALE = 1e6


class Arguments(NamedTuple):
    """A call as the user made it."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: Layout | None = None
    kv_layout: Layout | None = None
    key_mask: Tensor | None = None
    cu_seqlens: Any = None
    sinks: Tensor | None = None
    gate: Tensor | None = None
    cache: Any = None
    timestep: float | Tensor | None = None
    tag: Any = None
    return_lse: bool = False
    mask: Any = None
    traced_gradients: str | None = None  # `gradients()` as the compiler saw it; its graphs run without autograd

    def gradients(self) -> str:
        """The names of the inputs that autograd will ask about."""
        if self.traced_gradients is not None:
            return self.traced_gradients
        if not torch.is_grad_enabled():
            return ""
        tensors = {"q": self.q, "k": self.k, "v": self.v, "sinks": self.sinks, "gate": self.gate}
        return ", ".join([name for name, x in tensors.items() if x is not None and x.requires_grad])


class Form(NamedTuple):
    """What decides the kernels and the refusals. It changes far less often than lengths do."""

    options: Options
    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    mask_heads: int | None
    has_documents: bool
    has_kv_layout: bool
    gradients: bool
    skipping: bool  # skip-softmax is on and its gate open
    has_gate: bool = False
    has_cache: bool = False
    has_sinks: bool = False
    returns_lse: bool = False
    switches: Switches = Switches()
    mask: MaskKind | None = None

    @property
    def scales_by_head(self) -> bool:
        """Whether an FP8 kernel gets one scale for each head of q and k, which the fastest one wants.

        Not where tokens may be padding, whose queries can be of any size, nor where documents differ in theirs.
        """
        is_plain = self.mask_heads is None and not (self.has_documents or self.mask or self.options.softcap)
        return self.options.kernel_format == "fp8" and is_plain


@dataclass(frozen=True)
class Request:
    form: Form
    selection: Selection
    batch: int
    queries: Placement | None  # None until the ranks have exchanged their lengths
    keys: Placement | None
    boundaries: tuple[int, ...] | None
    freed: Range = NOTHING  # positions that a cache has let go, and that `keys` leaves out of its numbering
    mask: StripedMask | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.form, self.batch, self.queries, self.keys, self.boundaries, self.mask))


def describe(options: Options, group: Group, call: Arguments) -> Request:
    """`call.cu_seqlens` has been read into a tuple already.

    Whatever this reads of a call must be part of `admission._key`, by which results are remembered.
    """
    q, k, v, key_mask, sinks = call.q, call.k, call.v, call.key_mask, call.sinks
    _refuse_odd_storage(call)
    batch, rows, heads, head_dim, key_rows, kv_heads, value_dim = _shapes(q, k, v)
    Limit.HEADS.check(heads)
    Limit.RANKS.check(group.size)
    flag("return_lse", call.return_lse)
    queries = None if call.layout is None else placement_in(call.layout, group, "layout")
    keys = queries if call.kv_layout is None else placement_in(call.kv_layout, group, "kv_layout")
    if queries is not None:
        _check_tokens("q", rows, "layout", queries, group)
    if keys is not None:
        _check_tokens("k", key_rows, "layout" if call.kv_layout is None else "kv_layout", keys, group)
    if sinks is not None:
        _check_sinks(sinks, q)
    if call.gate is not None:
        _check_gate(call.gate, q, options)
    mask = None if call.mask is None else geometry_of(call.mask)
    mask_heads = [
        None if key_mask is None else _mask_heads(key_mask, q, k),
        None if call.cache is None else check_fit(call.cache, group, q, k, v),
    ]
    if queries is None and group.size == 1:
        queries, keys = from_lengths((rows,), 1), keys or from_lengths((key_rows,), 1)
    form = Form(
        *(options, q.device, q.dtype, heads, kv_heads, head_dim, value_dim),
        mask_heads=max(filter(None, mask_heads), default=None),
        has_documents=call.cu_seqlens is not None,
        has_kv_layout=call.kv_layout is not None,
        gradients=bool(call.gradients()),
        skipping=is_skipping(options, call.timestep),
        has_gate=call.gate is not None,
        has_cache=call.cache is not None,
        has_sinks=sinks is not None,
        returns_lse=bool(call.return_lse),
        switches=Switches.for_call(options.backend, q.device, bool(call.gradients())),
        mask=None if mask is None else MaskKind.of(mask),
    )
    selection = decide(form, group.size)
    return Request(form, selection, batch, queries, keys, call.cu_seqlens, mask=mask)


@lru_cache(maxsize=64)
def without_quantization(request: Request, size: int) -> Request:
    form = request.form._replace(options=replace(request.form.options, quantization=None))
    return replace(request, form=form, selection=decide(form, size))


def traits(form: Form, size: int) -> set[Trait]:
    present = {
        Trait.GRADIENTS: form.gradients,
        Trait.MASK: form.mask is not None,
        Trait.KEY_MASK: form.mask_heads is not None,
        Trait.DOCUMENTS: form.has_documents,
        Trait.KV_LAYOUT: form.has_kv_layout,
        Trait.CACHE: form.has_cache,
        Trait.UNEQUAL_HEAD_DIMS: form.head_dim != form.value_dim,
        Trait.SINKS: form.has_sinks,
        Trait.RETURN_LSE: form.returns_lse,
    }
    return form.options.traits(size) | {trait for trait, holds in present.items() if holds}


@lru_cache(maxsize=256)
def decide(form: Form, size: int) -> Selection:
    """The one place where a call is refused for its features, or given its kernels."""
    options = form.options
    options.check_for(size)
    refuse_conflicts(traits(form, size))
    if form.device.type != "cpu" and (options.softmax_scale or 0) > _LARGEST_GPU_SCALE:
        raise UnsupportedError(
            f"softmax_scale may be at most {_LARGEST_GPU_SCALE:g} on an accelerator; got {options.softmax_scale:g}. "
            "Move the rest of the factor into q."
        )
    masked = form.mask_heads is not None
    kind = form.mask or MaskKind()
    wanted = {
        Feature.WINDOW: options.has_window or kind.has_window,
        Feature.SOFTCAP: options.softcap > 0,
        Feature.KEY_MASK: masked,
        Feature.BANDED_KEY_MASK: masked and (options.band != (-1, -1) or kind.has_bands),
        Feature.PATTERN: kind.has_pattern,
        Feature.DROPOUT: options.dropout_p > 0,
        Feature.SKIP_SOFTMAX: options.skips,
        Feature.VIDEO_SPARSE: options.sparse is not None,
        Feature.FP8_BY_HEAD: form.scales_by_head,
        Feature.FP8_BY_ROW: options.kernel_format == "fp8" and not form.scales_by_head,
        Feature.INT8: options.kernel_format == "int8",
        Feature.BACKWARD: form.gradients,
        Feature.DETERMINISTIC_BACKWARD: form.gradients and options.deterministic,
    }
    features = Feature(sum(feature.value for feature, holds in wanted.items() if holds))
    needs = Needs(
        form.device.type,
        arch_of(form.device),
        form.dtype,
        form.head_dim,
        form.value_dim,
        features,
        not (form.has_documents or form.has_cache or form.mask),
        grouped_heads=form.heads != form.kv_heads,
        switches=form.switches,
        has_cache=form.has_cache,
    )
    if form.mask:
        return select_for_mask(options.backend, needs)
    selection = select(options.backend, needs)  # even behind a closed gate, so that no later step is refused
    if options.skips and not form.skipping:
        return select(options.backend, needs._replace(features=features & ~Feature.SKIP_SOFTMAX))
    return selection


def _refuse_odd_storage(call: Arguments) -> None:
    for name in ("q", "k", "v", "key_mask", "sinks", "gate"):
        x = getattr(call, name)
        if not isinstance(x, Tensor):
            continue
        if hasattr(x, "to_local"):
            raise TypeError(f"{name} is a DTensor; pass the tensor that this rank holds, {name}.to_local()")
        if x.is_nested:
            raise ValueError(f"{name} is a nested tensor; pack its sequences into one, and pass cu_seqlens")
        if x.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, but has the layout {x.layout}; pass {name}.to_dense()")


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int, int, int, int, int]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor [batch, tokens, heads, head_dim]; got {type(x)}")
        if x.ndim != 4:
            raise ValueError(
                f"{name} must have 4 dimensions, [batch, tokens, heads, head_dim]; got shape {tuple(x.shape)}"
            )
    if not q.dtype == k.dtype == v.dtype or q.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"q, k and v must share one dtype of float16, bfloat16, float32 or float64; got {q.dtype}, {k.dtype} "
            f"and {v.dtype}. Convert them with .to(dtype)."
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")
    batch, rows, heads, head_dim = q.shape
    k_batch, key_rows, kv_heads, k_dim = k.shape
    v_batch, value_rows, v_heads, value_dim = v.shape
    if not batch == k_batch == v_batch:
        fault = "q, k and v must have the same batch size"
    elif key_rows != value_rows or kv_heads != v_heads:
        fault = "k and v must have the same numbers of tokens and heads"
    elif head_dim != k_dim:
        fault = "q and k must have the same head_dim"
    elif not (heads and kv_heads and head_dim and value_dim):
        fault = "heads and head_dim must be 1 or more"
    elif heads % kv_heads:
        fault = f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v"
    else:
        return batch, rows, heads, head_dim, key_rows, kv_heads, value_dim
    raise ValueError(
        f"{fault}. Shapes are [batch, tokens, heads, head_dim]; got q {tuple(q.shape)}, k {tuple(k.shape)} and "
        f"v {tuple(v.shape)}"
    )


def _check_tokens(name: str, rows: int, layout_name: str, placement: Placement, group: Group) -> None:
    expected = placement.local_lengths[group.rank]
    if rows != expected:
        other = "; keys of another length need kv_layout" if (name, layout_name) == ("k", "layout") else ""
        raise ValueError(
            f"{name} has {rows} tokens (dimension 1), but {layout_name} gives rank {group.rank} {expected} of its "
            f"{placement.length}. Pass {layout_name}.shard({name}), shaped [batch, tokens, heads, head_dim]{other}."
        )


def _mask_heads(key_mask: Tensor, q: Tensor, k: Tensor) -> int:
    if not isinstance(key_mask, Tensor):
        raise TypeError(f"key_mask must be a bool tensor [batch, keys] or [batch, heads, keys]; got {type(key_mask)}")
    if key_mask.dtype != torch.bool:
        raise ValueError(f"key_mask must have dtype bool, True where a key is attended to; got {key_mask.dtype}")
    if key_mask.device != q.device:
        raise ValueError(f"key_mask is on {key_mask.device}; move it to q's device, {q.device}")
    batch, keys, heads = k.shape[0], k.shape[1], q.shape[2]
    if key_mask.shape not in ((batch, keys), (batch, 1, keys), (batch, heads, keys)):
        raise ValueError(
            f"key_mask must be [batch, local keys] = {[batch, keys]} or [batch, heads, local keys] = "
            f"{[batch, heads, keys]}; got {list(key_mask.shape)}. Shard it like k: layout.shard(key_mask, dim=-1)."
        )
    return key_mask.shape[1] if key_mask.ndim == 3 else 1


def _check_sinks(sinks: Tensor, q: Tensor) -> None:
    if not isinstance(sinks, Tensor):
        raise TypeError(f"sinks must be a tensor with one logit per query head; got {type(sinks)}")
    if sinks.shape != (q.shape[2],) or not sinks.is_floating_point() or sinks.device != q.device:
        raise ValueError(
            f"sinks must be a floating-point tensor [{q.shape[2]}], one logit per query head, on {q.device}; got "
            f"{sinks.dtype} {list(sinks.shape)} on {sinks.device}"
        )


def _check_gate(gate: Tensor, q: Tensor, options: Options) -> None:
    if options.sparse is None:
        raise UnsupportedError("gate belongs to video sparse attention (sparse=...); drop it for dense attention")
    if not isinstance(gate, Tensor):
        raise TypeError(f"gate must be a tensor shaped and sharded like q; got {type(gate)}")
    if (gate.shape, gate.dtype, gate.device) != (q.shape, q.dtype, q.device):
        raise ValueError(
            f"gate must be like q, {q.dtype} {list(q.shape)} on {q.device}; got {gate.dtype} {list(gate.shape)} on "
            f"{gate.device}. Shard it with the same layout."
        )


def refuse_tangents(call: Arguments) -> None:
    """An exchange would drop them unnoticed."""
    if forward_ad._current_level >= 0:  # PyTorch has no public way to ask, and unpacking takes time
        tensors = [x for x in (call.q, call.k, call.v, call.sinks, call.gate) if isinstance(x, Tensor)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise UnsupportedError("attention has no forward-mode derivative; use backward() or autograd.grad")


def is_skipping(options: Options, timestep: float | Tensor | None) -> bool:
    skip = options.skip_softmax
    if skip is None:
        if timestep is not None:
            raise ValueError("timestep only drives the gate of skip_softmax; drop it, or pass skip_softmax=...")
        return False
    if timestep is None and skip.is_configured and skip.is_gated:
        raise ValueError(
            f"skip_softmax is gated by disabled_until_timestep={skip.disabled_until_timestep}, so each call needs "
            "timestep=..., from 1 down to 0"
        )
    return skip.factor(1, timestep) is not None
