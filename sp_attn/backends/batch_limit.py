"""Batches that are longer than a CUDA grid's second and third dimensions, on which some kernels put them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sp_attn.backends.base import Kernel, KernelFactory, KernelParams
from sp_attn.plan.geometry.blocks import Block

_LARGEST_BATCH = 65_535


def for_any_batch(factory: KernelFactory, blocks: tuple[Block, ...], params: KernelParams) -> Kernel:
    """`factory`'s kernel, or if the batch is too long for it, one that takes the batch in two halves."""
    if params.batch <= _LARGEST_BATCH:
        return factory(blocks, params)
    return _InHalves(factory, blocks, params)


class _InHalves(Kernel):
    def __init__(self, factory: KernelFactory, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.middle = params.batch // 2
        self.first = for_any_batch(factory, blocks, params._replace(batch=self.middle))
        self.second = for_any_batch(factory, blocks, params._replace(batch=params.batch - self.middle))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._run(self.first.forward, self.second.forward, q, k, v, key_mask)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._run(self.first.backward, self.second.backward, dout, q, k, v, out, lse, key_mask)

    def _run(self, first: Callable, second: Callable, *tensors: Tensor | None) -> Any:
        of_first = first(*(None if x is None else x[: self.middle] for x in tensors))
        of_second = second(*(None if x is None else x[self.middle :] for x in tensors))
        return tuple(torch.cat(halves) for halves in zip(of_first, of_second, strict=True))
