"""Modules that are known to combine or count tokens outside attention. On a shard they would be silently wrong."""

from collections.abc import Callable, Iterable

from torch import nn

from sp_attn.errors import UnsupportedError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_RUNNING_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_ALWAYS_MIXING = (
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.GroupNorm),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d),
    *(nn.LPPool1d, nn.LPPool2d, nn.LPPool3d),
)


def refuse_token_mixing(named_modules: Iterable[tuple[str, nn.Module]], within: tuple[str, ...] = ("",)) -> None:
    """Only modules whose names start with one of `within` get a shard of the tokens, and are judged."""
    for name, module in named_modules:
        fault = _fault_of(module)
        if fault and f"{name}.".startswith(within):
            raise UnsupportedError(
                f"{name} ({type(module).__name__}) {fault}, but it would see only this rank's tokens. Remove it, or "
                "run the model on one rank."
            )


def _fault_of(module: nn.Module) -> str | None:
    if _is_mixing_layer(module):
        return "mixes tokens"
    source = type(module).__module__
    if not source.startswith("peft.") or getattr(module, "disable_adapters", False):
        return None
    if source.startswith("peft.tuners.lily."):
        return "is a Lily adapter, which averages its router over the sequence"
    if _is_activated_lora(module):
        return "is an activated LoRA (alora_invocation_tokens), which counts tokens back from the sequence's end"
    return None


def _is_mixing_layer(module: nn.Module) -> bool:
    if isinstance(module, _CONVOLUTIONS):
        return any(size > 1 for size in (*module.kernel_size, *module.stride))
    if isinstance(module, _RUNNING_NORMS):  # with stored statistics, they take each token alone
        return module.training or not module.track_running_stats
    return isinstance(module, _ALWAYS_MIXING)


def _is_activated_lora(module: nn.Module) -> bool:
    """For each forward, PEFT hands a layer every row's point of activation, or None, in a hook."""
    return any(any(getattr(hook, "keywords", {}).get("alora_offsets") or ()) for hook in forward_hooks(module))


def adapted_rows(model: nn.Module) -> int | None:
    """The batch size that the model must get, during a forward in which PEFT names an adapter for each row."""
    hooks = (hook for module in model.modules() for hook in forward_hooks(module))
    names = (getattr(hook, "keywords", {}).get("adapter_names") for hook in hooks)
    return next(map(len, filter(None, names)), None)


def forward_hooks(module: nn.Module) -> tuple[Callable, ...]:
    return tuple(hook for table in hook_tables(module) for hook in table.values())


def hook_tables(module: nn.Module) -> tuple[dict[int, Callable], dict[int, Callable]]:
    return module._forward_pre_hooks, module._forward_hooks  # there is no public way to list them
