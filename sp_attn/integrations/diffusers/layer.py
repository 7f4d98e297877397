"""One attention module's calls, sent through `SPAttention`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sp_attn import Layout, UnsupportedError
from sp_attn.integrations.diffusers import internals, masks
from sp_attn.integrations.diffusers.families import LATENTS, TEXT, Family, Way
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.tracking.attention import split_attention
from sp_attn.integrations.diffusers.tracking.tensor import Split
from sp_attn.integrations.diffusers.wrapping import uncompiled


class Layer:
    def __init__(self, name: str, module: Any, family: Family, current: CurrentStep) -> None:
        processor = module.processor
        self.remedy = _remedy(module, family)
        if not internals.can_route(processor):
            raise UnsupportedError(
                f"{name} has the processor {type(processor).__name__}, which does not use diffusers' "
                f"dispatch_attention_fn, so it would attend to one rank's tokens only. {self.remedy}"
            )
        self.name, self.module = name, module
        self.skips = False
        self.ran = False  # since the model's forward began
        self._current = current
        self._knows_order, self._mask_is_whole = family.order is not None, family.mask_holder is not None
        self._has_ip_adapter = any(kind.__name__ == "FluxIPAdapterAttnProcessor" for kind in type(processor).__mro__)
        self._is_sparse = False
        self._gate_owner: Any = None
        self._gate: Tensor | None = None

    def attach(self) -> None:
        processor = copy.copy(self.module.processor)  # one object may serve other layers, or other models
        internals.route(processor, self)
        self.module.set_processor(processor)

    def attach_gate(self, owner: nn.Module | None) -> RemovableHandle:
        """For video sparse attention. `owner` holds the gate's projection; without one the gate is 0."""
        self._is_sparse, self._gate_owner = True, owner
        return self.module.register_forward_pre_hook(self._project_gate, with_kwargs=True)

    def _project_gate(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._gate_owner is not None:
            self._gate = self._gate_owner.to_gate_compress(args[0] if args else kwargs["hidden_states"])

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout: float,
        causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> Tensor:
        step = self._current.get()
        if step.way is Way.WHOLE:
            return internals.attend_locally(q, k, v, mask, dropout, causal, scale, enable_gqa)
        if step.way is Way.TRACKED:
            if (dropout or causal) and (self.skips or self._is_sparse):
                raise UnsupportedError(
                    f"{self.name} asks for attention dropout or a causal mask, which skip_softmax and sparse do not "
                    "support in a diffusion model; turn it off, or drop them"
                )
            return self._attend_tracked(q, k, v, mask, dropout, causal, scale, enable_gqa)
        layout = step.streams.sequence
        if self._knows_order and layout is None:
            raise UnsupportedError(
                f"the model's _cp_plan did not split all tokens that {self.name} attends to, so each rank's copy of "
                "them would count. Use the plan that diffusers gives this model."
            )
        if self._has_ip_adapter and self._knows_order:
            lengths = step.streams.local_lengths
            if not lengths[TEXT]:
                raise UnsupportedError("an IP-Adapter needs one text token or more in a parallelized model")
            if q.shape[1] == lengths[LATENTS]:  # the adapter's own call, whose keys every rank has
                return internals.attend_locally(q, k, v, mask, dropout, causal, scale, enable_gqa)
        if dropout or causal:
            raise UnsupportedError(
                f"{self.name} asks for attention dropout or a causal mask, which a parallelized diffusion model does "
                "not support; turn it off, or call SPAttention from the model's own code"
            )
        self.ran = True

        arguments: dict[str, Any] = {}
        if mask is not None:
            mask = masks.key_mask(mask, len(q))
            arguments["key_mask"] = layout.shard(mask, -1) if layout and self._mask_is_whole else mask
        return self._attend(q, k, v, layout, scale, causal, **arguments)

    @uncompiled
    def _attend_tracked(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        self.ran = True
        if mask is not None:
            mask = masks.key_mask(mask, len(q))[:, :, None]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return split_attention(self._current.get().ranks, self._attend, q, k, v, mask, *options).transpose(1, 2)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, scale: Any, causal: bool, **arguments: Any
    ) -> Tensor:
        step = self._current.get()
        if self._is_sparse and not step.is_check:
            gate, self._gate = self._gate, None
            gate = gate.local if isinstance(gate, Split) else gate
            arguments["gate"] = torch.zeros_like(q) if gate is None else gate.view(q.shape).to(q.dtype)
        if self.skips and step.skipping is not None:
            if scale is not None:
                raise UnsupportedError(f"{self.name} sets a softmax scale of its own; run it without skip_softmax")
            return step.skipping(q, k, v, layout, timestep=step.timestep, **arguments)
        return step.attend(q, k, v, layout, scale, causal, **arguments)


def _remedy(module: Any, family: Family) -> str:
    default = internals.default_processor(module)
    if family.order is not None and default is not None and type(module.processor) is not default:
        return f"Use the model's own processor, {default.__name__}."
    return "Set the model's _cp_plan to None, and parallelize splits it in a way that suits any processor."
