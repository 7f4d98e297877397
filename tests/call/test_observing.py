"""What `explain`, a profiler, the log and `make_fx` show of a call."""

import logging
import pickle
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from sp_attn import SPAttention, UnsupportedError


def inputs(tokens):
    return [x.requires_grad_() for x in torch.randn(3, 1, tokens, 2, 8)]


def test_a_profiler_sees_the_steps_that_explain_lists():
    attention, tensors = SPAttention(causal=True), inputs(12)
    documents = [0, 5, 12]
    listing = str(attention.explain(*tensors, cu_seqlens=documents)).partition("steps of the forward\n")[2]
    listed = re.findall(r"^  (.+)$", listing, re.MULTILINE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        attention(*tensors, cu_seqlens=documents).sum().backward()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    ranges = [event.name.removeprefix("sp_attn: ") for event in events if event.name.startswith("sp_attn: ")]
    assert ranges == listed
    assert [name.partition("(")[0] for name in ranges if "Attend" in name] == ["Attend"] * 2 + ["AttendBackward"] * 2
    assert {"sp_attn::forward", "sp_attn::backward"} <= {event.name for event in events}


def test_a_plan_is_logged_once_at_debug_level(caplog):
    attention, tensors = SPAttention(strategy="ring"), inputs(1237)
    with caplog.at_level(logging.DEBUG, "sp_attn"):
        for _ in range(3):
            attention(*tensors)
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("sp_attn", logging.DEBUG)
    assert re.search(r"1237 x 1237 tokens.*'ring'", record.getMessage())


def test_make_fx_records_a_call_that_runs_on_other_inputs():
    graph = make_fx(lambda x: SPAttention(causal=True)(x, x, x))(torch.zeros(1, 6, 2, 8))
    x = torch.randn(1, 6, 2, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
    torch.testing.assert_close(graph(x), expected.transpose(1, 2))
    with pytest.raises(UnsupportedError, match="traced without gradients"):
        graph(x.requires_grad_())


def test_an_explanation_can_be_sent_to_another_rank():
    plan = SPAttention().explain(*inputs(12))
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy, str(copy)) == (plan, str(plan))
