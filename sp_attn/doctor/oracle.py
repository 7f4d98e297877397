"""A case's inputs and its right answers, computed on the CPU by code that no backend shares."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from sp_attn.doctor.cases import Case

SKIP_THRESHOLD = 0.1
# The scores of four equal runs of keys. Any tile shape must drop the runs that lie below ln(SKIP_THRESHOLD).
_SKIP_LEVELS = (0.0, -3.0, -1.6, -3.0)
# Keys beyond the blocks that every row also sees, as under a ring, so the whole LSE is not the blocks' own.
_OTHER_KEYS = 19
_OVERFLOWING_FACTOR = 32  # times a dtype's lowest number and the scale


class Problem:
    """q, k, v and dout are [batch, tokens, heads, dim]. k and v end with the other keys."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.rows, self.keys = case.blocks[-1].q_stop, case.blocks[-1].k_stop
        self.scale = 1.25 / math.sqrt(case.head_dim)  # not the default, so that a dropped scale shows
        self._generator = torch.Generator().manual_seed(0)
        q = self._random(self.rows, case.heads, case.head_dim)
        k = self._random(self.keys + _OTHER_KEYS, case.kv_heads, case.head_dim)
        v = self._random(self.keys + _OTHER_KEYS, case.kv_heads, case.value_dim)
        dout = self._random(self.rows, case.heads, case.value_dim)

        self.key_mask = self._key_mask()
        self.visible = self._blocks_as_mask()  # [batch or 1, heads or 1, rows, keys]
        if self.key_mask is not None:
            self.visible = self.visible & self.key_mask.unsqueeze(2)
        if case.skip:
            levels = torch.tensor(_SKIP_LEVELS).repeat_interleave(self.keys // len(_SKIP_LEVELS))
            q *= 0.05
            q[..., 0], k[:, : self.keys, :, 0] = 1 / self.scale, levels.unsqueeze(1)
            self.visible = self.visible & (levels > math.log(SKIP_THRESHOLD))
        if case.score_level:
            size = math.sqrt(abs(case.score_level) / self.scale)
            q[..., -1], k[..., -1] = size, math.copysign(size, case.score_level)
        if case.vanishing_keys or case.poison:  # the channel that the trial spoils; it gives its sign to the scores
            q[..., 0], k[..., 0] = _OVERFLOWING_FACTOR, 0
        self.vanishing = self._vanishing()
        if self.vanishing is not None:
            self.visible = self.visible & ~self.vanishing[:, None, None]
        self.q, self.k, self.v, self.dout = (x.to(case.dtype) for x in (q, k, v, dout))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(self.case.batch, *shape, generator=self._generator, device="cpu")

    def _key_mask(self) -> Tensor | None:
        if self.case.key_mask is None:
            return None
        mask = self._random(self.case.heads if self.case.key_mask == "per head" else 1, self.keys) > -0.3
        mask[0, :, :5] = mask[0, :, -9:] = False  # padding at both ends
        mask[1, 0] = False
        return mask

    def _vanishing(self) -> Tensor | None:
        """Bool [batch, keys]: all keys of the first batch row, the early ones of the next, and then the late ones."""
        if self.case.vanishing_keys is None:
            return None
        early = torch.arange(self.keys, device="cpu") < self.keys // 2
        return torch.stack((torch.ones_like(early), early, ~early))

    def _blocks_as_mask(self) -> Tensor:
        mask = torch.zeros(1, 1, self.rows, self.keys, dtype=torch.bool, device="cpu")
        for q_start, q_stop, k_start, k_stop, left, right in self.case.blocks:
            # Counted from the block's end, rows and keys meet on the bottom-right diagonal.
            ahead = torch.arange(k_start - k_stop, 0) - torch.arange(q_start - q_stop, 0).unsqueeze(1)
            inside = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
            mask[..., q_start:q_stop, k_start:k_stop] = inside
        return mask


class Answer(NamedTuple):
    """`error` is the norm of what PyTorch's SDPA gets wrong on the same inputs in the case's dtype."""

    exact: Tensor
    error: float


def forward(problem: Problem) -> tuple[Answer, Tensor]:
    """The blocks' own output and LSE."""
    inputs = problem.q, problem.k[:, : problem.keys], problem.v[:, : problem.keys]
    q, k, v = (x.double() for x in inputs)
    out, lse = _attend(_scores(problem, q, k), v, problem.visible, problem.case.softcap)
    uncapped, _ = _attend(_scores(problem, q, k), v, problem.visible, 0.0)  # SDPA has no softcap
    return Answer(out, _distance(_sdpa(problem, *inputs, problem.visible), uncapped)), lse


def backward(problem: Problem) -> tuple[Tensor, Tensor, list[Answer]]:
    """The whole attention's output and LSE, and the blocks' share of its dq, dk and dv."""
    keys, visible = problem.keys, pad(problem.visible, (0, _OTHER_KEYS), value=True)
    q, k, v = (x.clone().requires_grad_() for x in (problem.q, problem.k, problem.v))
    rounded = torch.autograd.grad(_sdpa(problem, q, k, v, visible), (q, k, v), problem.dout)

    def differentiate(softcap: float) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        leaves = [x.double().clone().requires_grad_() for x in (problem.q, problem.q, problem.k, problem.v)]
        q, other_q, k, v = leaves
        scores = torch.cat((_scores(problem, q, k[:, :keys]), _scores(problem, other_q, k[:, keys:])), 3)
        out, lse = _attend(scores, v, visible, softcap)
        return out.detach(), lse.detach(), torch.autograd.grad(out, leaves, problem.dout.double())

    out, lse, (dq, other_dq, dk, dv) = differentiate(0.0)
    errors = [_distance(rounded[0], dq + other_dq)]
    errors += [_distance(x[:, :keys], exact[:, :keys]) for x, exact in ((rounded[1], dk), (rounded[2], dv))]
    if problem.case.softcap:
        out, lse, (dq, _, dk, dv) = differentiate(problem.case.softcap)
    return out, lse, list(map(Answer, (dq, dk[:, :keys], dv[:, :keys]), errors))


def _distance(x: Tensor, exact: Tensor) -> float:
    return (x.double() - exact).norm().item()


def _per_query_head(x: Tensor, heads: int) -> Tensor:
    return x[:, :, torch.arange(heads) // (heads // x.shape[2])]


def _scores(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("bqhd,bkhd->bhqk", q, _per_query_head(k, q.shape[2])) * problem.scale


def _attend(scores: Tensor, v: Tensor, visible: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    # These scores are small enough for float64 to need no shift by the row's maximum.
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp() * visible
    total = weights.sum(3, keepdim=True)
    out = torch.einsum("bhqk,bkhd->bqhd", weights / total.clamp_min(1e-100), _per_query_head(v, len(total[0])))
    return out, total.squeeze(3).log()


def _sdpa(problem: Problem, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """With unequal head dims SDPA would leave its fused kernel and work in fp32, so v is padded."""
    k, wide_v = (_per_query_head(x, q.shape[2]) for x in (k, pad(v, (0, q.shape[3] - v.shape[3]))))
    q, k, wide_v = (x.transpose(1, 2) for x in (q, k, wide_v))
    out = scaled_dot_product_attention(q, k, wide_v, attn_mask=visible, scale=problem.scale)
    return out.transpose(1, 2)[..., : v.shape[3]]
