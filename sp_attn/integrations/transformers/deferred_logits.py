"""Logits that are computed only when, and as far as, they are needed.

The head's matrix product returns a `Deferred` tensor, which holds its operands. What a model does next to each logit
alone (a scale, a softcap, adding an adapter's product) is noted, and can be replayed on a few tokens at a time. Any
other operation computes the whole tensor, so it behaves as a plain one. All use of PyTorch's private parts for tensor
subclasses is here.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from sp_attn.integrations.step_check import autocast_dtype

aten = torch.ops.aten
_ELEMENTWISE = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.tanh.default, aten.sigmoid.default),
    *(aten._to_copy.default, aten.to.dtype, aten.clone.default),
}
# Wrappers such as DDP pass a model's outputs through these.
_ALIASES = {aten.detach.default, aten.alias.default}
_GRADIENT_READERS = {Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward}
# Their hooks and autograd functions only mark where the backward has got to.
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.")


class Operands(NamedTuple):
    hidden: Tensor  # [batch * tokens, width]
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None

    def multiply(self, rows: Tensor | slice) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):  # they were cast when the product was deferred
            return torch.nn.functional.linear(self.hidden[rows], self.weight, self.bias)


class Product:
    """Stands for one matrix product in a formula. It holds no tensor, so a formula may outlive a backward."""

    is_watched = False  # whether someone has asked for the gradient of a tensor that is made of it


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


def products_in(formula: Formula) -> Iterator[Product]:
    """Each as often as it is used."""
    if isinstance(formula, Product):
        yield formula
    else:
        for arg in formula.args:
            yield from products_in(arg) if isinstance(arg, Formula) else ()


def deferred_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weights are copied, since FSDP frees them, and an optimizer changes them, before the logits are read."""
    dtype = autocast_dtype(hidden.device)
    weight = weight.to(dtype, copy=True)
    bias = None if bias is None else bias.to(dtype, copy=True)
    rows = hidden.to(dtype).flatten(0, -2)
    return _DeferredLinear.apply(rows, weight, bias, (*hidden.shape[:-1], len(weight)))


class _DeferredLinear(torch.autograd.Function):
    """Its backward serves callers who differentiate the logits themselves. The chunked loss goes around it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        product = Product()
        return Deferred(
            _Contents(product, {product: Operands(hidden, weight, bias)}, hidden.device), shape, hidden.dtype
        )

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


@dataclass
class _Contents:
    """What a storage is to a plain tensor: aliases share it, so each sees what is written to another."""

    formula: Formula
    operands: dict[Product, Operands]  # empty once the tensor has been computed, as it may then be changed in place
    device: torch.device
    computed: Tensor | None = None


class Deferred(Tensor):
    """[batch, tokens, vocabulary]. It acts below autograd, so gradients and hooks work as on any tensor."""

    contents: _Contents

    def __new__(cls, contents: _Contents, shape: Any, dtype: torch.dtype) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=contents.device)
        self.contents = contents
        return self

    @property
    def formula(self) -> Formula:
        return self.contents.formula

    @property
    def operands(self) -> dict[Product, Operands]:
        return self.contents.operands

    def whole(self) -> Tensor:
        contents = self.contents
        if contents.computed is None:
            with torch.no_grad():
                values = {product: operands.multiply(slice(None)) for product, operands in self.operands.items()}
                contents.computed = evaluate(self.formula, values).view(self.shape)
            contents.operands = {}
        return contents.computed

    def has_gradient_of_formula(self) -> bool:
        """False after a `detach`, a step under `no_grad` or a custom function, none of which a formula shows."""
        trained = {
            product
            for product, operands in self.operands.items()
            if any(x is not None and x.requires_grad for x in operands)
        }
        uses = sum(product in trained for product in products_in(self.formula))
        return _paths_to_products(self.grad_fn, self.output_nr) == uses

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _GRADIENT_READERS and not (function is Tensor.register_hook and _is_of_wrapper(args[1])):
            for x in tree_leaves((args, kwargs)):
                for product in products_in(x.formula) if isinstance(x, Deferred) else ():
                    product.is_watched = True
        return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})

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


def _is_of_wrapper(code: Any) -> bool:
    return str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_WRAPPERS)


def _paths_to_products(node: Any, output: int) -> float:
    """In autograd's graph. Infinite if one leads through a backward that we do not know."""
    if node is None:
        return 0
    if isinstance(node, BackwardCFunction):
        function = getattr(node, "_forward_cls", None)
        if _is_of_wrapper(function) and output < len(node.next_functions):  # it returns its inputs, in their order
            return _paths_to_products(*node.next_functions[output])
        return 1 if function is _DeferredLinear else math.inf
    return sum(_paths_to_products(*edge) for edge in node.next_functions)


def _still_deferred(function: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
    """The operator's result, if it treats each logit alone and none of its arguments has been computed."""
    first = args[0] if args else None
    tensors: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    if not is_deferred(first) or not all(is_deferred(x) and x.shape == first.shape for x in tensors):
        return None
    if function in _ALIASES or (function is aten.view.default and tuple(args[1]) == first.shape):
        return Deferred(first.contents, first.shape, first.dtype)
    if function not in _ELEMENTWISE or kwargs.get("device") not in (None, first.device):
        return None
    empty_args = tree_map_only(Deferred, lambda x: torch.empty(0, dtype=x.dtype, device=x.device), args)
    dtype = function(*empty_args, **kwargs).dtype
    formula = Elementwise(function, tuple(arg.formula if is_deferred(arg) else arg for arg in args), kwargs)
    operands = {product: operands for x in tensors for product, operands in x.operands.items()}
    return Deferred(_Contents(formula, operands, first.device), first.shape, dtype)
