"""Attention that leaves K/V where they are: every rank takes all queries to its own keys, and the parts are merged."""

from sp_attn.plan.model import Details, Plan
from sp_attn.plan.schedule import transfers
from sp_attn.plan.schedule.dense import DenseWork
from sp_attn.plan.schedule.steps import MergeRanks, Schedule
from sp_attn.plan.schedule.waves import callers_tensors, travelling
from sp_attn.plan.schedule.work import Extras
from sp_attn.plan.schedule.writer import Writer


def write_decode(plan: Plan, details: Details) -> Schedule:
    """All holders of a row merge the same parts in the same order, so they get the same bits."""
    writer = Writer(details)
    inputs = callers_tensors(writer, plan)
    (wave,) = plan.waves
    assert wave.output is not None

    operands = travelling(inputs)
    for route in wave.inputs:
        packed = transfers.pack(writer, route, {"q": inputs["q"]})
        operands |= transfers.receive(writer, transfers.send(writer, packed), "all_")
    part = DenseWork(writer, wave, "", operands, Extras(key_mask=inputs.get("key_mask"))).forward()

    writer.suffix = ""
    sources = {"out": part.out, "lse": writer.as_rows(part.lse)}
    parts = transfers.arrived_message(writer, transfers.send_back(writer, wave.output, ("out", "lse"), sources))
    _, rows, heads, _ = inputs["q"].shape
    out = writer.tensor("out", rows, heads)
    lse = writer.lse(rows, heads)
    writer.add(MergeRanks(parts, inputs.get("sinks"), plan.problem.queries.size, out, lse))
    return Schedule(writer.steps, inputs, {"out": out, "lse": lse} if details.returns_lse else {"out": out})
