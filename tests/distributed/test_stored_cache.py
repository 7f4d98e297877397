"""A saved `ShardedKVCache` goes on where it left off on its own rank, and is refused on any other."""

import copy
import io
import pickle
import pickletools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sp_attn import Layout, RankMismatchError, ShardedKVCache, SPAttention
from tests.distributed.harness import DTYPE, HEAD_DIM, RANK, SIZE, assert_values, host_group, needs_ranks, several_ranks
from tests.distributed.test_cache import Conversation

pytestmark = needs_ranks(1, 2, 4)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data):
    with torch.serialization.safe_globals([ShardedKVCache]):
        return torch.load(io.BytesIO(data), weights_only=True)


def files_of_all_ranks(value):
    files = [None] * SIZE
    dist.all_gather_object(files, saved(value), group=host_group())
    return files


def append(cache, device, tokens=8, group=None, **options):
    layout = Layout.contiguous(tokens, group)
    x = layout.shard(torch.ones(1, tokens, 1, HEAD_DIM, dtype=DTYPE, device=device))
    SPAttention(group, causal=True, timeout=30, **options)(x, x, x, layout, cache=cache)
    return cache


@pytest.mark.parametrize("group", ["default", "process group", "mesh"])
@pytest.mark.parametrize(("save", "load"), [(saved, loaded), (pickle.dumps, pickle.loads)], ids=["torch", "pickle"])
def test_each_rank_goes_on_from_its_own_file(device, group, save, load):
    talk, world = Conversation(device), dist.group.WORLD
    groups = {"default": None, "process group": world, "mesh": DeviceMesh.from_group(world, device.type)}
    talk.cache = load(save(ShardedKVCache(groups[group]))) if group == "default" else ShardedKVCache(groups[group])
    talk.say(Layout.zigzag(21), torch.rand(2, 21, generator=talk.generator) < 0.7)
    talk.reorder([1, 0, 1])
    talk.cache = load(save(talk.cache))
    talk.crop(17)
    talk.say(Layout.replicated(1))
    talk.say(Layout.contiguous(9))
    talk.verify()


@needs_ranks(2)
def test_files_of_version_1_from_another_job_go_on(device):
    """That job's group was a mesh. It stored 6 tokens, the last one masked, with keys of 1 and values 0 to 5."""
    file = Path(__file__).parent.parent / "compatibility" / "data" / f"cache-1-rank-{RANK}.pt"
    with torch.serialization.safe_globals([ShardedKVCache]):
        cache = torch.load(file, map_location=device)
    one = torch.ones(1, 1, 1, 128, dtype=torch.bfloat16, device=device)
    group = dist.group.WORLD
    out = SPAttention(group, causal=True)(0 * one, one, 20 * one, Layout.replicated(1, group), cache=cache)
    assert_values(out, (0 + 1 + 2 + 3 + 4 + 20) / 6)


@several_ranks
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("use", ["at once", "cropped", "copied", "saved again"])
def test_the_first_ranks_file_is_refused_on_every_rank(device, check, use):
    files = files_of_all_ranks(append(ShardedKVCache(), device))
    cache = loaded(files[0])
    if use == "cropped":
        cache.crop(7)
    elif use == "copied":
        cache = copy.deepcopy(cache)
    elif use == "saved again":
        cache = loaded(saved(cache))
    with pytest.raises(ValueError if RANK else RankMismatchError, match=f"belongs to rank 0 of {SIZE}"):
        append(cache, device, check=check)
    assert append(loaded(files[RANK]), device, check=check).seq_len == 16


@several_ranks
def test_files_of_different_moments_are_refused_without_the_check(device):
    cache = append(ShardedKVCache(), device)
    earlier, later = saved(cache), saved(append(cache, device))
    with pytest.raises(RankMismatchError, match="cache: 8 tokens"):
        append(loaded(later if RANK else earlier), device, check=False)


@several_ranks
def test_another_number_of_ranks_and_another_group_are_refused(device):
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(ValueError, match=f"belongs to rank {RANK} of {SIZE}"):
        append(loaded(saved(append(ShardedKVCache(), device))), device, group=alone)
    files = files_of_all_ranks(append(ShardedKVCache(alone), device, group=alone))
    with pytest.raises(ValueError, match="belongs to rank 0 of 1"):
        append(loaded(files[RANK]), device)
    with pytest.raises(ValueError, match=rf"belongs to rank 0 of 1 \(global rank {(RANK - 1) % SIZE}"):
        append(loaded(files[RANK - 1]), device, group=alone)


def test_a_file_holds_the_tokens_alone_and_names_no_internal_module(device):
    cache = append(ShardedKVCache(), device, tokens=64 * SIZE)
    cache.crop(64 * SIZE - 3)
    kept = 61 if RANK == SIZE - 1 else 64
    sizes = []

    def measuring(storage, tag):
        sizes.append(storage.nbytes())
        return storage

    with torch.serialization.safe_globals([ShardedKVCache]):
        torch.load(io.BytesIO(saved(cache)), map_location=measuring)
    assert sizes == [kept * HEAD_DIM * DTYPE.itemsize] * 2
    names = {name for code, name, _ in pickletools.genops(pickle.dumps(cache, protocol=2)) if code.name == "GLOBAL"}
    assert {name for name in names if "sp_attn" in name} == {"sp_attn.kv_cache ShardedKVCache"}


def test_a_file_of_a_later_version_is_refused(device):
    cache = append(ShardedKVCache(), device)
    state = cache.__getstate__()
    assert state["version"] == 1
    with mock.patch.object(ShardedKVCache, "__getstate__", return_value=state | {"version": 2}):
        later = saved(cache)
    with pytest.raises(ValueError, match=r"version 2.*upgrade sp_attn"):
        loaded(later)
