"""A call that is being traced: the operator with the call's description, and the rule by which it is differentiated."""

from typing import Any

import torch
from torch import Tensor

from sp_attn.call import traced
from sp_attn.call.operator import BACKWARD, FORWARD, LIBRARY, TRACED, Shapes, Tensors
from sp_attn.call.request import Arguments
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.pairs import draw_seed
from sp_attn.support import tracing


def attend_in_graph(recipe: str, call: Arguments, has_dropout: bool) -> tuple[Tensor, Tensor | None]:
    description = traced.describe(recipe, call)
    pattern = None if call.mask is None or call.mask._pattern is None else call.mask._pattern.to(call.q.device)
    seed = draw_seed(call.q.device) if has_dropout else None
    tensors = call.q, call.k, call.v, call.gate, call.key_mask, call.sinks, pattern, seed
    out, lse, _ = FORWARD(*tensors, bool(call.return_lse), TRACED, *description)
    return out, lse


def _forward_under_autograd(*arguments: Any) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Only traced calls come here. An eager one knows from its program whether it has a backward."""
    tensors = Tensors(*arguments[: len(Tensors._fields)])
    return_lse, _, *rest = arguments[len(tensors) :]
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        with tracing.below_autograd():
            return FORWARD(*arguments)
    description = traced.Description(*rest)
    if not description.gradients:
        raise UnsupportedError(
            "this graph's attention was traced without gradients; trace or export it with inputs that require them, "
            "or run it under torch.no_grad()"
        )
    out, lse, *kept = _Attention.apply(description, return_lse, *tensors)
    return out, lse, kept


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: traced.Description, return_lse: bool, *arguments: Any) -> tuple:
        tensors = Tensors(*arguments)
        with tracing.below_autograd():
            out, lse, kept = FORWARD(*tensors, return_lse, TRACED, *description)
        ctx.save_for_backward(tensors.sinks, tensors.pattern, tensors.seed, *kept)
        ctx.recipe = description.recipe
        ctx.shapes = Shapes.of(tensors, out)
        ctx.set_materialize_grads(False)  # an LSE that is detached or unused then costs no look at its gradient
        return out, lse, *kept  # the compiler must see all that the operator returns

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        gradients = BACKWARD(*ctx.shapes.backward_arguments(dout, *ctx.saved_tensors), TRACED, ctx.recipe, dlse)
        return None, None, *ctx.shapes.by_tensor(gradients)


LIBRARY.impl("forward", _forward_under_autograd, "Autograd")
LIBRARY.impl("backward", torch.library.fallthrough_kernel, "Autograd")
