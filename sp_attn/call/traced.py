"""A call under `torch.compile`: two opaque operators, which run the same code as an eager call.

Their arguments are tensors, numbers and strings, never references to live objects, so a cached graph is valid in
another process. Everything is validated when they run, so errors reach all ranks as they do without the compiler.
"""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sp_attn.call.admission import Settings, admit, begin
from sp_attn.call.options import Options
from sp_attn.call.programs import prepare
from sp_attn.call.request import Arguments
from sp_attn.comm.group import GroupLike, GroupRef, group_named
from sp_attn.errors import UnsupportedError
from sp_attn.layout import Layout, layout_from_recipe
from sp_attn.runtime import autograd, state
from sp_attn.runtime.ring import Attended, Shared
from sp_attn.support import tracing

# Inductor's CUDA graphs would skip our work on the host, and take a program's tables for leaked memory.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_parsed = lru_cache(maxsize=256)(literal_eval)


def recipe_of(settings: Settings) -> str:
    return repr((settings.group.name, settings.options.recipe, settings.check, settings.timeout))


def attend_in_graph(recipe: str, call: Arguments) -> Any:
    """What the compiler traces in place of a call."""
    _check_types(call)
    documents, timestep = call.cu_seqlens, call.timestep
    if timestep is not None and not isinstance(timestep, Tensor):  # as a number, each value would be compiled anew
        timestep = torch.ones((), dtype=torch.float64, device="cpu") * timestep
    out, lse, _ = _forward(
        *(call.q, call.k, call.v, call.sinks, call.gate, call.key_mask),
        None if call.layout is None else call.layout._recipe_tensor,
        None if call.kv_layout is None else call.kv_layout._recipe_tensor,
        documents if isinstance(documents, Tensor) else None,
        timestep,
        None if documents is None or isinstance(documents, Tensor) else list(documents),
        *(recipe, call.gradients(), bool(call.return_lse), *_split_tag(call.tag)),
    )
    return (out, lse) if call.return_lse else out


def _check_types(call: Arguments) -> None:
    """An operator cannot carry a value of the wrong type to where an eager call would refuse it."""
    for name, value, kinds in (
        ("q", call.q, (Tensor,)),
        ("k", call.k, (Tensor,)),
        ("v", call.v, (Tensor,)),
        ("layout", call.layout, (Layout,)),
        ("kv_layout", call.kv_layout, (Layout,)),
        ("key_mask", call.key_mask, (Tensor,)),
        ("sinks", call.sinks, (Tensor,)),
        ("gate", call.gate, (Tensor,)),
        ("cu_seqlens", call.cu_seqlens, (Tensor, list, tuple, range)),
        ("timestep", call.timestep, (Tensor, float, int)),
    ):
        if not isinstance(value, kinds) and (value is not None or name in ("q", "k", "v")):
            raise TypeError(f"under torch.compile, {name} must be a {' or '.join([kind.__name__ for kind in kinds])}")


def _split_tag(tag: Any) -> tuple[str, list[int], Tensor | None]:
    """Its text with `...` for each integer, and those apart, so that a step number is not compiled in."""
    if tag is None or isinstance(tag, Tensor):
        return "None", [], tag
    parts = tag if isinstance(tag, (tuple, list)) else [tag]
    if not all(isinstance(part, (int, str)) for part in parts):
        raise UnsupportedError("under torch.compile, tag must be an int, a string, a tuple of those or a tensor")
    texts = [repr(part) if isinstance(part, str) else "..." for part in parts]
    numbers = [int(part) for part in parts if not isinstance(part, str)]
    return f"[{','.join(texts)}]" if isinstance(tag, (tuple, list)) else texts[0], numbers, None


def _joined_tag(text: str, numbers: Sequence[int]) -> Any:
    remaining, tag = iter(numbers), _parsed(text)
    parts = [next(remaining) if part is ... else part for part in (tag if isinstance(tag, list) else [tag])]
    return parts if isinstance(tag, list) else parts[0]


def _settings(recipe: str) -> Settings:
    return _rebuilt(recipe, group_named(_parsed(recipe)[0]))  # a name may pass to a new group


@lru_cache(maxsize=256)
def _rebuilt(recipe: str, group: GroupLike) -> Settings:
    _, options, check, timeout = _parsed(recipe)
    return Settings(GroupRef(group), Options.from_recipe(options), check, timeout)


def _layout(recipe: Tensor | None) -> Layout | None:
    return None if recipe is None else layout_from_recipe(tracing.tensor_as_text(recipe))


def _dense(x: Tensor) -> Tensor:
    """As the compiler expects a result: contiguous, and at the start of its storage."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()


@torch.library.custom_op("sp_attn::forward", mutates_args=(), tags=_TAGS)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    gate: Tensor | None,
    key_mask: Tensor | None,
    layout: Tensor | None,
    kv_layout: Tensor | None,
    cu_seqlens: Tensor | None,
    timestep: Tensor | None,
    boundaries: Sequence[int] | None,
    recipe: str,
    gradients: str,
    with_lse: bool,
    tag_text: str,
    tag_numbers: Sequence[int],
    tag_tensor: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the backward's state. The last two are empty unless needed."""
    call = Arguments(
        *(q, k, v, _layout(layout), _layout(kv_layout), key_mask, boundaries if cu_seqlens is None else cu_seqlens),
        sinks=sinks,
        gate=gate,
        timestep=timestep,
        tag=_joined_tag(tag_text, tag_numbers) if tag_tensor is None else tag_tensor,
        return_lse=with_lse,
        traced_gradients=gradients,
    )
    program, shared = begin(_settings(recipe), call)
    kept: list[Attended] = []
    with torch.autocast(q.device.type, enabled=False):
        out, lse = autograd.forward(program, shared, call.inputs(), with_lse, kept if gradients else None)
    return (
        _dense(out),
        q.new_empty(0, dtype=torch.float32) if lse is None else _dense(lse.float()),
        state.pack(program, kept, shared.key_mask) if gradients else q.new_empty(0, dtype=torch.uint8),
    )


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    gradients, with_lse = rest[-5:-3]
    shape = q.shape  # sliced, so that a wrong number of dimensions gets as far as its error
    return (
        q.new_empty((*shape[:-1], *v.shape[-1:])),
        q.new_empty((*shape[:1], *shape[2:3], *shape[1:2]) if with_lse else 0, dtype=torch.float32),
        q.new_empty(tracing.size_known_at_run_time() if gradients else 0, dtype=torch.uint8),  # the plan decides
    )


@torch.library.custom_op("sp_attn::backward", mutates_args=(), tags=_TAGS)
def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    saved: Tensor,
    sinks: Tensor | None,
    layout: Tensor | None,
    kv_layout: Tensor | None,
    cu_seqlens: Tensor | None,
    timestep: Tensor | None,
    boundaries: Sequence[int] | None,
    recipe: str,
    gradients: str,
    mask_shape: Sequence[int] | None,
    gated: bool,
    k_shape: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v, sinks and gate. The forward's program is found again from tensors of their shapes."""
    q, k, v = map(dout.new_empty(()).expand, _input_shapes(dout, k_shape))
    key_mask = None if mask_shape is None else dout.new_empty((), dtype=torch.bool).expand(mask_shape)
    call = Arguments(
        *(q, k, v, _layout(layout), _layout(kv_layout), key_mask, boundaries if cu_seqlens is None else cu_seqlens),
        sinks=sinks,
        gate=q if gated else None,
        timestep=timestep,
        traced_gradients=gradients,
    )
    settings = _settings(recipe)
    group = settings.group.resolve()
    request = admit(settings, group, call, check=False)
    program, problem, _ = prepare(request, group.rank)
    mask_heads = request.form.mask_heads
    whole_mask = None if mask_heads is None else (request.batch, mask_heads, problem.keys.length)
    kept, key_mask = state.unpack(program, saved, whole_mask)
    (dq, dk, dv, *dgate), dsinks = autograd.backward(program, Shared(group, key_mask, sinks), kept, dout, k_shape[1])
    if dlse is not None and dlse.any():  # a graph passes zeros for an output that the loss does not use
        raise UnsupportedError(autograd.LSE_HAS_NO_GRADIENT)
    dsinks = dout.new_empty(0) if sinks is None or dsinks is None else dsinks.to(sinks.dtype)
    return _dense(dq), _dense(dk), _dense(dv), _dense(dsinks), _dense(dgate[0]) if gated else dout.new_empty(0)


@_backward.register_fake
def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, saved: Tensor, sinks: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    dsinks = dout.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    return *map(dout.new_empty, _input_shapes(dout, rest[-1])), dsinks, dout.new_empty(dout.shape if rest[-2] else 0)


def _input_shapes(dout: Tensor, k_shape: Sequence[int]) -> list[tuple[int, ...]]:
    return [(*dout.shape[:-1], k_shape[-1]), tuple(k_shape), (*k_shape[:-1], dout.shape[-1])]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, k, _, sinks, gate, key_mask, layout, kv_layout, cu_seqlens, timestep, boundaries, recipe, gradients, *_ = inputs
    ctx.save_for_backward(output[2], sinks, layout, kv_layout, cu_seqlens, timestep)
    ctx.gated = gate is not None
    ctx.constants = boundaries, recipe, gradients, None if key_mask is None else key_mask.shape, ctx.gated, k.shape
    ctx.out_shape, ctx.dtype, ctx.inputs = output[0].shape, k.dtype, len(inputs)
    ctx.set_materialize_grads(False)  # an LSE that is detached or unused then costs no look at its gradient


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved, sinks, *rest = ctx.saved_tensors
    if dout is None:
        dout = saved.new_zeros(ctx.out_shape, dtype=ctx.dtype)
    dq, dk, dv, dsinks, dgate = _backward(dout, dlse, saved, sinks, *rest, *ctx.constants)
    return dq, dk, dv, None if sinks is None else dsinks, dgate if ctx.gated else None, *[None] * (ctx.inputs - 5)


_forward.register_autograd(_differentiate, setup_context=_save)
