"""What `SPAttention.explain` returns."""

from dataclasses import dataclass

from sp_attn.call.programs import compare, keeps_kv_home, prepare, problem_of, ring_refusal, sizes_of
from sp_attn.call.request import Request
from sp_attn.plan.choose import Candidate, strategies
from sp_attn.plan.cost import decode_seconds
from sp_attn.plan.geometry.ranges import count
from sp_attn.support.dtypes import accumulation_dtype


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
    _text: str

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__


def explain(request: Request, rank: int) -> Explanation:
    if request.form.has_cache and keeps_kv_home(request):
        return _explain_decode(request, rank)
    program, problem, chosen = prepare(request, rank)
    forward, backward, passed_over = request.selection
    sent, received = program.forward_traffic(rank)
    size, waves = problem.queries.size, program.waves
    calls = sum(wave.calls for wave in waves)
    lines = [
        f"strategy   {_named(chosen)} on {size} rank(s)",
        f"forward    {forward.backend.name}: {forward.backend.label}",
        *([f"backward   {backward.backend.name}: {backward.backend.label}"] if backward else []),
        f"rank {rank:<5} {len(waves)} wave(s) of {len(waves[0].stages)} stage(s), {calls} forward kernel call(s)",
        f"bytes      {sent:,} sent, {received:,} received in the forward",
        f"predicted  {_milliseconds(chosen)}, of which {chosen.estimate.compute_seconds * 1e3:.3f} ms is attention",
    ]
    others = [choice for choice in strategies(size) if size > 1 and choice != chosen.schedule[:2]]
    if others and (refusal := ring_refusal(request, size)):
        lines += ["other strategies", f"  refused: {refusal}"]
    elif others:
        lines.append("other strategies")
        for other in compare(request, problem, others):
            slower = other.estimate.seconds >= chosen.estimate.seconds
            verdict = other.objection or ("no faster" if slower else "faster, but `strategy` names another")
            lines.append(f"  {_named(other)}: {_milliseconds(other)}, {verdict}")
    if passed_over:
        lines += ["backends passed over", *(f"  {reason}" for reason in passed_over)]
    return Explanation(
        chosen.schedule.strategy,
        chosen.schedule.degree,
        forward.backend.name,
        backward.backend.name if backward else None,
        sent,
        received,
        chosen.estimate.seconds,
        "\n".join(lines),
    )


def _explain_decode(request: Request, rank: int) -> Explanation:
    form, queries, backend = request.form, request.queries, request.selection.forward.backend
    assert queries is not None
    cells, peers = request.batch * form.heads, queries.size - 1
    q_row = cells * form.head_dim * form.dtype.itemsize
    part_row = cells * (form.value_dim + 1) * accumulation_dtype(form.dtype).itemsize
    owned, held = [count(ranges) for ranges in queries.owned], queries.local_lengths
    sent = owned[rank] * peers * q_row + (sum(held) - held[rank]) * part_row
    received = (sum(owned) - owned[rank]) * q_row + held[rank] * peers * part_row
    seconds = decode_seconds(problem_of(request), sizes_of(request), max(sent, received))
    lines = [
        f"strategy   decode on {queries.size} rank(s): all queries meet each rank's cached keys, and no K/V move",
        f"forward    {backend.name}: {backend.label}",
        f"bytes      {sent:,} sent, {received:,} received in the forward",
        f"predicted  {seconds * 1e3:.3f} ms",
    ]
    return Explanation("decode", 1, backend.name, None, sent, received, seconds, "\n".join(lines))


def _named(candidate: Candidate) -> str:
    strategy, degree, *_ = candidate.schedule
    return f"hybrid (ulysses_degree={degree})" if strategy == "hybrid" else strategy


def _milliseconds(candidate: Candidate) -> str:
    return f"{candidate.estimate.seconds * 1e3:.3f} ms"
