"""A decode step in PyTorch's own operations. No shape depends on a value, so it can be captured too."""

import torch
from torch import Tensor

from sp_attn.kernels.decode.interface import FREED, SEQ_LEN, STEP_START, CacheBuffers, StepShape
from sp_attn.kernels.merge import merge_weights
from sp_attn.support.dtypes import accumulation_dtype


class PlainStep:
    """`StepKernels` for any device."""

    def __init__(self, shape: StepShape) -> None:
        self._shape = shape

    def append(self, cache: CacheBuffers, k: Tensor, v: Tensor, key_mask: Tensor | None) -> None:
        shape, slots = self._shape, self._shape.slots
        capacity, _, keep_first = shape.retention.as_numbers()
        start, freed = cache.counts[SEQ_LEN], cache.counts[FREED]
        has_room = start + shape.tokens - self._freed_after(start, freed) <= capacity
        fits = has_room & ((freed == 0) | (start - shape.left >= keep_first + freed))

        positions = start + torch.arange(shape.tokens, device=k.device)
        numbers = self._before(positions)
        slot = numbers.where(numbers < slots.fixed, slots.fixed + (numbers - slots.fixed) % slots.rolling)
        is_mine = positions // slots.run % slots.size == slots.rank
        slot = slot.where(is_mine & fits, slots.total)
        visible = k.new_ones(k.shape[:2], dtype=torch.bool) if key_mask is None else key_mask
        with torch.inference_mode():  # a buffer that was made or copied in this mode can be written in no other
            cache.k.index_copy_(1, slot, k)
            cache.v.index_copy_(1, slot, v.where(visible[:, :, None, None], 0))
            cache.key_mask.index_copy_(1, slot, visible.unsqueeze(2))
            cache.counts[STEP_START].copy_(start.where(fits, -1))

    def attend(self, cache: CacheBuffers, q: Tensor, used_slots: int) -> Tensor:
        shape, precise = self._shape, accumulation_dtype(q.dtype)
        start, freed = cache.counts[STEP_START], cache.counts[FREED]
        used_slots = max(used_slots, 1)  # there is no maximum over no scores
        in_reach = self._in_reach(start, used_slots)  # [tokens, slots]
        k = cache.k[:, :used_slots].to(precise)
        v = cache.v[:, :used_slots].where(in_reach.any(0)[:, None, None], 0).to(precise)  # other slots may hold NaN
        visible = in_reach & cache.key_mask[:, None, None, None, :used_slots, 0]

        grouped = q.to(precise).unflatten(2, (shape.kv_heads, -1))
        scores = torch.einsum("bthgd,bshd->bhgts", grouped, k) * shape.scale
        if shape.softcap:
            scores = (scores / shape.softcap).tanh() * shape.softcap
        weights, lse = merge_weights(scores.masked_fill(~visible, -torch.inf).movedim(4, 0))
        out = torch.einsum("sbhgt,bshd->bthgd", weights, v)
        part = torch.cat([out, lse.movedim(3, 1).unsqueeze(4)], 4).flatten(2, 3)

        fits = start >= 0
        with torch.inference_mode():
            cache.counts[FREED].copy_(self._freed_after(start, freed).where(fits, freed))
            cache.counts[SEQ_LEN].add_(fits * shape.tokens)
        return part.where(fits, torch.nan).unsqueeze(0)

    def for_each_rank(self, parts: Tensor) -> Tensor:
        return parts.repeat(self._shape.slots.size, 1, 1, 1, 1)  # `attend` gives one part

    def finish(self, parts: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        lses = parts[..., -1]
        if sinks is not None:  # one more key, whose value is zero
            lses = torch.cat([lses, sinks.to(lses.dtype).expand(1, *lses.shape[1:])])
        weights, lse = merge_weights(lses)
        out = (parts[..., :-1] * weights[: len(parts)].unsqueeze(4)).sum(0)
        return out.to(self._shape.dtype).contiguous(), lse.mT.float().contiguous()

    def _freed_after(self, start: Tensor, freed: Tensor) -> Tensor:
        """`Retention.freed_at`, on the device."""
        _, keep_last, keep_first = self._shape.retention.as_numbers()
        return freed.maximum(start + (self._shape.tokens - keep_first - keep_last))

    def _before(self, positions: Tensor) -> Tensor:
        """`Slots.before`, on the device."""
        rank, size, run, _, _ = self._shape.slots
        return positions // (size * run) * run + (positions % (size * run) - rank * run).clamp(0, run)

    def _in_reach(self, start: Tensor, used_slots: int) -> Tensor:
        """Bool [tokens, slots]: whether a slot holds a token inside a query's window."""
        shape, slots = self._shape, self._shape.slots
        token = torch.arange(shape.tokens, device=start.device).unsqueeze(1)
        first = self._before((start + token - shape.left).clamp(min=0))
        stop = self._before(start + (token + shape.right + 1).clamp(max=shape.tokens))
        slot = torch.arange(used_slots, device=start.device)
        rolled = first.clamp(min=slots.fixed)
        in_rolling = (slot - rolled) % slots.rolling < stop - rolled
        return torch.where(slot < slots.fixed, (first <= slot) & (slot < stop), in_rolling)
