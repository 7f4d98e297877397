"""Telling a model where this rank's tokens stand in the whole sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.integrations.transformers.current import current, is_probing
from sp_attn.integrations.transformers.parts import arguments_of

# (whole input_ids or None, bool [batch, cached and new tokens], cached tokens) -> [batch, new tokens], on the CPU
Numbering = Callable[[Tensor | None, Tensor, int], Tensor]


def own_numbering(decoder: nn.Module) -> Numbering | None:
    """How the model numbers its tokens when it gets no position_ids, if not 0, 1, 2 and so on."""
    for module in decoder.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):  # RoBERTa
            return _after_the_padding_id(module.padding_idx)  # type: ignore[arg-type]
        if isinstance(module, nn.Embedding) and "attention_mask" in arguments_of(module):  # OPT
            return lambda _, valid, past: (valid.cumsum(1) * valid - 1)[:, past:]
    return None


def _after_the_padding_id(padding_id: int) -> Numbering:
    def numbering(ids: Tensor | None, valid: Tensor, past: int) -> Tensor:
        if ids is None:
            return torch.arange(valid.shape[1] - past, device="cpu").unsqueeze(0) + padding_id + 1
        counted = ids.cpu() != padding_id
        return (counted.cumsum(1) + past) * counted + padding_id

    return numbering


def table_length(decoder: nn.Module) -> int | None:
    """How many positions a model that looks them up can take."""
    for name, module in decoder.named_modules():
        if isinstance(module, nn.Embedding) and name.endswith(("wpe", "position_embeddings", "embed_positions")):
            return module.num_embeddings - getattr(module, "offset", 0)
    return None


def install(decoder: nn.Module) -> None:
    """Hook the modules that would go by this rank's tokens alone. Those that have their hooks keep them."""
    counts_for_itself = "position_ids" not in arguments_of(decoder)  # BART
    for module in decoder.modules():
        if "_sp_attn_positions" in vars(module) or "position_ids" not in arguments_of(module):
            continue
        if _follows_the_length(module):
            module.register_forward_pre_hook(_show_last_position, with_kwargs=True)
            module.register_forward_hook(_drop_last_position)
        elif counts_for_itself and isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(_pass_indices, with_kwargs=True)
        else:
            continue
        vars(module)["_sp_attn_positions"] = True


def _follows_the_length(module: nn.Module) -> bool:
    """Dynamic and long RoPE take their frequencies from the largest position."""
    if not any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
        return False
    kinds = getattr(module, "rope_type", None)
    is_table = next(module.parameters(), None) is None  # and not an attention layer that has its own frequencies
    return is_table and set(kinds.values() if isinstance(kinds, dict) else [kinds]) != {"default"}


def _is_split() -> bool:
    return current().indices is not None if is_probing() else hasattr(current(), "layout")


def _has_some_tokens_only() -> bool:
    return _is_split() and (is_probing() or current().is_sharded)


def _show_last_position(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if not _has_some_tokens_only():
        return None
    kwargs = {**dict(zip(arguments_of(module), args, strict=False)), **kwargs}
    kwargs["position_ids"] = nn.functional.pad(kwargs["position_ids"], (0, 1), value=current().last_position)
    return tuple(kwargs.pop(name) for name in list(arguments_of(module))[: len(args)]), kwargs


def _drop_last_position(_: nn.Module, __: tuple, tables: Any) -> Any:
    if not _has_some_tokens_only():
        return None
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(table[..., :-1, :] for table in tables)


def _pass_indices(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    counted = kwargs.get("position_ids")
    if counted is None or not _is_split():
        return None
    indices = current().indices.to(counted.device)
    return args, {**kwargs, "position_ids": indices.expand_as(counted)}
