"""What `SPAttention.measure_error` returns."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.call.admission import Settings
from sp_attn.call.eager import attend
from sp_attn.call.request import Arguments
from sp_attn.comm import agreement
from sp_attn.comm.tokens import take
from sp_attn.comm.transfer import all_to_all
from sp_attn.errors import UnsupportedError
from sp_attn.layout import placement_in
from sp_attn.plan.geometry.ranges import RowIndex


class Deviation(NamedTuple):
    """Mean absolute differences from the output without quantization, over that output's mean size."""

    mean: float
    by_head: tuple[float, ...]


def attend_rehearsing(settings: Settings, call: Arguments) -> Tensor:
    """The call's output. One rank alone rounds what Ulysses would send, to show the exchange's part."""
    return attend(settings._replace(options=replace(settings.options, rehearses_exchange=True)), call)[0]


def measure_deviation(settings: Settings, call: Arguments) -> Deviation:
    """All ranks get the same figures. They always compare their calls, so that none waits for one that has refused."""
    settings, group = settings._replace(check=True), settings.group.resolve()
    try:
        _refuse_unmeasurable(settings, call)
    except (ValueError, UnsupportedError) as error:
        if group.size > 1:
            agreement.report_failure(group, error, settings.timeout)
        raise
    with torch.no_grad():
        rounded = attend_rehearsing(settings, call)
        exact, _ = attend(settings._replace(options=replace(settings.options, quantization=None)), call)
    if call.layout is not None and group.rank:  # replicated tokens count once, on rank 0
        placement = placement_in(call.layout, group, "layout")
        owned = RowIndex(placement.held(group.rank)).rows_of(placement.owned[group.rank])
        rounded, exact = take(rounded, owned, 1), take(exact, owned, 1)

    # Padding may have queries that are not finite.
    is_finite = exact.isfinite()
    terms = (rounded.float() - exact).where(is_finite, 0), exact.where(is_finite, 0)
    sums = torch.stack([term.abs().sum((0, 1, 3), dtype=torch.float32) for term in terms])  # [2, heads]
    if group.size > 1:
        sizes = [sums.numel()] * group.size
        sums = all_to_all(group, sums.flatten().repeat(group.size), sizes, sizes).view(-1, *sums.shape).sum(0)
    difference, size = sums[0], sums[1].clamp(min=torch.finfo(sums.dtype).tiny)
    return Deviation((difference.sum() / size.sum()).item(), tuple((difference / size).tolist()))


def _refuse_unmeasurable(settings: Settings, call: Arguments) -> None:
    if settings.options.quantization is None:
        raise ValueError("measure_error shows what quantization changes; build the module with quantization=...")
    if call.cache is not None:
        raise UnsupportedError("measure_error makes the call twice, which would grow a cache; pass the whole sequence")
    if call.return_lse:
        raise ValueError("measure_error compares outputs, and returns no LSE; drop return_lse")
