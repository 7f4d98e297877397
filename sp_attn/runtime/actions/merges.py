"""Steps that weigh results by their LSEs."""

import torch

from sp_attn.kernels.fastest import make_merger
from sp_attn.kernels.merge import Partial, finite, merge_weights
from sp_attn.plan.schedule.steps import AddSinks, MakeFinite, Merge, MergeRanks, SinksBackward
from sp_attn.runtime.actions.memory import cut
from sp_attn.runtime.bind import bind
from sp_attn.runtime.context import Action, Context, Run


@bind.register
def _merge(step: Merge, context: Context) -> Action:
    merger = make_merger(context.setup.params.device, context.setup.dtype_of(step.total_lse))
    total_out = cut(step.total_out, (1, step.rows))
    total_lse = cut(step.total_lse, (2, step.rows))
    into = cut(step.into, (1, step.rows))
    parts = list(zip(step.part_outs, step.part_lses, strict=True))

    def merge(run: Run) -> None:
        total = Partial(total_out(run), total_lse(run))
        merger([total, *[Partial(run[out], run[lse]) for out, lse in parts]], into(run))

    return merge


@bind.register
def _merge_ranks(step: MergeRanks, context: Context) -> Action:
    batch, rows, heads, dim = step.out.shape
    dtype = context.setup.dtype_of(step.out)

    def merge_ranks(run: Run) -> None:
        parts = run[step.message].view(step.ranks, rows, batch, heads * (dim + 1))
        outs, lses = parts.split((heads * dim, heads), 3)
        if step.sinks:  # one more key, whose value is zero
            lses = torch.cat([lses, run[step.sinks].to(lses.dtype).expand(1, rows, batch, heads)])
        weights, lse = merge_weights(lses)
        merged = (outs.unflatten(3, (heads, dim)) * weights[: step.ranks].unsqueeze(4)).sum(0)
        run[step.out] = merged.transpose(0, 1).to(dtype)
        run[step.lse] = lse.permute(1, 2, 0)

    return merge_ranks


@bind.register
def _add_sinks(step: AddSinks, context: Context) -> Action:
    sinks = cut(step.sinks, (0, step.heads))

    def add_sinks(run: Run) -> None:
        lse = run[step.lse]
        total = torch.logaddexp(lse, sinks(run).to(lse.dtype).unsqueeze(1))
        run[step.out].mul_((lse - finite(total)).exp().transpose(1, 2).unsqueeze(3))
        lse.copy_(total)

    return add_sinks


@bind.register
def _sinks_backward(step: SinksBackward, context: Context) -> Action:
    sinks = cut(step.sinks, (0, step.heads))
    dsinks = cut(step.dsinks, (0, step.heads))

    def sinks_backward(run: Run) -> None:
        """A sink's weight in a row is taken from that row's output."""
        lse = run[step.lse]
        taken = (run[step.dout].to(lse.dtype) * run[step.out]).sum(3).transpose(1, 2)  # [batch, heads, rows]
        weights = (sinks(run).to(lse.dtype).unsqueeze(1) - lse).exp()
        dsinks(run).sub_((weights * taken).sum((0, 2)))

    return sinks_backward


@bind.register
def _make_finite(step: MakeFinite, context: Context) -> Action:
    def make_finite(run: Run) -> None:
        run[step.target] = finite(run[step.source])

    return make_finite
