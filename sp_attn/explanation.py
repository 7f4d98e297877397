"""What `SPAttention.explain` returns."""

from dataclasses import dataclass

from sp_attn.plan.choose import Candidate, strategies
from sp_attn.planning import compare, prepare, ring_refusal
from sp_attn.request import Request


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


def _named(candidate: Candidate) -> str:
    strategy, degree, *_ = candidate.schedule
    return f"hybrid (ulysses_degree={degree})" if strategy == "hybrid" else strategy


def _milliseconds(candidate: Candidate) -> str:
    return f"{candidate.estimate.seconds * 1e3:.3f} ms"
