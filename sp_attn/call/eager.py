"""An eager call: admit it, and call the operator, inside an autograd function if it needs gradients."""

from typing import Any

import torch
from torch import Tensor

from sp_attn.call import claims
from sp_attn.call.admission import Settings, number_for_backward, program_for
from sp_attn.call.operator import BACKWARD, FORWARD, LSE_HAS_NO_GRADIENT, EagerCall, Shapes, Tensors, call_eagerly
from sp_attn.call.request import Arguments
from sp_attn.comm import agreement
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.kernels.pairs import draw_seed
from sp_attn.mask import pattern_on


def attend(settings: Settings, call: Arguments) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, if asked for, the LSE."""
    group = settings.group.resolve()
    with agreement.one_at_a_time(group):
        program = program_for(settings, group, call)
        pattern = None if call.mask is None else pattern_on(call.mask, call.q.device)
        seed = draw_seed(call.q.device) if settings.options.dropout_p else None
        tensors = call.q, call.k, call.v, call.gate, call.key_mask, call.sinks, pattern, seed
        return_lse = bool(call.return_lse)
        if program.passes.backward is None:
            out, lse, _ = call_eagerly(FORWARD, EagerCall(program, group, None, None), *tensors, return_lse)
            return out, lse
        eager = EagerCall(program, group, number_for_backward(settings, group, call), settings.timeout)
        return _Attention.apply(eager, return_lse, *tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: EagerCall, return_lse: bool, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        tensors = Tensors(*arguments)
        out, lse, kept = call_eagerly(FORWARD, call, *tensors, return_lse)
        borrowed = [out if name == "out" else getattr(tensors, name) for name in call.program.borrowed]
        ctx.save_for_backward(tensors.sinks, tensors.pattern, tensors.seed, *borrowed, *kept)
        ctx.call = call
        ctx.shapes = Shapes.of(tensors, out)
        ctx.set_materialize_grads(False)  # so that a gradient of the LSE can be told from none
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        """Whatever stops one rank's backward is told to the others, before any of them starts a transfer."""
        _, group, number, timeout = ctx.call
        try:
            saved = ctx.saved_tensors  # raises if one was edited in place, and recomputes under checkpointing
            _refuse_other_derivatives(dlse)
        except Exception as error:
            if number is not None and not isinstance(error, RankMismatchError):  # which all ranks have already
                agreement.report_failure(group, error, timeout)
            raise
        with agreement.one_at_a_time(group):
            if number is not None:
                agreement.agree(group, claims.backward_claim(number), None, timeout)
            gradients = call_eagerly(BACKWARD, ctx.call, *ctx.shapes.backward_arguments(dout, *saved))
        return None, None, *ctx.shapes.by_tensor(gradients)


def _refuse_other_derivatives(dlse: Tensor | None) -> None:
    if dlse is not None:
        raise UnsupportedError(LSE_HAS_NO_GRADIENT)
    if torch.is_grad_enabled():
        raise UnsupportedError("attention has no second derivative; drop create_graph=True")
