"""The replay of a gated-delta layer, on the CPU."""

import json

import pytest
import torch
import torch.distributed as dist

from benchmarks.replay import gated_delta
from benchmarks.replay.wire import make_wire
from benchmarks.replay.world import replay_world

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it takes minutes")


def test_only_states_travel(tmp_path, capsys):
    gated_delta.main(["--contenders", "one-device", "sp_attn/contiguous", "--json", str(tmp_path / "out.json")])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    sent = {row["subject"]: row["mib_sent"] * 2**20 for row in rows if row["contender"] != "one-device"}
    state = 8 * 8 * 4  # bytes, of one head. Each of 7 peers gets a state and a transition, and later a first state.
    assert sent["scan, forward"] == 7 * 3 * state
    assert sent["scan, with backward"] == 2 * 7 * 3 * state
    assert "modelled links" in capsys.readouterr().out


def test_the_all_gather_of_fla_is_charged():
    with replay_world(8, make_wire(torch.device("cpu"))) as world:
        dist.all_gather_into_tensor(torch.empty(8, 5), torch.ones(5), group=dist.group.WORLD)
    assert world.traffic.bytes_received == 7 * 5 * 4
