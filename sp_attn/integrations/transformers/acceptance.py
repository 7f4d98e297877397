"""When a model is probed, and what is refused. A probe's result holds until the model's modules change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sp_attn.errors import UnsupportedError
from sp_attn.integrations.token_mixing import refuse_token_mixing
from sp_attn.integrations.transformers import hooks, parts, positions
from sp_attn.integrations.transformers.heads import Head, probe_head
from sp_attn.integrations.transformers.probe import Findings, probe_decoder
from sp_attn.integrations.transformers.state import IMPLEMENTATION, State


def require_language_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"parallelize takes a Transformers model; got {name}. Call it before wrapping the model in "
            "DistributedDataParallel, torch.compile or an adapter."
        )
    if model.config.is_encoder_decoder:
        raise UnsupportedError(
            f"{name} is an encoder-decoder model, whose cross-attention we do not shard. Parallelize its encoder, or "
            "call SPAttention in layers of your own."
        )


def findings_for(decoder: Any, stock: Callable[..., Any], device: torch.device) -> Findings:
    state: State = decoder._sp_attn_state

    def probe() -> Findings:
        positions.install(decoder)
        return probe_decoder(decoder, stock, device, state.decoder_prefix)

    return _remembered(decoder, parts.modules_inside(decoder), probe)


def head_of(model: Any, stock: Callable[..., Any], decoder: Any, device: torch.device) -> Head:
    return _remembered(model, parts.modules_outside(model, decoder), lambda: probe_head(model, stock, decoder, device))


def refuse_failure(decoder: Any, findings: Findings) -> None:
    if (implementation := decoder.config.get_text_config()._attn_implementation) != IMPLEMENTATION:  # not public
        raise UnsupportedError(
            f"the attention implementation was changed to {implementation!r} after parallelize, so layers would see "
            f"only this rank's tokens. Call model.set_attn_implementation({IMPLEMENTATION!r}); parallelize takes "
            "backend=."
        )
    if findings.failure:
        raise UnsupportedError(f"{findings.failure} Call SPAttention in layers of your own.")


def refuse_mixing(decoder: Any, findings: Findings, is_split: bool) -> None:
    """Some layers are known to mix tokens only on certain inputs or in training, which the probe would miss."""
    prefix = decoder._sp_attn_state.decoder_prefix
    for name in findings.children if is_split else ():
        refuse_token_mixing(parts.unhandled_modules(decoder.get_submodule(name), prefix + name))
    if findings.mixing:
        raise UnsupportedError(
            f"{findings.mixing}, but it would see only this rank's tokens. Remove it, or call SPAttention in layers "
            "of your own."
        )


@contextmanager
def probing_again_if_hooks_act(state: State, modules: Iterable[nn.Module], again: Callable[[], None]) -> Iterator[None]:
    """Around a real forward. The probe has not run the hooks that seemed only to look on."""
    onlookers = [hook for hook in hooks.hooks_of(modules) if _looks_on(hook, state)]
    with hooks.watched(onlookers, state.acting_hooks):
        yield
    if not all(_looks_on(hook, state) for hook in onlookers):
        again()


def _looks_on(hook: hooks.Hook, state: State) -> bool:
    return hook.is_users and hook.name not in state.acting_hooks


def _remembered(owner: Any, modules: Iterable[nn.Module], probe: Callable[[], Any]) -> Any:
    state: State = owner._sp_attn_state
    key = _fingerprint(owner, list(modules))
    if key in state.probed:
        return state.probed[key]
    every_hook = hooks.hooks_of(parts.modules_inside(owner))
    with hooks.silenced([hook for hook in every_hook if _looks_on(hook, state) or hook.activates_lora]):
        state.probed[key] = probe()
    return state.probed[key]


def _fingerprint(owner: Any, modules: list[nn.Module]) -> int:
    """Of the modules with their modes and forwards, and of the hooks that the probe runs."""
    structure = tuple(
        (id(module), type(module), hooks.code_of(vars(module).get("forward") or type(module).forward), module.training)
        for module in (owner, *modules)
    )
    names = tuple(hook.name for hook in hooks.hooks_of(modules) if not _looks_on(hook, owner._sp_attn_state))
    return hash((structure, names, owner.config.get_text_config()._attn_implementation))
