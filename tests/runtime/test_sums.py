"""Results that come in parts are rounded once, whatever rows the parts have."""

import random

import pytest
import torch

from sp_attn.backends.base import KernelParams
from sp_attn.plan.model import Details
from sp_attn.plan.schedule.lifetimes import completed
from sp_attn.plan.schedule.steps import Schedule
from sp_attn.plan.schedule.sums import Attended, GradientSum, SoftmaxSum
from sp_attn.plan.schedule.writer import Writer
from sp_attn.runtime.context import Context, Setup
from sp_attn.runtime.loop import BoundSchedule

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
HEADS, DIM = 2, 16


def new_writer():
    return Writer(Details(batch=1, head_dim=DIM, value_dim=DIM, itemsize=2))


def run(writer, given, *wanted):
    """`given` has a tensor for each buffer that no step makes."""
    inputs = {str(index): buffer for index, buffer in enumerate(given)}
    schedule = completed(Schedule(writer.steps, inputs, {buffer.name: buffer for buffer in wanted}))
    setup = Setup(KernelParams(DEVICE, HALF, 1, HEADS, HEADS, DIM, DIM, 1.0), None, None, 8)
    tensors = BoundSchedule(schedule, Context(setup, {})).run(None, {name: given[x] for name, x in inputs.items()})
    return [tensors[buffer].cpu() for buffer in wanted]


@pytest.mark.parametrize("seed", range(40))
def test_a_sum_of_many_parts_rounds_once(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    spans = [rng.choice([(0, 8), (0, 8), (4, 8), (2, 5)]) for _ in range(rng.randint(1, 9))]
    outs, lses = torch.zeros(len(spans), 1, 8, HEADS, DIM), torch.full((len(spans), 1, HEADS, 8), -torch.inf)
    writer, given = new_writer(), {}
    total = SoftmaxSum(writer, writer.tensor("q", 8, HEADS), spans, has_sinks=False)
    for out, lse, (start, stop) in zip(outs, lses, spans, strict=True):
        rows = slice(start, stop)
        out[:, rows] = torch.randn(out[:, rows].shape, generator=generator).to(HALF)
        lse[:, :, rows] = torch.randn(lse[:, :, rows].shape, generator=generator)
        part = Attended(writer.tensor("out", stop - start, HEADS), writer.lse(stop - start, HEADS))
        given |= {part.out: out[:, rows].to(DEVICE, HALF), part.lse: lse[:, :, rows].to(DEVICE, copy=True)}
        total.add((start, stop), part)
    out, lse = run(writer, given, *total.result())
    expected = (lses.double().softmax(0).nan_to_num().transpose(2, 3).unsqueeze(4) * outs).sum(0)
    assert out.dtype == HALF
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(HALF).eps / 2, atol=1e-6)
    torch.testing.assert_close(lse, lses.logsumexp(0))


@pytest.mark.parametrize("count", [1, 2, 3, 9])
@pytest.mark.parametrize("first_rows", [(0, 8), (2, 5)], ids=["whole", "partial"])
def test_a_sum_of_gradients_rounds_once(count, first_rows):
    # Whole numbers: each is exact in 16 bits, and their sums are exact in fp32 only.
    limit = round(2 / torch.finfo(HALF).eps)
    parts = torch.randint(limit, (count, 1, 8, HEADS, DIM), generator=torch.Generator().manual_seed(count))
    writer, given = new_writer(), {}
    total, expected = GradientSum(writer, writer.tensor("k", 8, HEADS)), torch.zeros_like(parts[0])
    for index, part in enumerate(parts):
        start, stop = (0, 8) if index else first_rows
        buffer = writer.tensor("k", stop - start, HEADS)
        given[buffer] = part[:, start:stop].to(DEVICE, HALF)
        total.add((start, stop), buffer, last=index == count - 1)
        expected[:, start:stop] += part[:, start:stop]
    (result,) = run(writer, given, total.result())
    torch.testing.assert_close(result, expected.to(HALF), rtol=0, atol=0)
