"""The forwards of a parallelized model: shard the inputs, run the stock code, and gather what was asked for."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.comparison import tensors_in
from sp_attn.integrations.transformers import acceptance, cache, trl_head
from sp_attn.integrations.transformers.current import Trial, current, replayed_with, running
from sp_attn.integrations.transformers.generation import align_random_state, settle
from sp_attn.integrations.transformers.heads import Head
from sp_attn.integrations.transformers.inputs import (
    CACHE_NAMES,
    DOCUMENT_MARKS,
    HEAD_ARGUMENTS,
    Inputs,
    by_name,
    device_of,
    setting,
)
from sp_attn.integrations.transformers.loss import deferring_logits
from sp_attn.integrations.transformers.parts import arguments_of, modules_inside, modules_outside, takes_any_keyword
from sp_attn.integrations.transformers.replaying import run_layers
from sp_attn.integrations.transformers.state import State
from sp_attn.integrations.transformers.step import Step

_GATHERED = ("last_hidden_state", "hidden_states", "router_logits")
_WHOLE_ALREADY = ("pooler_output",)
# What a language model's forward takes for itself, and we know the meaning of.
_KNOWN_TO_HEADS = {"labels", "logits_to_keep", "output_router_logits", "output_hidden_states", "return_dict"}


class ModelCall:
    """The call of a model with a head. Its step begins in the decoder, whose inputs a subclass may have changed."""

    def __init__(self, model: Any, inputs: Inputs, head: Head) -> None:
        self.model = model
        self.inputs = inputs
        self.head = head
        self.has_begun = False
        self.until_it_ends = ExitStack()


def of_model(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(current(), Trial):
        return stock(*args, **kwargs)
    inputs = by_name(stock, args, kwargs)
    call = ModelCall(model, inputs, _head_for(model, stock, inputs))
    state: State = model._sp_attn_state

    def require_same_head() -> None:
        if _head_for(model, stock, inputs) != call.head:
            raise UnsupportedError("a hook on the model's head mixes tokens, but saw only this rank's. Remove it.")

    watched = () if _is_decode_step(inputs) else modules_outside(model, state.decoder_in(model))
    watching = acceptance.probing_again_if_hooks_act(state, watched, require_same_head)
    try:
        with watching, running(call), call.until_it_ends:
            if inputs.get("fused_lm_head") and inputs.get("labels") is not None and call.head.predicts_tokens:
                return trl_head.forward(model, stock, inputs)
            return stock(**inputs)
    except Exception as error:
        settle(error)
        if call.has_begun:
            raise
        with state.check.step():  # the other ranks wait for this one at the start of the step
            raise


@torch.compiler.disable
def _head_for(model: Any, stock: Callable[..., Any], inputs: Inputs) -> Head:
    if _is_decode_step(inputs):  # one token runs whole on every rank
        return Head()
    decoder = model._sp_attn_state.decoder_in(model)
    head = acceptance.head_of(model, stock, decoder, device_of(inputs, decoder))
    own = arguments_of(model).keys() - arguments_of(decoder).keys() - _KNOWN_TO_HEADS - {*HEAD_ARGUMENTS, *CACHE_NAMES}
    if type(model).forward.__module__.partition(".")[0] != "transformers" and any(
        inputs.get(name) is not None for name in own
    ):
        head = Head()  # the probe did not see what a subclass does with arguments of its own
    if inputs.get("labels") is not None and model.can_generate() and not head.predicts_tokens:
        warnings.warn(
            f"{type(model).__name__} computes its loss in code of its own, so every rank runs the head on the whole "
            "sequence. That is exact, but the logits are not sharded.",
            stacklevel=1,
        )
    return head


def of_decoder(decoder: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    inputs, outer = by_name(stock, args, kwargs), current()
    if isinstance(outer, Trial):
        return outer.run_decoder(stock, inputs)
    # Without a call around it, a decoder has no loss and no logits.
    is_own = isinstance(outer, ModelCall) and outer.model._sp_attn_state is decoder._sp_attn_state
    call = outer if is_own else ModelCall(decoder, {}, Head())
    step = _begin(call, decoder, stock, inputs)

    def layers(local: Inputs) -> Any:
        if step.ready_masks is not None:
            local = {**local, "attention_mask": step.ready_masks.for_step(step, local["attention_mask"])}
        return stock(**local, sp_attn_step=step) if takes_any_keyword(decoder) else stock(**local)

    replays = replayed_with(step, decoder) if step.checkpoints else nullcontext()

    def probe_again() -> None:
        step.refuse_mixing(decoder, acceptance.findings_for(decoder, stock, device_of(inputs, decoder)))

    watched = () if _is_decode_step(inputs) else modules_inside(decoder)
    with _cache_all_or_nothing(step):
        with acceptance.probing_again_if_hooks_act(step.state, watched, probe_again), running(step), replays:
            outputs = run_layers(decoder, layers, step.local_inputs(inputs), step)
        changes = _gathered(outputs, step, call) if step.is_sharded else {}
    if step.is_split and step.state.generation is not None and decoder.training:
        align_random_state(step.state, step.positions.device)
    if is_own:
        call.until_it_ends.enter_context(running(step))  # for the loss
        call.until_it_ends.enter_context(deferring_logits(call.model, step))
    changes.update({field.name: step.cache for field in dataclasses.fields(outputs) if field.name in CACHE_NAMES})
    outputs = dataclasses.replace(outputs, **changes)
    return outputs if setting(decoder, inputs, "return_dict", True) else outputs.to_tuple()


@torch.compiler.disable
def _begin(call: ModelCall, decoder: Any, stock: Callable[..., Any], inputs: Inputs) -> Step:
    state: State = decoder._sp_attn_state
    if state.findings is None or not _is_decode_step(inputs):
        state.findings = acceptance.findings_for(decoder, stock, device_of(inputs, decoder))
    for_the_head = {name: call.inputs.get(name) for name in HEAD_ARGUMENTS if name in call.inputs}
    inputs = {name: value for name, value in inputs.items() if name not in HEAD_ARGUMENTS}
    if state.findings.is_recurrent and "position_ids" not in arguments_of(decoder):
        # A head may not hand these on to a decoder that numbers no tokens, but its documents must stay apart.
        inputs = {name: call.inputs.get(name) for name in DOCUMENT_MARKS} | inputs
    call.has_begun = True
    return Step(call.model, decoder, {**inputs, **for_the_head}, state.findings, call.head)


def _is_decode_step(inputs: Inputs) -> bool:
    """It relies on the latest probe, since looking through the modules for changes takes time."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    return isinstance(tokens, Tensor) and tokens.shape[1:2] == (1,) and inputs.get("labels") is None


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
        cache.record(step.cache, step.valid, step.new_states, step.state.group.resolve())


def _gathered(outputs: Any, step: Step, call: ModelCall) -> dict[str, Any]:
    """What must replace this rank's outputs."""
    known = (*_GATHERED, *_WHOLE_ALREADY)
    if unknown := [name for name, value in outputs.items() if name not in known and tensors_in(value)]:
        raise UnsupportedError(f"the model returns {', '.join(unknown)}, which would cover only this rank's tokens")
    changes: dict[str, Any] = {}
    if router_logits := outputs.get("router_logits"):  # the balancing loss needs those of all tokens
        changes["router_logits"] = tuple(_whole_router_logits(x, step) for x in router_logits)
    if step.targets is not None:
        return changes
    if states := outputs.get("hidden_states"):
        changes["hidden_states"] = tuple(None if x is None else step.layout.gather(x) for x in states)
    if call.head.scorer is None:
        changes["last_hidden_state"] = _last_tokens(outputs.last_hidden_state, step)
    else:
        scorer = call.model.get_submodule(call.head.scorer)
        call.until_it_ends.enter_context(scorer.register_forward_hook(lambda _, __, x: step.layout.gather(x)))
    return changes


def _whole_router_logits(x: Tensor, step: Step) -> Tensor:
    if x.ndim == 3:
        return step.layout.gather(x)
    return step.layout.gather(x.unflatten(0, (len(step.valid), -1))).flatten(0, 1)  # [batch * tokens, experts]


def _last_tokens(hidden: Tensor, step: Step) -> Tensor:
    """At least the tokens whose logits were asked for. In generate() that is one, however long the prompt."""
    count, layout = step.logits_to_keep, step.layout
    if not isinstance(count, int) or not 0 < count * step.state.group.resolve().size < layout.seq_len:
        return layout.gather(hidden)
    slots = layout.positions().to(hidden.device)[-count:] - (layout.seq_len - count)
    tail = hidden.new_zeros(len(hidden), count + 1, hidden.shape[2])  # slot 0 takes the tokens that come too early
    return step.sum_over_ranks(tail.index_copy(1, (slots + 1).clamp(min=0), hidden[:, -count:])[:, 1:])
