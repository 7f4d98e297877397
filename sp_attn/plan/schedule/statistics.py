"""The steps that open a call in 8 bits: each rank measures its tokens, and all find the same means and scales."""

from sp_attn.plan.chunks import chunks_by_rank
from sp_attn.plan.geometry.ranges import RowIndex, count, intersect, union
from sp_attn.plan.model import Plan, Reach
from sp_attn.plan.schedule.rounding_steps import MarkCounted, Measure, Summarize
from sp_attn.plan.schedule.steps import Buffer, Operands, Send, Wait
from sp_attn.plan.schedule.writer import Writer


def write_statistics(writer: Writer, plan: Plan, inputs: Operands) -> Buffer:
    problem, rounding, batch = plan.problem, writer.details.rounding, writer.details.batch
    assert rounding is not None
    sources = {name: inputs[name] for name in rounding.measured}
    if "q" in sources:
        sources["q"] = _seeing_queries(writer, plan, sources["q"])
    is_spread = problem.keys.is_sharded or ("q" in sources and problem.queries.is_sharded)
    ranks = problem.keys.size if is_spread else 1
    chunks = chunks_by_rank(problem.keys, problem.documents)
    own = chunks[plan.rank]
    per_chunk = batch * problem.kv_heads * rounding.moments_width(problem.heads // problem.kv_heads)

    counted = _counted(writer, plan, inputs, with_replicated=ranks == 1 or plan.rank == 0)
    moments = writer.buffer("moments", (ranks * len(own) * per_chunk,), writer.sum_itemsize)
    writer.add(Measure(sources, counted, own, ranks, moments))
    if ranks > 1:
        to_peers = tuple((peer, len(own) * per_chunk) for peer in range(ranks))
        from_peers = tuple((peer, len(of_peer) * per_chunk) for peer, of_peer in enumerate(chunks))
        received = writer.buffer("all_moments", (sum(size for _, size in from_peers),), writer.sum_itemsize)
        writer.add(Send(moments, received, ("moments",), to_peers, from_peers, Reach(ranks)))
        writer.add(Wait(moments, received))
        moments = received

    documents = len(problem.documents) - 1 if problem.documents else 1
    shape = batch, documents, problem.kv_heads, rounding.statistics_width
    statistics = writer.buffer("statistics", shape, writer.sum_itemsize)
    arrived = chunks if ranks > 1 else [own]
    writer.add(Summarize(moments, tuple(chunk.document for of_rank in arrived for chunk in of_rank), statistics))
    return statistics


def _seeing_queries(writer: Writer, plan: Plan, q: Buffer) -> Buffer:
    """Without the first ones, which `causal` or a window leaves no key where queries outnumber keys."""
    problem, (_, rows, heads, _) = plan.problem, q.shape
    if problem.queries.length <= problem.keys.length:
        return q
    blocks = problem.mask.blocks(problem.queries.held(plan.rank), union([(0, problem.keys.length)]))
    first = min((block.q_start for block in blocks), default=rows)
    return writer.slice(q, (first, rows), (0, heads)) if first else q


def _counted(writer: Writer, plan: Plan, inputs: Operands, with_replicated: bool) -> Buffer | None:
    """None if all of this rank's keys count. A replicated key counts on one of the ranks that add up their moments."""
    problem, details = plan.problem, writer.details
    held, queries = problem.keys.held(plan.rank), union([(0, problem.queries.length)])
    offered = held if with_replicated else problem.keys.owned[plan.rank]
    rows = RowIndex(held).rows_of(intersect(offered, problem.mask.seen_by(queries)))
    patterned = problem.mask.patterned(queries, held)
    key_mask = inputs.get("key_mask")
    if key_mask is None and patterned is None and count(rows) == count(held):
        return None

    outright = union((block.k_start, block.k_stop) for block in problem.mask.blocks(queries, held)) if patterned else ()
    heads = problem.kv_heads if (details.mask_heads or 1) > 1 else 1
    counted = writer.buffer("counted", (details.batch if key_mask else 1, heads, count(held)), itemsize=1)
    writer.add(MarkCounted(key_mask, inputs["pattern"] if patterned else None, rows, patterned, outright, counted))
    return counted
