"""`verify`: a parallelized model against its stock self, on the caller's inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.errors import UnsupportedError
from sp_attn.integrations import comparison
from sp_attn.integrations.step_check import autocast_dtype
from sp_attn.integrations.transformers.current import Trial, running
from sp_attn.integrations.transformers.inputs import CACHE_NAMES, device_of
from sp_attn.integrations.transformers.parts import arguments_of
from sp_attn.integrations.transformers.probe import cut_tokens
from sp_attn.integrations.transformers.state import IMPLEMENTATION, state_of


def verify(model: nn.Module, **inputs: Any) -> float:
    """Run a parallelized model split and unsplit, and return the largest relative difference between its outputs.

    Collective. If a module differs by more than rounding, every rank raises `UnsupportedError` naming the first.
    """
    owner: Any = next(filter(state_of, model.modules()), None)
    if owner is None:
        raise ValueError("verify takes a parallelized model; call parallelize(model) first")
    if any(inputs.get(name) is not None for name in CACHE_NAMES):
        raise ValueError("verify runs the model several times, which would grow a cache; pass the whole sequence")
    state = owner._sp_attn_state
    decoder = state.decoder_in(owner)
    if "use_cache" in arguments_of(owner):
        inputs = {"use_cache": False, **inputs}  # with a cache, the stock model would not look for packed documents
    device = device_of(inputs, decoder)
    tolerance = max(map(comparison.tolerance_for, (decoder.dtype, autocast_dtype(device) or decoder.dtype)))

    def run() -> Any:
        return model(**inputs)

    with comparison.untouched(model):
        for module in model.modules():
            module.training = False
        got = comparison.tensors_in(run())
        cut = _cut_for(state.last_shard, inputs)
        with state.check.step(always=True):  # a rank may run out of memory alone
            trace = _unsplit(model, decoder, run)
        differences = comparison.compare(model, run, trace, cut, tolerance, _measure)

    whole = trace[comparison.ROOT].outputs
    pairs = [(cut(whole[place], x), x) for place, x in got.items() if place in whole]
    end_to_end = comparison.Site("", 1)
    differences[end_to_end] = max(_measure(expected, x) for expected, x in pairs if expected is not None)
    differences = comparison.largest_over_ranks(differences, state.group, device)
    largest = differences.pop(end_to_end)
    if site := comparison.first_above(differences, tolerance):
        raise UnsupportedError(
            f"{comparison.described(model, site.name)} gives another result split than unsplit: they differ by "
            f"{differences[site]:.2g} of its size, and rounding explains {tolerance:.2g}. It mixes tokens or counts "
            "them on these inputs, or an option of parallelize approximates."
        )
    return largest


def _unsplit(model: nn.Module, decoder: Any, run: Callable[[], Any]) -> comparison.Trace:
    with running(Trial()), _stock_attention(decoder):
        return comparison.record(model, run)


@contextmanager
def _stock_attention(decoder: Any) -> Iterator[None]:
    """`sdpa` stores no scores and rounds least, but it ignores a softcap."""
    config = decoder.config.get_text_config()
    takes_sdpa = decoder._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
    config._attn_implementation = "sdpa" if takes_sdpa else "eager"
    try:
        yield
    finally:
        config._attn_implementation = IMPLEMENTATION


def _measure(expected: Tensor, got: Tensor) -> float:
    """Integers are choices of experts, of which rounding changes a few in any long input."""
    return comparison.relative_difference(expected, got) if got.is_floating_point() or got.is_complex() else 0.0


def _cut_for(layout: Any, inputs: dict[str, Any]) -> comparison.Cut:
    """Results at padding mean nothing, so the split run's own stand."""
    tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    (rows, length), held = tokens.shape[:2], layout.positions()
    mask = inputs.get("attention_mask")
    valid = torch.ones(rows, length, dtype=torch.bool) if mask is None else mask.cpu().bool()
    # Where the real tokens are in [batch, tokens, ...], [batch * tokens, ...] and [batch, heads, tokens, ...].
    places = [place for real in (valid[:, held], valid) for place in (real, real.flatten(), real.unsqueeze(1))]

    def cut(whole: Tensor, part: Tensor) -> Tensor | None:
        expected = cut_tokens(whole, part, rows, length, held)
        if expected is None or mask is None:
            return expected
        for real in places:
            leading = part.shape[: real.ndim]
            if real.shape == leading or (real.ndim == 3 and real.shape[::2] == leading[::2]):
                return expected.where(real.to(part.device).view(*real.shape, *[1] * (part.ndim - real.ndim)), part)
        return expected

    return cut
