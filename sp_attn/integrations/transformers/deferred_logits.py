"""Logits that are computed only when, and as far as, they are needed.

The head's matrix product returns a `Deferred` tensor, which holds its operands. What a model does next to each logit
alone (a scale, a softcap, adding an adapter's product) is noted, and can be replayed on a few tokens at a time. Any
other operation computes the whole tensor, so it behaves as a plain one. All use of PyTorch's private parts for tensor
subclasses is here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_ELEMENTWISE = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.tanh.default, aten.sigmoid.default),
    *(aten._to_copy.default, aten.to.dtype),
}
# Wrappers such as DDP pass a model's outputs through these.
_COPIES = {aten.detach.default, aten.alias.default, aten.clone.default}


class Operands(NamedTuple):
    hidden: Tensor  # [batch * tokens, width]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None

    def multiply(self, rows: Tensor | slice) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):  # they were cast when the product was deferred
            return torch.nn.functional.linear(self.hidden[rows], self.weight, self.bias)


class Product:
    """Stands for one matrix product in a formula. It holds no tensor, so a formula may outlive a backward."""


@dataclass(frozen=True, eq=False)
class Elementwise:
    function: Callable[..., Tensor]
    args: tuple[Any, ...]  # formulas and numbers
    kwargs: Mapping[str, Any]


Formula = Product | Elementwise


def evaluate(formula: Formula, values: Mapping[Product, Tensor]) -> Tensor:
    """`values` has each product's result, for all tokens or for some."""
    if isinstance(formula, Product):
        return values[formula]
    args = [evaluate(arg, values) if isinstance(arg, Formula) else arg for arg in formula.args]
    return formula.function(*args, **formula.kwargs)


def deferred_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weights are copied, since FSDP frees them, and an optimizer changes them, before the logits are read."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    weight = weight.to(dtype, copy=True)
    bias = None if bias is None else bias.to(dtype, copy=True)
    rows = hidden.to(dtype).flatten(0, -2)
    return _DeferredLinear.apply(rows, weight, bias, (*hidden.shape[:-1], len(weight)))


class _DeferredLinear(torch.autograd.Function):
    """Its backward serves callers who differentiate the logits themselves. The chunked loss sends it no gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        product = Product()
        return Deferred(product, {product: Operands(hidden, weight, bias)}, shape, hidden.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        gradient = gradient.flatten(0, -2)
        for_hidden, for_weight, for_bias, _ = ctx.needs_input_grad
        return (
            gradient @ weight if for_hidden else None,
            gradient.T @ hidden if for_weight else None,
            gradient.sum(0) if for_bias else None,
            None,
        )


class Deferred(Tensor):
    """[batch, tokens, vocabulary]. It acts below autograd, so gradients and hooks work as on any tensor."""

    formula: Formula
    operands: dict[Product, Operands]  # empty once the tensor has been computed, as it may then be changed in place
    _computed: Tensor

    def __new__(cls, formula: Formula, operands: dict[Product, Operands], shape: Any, dtype: torch.dtype) -> "Deferred":
        device = next(iter(operands.values())).hidden.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.formula = formula
        self.operands = operands
        return self

    def whole(self) -> Tensor:
        if self.operands:
            with torch.no_grad():
                values = {product: operands.multiply(slice(None)) for product, operands in self.operands.items()}
                self._computed = evaluate(self.formula, values).view(self.shape)
            self.operands = {}
        return self._computed

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (deferred := _still_deferred(function, args, kwargs)) is not None:
            return deferred
        plain_args, plain_kwargs = tree_map_only(Deferred, Deferred.whole, (args, kwargs))
        return function(*plain_args, **plain_kwargs)

    # These read a tensor's memory without an operator.

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def data_ptr(self) -> int:
        return self.whole().data_ptr()

    def untyped_storage(self) -> Any:
        return self.whole().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def _plain(self) -> Tensor:
        return self.whole().detach().requires_grad_(self.requires_grad)


def is_deferred(x: Any) -> TypeGuard[Deferred]:
    return isinstance(x, Deferred) and bool(x.operands)


def _still_deferred(function: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
    """The operator's result, if it treats each logit alone and none of its arguments has been computed."""
    first = args[0] if args else None
    tensors: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    if not is_deferred(first) or not all(is_deferred(x) and x.shape == first.shape for x in tensors):
        return None
    if function in _COPIES or (function is aten.view.default and tuple(args[1]) == first.shape):
        return Deferred(first.formula, first.operands, first.shape, first.dtype)
    if function not in _ELEMENTWISE or kwargs.get("device") not in (None, first.device):
        return None
    empty_args = tree_map_only(Deferred, lambda x: torch.empty(0, dtype=x.dtype, device=x.device), args)
    dtype = function(*empty_args, **kwargs).dtype
    formula = Elementwise(function, tuple(arg.formula if is_deferred(arg) else arg for arg in args), kwargs)
    operands = {product: operands for x in tensors for product, operands in x.operands.items()}
    return Deferred(formula, operands, first.shape, dtype)
