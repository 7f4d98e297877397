"""One forward: what the ranks agree on before it, and what its layers need to know."""

from typing import Any

import torch
from torch import Tensor

from sp_attn import Layout
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.step_check import autocast_dtype
from sp_attn.integrations.transformers import cache, documents
from sp_attn.integrations.transformers import inputs as checks
from sp_attn.integrations.transformers.families import refuse_mixing_layers
from sp_attn.integrations.transformers.inputs import Inputs, setting
from sp_attn.integrations.transformers.state import State
from sp_attn.integrations.transformers.targets import targets_of

CACHE_NAMES = ("cache", "past_key_values")  # of the argument and of the output's field; releases have either or both


class Step:
    """Travels to the layers as a keyword argument, which checkpointing replays. FSDP would copy a dataclass."""

    layout: Layout
    cache: Any  # what the forward returns as its cache
    fills_cache: bool

    def __init__(self, model: Any, state: State, inputs: Inputs) -> None:
        """Collective."""
        self.state = state
        with state.check.forward() as fields:
            fields.update(self._read(model, inputs))
        state.last_layout = self.layout
        if self.fills_cache:
            self.cache = cache.open_for(self.cache, model.config.num_hidden_layers, state.group.group)

    def _read(self, model: Any, inputs: Inputs) -> dict[str, Any]:
        """Returns what must be alike on all ranks."""
        checks.refuse_inexact(model, inputs)
        self.tokens_name, tokens = checks.tokens_of(inputs)
        batch, length = tokens.shape[:2]
        layers = model.config.num_hidden_layers
        self.cache = next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
        self.past = 0 if self.cache is None else cache.length_of(self.cache, layers)
        mask = inputs.get("attention_mask")
        self.valid = checks.valid_tokens(mask, batch, self.past + length)
        if self.past:
            cache.check_past(self.cache, self.valid)
        valid = self.valid[:, self.past :]
        positions = checks.positions_of(inputs.get("position_ids"), batch, length, self.past)
        self.targets = targets_of(model, inputs, (batch, length))

        gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (tokens, *model.parameters()))
        checkpoints = gradients and model.training and model.base_model.gradient_checkpointing
        stock_caches = self.cache is not None or (bool(setting(model, inputs, "use_cache")) and not checkpoints)
        starts = documents.later_starts(
            positions.expand(batch, -1), None if mask is None else valid, jumps_count=not stock_caches
        )
        checks.check_stated_documents(inputs, starts)
        self.layout, self.is_sharded, self.cu_seqlens, self.joined_layout = documents.deal(starts, self.state.group)
        self._choose_cache(inputs, stock_caches, gradients, layers)

        if self.is_sharded and self.state.group.resolve().size > 1:
            refuse_mixing_layers(model, with_head=self.targets is not None)
        if self.is_sharded and self.tokens_name == "input_ids":
            checks.check_ids("input_ids", tokens, model.config.vocab_size)
        self.positions = self.layout.shard(positions).to(tokens.device)
        self.last_position = int(positions.max())
        self.key_mask = None if valid.all() else self.layout.shard(valid).to(tokens.device)
        self.logits_to_keep = inputs.get("logits_to_keep", 0)
        return {
            self.tokens_name: tokens,
            "attention_mask": valid,
            "position_ids": positions,
            "documents": self.cu_seqlens,
            "labels": self.targets and self.targets.ids,
            "num_items_in_batch": self.targets and float(self.targets.divisor),
            "cache": cache.summary(self.cache) if self.past else self.fills_cache,
            "gradients": gradients,
            "training mode": model.training,
            "gradient checkpointing": checkpoints,
            "autocast": autocast_dtype(tokens.device),
            "logits_to_keep": self.logits_to_keep,
            **{name: setting(model, inputs, name) for name in ("output_hidden_states", "output_router_logits")},
            "dtype": model.dtype,
            "weights (load the same ones, and train under DDP or FSDP)": checks.weights_sample(model),
        }

    def _choose_cache(self, inputs: Inputs, stock_caches: bool, gradients: bool, layers: int) -> None:
        """Configs ask for a cache by default, in training too, so only a cache that was passed in is binding."""
        if self.cache is not None and gradients:
            raise UnsupportedError("a sharded cache has no backward. Call the model under torch.no_grad(), or drop it.")
        if self.cache is not None and self.cu_seqlens:
            raise UnsupportedError(
                "position_ids restart, which marks packed documents, but a cache holds one document a row. Drop the "
                "cache, or give each document a row."
            )
        wanted = self.cache is not None or self.targets is None or bool(inputs.get("use_cache"))
        self.fills_cache = stock_caches and wanted and not gradients and not self.cu_seqlens
        if stock_caches and not self.fills_cache:
            self.cache = cache.unfilled(layers)

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        """The same bits on all ranks. Its backward sums too, which the average in DDP or FSDP undoes."""
        group = self.state.group
        return Layout.contiguous(group.resolve().size, group.group).gather(x.unsqueeze(0), dim=0).sum(0, dtype=x.dtype)
