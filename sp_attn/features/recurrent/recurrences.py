"""The recurrences that we split, each around its library's kernels.

Each keeps a state [batch, heads, key dim, value dim], and is linear in it. So a piece can be scanned before its first
state is known, and what that state adds to the outputs and to the last state is a product that can be taken later.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Kernel = Callable[..., Any]


class OpenScan(NamedTuple):
    """A scan whose first state is still open."""

    summary: Tensor  # [batch, heads, key dim, the last state from a first one of zero | the transition]
    finish: Callable[[Tensor], Tensor]  # from the first state to the outputs


class Recurrence(ABC):
    """Its `tensors` are queries, keys, values and then gates, each [batch, tokens, heads, ...].

    Queries and keys may have fewer heads than the others, each of which then serves consecutive ones.
    """

    @abstractmethod
    def run(
        self, tensors: Sequence[Tensor], heads: slice, state: Tensor | None, keeps_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and if it is kept the last state. The tensors hold only these `heads` of the layer's."""

    @abstractmethod
    def run_open(self, tensors: Sequence[Tensor]) -> OpenScan: ...

    @abstractmethod
    def transition_width(self, key_dim: int) -> int: ...

    @abstractmethod
    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        """What is left of a piece's first state at its end."""

    def weights(self) -> list[Tensor]:
        """Those that it holds for each head."""
        return []


def state_dtype(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


@dataclass(frozen=True)
class DeltaRule(Recurrence):
    """The gated delta rule, and KDA, whose decay has a key dim. The gates are the log of the decay, and beta.

    The kernels are called as those of flash-linear-attention are.
    """

    chunk_kernel: Kernel
    token_kernel: Kernel
    normalizes: bool  # queries and keys, inside the kernel

    def run(
        self, tensors: Sequence[Tensor], heads: slice, state: Tensor | None, keeps_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        decodes = state is not None and tensors[0].shape[1] == 1
        return self._call(self.token_kernel if decodes else self.chunk_kernel, tensors, state, keeps_state)

    def run_open(self, tensors: Sequence[Tensor]) -> OpenScan:
        """A state's columns never mix. So extra ones that start as the identity and get no values trace any state."""
        q, k, v, *gates = tensors
        key_dim, (batch, _, heads, value_dim) = k.shape[3], v.shape
        identity = torch.eye(key_dim, dtype=state_dtype(v), device=v.device)
        first = functional.pad(identity, (value_dim, 0)).repeat(batch, heads, 1, 1)
        wide, summary = self._call(self.chunk_kernel, (q, k, functional.pad(v, (0, key_dim)), *gates), first, True)
        out, carried_queries = wide.split([value_dim, key_dim], 3)
        return OpenScan(summary, lambda state: out + torch.einsum("bthk,bhkv->bthv", carried_queries, state.to(out)))

    def transition_width(self, key_dim: int) -> int:
        return key_dim

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition @ state

    def _call(self, kernel: Kernel, tensors: Sequence[Tensor], state: Tensor | None, keeps_state: bool) -> Any:
        q, k, v, g, beta = tensors
        states = {"initial_state": state, "output_final_state": keeps_state}
        return kernel(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=self.normalizes, **states)


@dataclass(frozen=True)
class Mamba2(Recurrence):
    """Its queries, keys, values and gate are C, B, x and dt. The names and the kernels' calls are mamba-ssm's.

    The kernels' states have the value dim before the key dim.
    """

    chunk_kernel: Kernel
    token_kernel: Kernel
    A: Tensor  # [heads], as are the next two
    D: Tensor
    dt_bias: Tensor
    dt_softplus: bool
    dt_limit: tuple[float, float]
    chunk_size: int

    def run(
        self, tensors: Sequence[Tensor], heads: slice, state: Tensor | None, keeps_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        C, B, x, dt = tensors
        if state is not None and x.shape[1] == 1:
            return self._decode(tensors, heads, state)
        result = self.chunk_kernel(
            *(x, dt, self.A[heads], B, C),
            chunk_size=self.chunk_size,
            D=self.D[heads],
            dt_bias=self.dt_bias[heads],
            dt_softplus=self.dt_softplus,
            dt_limit=self.dt_limit,
            initial_states=None if state is None else state.mT.contiguous(),
            return_final_states=keeps_state,
        )
        return (result[0], result[1].mT) if keeps_state else (result, None)

    def run_open(self, tensors: Sequence[Tensor]) -> OpenScan:
        """A first state only fades, by one factor for each head and token."""
        C, _, x, dt = tensors
        out, last = self.run(tensors, slice(None), None, True)
        assert last is not None
        steps = dt.to(state_dtype(x)) + self.dt_bias
        steps = (functional.softplus(steps) if self.dt_softplus else steps).clamp(*self.dt_limit)
        left = (steps * self.A).cumsum(1).exp()  # [batch, tokens, heads]
        transition = left[:, -1, :, None, None].expand(*last.shape[:3], 1)

        def finish(state: Tensor) -> Tensor:
            by_group = state.to(C).unflatten(1, (C.shape[2], -1))
            read = torch.einsum("btgk,bghkv->btghv", C, by_group).flatten(2, 3)
            return torch.addcmul(out, left.unsqueeze(3).to(out), read)

        return OpenScan(torch.cat([last, transition], 3), finish)

    def transition_width(self, key_dim: int) -> int:
        return 1

    def carry(self, transition: Tensor, state: Tensor) -> Tensor:
        return transition * state

    def weights(self) -> list[Tensor]:
        return [self.A, self.D, self.dt_bias]

    def _decode(self, tensors: Sequence[Tensor], heads: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        C, B, x, dt = (each[:, 0] for each in tensors)
        updated = state.mT.clone(memory_format=torch.contiguous_format)  # the kernel works in place
        A = self.A[heads, None, None].expand(updated.shape[1:])
        D, dt_bias = (weight[heads, None].expand(x.shape[1:]) for weight in (self.D, self.dt_bias))
        dt = dt.unsqueeze(2).expand_as(x)
        out = self.token_kernel(updated, x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=self.dt_softplus)
        return out.unsqueeze(1), updated.mT
