"""The forwards of a parallelized model: shard the inputs, run the stock code, and gather what was asked for."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.integrations.transformers import cache
from sp_attn.integrations.transformers.generation import settle
from sp_attn.integrations.transformers.inputs import Inputs, by_name, setting
from sp_attn.integrations.transformers.step import CACHE_NAMES, Step


def of_language_model(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The stock forward hands the step on to the decoder and the loss."""
    inputs = by_name(stock, args, kwargs)
    try:
        return stock(**inputs, sp_attn_step=_begin(model, inputs))
    except Exception as error:
        settle(error)
        raise


def of_decoder(decoder: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs = by_name(stock, args, kwargs)
    step = inputs.pop("sp_attn_step", None)
    if step is None:  # called on its own, when a decoder has no loss and no logits
        step = _begin(decoder, {**inputs, "labels": None, "logits_to_keep": 0})
    # The stock code gets no cache and no mask: attention takes both from the step.
    local = {name: value for name, value in inputs.items() if name not in (*CACHE_NAMES, "attention_mask")}
    local[step.tokens_name] = step.layout.shard(inputs[step.tokens_name])
    local.update(position_ids=step.positions, use_cache=False, return_dict=True, sp_attn_step=step)
    with _rope_for_whole_length(decoder.rotary_emb, step), _cache_all_or_nothing(step):
        outputs = stock(**local)
    changes = _gathered(outputs, step) if step.is_sharded else {}
    changes[next(field.name for field in dataclasses.fields(outputs) if field.name in CACHE_NAMES)] = step.cache
    outputs = dataclasses.replace(outputs, **changes)
    return outputs if setting(decoder, inputs, "return_dict", True) else outputs.to_tuple()


@torch.compiler.disable
def _begin(model: Any, inputs: Inputs) -> Step:
    return Step(model, model._sp_attn_state, inputs)


@contextmanager
def _rope_for_whole_length(rotary: nn.Module, step: Step) -> Iterator[None]:
    """Dynamic and long RoPE take their frequencies from the largest position, so every rank is shown it."""

    def extended(positions: Tensor) -> Tensor:
        return nn.functional.pad(positions, (0, 1), value=step.last_position)

    def before(_: nn.Module, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
        if "position_ids" in kwargs:
            return args, {**kwargs, "position_ids": extended(kwargs["position_ids"])}
        return (args[0], extended(args[1]), *args[2:]), kwargs

    def after(_: nn.Module, __: tuple, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(table[:, :-1] for table in tables)

    with rotary.register_forward_pre_hook(before, with_kwargs=True), rotary.register_forward_hook(after):
        yield


@contextmanager
def _cache_all_or_nothing(step: Step) -> Iterator[None]:
    """A later layer can be refused after an earlier one has appended."""
    try:
        yield
    except Exception:
        for layer in step.cache.layers if step.fills_cache else ():
            layer.keep(step.past)
        raise
    if step.fills_cache:
        cache.record(step.cache, step.valid)


def _gathered(outputs: Any, step: Step) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if router_logits := outputs.get("router_logits"):  # [batch * tokens, experts]; the balancing loss needs all
        rows = (x.unflatten(0, (len(step.valid), -1)) for x in router_logits)
        changes["router_logits"] = tuple(step.layout.gather(x).flatten(0, 1) for x in rows)
    if step.targets is None:
        changes["last_hidden_state"] = _last_tokens(outputs.last_hidden_state, step)
        if states := outputs.get("hidden_states"):
            changes["hidden_states"] = tuple(None if x is None else step.layout.gather(x) for x in states)
    return changes


def _last_tokens(hidden: Tensor, step: Step) -> Tensor:
    """At least the tokens whose logits were asked for. In generate() that is one, however long the prompt."""
    count, layout = step.logits_to_keep, step.layout
    if not isinstance(count, int) or not 0 < count * step.state.group.resolve().size < layout.seq_len:
        return layout.gather(hidden)
    slots = layout.positions().to(hidden.device)[-count:] - (layout.seq_len - count)
    tail = hidden.new_zeros(len(hidden), count + 1, hidden.shape[2])  # slot 0 takes the tokens that come too early
    return step.sum_over_ranks(tail.index_copy(1, (slots + 1).clamp(min=0), hidden[:, -count:])[:, 1:])
