"""Finding out how much of a model's head can run on a shard. The rest gets the whole sequence's hidden states."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sp_attn.integrations import comparison
from sp_attn.integrations.transformers.current import current_step, is_probing, running
from sp_attn.integrations.transformers.inputs import HEAD_ARGUMENTS
from sp_attn.integrations.transformers.parts import arguments_of, takes_any_keyword
from sp_attn.integrations.transformers.probe import Probe, Sample

_SCORERS = ("score", "classifier")


class Head(NamedTuple):
    predicts_tokens: bool = False  # it takes each token alone, and leaves the loss to `model.loss_function`
    scorer: str | None = None  # or it takes each token alone up to this module, whose small output we gather


class _HeadProbe(Probe):
    """Runs the decoder once. Later runs get that result again, cut to the tokens `held` if those are set."""

    def __init__(self) -> None:
        super().__init__()
        self.decoded: Any = None
        self.held: Tensor | None = None

    def run_decoder(self, stock: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if self.decoded is None:
            own = {name: value for name, value in inputs.items() if name not in HEAD_ARGUMENTS}  # as in a real step
            self.decoded = stock(**{**own, "use_cache": False})
        if self.held is None:
            return copy.copy(self.decoded)
        return dataclasses.replace(self.decoded, last_hidden_state=self.decoded.last_hidden_state[:, self.held])


def probe_head(model: Any, stock: Callable[..., Any], decoder: Any, device: torch.device) -> Head:
    """`stock` is the model's forward."""
    sample = Sample(decoder, device)
    inputs = _taken(model, input_ids=sample.ids, attention_mask=sample.mask)
    with comparison.untouched(model), running(probe := _HeadProbe()):
        try:
            if model.can_generate():
                return Head(predicts_tokens=_predicts_tokens(model, stock, inputs, sample, probe))
            return Head(scorer=_scorer(model, stock, inputs, sample, probe))
        except comparison.ModuleError:  # a head that cannot take a shard is exact on the whole sequence
            return Head()


def give_pooler_all_tokens(decoder: nn.Module) -> None:
    """BERT's base model has a head of its own, which reads the first token."""
    if isinstance(pooler := getattr(decoder, "pooler", None), nn.Module):
        pooler.register_forward_pre_hook(_all_tokens)


def _all_tokens(_: nn.Module, args: tuple) -> tuple | None:
    if len(args) != 1 or args[0].ndim != 3:  # a pooler that gets something else is judged as any other module
        return None
    if is_probing():
        return (torch.zeros_like(args[0][:, :1]),)
    step = current_step()
    return (step.layout.gather(args[0]),) if step is not None and step.is_sharded else None


def _taken(model: Any, **inputs: Any) -> dict[str, Any]:
    return {name: x for name, x in inputs.items() if name in arguments_of(model) or takes_any_keyword(model)}


def _predicts_tokens(
    model: Any, stock: Callable[..., Any], inputs: dict[str, Any], sample: Sample, probe: _HeadProbe
) -> bool:
    """Whether the forward passes its labels on unchanged, and adds nothing to the loss that depends on the shard."""
    labels, divisor = sample.ids.clone(), 7
    passed = _taken(model, labels=labels, num_items_in_batch=divisor)
    is_passed_on = []

    def loss_function(logits: Tensor, labels: Any = None, *_: Any, **kwargs: Any) -> Tensor:
        settings = {name: kwargs.get(name) for name in ("num_items_in_batch", "shift_labels", "ignore_index")}
        is_passed_on.append(labels is passed["labels"] and all(x is passed.get(name) for name, x in settings.items()))
        return logits.new_zeros((), dtype=torch.float32)

    own, model.loss_function = model.loss_function, loss_function
    try:
        trace = comparison.record(model, lambda: stock(**inputs, **passed))
        probe.held = sample.held
        differences = comparison.compare(model, lambda: stock(**inputs, **passed), trace, sample.cut, sample.tolerance)
    finally:
        model.loss_function = own
    is_alike = comparison.first_above(differences, sample.tolerance) is None and not trace[comparison.ROOT].is_random
    return is_alike and is_passed_on == [True, True]


def _scorer(
    model: Any, stock: Callable[..., Any], inputs: dict[str, Any], sample: Sample, probe: _HeadProbe
) -> str | None:
    name = next((name for name in _SCORERS if hasattr(model, name)), None)
    # We cannot make up a classifier's labels, and other code may use the hidden states only when it has some.
    if name is None or not getattr(inspect.unwrap(stock), "__module__", "").startswith("transformers."):
        return None
    if model.config.get_text_config().pad_token_id is None:  # a sequence classifier then takes one row only
        inputs = {key: x[:1] for key, x in inputs.items()}
    scores: list[Tensor] = []

    def whole_scores(_: Any, __: tuple, output: Tensor) -> Tensor:
        scores.append(output)
        return scores[0]

    def outputs() -> comparison.Tensors:
        return comparison.record(model, lambda: stock(**inputs))[comparison.ROOT].outputs

    for module in model.modules():
        module.training = False
    with ExitStack() as stack:
        stack.enter_context(model.get_submodule(name).register_forward_hook(whole_scores))
        expected = outputs()
        probe.held = sample.held
        got = outputs()
    if len(scores) != 2 or scores[0].ndim != 3 or scores[1].shape[1] != len(sample.held):
        return None
    is_alike = comparison.relative_difference(scores[0][:, sample.held], scores[1]) <= sample.tolerance
    is_all = all(place in got and torch.equal(x, got[place]) for place, x in expected.items() if "logits" in place)
    return name if is_alike and is_all else None
