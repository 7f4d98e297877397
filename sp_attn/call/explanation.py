"""What `SPAttention.explain` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sp_attn.call.programs import conditions_of, keeps_kv_home, prepare, prepare_decode, problem_of, ring_refusal
from sp_attn.call.request import Request
from sp_attn.plan.build import build_decode_plan
from sp_attn.plan.choose import estimate, rank_strategies, strategies
from sp_attn.plan.cost import Pricer
from sp_attn.plan.estimate import Estimate
from sp_attn.plan.model import Tactic
from sp_attn.plan.rounding import Rounding
from sp_attn.plan.schedule.lifetimes import peak_bytes
from sp_attn.plan.schedule.passes import Passes, draft_decode
from sp_attn.plan.schedule.steps import SIDE, Attend, AttendSparse, Schedule, Send
from sp_attn.runtime.decode_step import DecodeStep

_MOST_STEPS_SHOWN = 120  # of each pass
_HOST_BOUND = "bound by   the host. Replay the call from a CUDA graph; for a model, parallelize(..., cuda_graphs=True)"


@dataclass(frozen=True)
class Explanation:
    """The plan for one call on this rank. Print it."""

    strategy: str
    ulysses_degree: int
    backend: str
    backward_backend: str | None
    bytes_sent: int  # of q, k, v and output, to other ranks, in the forward
    bytes_received: int
    predicted_seconds: float  # the cost model's figure for the busiest rank, with the backward if there is one
    # The text prices every other strategy, which takes far longer than the plan. So it is made when it is read.
    _describe: Callable[[], str] = field(compare=False)

    def __str__(self) -> str:
        return self._describe()

    __repr__ = __str__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_describe": partial(str, str(self))}


def explain(request: Request, rank: int) -> Explanation:
    if request.form.has_cache and keeps_kv_home(request):
        return explain_decode(request, rank)
    program, plan, tactic = prepare(request, rank)
    forward, backward, passed_over, ragged, patterned = request.selection
    chosen = estimate(plan.problem, conditions_of(request), tactic)
    sent, received = _traffic(program.passes.forward, rank)
    calls = sum(isinstance(step, Attend | AttendSparse) for step in program.passes.forward.steps)
    waves, stages = len(plan.waves), len(plan.waves[0].stages)
    lines = [
        f"strategy   {_named(tactic)} on {plan.problem.queries.size} rank(s)",
        f"forward    {forward.backend.name}: {forward.backend.label}",
        *([f"backward   {backward.backend.name}: {backward.backend.label}"] if backward else []),
        *([f"ragged     {ragged.backend.name}: the mask's small blocks"] if ragged else []),
        *([f"scattered  {patterned.backend.name}: the mask's other pairs"] if patterned else []),
        *([f"8 bits     {_in_eight_bits(program.setup.params.rounding)}"] if request.form.options.quantization else []),
        f"rank {rank:<5} {waves} wave(s) of {stages} stage(s), {calls} forward kernel call(s)",
        f"bytes      {sent:,} sent, {received:,} received in the forward",
        f"memory     {peak_bytes(program.passes.steps) / 2**20:,.1f} MiB at the peak, without inputs or scratch",
        f"predicted  {_milliseconds(chosen.seconds)}, of which {_milliseconds(chosen.attention_seconds)} is attention",
    ]
    if chosen.is_bound_by_host and request.form.device.type == "cuda" and not request.form.has_cache:
        lines.append(_HOST_BOUND)
    backends = ["backends passed over", *(f"  {reason}" for reason in passed_over)] if passed_over else []

    def describe() -> str:
        return "\n".join([*lines, *_other_strategies(request, chosen), *backends, *_listing(program.passes)])

    return Explanation(
        strategy=tactic.strategy,
        ulysses_degree=tactic.degree,
        backend=forward.backend.name,
        backward_backend=backward.backend.name if backward else None,
        bytes_sent=sent,
        bytes_received=received,
        predicted_seconds=chosen.seconds,
        _describe=describe,
    )


def _in_eight_bits(rounding: Rounding | None) -> str:
    if rounding is None:
        return "nothing, since one rank sends nothing"
    parts = []
    if rounding.kernel:
        scales = "head" if rounding.scales_by_head else "row"
        parts.append(f"the kernel: q and k in {rounding.kernel} with a scale for each {scales}, weights and v in fp8")
    if rounding.exchange:
        formats = ", ".join(f"{name} in {rounding.row(name).format}" for name in ("q", "k", "v", "out"))
        parts.append(f"the exchange: {formats}")
    return "; ".join(parts)


def _other_strategies(request: Request, chosen: Estimate) -> list[str]:
    problem = problem_of(request)
    size = problem.queries.size
    others = [choice for choice in strategies(size) if choice != (chosen.tactic.strategy, chosen.tactic.degree)]
    if size == 1:
        return []
    if refusal := ring_refusal(request, size):
        return ["other strategies", f"  refused: {refusal}"]
    is_named = request.form.options.strategy != "auto"
    why_not = "`strategy` names another" if is_named else "`auto` searches more roughly"
    lines = ["other strategies"]
    for other in rank_strategies(problem, conditions_of(request), others):
        seconds = other.estimate.seconds
        verdict = other.objection or ("no faster" if seconds >= chosen.seconds else f"faster, but {why_not}")
        lines.append(f"  {_named(other.tactic)}: {_milliseconds(seconds)}, {verdict}")
    return lines


def explain_decode(request: Request, rank: int, step: DecodeStep | None = None) -> Explanation:
    """`step` runs in place of the schedule, and moves the same bytes."""
    problem, conditions = problem_of(request), conditions_of(request)
    backend = step.backend if step else request.selection.forward.backend
    busiest = max(range(problem.keys.size), key=problem.keys.local_lengths.__getitem__)
    if problem.keys.size == 1:  # there are no ranks' parts to merge
        passes = its_passes = prepare(request, rank).program.passes
    else:
        passes = prepare_decode(request, rank).passes
        its_passes = draft_decode(build_decode_plan(problem, busiest), conditions.details)
    sent, received = _traffic(passes.forward, rank)
    seconds = Pricer(conditions.machine, conditions.details, busiest).price(its_passes).seconds
    lines = [
        f"strategy   decode on {problem.keys.size} rank(s): all queries meet each rank's cached keys, and no K/V move",
        f"forward    {backend.name}: {backend.label}",
        f"bytes      {sent:,} sent, {received:,} received in the forward",
        f"predicted  {_milliseconds(seconds)}",
    ]
    text = "\n".join(lines + (step.listing() if step else _listing(passes)))
    return Explanation("decode", 1, backend.name, None, sent, received, seconds, lambda: text)


def _traffic(schedule: Schedule, rank: int) -> tuple[int, int]:
    """Bytes sent to, and received from, other ranks. A message of the LSE alone is left out."""
    sent = received = 0
    for step in schedule.steps:
        if isinstance(step, Send) and step.operands != ("lse",):
            sent += sum(elements for peer, elements in step.to_peers if peer != rank) * step.message.itemsize
            received += sum(elements for peer, elements in step.from_peers if peer != rank) * step.message.itemsize
    return sent, received


def _listing(passes: Passes) -> list[str]:
    lines = []
    for name, schedule in passes._asdict().items():
        if schedule:
            shown = schedule.steps[:_MOST_STEPS_SHOWN]
            lines.append(f"steps of the {name}")
            lines += [f"  {'side: ' if step.stream == SIDE else ''}{step}" for step in shown]
            if left_out := len(schedule.steps) - len(shown):
                lines.append(f"  and {left_out:,} more")
    return lines


def _named(tactic: Tactic) -> str:
    return f"hybrid (ulysses_degree={tactic.degree})" if tactic.strategy == "hybrid" else tactic.strategy


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"
