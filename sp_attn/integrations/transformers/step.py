"""One forward: what the ranks agree on before it, and what its layers need to know."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sp_attn import Layout, ShardedKVCache, kv_cache
from sp_attn.cache_storage.reserved import Reserved
from sp_attn.errors import UnsupportedError
from sp_attn.integrations.graphs.refusals import refuse
from sp_attn.integrations.step_check import autocast_dtype
from sp_attn.integrations.token_mixing import refuse_token_mixing
from sp_attn.integrations.transformers import cache, documents
from sp_attn.integrations.transformers import inputs as checks
from sp_attn.integrations.transformers.acceptance import refuse_failure, refuse_mixing
from sp_attn.integrations.transformers.heads import Head
from sp_attn.integrations.transformers.inputs import (
    CACHE_NAMES,
    HEAD_ARGUMENTS,
    VISUAL_FEATURES,
    VISUAL_MASK,
    Inputs,
    setting,
)
from sp_attn.integrations.transformers.layer_mask import ReadyMasks
from sp_attn.integrations.transformers.patterns import Pattern
from sp_attn.integrations.transformers.probe import Findings
from sp_attn.integrations.transformers.state import State
from sp_attn.integrations.transformers.targets import targets_of
from sp_attn.plan.retention import MOST_STEP_TOKENS


class Step:
    """Travels to the layers in their mask, which checkpointing replays. FSDP would copy a dataclass."""

    layout: Layout
    cache: Any  # what the forward returns as its cache
    fills_cache: bool
    is_decoding: bool  # a few tokens continue a cache, and run whole on every rank
    generation: Any  # the generate() that has chosen the tokens itself, if any. The host then reads no tensor.

    def __init__(self, model: Any, decoder: Any, inputs: Inputs, findings: Findings, head: Head) -> None:
        """Collective. `model` is the decoder itself if that was called on its own."""
        self.state: State = decoder._sp_attn_state
        self._findings = findings
        self._tables: dict[Hashable, Any] = {}
        self._attention_calls = 0
        self.new_states: list[Tensor] = []  # of the recurrent layers so far, if the forward fills a cache
        self.ready_masks = ReadyMasks.of(inputs.get("attention_mask"))
        if self.ready_masks is not None:
            inputs = {**inputs, "attention_mask": self.ready_masks.padding}
        config = decoder.config.get_text_config()
        layers = max((config.num_hidden_layers - 1, *findings.cache_layers)) + 1
        with self.state.check.forward() as fields:
            refuse_failure(decoder, findings)
            fields.update(self._read(model, decoder, inputs, head, layers))
            self._refuse_what_one_rank_would(model, decoder, inputs, config)
        self.state.last_shard = self.state.last_layout = self.layout
        if inputs.get("labels") is not None and self.targets is None:  # the head gets all tokens
            self.state.last_layout = Layout.replicated(self.layout.seq_len, self.state.group.group)
        if self.fills_cache:
            self.cache = cache.open_for(self.cache, layers, self.state.group.group)
        if self.past:
            room = self.past + self.layout.seq_len + 1  # a capture takes one more step on the host, after the real one
            takes_steps = self.is_decoding and self.state.has_decode_kernels
            for index in set(findings.cache_layers):
                self.cache.layers[index].make_room(room, takes_steps and index not in findings.planned_layers)

    def _read(self, model: Any, decoder: Any, inputs: Inputs, head: Head, layers: int) -> dict[str, Any]:
        """Returns what must be alike on all ranks."""
        is_causal = self._findings.is_causal
        checks.refuse_inexact(decoder, inputs, is_causal)
        if self.ready_masks is not None and self.ready_masks.is_causal != is_causal:
            raise UnsupportedError("the model and its decoder disagree on whether attention is causal or bidirectional")
        self.tokens_name, tokens = checks.tokens_of(inputs)
        batch, length = tokens.shape[:2]
        self.cache = next((inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None), None)
        self.past = 0 if self.cache is None else cache.length_of(self.cache, layers)
        mask = inputs.get("attention_mask")
        self._choose_kind(inputs, length)
        valid = self._read_mask(mask, batch, length)
        positions = checks.positions_of(inputs.get("position_ids"), batch, length, self.past, tokens.device)
        self._per_token = {self.tokens_name: tokens, **checks.per_token_inputs(decoder, inputs, (batch, length))}
        self.targets = targets_of(model, inputs, (batch, length)) if head.predicts_tokens else None
        self.logits_to_keep = inputs.get("logits_to_keep", 0) if head.predicts_tokens else 0

        gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (tokens, *model.parameters()))
        self.checkpoints = gradients and decoder.training and decoder.is_gradient_checkpointing
        asks_for_cache = is_causal and bool(setting(decoder, inputs, "use_cache")) and not self.checkpoints
        stock_caches = self.cache is not None or asks_for_cache
        # A mask that is made before the decoder runs knows only of a cache that was passed in.
        mask_has_cache = stock_caches if self.ready_masks is None else self.cache is not None
        self.text_positions = checks.text_positions(positions).expand(batch, -1)
        self.starts = documents.later_starts(self.text_positions, valid, jumps_count=is_causal and not mask_has_cache)
        checks.check_stated_documents(inputs, self.starts)
        deal = documents.deal(self.starts, self.state.group, self.is_decoding, self._findings.fewest_tokens)
        self.layout, self.is_sharded, self.cu_seqlens, self.joined_layout = deal
        self.is_split = self.is_sharded and self.state.group.resolve().size > 1
        self._choose_cache(inputs, stock_caches, gradients, layers)

        if inputs.get("position_ids") is None and self._findings.numbering:
            positions = self._findings.numbering(inputs.get("input_ids"), self.valid.cpu(), self.past)
        self._whole_positions = positions
        self.positions = self.layout.shard(positions, -1).to(tokens.device)
        self.key_mask = None if valid is None or valid.all() else self.layout.shard(valid).to(tokens.device)
        labels = inputs.get("labels")
        if self.generation is not None:  # it compares the tokens when it ends
            values: dict[str, Any] = {"step of generate() on": list(tokens.shape)}
        else:
            values = {
                **self._per_token,
                "attention_mask": None if self.key_mask is None else valid,
                "position_ids": positions,
                "image spans": None if self.ready_masks is None else self.ready_masks.spans,
                "weights (load the same ones, and train under DDP or FSDP)": checks.weights_sample(model, decoder),
            }
        return {
            **values,
            "documents": self.cu_seqlens,
            "labels": self.targets.ids if self.targets else labels if isinstance(labels, Tensor) else None,
            "num_items_in_batch": self.targets and float(self.targets.divisor),
            "cache": cache.summary(self.cache) if self.past else self.fills_cache,
            "gradients": gradients,
            "training mode": model.training,
            "gradient checkpointing": self.checkpoints,
            "autocast": autocast_dtype(tokens.device),
            "logits_to_keep": self.logits_to_keep,
            **{name: setting(decoder, inputs, name) for name in ("output_hidden_states", "output_router_logits")},
            "head": tuple(head),
            "dtype": decoder.dtype,
            "cuda_graphs": self.state.graphs is not None,
        }

    def _choose_kind(self, inputs: Inputs, length: int) -> None:
        """Speculative decoding asks for the logits of all its few tokens, and a chunk of a prompt for one."""
        asked = inputs.get("logits_to_keep")
        is_speculation = isinstance(asked, int) and asked == length <= MOST_STEP_TOKENS
        self.is_decoding = self.past > 0 and inputs.get("labels") is None and (length == 1 or is_speculation)
        running = self.state.generation
        is_its_own = running is not None and self.is_decoding and length == 1 and self.past >= running.prompt_length
        self.generation = running if is_its_own else None

    def _read_mask(self, mask: Any, batch: int, length: int) -> Tensor | None:
        """Bool [batch, new tokens] on the CPU, or None if all are known to be real."""
        self.valid = checks.valid_tokens(mask, batch, self.past + length)
        new = self.valid[:, self.past :]
        differs = self.past > 0 and cache.mask_differs(self.cache, self.valid, mask is not None)
        if self.generation is not None and mask is not None:
            self.generation.note_mask(differs | ~new.all())
            return None
        if differs:
            raise UnsupportedError(cache.MASK_HAS_CHANGED)
        return None if mask is None else new.cpu()

    def _refuse_what_one_rank_would(self, model: Any, decoder: Any, inputs: Inputs, config: Any) -> None:
        """What would be wrong on a shard, or would fail only on the rank that holds a certain token."""
        self.refuse_mixing(decoder, self._findings)
        if not self.is_sharded:
            return
        if self.is_split and self.targets is not None and (head := model.get_output_embeddings()) is not None:
            refuse_token_mixing(head.named_modules(prefix="lm_head"))
        if self.tokens_name == "input_ids":
            checks.check_ids("input_ids", inputs["input_ids"], config.vocab_size)
        if "token_type_ids" in self._per_token:
            count = getattr(config, "type_vocab_size", config.vocab_size)
            checks.check_ids("token_type_ids", inputs["token_type_ids"], count)
        limit = self._findings.position_limit
        if limit is not None and self.last_position >= limit:
            raise ValueError(f"the model has learned {limit} positions, and this input needs {self.last_position + 1}")

    def refuse_mixing(self, decoder: Any, findings: Findings) -> None:
        """On a whole sequence, only a cache hides earlier tokens from a layer."""
        if self.is_split or self.past:
            refuse_mixing(decoder, findings, self.is_split)

    def local_inputs(self, inputs: Inputs) -> Inputs:
        """The decoder's arguments on this rank. It gets no cache, since attention takes that from the step."""
        local = {name: value for name, value in inputs.items() if name not in (*CACHE_NAMES, *HEAD_ARGUMENTS)}
        local.update({name: self.layout.shard(x) for name, x in self._per_token.items()})
        if features := inputs.get(VISUAL_FEATURES):
            local[VISUAL_FEATURES] = checks.shard_of_visual_features(features, inputs[VISUAL_MASK], self.layout)
        mask = self.key_mask
        if mask is None:  # without one, the stock code would look for documents in this rank's positions
            mask = self.positions.new_ones(local[self.tokens_name].shape[:2], dtype=torch.bool)
        local.update(attention_mask=mask, position_ids=self.positions, use_cache=False, return_dict=True)
        return local

    @cached_property
    def last_position(self) -> int:
        return int(self._whole_positions.max())

    @property
    def indices(self) -> Tensor:
        """Of this rank's tokens, counted from the first cached one."""
        return self.layout.positions() + self.past

    def table(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """`make(self, *arguments)`, computed for the first layer that asks."""
        key = make, arguments
        if key not in self._tables:
            self._tables[key] = make(self, *arguments)
        return self._tables[key]

    def next_cache(self, pattern: Pattern) -> ShardedKVCache | None:
        """That of this forward's next call of attention, which appends to it."""
        *earlier, index = self._findings.cache_layers[: self._attention_calls + 1]
        self._attention_calls += 1
        layer = self.cache.layers[index]
        if index in earlier:  # the call has the K/V of an earlier one, and writes them to the same place again
            if not self.past:
                return None
            kv_cache.take_back(layer.shards, self.layout.seq_len)
        running, window = self.state.generation, pattern.chunk or pattern.before
        if not self.past and window is not None and running is not None and running.frees_old_tokens:
            layer.keep_one_window(self.state.group.group, window)
        return layer.shards

    def next_state(self) -> Tensor:
        """The cached one of this forward's next call of a recurrent kernel or a convolution."""
        return self.cache.layers[0].states[len(self.new_states)]

    def restart(self, mask: Tensor) -> None:
        """Before the layers run once more, on a copy of the local inputs."""
        self._attention_calls = 0
        self.key_mask = None if self.key_mask is None else mask

    def reserved_buffers(self) -> list[Reserved]:
        held = (kv_cache.contents_of(layer.shards) for layer in self._layers_in_use())
        return [buffers for buffers in held if isinstance(buffers, Reserved)]

    def _layers_in_use(self) -> list[cache.ShardedLayer]:
        return [self.cache.layers[index] for index in dict.fromkeys(self._findings.cache_layers)]

    def _choose_cache(self, inputs: Inputs, stock_caches: bool, gradients: bool, layers: int) -> None:
        """Configs ask for a cache by default, in training too, so only a cache that was passed in is binding."""
        if self.cache is not None and not self._findings.is_causal:
            raise UnsupportedError("a model with bidirectional layers cannot continue from a cache; drop it")
        if self.cache is not None and gradients:
            raise UnsupportedError("a sharded cache has no backward. Call the model under torch.no_grad(), or drop it.")
        if self.cache is not None and self.cu_seqlens:
            raise UnsupportedError(
                "position_ids restart, which marks packed documents, but a cache holds one document a row. Drop the "
                "cache, or give each document a row."
            )
        if (window := self._findings.forgets_at) is not None and self.past >= window:
            raise UnsupportedError(
                f"from {window} tokens on, this model's stock cache drops keys that its mask still shows, and ours "
                "keeps them. Set config.sliding_window = None to attend to all, or pass use_cache=False."
            )
        wanted = self.cache is not None or inputs.get("labels") is None or bool(inputs.get("use_cache"))
        self.fills_cache = stock_caches and wanted and not gradients and not self.cu_seqlens
        if stock_caches and not self.fills_cache:
            self.cache = cache.unfilled(layers)
        if self.past:
            cache.check_states(self.cache, self.state.group.resolve())
        running = self.state.generation
        if self.fills_cache and self._findings.is_recurrent and running is not None and running.drafts:
            raise UnsupportedError(f"{cache.STATES_CANNOT_GO_BACK}. Generate without an assistant or prompt lookup.")
        if self.fills_cache and self.state.graphs is not None and self._findings.unreplayable:
            refuse(self._findings.unreplayable, "Use a model without such layers")

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        """The same bits on all ranks. Its backward sums too, which the average in DDP or FSDP undoes."""
        group = self.state.group
        return Layout.contiguous(group.resolve().size, group.group).gather(x.unsqueeze(0), dim=0).sum(0, dtype=x.dtype)
