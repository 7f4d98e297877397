"""Running a parallelized model split and whole, and comparing the two."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import permutations
from typing import Any

from torch import Tensor, nn

from sp_attn import Layout, UnsupportedError
from sp_attn.comm.group import GroupRef
from sp_attn.integrations import comparison
from sp_attn.integrations.diffusers import caches
from sp_attn.integrations.diffusers.families import Way
from sp_attn.integrations.diffusers.step import CurrentStep
from sp_attn.integrations.diffusers.tracking.tensor import Split
from sp_attn.integrations.nested import device_of, tensors_in
from sp_attn.integrations.step_check import StepCheck, autocast_dtype
from sp_attn.plan.geometry.placement import Placement

_PLAN_REMEDY = "Mend the model's _cp_plan, or set it to None, and parallelize splits the model without one."
_CODE_REMEDY = (
    "It mixes tokens outside attention, or counts them. Remove that code, or set the model's _cp_plan to None."
)


class Verifier:
    def __init__(self, model: nn.Module, group: GroupRef, check: StepCheck, current: CurrentStep) -> None:
        self._model, self._group, self._check, self._current = model, group, check, current
        self._trusted: set[str] = set()  # the kinds of call for which the user's own plan has passed

    def verify(self, inputs: dict[str, Any]) -> float:
        run = partial(self._model, **inputs)
        with self._checking():
            difference = self._end_to_end(run, inputs)
            self._judge_modules(run, inputs, difference, _CODE_REMEDY)
        return difference

    def verify_plan_once(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Judging modules keeps all their tensors, so that is done only if the outputs differ."""
        kind = repr({place: x.ndim for place, x in comparison.tensors_in((args, kwargs)).items()})
        if self._current.is_check or kind in self._trusted or self._group.resolve().size == 1:
            return
        run = partial(self._model, *args, **kwargs)
        with self._checking():
            difference = self._end_to_end(run, (args, kwargs))
            if difference > self._tolerance((args, kwargs)):
                self._judge_modules(run, (args, kwargs), difference, _PLAN_REMEDY)
        self._trusted.add(kind)

    def _end_to_end(self, run: Callable[[], Any], inputs: Any) -> float:
        got = comparison.tensors_in(run())
        with self._whole():
            expected = comparison.tensors_in(run())
        own = max(
            comparison.relative_difference(x, got[place]) if x.shape == got[place].shape else math.inf
            for place, x in expected.items()
        )
        return comparison.largest_over_ranks({comparison.ROOT: own}, self._group, device_of(inputs))[comparison.ROOT]

    def _judge_modules(self, run: Callable[[], Any], inputs: Any, end_to_end: float, remedy: str) -> None:
        """Rounding adds up over a deep model, so only a single module's difference can show a fault."""
        model, tolerance = self._model, self._tolerance(inputs)
        with self._whole():
            trace = comparison.record(model, run)
        cut = partial(_closest_share, self._shares_in(run))
        differences = comparison.compare(model, run, trace, cut, tolerance)
        if math.isinf(end_to_end):  # an output has another shape, or is not finite
            differences[comparison.ROOT] = end_to_end
        differences = comparison.largest_over_ranks(differences, self._group, device_of(inputs))
        if site := comparison.first_above(differences, tolerance):
            raise UnsupportedError(
                f"{comparison.described(model, site.name)} gives another result split than whole: they differ by "
                f"{differences[site]:.2g} of its size, and rounding explains {tolerance:.2g}. {remedy}"
            )

    def _shares_in(self, run: Callable[[], Any]) -> list[tuple[int, Tensor]]:
        """For each sequence that a split run may form: its length, and the positions that this rank holds."""
        planned: dict[Layout, None] = {}
        tracked: set[Placement] = set()

        def note(_: nn.Module, *values: Any) -> None:
            if self._current.step:
                planned.update(self._current.step.streams.used)
            tracked.update(x.share.placement for x in tensors_in(values) if isinstance(x, Split))

        with ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            run()
        layouts = [*planned, *(Layout.concat(*pair) for pair in permutations(planned, 2))]
        layouts += [Layout.from_ranges(placement.owned, self._group.group) for placement in tracked]
        return [(layout.seq_len, layout.positions()) for layout in layouts]

    def _tolerance(self, inputs: Any) -> float:
        dtypes = {weight.dtype for weight in self._model.parameters() if weight.is_floating_point()}
        dtypes |= {x.dtype for x in tensors_in(inputs) if x.is_floating_point()}
        dtypes |= set(filter(None, [autocast_dtype(device_of(inputs))]))
        return max(comparison.tolerance_for(dtype) for dtype in dtypes if dtype.itemsize > 1)  # fp8 only stores

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with comparison.untouched(self._model), caches.bypassed(self._model), self._current.checking():
            for module in self._model.modules():
                module.training = False
            yield

    @contextmanager
    def _whole(self) -> Iterator[None]:
        # The ranks meet afterwards, since one may run out of memory alone.
        with self._check.step(always=True), self._current.checking(Way.WHOLE):
            yield


def _closest_share(shares: list[tuple[int, Tensor]], whole: Tensor, part: Tensor) -> Tensor | None:
    """What `part` should be. Sequences of one length may be dealt differently, as text before or after an image is."""
    if whole.shape == part.shape:
        return whole
    if whole.ndim != part.ndim:
        return None
    dim, *others = (dim for dim in range(whole.ndim) if whole.shape[dim] != part.shape[dim])
    fitting = [held for length, held in shares if (length, len(held)) == (whole.shape[dim], part.shape[dim])]
    candidates = [] if others else [whole.index_select(dim, held.to(whole.device)) for held in fitting]
    return min(candidates, key=lambda expected: comparison.relative_difference(expected, part), default=None)
