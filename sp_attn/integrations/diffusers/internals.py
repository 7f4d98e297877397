"""Every use of a private name of diffusers (0.43), cache-dit (1.5) and PyTorch."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import nn

from sp_attn.integrations.diffusers.families import Cut, Join
from sp_attn.support.devices import is_capturing

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_FLEX_BACKENDS = ("flex", "_native_flex")


def unwrapped(module: Any) -> Any:
    for name in _WRAPPED:
        if name in getattr(module, "_modules", ()):
            return unwrapped(getattr(module, name))
    return module


def plain_name(name: str) -> str:
    """A module's name as a checkpoint has it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def plan_owner(model: nn.Module) -> type | None:
    """The class whose plan the model follows; None if the plan was set on the model itself."""
    return None if "_cp_plan" in vars(model) else next((c for c in type(model).__mro__ if "_cp_plan" in vars(c)), None)


def read_plan(model: nn.Module | type) -> tuple[list[Cut], list[Join]]:
    cuts, joins = [], []
    for path, entry in (getattr(model, "_cp_plan", None) or {}).items():
        if not isinstance(entry, dict):
            outputs = entry if isinstance(entry, list | tuple) else [entry]
            joins += [Join(path, index, output.gather_dim) for index, output in enumerate(outputs) if output]
            continue
        for name, inputs in entry.items():
            elements: Any = enumerate(inputs) if isinstance(inputs, list | tuple) else [(None, inputs)]
            cuts += [Cut(path, name, item.split_dim, item.expected_dims, element) for element, item in elements]
    return cuts, joins


def checkpoint_of(model: Any) -> str | None:
    """The folder or model id that it was loaded from, without any subfolder."""
    source = model.config.get("_name_or_path")
    return str(source) if source else None


def has_own_parallelism(model: nn.Module) -> bool:
    return getattr(model, "_parallel_config", None) is not None


def hooks_of(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those of diffusers' own, each after the name of its file in `diffusers.hooks`."""
    registry = vars(module).get("_diffusers_hook")
    for hook in registry.hooks.values() if registry else ():
        package, _, source = type(hook).__module__.rpartition(".")
        if package == "diffusers.hooks":
            yield source, hook


def hook_bypassed(hook: Any) -> AbstractContextManager[Any]:
    return mock.patch.multiple(
        hook.fn_ref,
        pre_forward=lambda module, *args, **kwargs: (args, kwargs),
        forward=hook.fn_ref.original_forward or hook.fn_ref.forward,
        post_forward=lambda module, output: output,
    )


def cache_context_of(hook: Any) -> str | None:
    context = getattr(getattr(hook, "state_manager", None), "_context", None)
    return context and context.name


def cache_dit_manager(model: nn.Module) -> Any:
    """What takes cache-dit's decisions, if it is enabled."""
    return vars(model).get("_context_manager") if vars(model).get("_is_cached") else None


def cache_dit_bypassed(model: nn.Module) -> AbstractContextManager[Any]:
    return mock.patch.object(model, "forward", model._original_forward)


def call_methods(model: nn.Module) -> list[str]:
    """The methods that `model(...)` may go to, which run its hooks and its forward."""
    return [name for name in ("_call_impl", "_compiled_call_impl") if getattr(model, name) is not None]


def tensor_without_storage(kind: Any, shape: list[int], dtype: torch.dtype, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def is_inside_autograd_function() -> bool:
    """A custom function's forward runs with forward-mode gradients off too, which `no_grad` leaves on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def can_choose_backend(processor: Any) -> bool:
    """A model that asks for FlexAttention gives it masks that no other backend takes."""
    return hasattr(processor, "_attention_backend") and processor._attention_backend not in _FLEX_BACKENDS


def use_pytorchs_attention(processor: Any) -> None:
    from diffusers.models.attention_dispatch import AttentionBackendName

    processor._attention_backend, processor._parallel_config = AttentionBackendName.NATIVE, None


def uses_another_backend(processor: Any) -> bool:
    return can_choose_backend(processor) and processor._attention_backend not in (None, "native")


def default_processor(module: nn.Module) -> type | None:
    return getattr(module, "_default_processor_cls", None)


def can_route(processor: Any) -> bool:
    return hasattr(processor, "_attention_backend") and hasattr(processor, "_parallel_config")


def route(processor: Any, attend: Callable[..., Any]) -> None:
    """Make the processor's `dispatch_attention_fn` call `attend`, wherever it passes its parallel config."""
    processor._attention_backend, processor._parallel_config = _backend_name(), attend


def is_routed(processor: Any, attend: Callable[..., Any]) -> bool:
    name = getattr(processor, "_attention_backend", None)
    return name is _backend_name() and getattr(processor, "_parallel_config", None) is attend


def attend_locally(*arguments: Any) -> Any:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    return dispatch_attention_fn(*arguments)


def _dispatch(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """diffusers passes only the arguments that are named here."""
    if return_lse:
        raise ValueError("a parallelized model's attention does not return the LSE; use a processor that needs none")
    attend = attend_locally if _parallel_config is None else _parallel_config
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@cache
def _backend_name() -> Any:
    """Backends are named by a closed enum, so ours is an instance that is not among its members."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    name: Any = str.__new__(AttentionBackendName, "sp_attn")
    vars(name).update(_name_="SP_ATTN", _value_="sp_attn", __deepcopy__=lambda memo: name)
    vars(name).update(__reduce_ex__=lambda protocol: (_backend_name, ()))  # which registers it in a new process
    _AttentionBackendRegistry.register(name)(_dispatch)
    return name


def positional_names(module: nn.Module) -> tuple[str, ...]:
    """Read from the class, since diffusers' hooks and accelerate's replace the instance's `forward`."""
    parameters = list(inspect.signature(type(unwrapped(module)).forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def capturable_text_lengths() -> AbstractContextManager[Any]:
    """QwenImage copies a number to the GPU, which a capture forbids, to find lengths that it then discards."""
    from diffusers.models.transformers import transformer_qwenimage as qwen

    stock = qwen.compute_text_seq_len_from_mask

    def lengths(text: torch.Tensor, mask: torch.Tensor | None) -> Any:
        return (text.shape[1], None, mask.bool()) if mask is not None and is_capturing(text) else stock(text, mask)

    return mock.patch.object(qwen, "compute_text_seq_len_from_mask", lengths)
