"""Log-probabilities through the model's head, a chunk of tokens at a time, forward and backward."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sp_attn.integrations.transformers.deferred_logits import (
    Deferred,
    Operands,
    Product,
    deferred_linear,
    evaluate,
    is_deferred,
)
from sp_attn.support.dtypes import accumulation_dtype

# Logits in a chunk. A GPU needs some hundred tokens at once for its matrix product to outweigh reading the weights.
CPU_CHUNK_LOGITS = 2**21
ACCELERATOR_CHUNK_LOGITS = 2**26


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    return max((CPU_CHUNK_LOGITS if device.type == "cpu" else ACCELERATOR_CHUNK_LOGITS) // vocabulary, 1)


def needs_chunks(tokens: int, vocabulary: int, device: torch.device) -> bool:
    """Two chunks would save too little to pay for the copy of the head's weights."""
    return tokens > 2 * chunk_tokens(vocabulary, device)


@contextmanager
def deferring(head: nn.Module) -> Iterator[None]:
    """Inside, the head's products with the vocabulary, its own and its adapters', are deferred.

    The head is still called once, so FSDP's collectives do not depend on the number of chunks.
    """
    linears = [module for module in head.modules() if isinstance(module, nn.Linear)]
    vocabulary = max((linear.out_features for linear in linears), default=0)
    linears = [linear for linear in linears if linear.out_features == vocabulary and _has_stock_forward(linear)]
    for linear in linears:
        vars(linear)["forward"] = partial(_forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def _has_stock_forward(linear: nn.Linear) -> bool:
    return type(linear).forward is nn.Linear.forward and "forward" not in vars(linear)


@torch.compiler.disable
def _forward(linear: nn.Linear, hidden: Tensor) -> Tensor:
    is_plain = type(linear.weight) in (nn.Parameter, Tensor) and type(hidden) is Tensor  # not quantized or split
    linear_function = deferred_linear if is_plain else nn.functional.linear
    return linear_function(hidden, linear.weight, linear.bias)


@torch.compiler.disable
def log_probs(logits: Tensor, ids: Tensor, ignored: int = -100) -> Tensor:
    """Fp32 [batch, tokens]: the log-probability of each id, and 0 where it is `ignored`."""
    flat_ids = ids.to(logits.device).flatten()
    if not is_deferred(logits):
        return _picked(logits.flatten(0, 1), flat_ids, ignored).view(ids.shape)
    tensors = [x for operands in logits.operands.values() for x in operands]
    return _InChunks.apply(logits, flat_ids, ignored, *tensors).view(ids.shape)


def _picked(logits: Tensor, ids: Tensor, ignored: int) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), ids, ignore_index=ignored, reduction="none")


class _InChunks(torch.autograd.Function):
    """The gradient goes straight to the operands, unless a program reads or changes it on its way there.

    The hooks on `logits` run either way. FSDP prepares its backward by them.
    """

    @staticmethod
    def forward(ctx: Any, logits: Deferred, ids: Tensor, ignored: int, *tensors: Tensor | None) -> Tensor:
        counted = (ids != ignored).nonzero().flatten()
        ctx.chunks = counted.split(chunk_tokens(logits.shape[-1], logits.device))
        ctx.formula = logits.formula
        ctx.products = list(logits.operands)
        ctx.ignored = ignored
        ctx.has_gradient_of_formula = logits.has_gradient_of_formula()
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        ctx.save_for_backward(ids, *tensors)
        result = torch.zeros(len(ids), dtype=torch.float32, device=ids.device)
        for rows in ctx.chunks:
            values = {product: operands.multiply(rows) for product, operands in logits.operands.items()}
            result[rows] = _picked(evaluate(logits.formula, values), ids[rows], ignored)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, *tensors = ctx.saved_tensors  # hidden, weight and bias of each product in turn
        operands = {product: Operands(*tensors[3 * i : 3 * i + 3]) for i, product in enumerate(ctx.products)}
        if not ctx.has_gradient_of_formula or any(product.is_watched for product in ctx.products):
            return _gradient_of_logits(ctx, gradient, ids, operands), None, None, *(None for _ in tensors)
        needed = ctx.needs_input_grad[3:]
        sums = [_Gradients(each, *needed[3 * i : 3 * i + 3]) for i, each in enumerate(operands.values())]
        for rows in ctx.chunks:
            values = [each.operands.multiply(rows).requires_grad_() for each in sums]
            with torch.enable_grad():
                by_product = dict(zip(ctx.products, values, strict=True))
                picked = _picked(evaluate(ctx.formula, by_product), ids[rows], ctx.ignored)
            for each, slope in zip(sums, torch.autograd.grad(picked, values, gradient[rows]), strict=True):
                each.add(rows, slope)
        return None, None, None, *(x for each in sums for x in (each.hidden, each.weight, each.bias))


def _gradient_of_logits(ctx: Any, gradient: Tensor, ids: Tensor, operands: dict[Product, Operands]) -> Tensor:
    warnings.warn(
        "the loss holds all logits of this rank's tokens in the backward, since their gradient is read or changed. "
        "That is exact; chunked_loss=False accepts it.",
        stacklevel=1,
    )
    slopes = gradient.new_zeros(len(ids), ctx.shape[-1], dtype=ctx.dtype)
    for rows in ctx.chunks:
        logits = evaluate(ctx.formula, {product: each.multiply(rows) for product, each in operands.items()})
        with torch.enable_grad():
            picked = _picked(logits.requires_grad_(), ids[rows], ctx.ignored)
        (slopes[rows],) = torch.autograd.grad(picked, logits, gradient[rows])
    return slopes.view(ctx.shape)


class _Gradients:
    """Of one product's operands. The sums over chunks are in fp32, and autograd rounds them once."""

    def __init__(self, operands: Operands, for_hidden: bool, for_weight: bool, for_bias: bool) -> None:
        self.operands = operands
        weight = operands.weight
        dtype = accumulation_dtype(weight.dtype)
        self.hidden = torch.zeros_like(operands.hidden) if for_hidden else None
        self.weight = torch.zeros_like(weight, dtype=dtype) if for_weight else None
        self.bias = weight.new_zeros(len(weight), dtype=dtype) if for_bias else None

    def add(self, rows: Tensor, slope: Tensor) -> None:
        """`slope` is [rows, vocabulary]."""
        with torch.autocast(slope.device.type, enabled=False):
            if self.hidden is not None:
                self.hidden[rows] = slope @ self.operands.weight
            if self.weight is not None:
                self.weight += slope.T @ self.operands.hidden[rows]
            if self.bias is not None:
                self.bias += slope.sum(0, dtype=self.bias.dtype)
