"""Recurrent layers and short convolutions. A layer runs its own code, and only its calls of kernels come to us."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sp_attn.errors import UnsupportedError
from sp_attn.features.recurrent import DeltaRule, Mamba2, Recurrence, SplitSequence, convolve, scan
from sp_attn.integrations.transformers.current import current, current_step, is_probing, mark_handled
from sp_attn.integrations.transformers.diversion import diverted
from sp_attn.layout import placement_in

Kernel = Callable[..., Any]

_CONVOLUTION = "causal_conv1d_fn"
# By the name that a model's file gives a kernel: our method that stands in for it, and the kernel for one token.
_KERNELS = {
    _CONVOLUTION: ("convolution", None),
    "torch_chunk_gated_delta_rule": ("delta_rule", "torch_recurrent_gated_delta_rule"),
    "chunk_kimi_delta_attention": ("delta_rule", "recurrent_kimi_delta_attention"),
    "mamba2_chunk_scan": ("mamba2", "mamba2_selective_state_update"),
    "mamba2_split_conv1d_scan_combined": ("fused_mamba2", None),
}


def install(decoder: nn.Module) -> None:
    """A recurrent layer is known by the convolution in it, which all of them have."""
    for module in decoder.modules():
        if any(isinstance(child, nn.Conv1d) for child in module.children()) and _source_of(module):
            mark_handled(module)
            module.forward = partial(_forward, module, module.forward)


def _source_of(module: nn.Module) -> ModuleType | None:
    """The file with the layer's kernels. For a subclass it is that of a base class."""
    files = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
    return next((file for file in files if callable(getattr(file, _CONVOLUTION, None))), None)


@torch.compiler.disable
def _forward(module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    step = current_step()
    if step is None and not is_probing():
        return stock(*args, **kwargs)
    source = _source_of(module)
    assert source is not None
    with diverted(source, _KERNELS.keys() & vars(source).keys(), _LayerCall(source, step, kwargs).run_kernel):
        outputs = stock(*args, **kwargs)
    return outputs if step is not None else current().tracer.removed(outputs, module)


class _LayerCall:
    """One forward of one layer. Without a step it belongs to the probe, and takes each token alone."""

    def __init__(self, source: ModuleType, step: Any, keywords: dict[str, Any]) -> None:
        self._source = source
        self._step = step
        # A layer hands its own keywords on to its kernels. Those that mark documents were checked against the step's.
        self._handed_on = {*keywords, "cu_seqlens", "seq_idx"}

    def run_kernel(self, name: str, stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        method, for_one_token = _KERNELS[name]
        kernels = (stock,) if for_one_token is None else (stock, getattr(self._source, for_one_token))
        return getattr(self, method)(*kernels, *args, **kwargs)

    def convolution(
        self,
        kernel: Kernel,
        x: Tensor,  # [batch, channels, tokens]
        /,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **others: Any,
    ) -> Tensor:
        self._refuse_unknown(others)
        if self._step is None:
            return current().tracer.added(x)
        spacing = {} if dilation == 1 else {"dilation": dilation}  # not every release has the argument

        def on_tokens(tokens: Tensor) -> Tensor:
            return kernel(tokens.mT, weight, bias, activation=activation, **spacing).mT

        reach = (weight.shape[-1] - 1) * dilation
        out, last = convolve(on_tokens, self._joined(x.mT), reach, self._sequence(), self._recall())
        self._remember(last)
        return out.reshape(x.mT.shape).mT

    def delta_rule(
        self,
        chunk_kernel: Kernel,
        token_kernel: Kernel,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        /,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **others: Any,
    ) -> tuple[Tensor, None]:
        self._refuse_unknown(others)
        return self._scan(DeltaRule(chunk_kernel, token_kernel, use_qk_l2norm_in_kernel), (q, k, v, g, beta)), None

    def mamba2(
        self,
        chunk_kernel: Kernel,
        token_kernel: Kernel,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        /,
        chunk_size: int,
        D: Tensor,
        dt_bias: Tensor,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        **others: Any,
    ) -> Tensor:
        self._refuse_unknown(others)
        recurrence = Mamba2(chunk_kernel, token_kernel, A, D, dt_bias, dt_softplus, dt_limit, chunk_size)
        return self._scan(recurrence, (C, B, x, dt))

    def fused_mamba2(self, *_: Any, **__: Any) -> None:
        """It has no place for a halo. Given None, the layer calls the convolution and the scan one by one."""

    def _scan(self, recurrence: Recurrence, tensors: Sequence[Tensor]) -> Tensor:
        if self._step is None:
            return _of_each_token_alone(tensors)
        joined = [self._joined(x) for x in tensors]
        out, last = scan(recurrence, joined, self._sequence(), self._recall(), self._step.fills_cache)
        self._remember(last)
        return out.reshape(tensors[2].shape)

    def _refuse_unknown(self, keywords: dict[str, Any]) -> None:
        given = (name for name, value in keywords.items() if value is not None and value is not False)
        if unknown := sorted(set(given) - self._handed_on):
            raise UnsupportedError(f"this layer passes {', '.join(unknown)} to its kernel, which we cannot split")

    def _joined(self, x: Tensor) -> Tensor:
        return x if self._step.joined_layout is None else x.flatten(0, 1).unsqueeze(0)

    def _sequence(self) -> SplitSequence:
        return self._step.table(_split_sequence)

    def _recall(self) -> Tensor | None:
        return self._step.next_state() if self._step.past else None

    def _remember(self, state: Tensor | None) -> None:
        if self._step.fills_cache:
            self._step.new_states.append(state)


def _split_sequence(step: Any) -> SplitSequence:
    group = step.state.group.resolve()
    placement = placement_in(step.joined_layout or step.layout, group, "layout")
    return SplitSequence(placement, group, step.positions.device, step.cu_seqlens)


def _of_each_token_alone(tensors: Sequence[Tensor]) -> Tensor:
    """In the shape of the values. It depends on all of a token's inputs, which are [batch, tokens, ...]."""
    values = tensors[2]
    inputs = torch.cat([x.flatten(2).float() for x in tensors], dim=2)
    weights = torch.arange(inputs.shape[2] * values.shape[3], device=values.device).square().cos()
    gains = (inputs @ weights.view(-1, values.shape[3]) * inputs.shape[2] ** -0.5).asinh()
    return (values * (1 + gains.unsqueeze(2) / 2)).to(values.dtype)
