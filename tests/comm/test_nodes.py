"""The ranks' check on one node and across several: its verdicts, its waiting, and what it costs the store."""

import os
import re
import stat
import sys
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sp_attn import SPAttention
from tests.comm.ranks import interrupted_after, on_ranks, outcome

every_arrangement = pytest.mark.parametrize("hosts", ["aaaa", "aabb", "abab", "abcd"])
one_node_and_two = pytest.mark.parametrize("hosts", [None, "aabb"])


def disagreeing(rank):
    results = [outcome(rank.check, tag=int(rank.number == odd)) for odd in range(rank.size)]
    with pytest.raises(TypeError if rank.number == 1 else RuntimeError, match="tag must be a value"):
        rank.check(tag=object() if rank.number == 1 else 0)
    v = torch.full((1, rank.number, 1, 128), rank.number, dtype=torch.bfloat16, device=rank.device)
    out = SPAttention(strategy="gather")(v * 0, v, v)  # without a layout the check carries the lengths
    torch.testing.assert_close(out, torch.full_like(v, (1 + 4 + 9) / 6))
    return results


@every_arrangement
def test_differences_errors_and_lengths_reach_every_rank(hosts):
    results = on_ranks(4, disagreeing, hosts=hosts)
    assert results == results[:1] * 4
    assert [re.search(r"tag: .*?1 on rank (\d)", text)[1] for text in results[0]] == ["0", "1", "2", "3"]


def staying_away(rank, absent, calls_before):
    for _ in range(calls_before):
        rank.check()
    rank.sync()
    if rank.number in absent:
        rank.sync()
    begun = time.monotonic()
    verdict = outcome(rank.check, timeout=1 if rank.number == min({0, 1, 2, 3} - absent) else 60)
    seconds = time.monotonic() - begun
    if rank.number not in absent:
        rank.sync()
    return verdict, outcome(rank.check), seconds


@pytest.mark.parametrize(
    ("hosts", "absent", "calls_before"),
    [("aaaa", {0, 2}, 0), ("aaaa", {0, 2}, 1), ("aabb", {2}, 1), ("aabb", {3}, 2), ("aabb", {0, 1}, 1)],
)
def test_one_timeout_gives_all_one_verdict_and_the_absent_learn_of_it_at_once(hosts, absent, calls_before):
    results = on_ranks(4, staying_away, absent, calls_before, hosts=hosts)
    (verdict,) = {text for *texts, _ in results for text in texts}
    assert re.match(rf"ranks? {', '.join(map(str, absent))} did not arrive .* timeout of 1 s", verdict)
    assert max(seconds for *_, seconds in results) < 30  # nobody waited for its own timeout


def arriving_at_the_deadline(rank):
    """Each round has a new group. The last rank's delay closes in on the one that just makes it."""
    delay, verdicts = 0.02, []
    for _ in range(12):
        group = dist.new_group(backend="gloo")
        x = torch.zeros(1, 0, 1, 8)
        SPAttention(group)(x, x, x)
        attention = SPAttention(group, timeout=0.02)
        rank.sync()
        time.sleep(delay * (rank.number == rank.size - 1))
        verdicts.append(isinstance(outcome(attention, x, x, x), str))
        delay *= 0.9 if verdicts[-1] else 1.1
    return verdicts


@pytest.mark.parametrize("hosts", ["aaa", "abb"])
def test_a_rank_that_arrives_at_the_deadline_is_late_for_all_or_for_none(hosts):
    verdicts = on_ranks(3, arriving_at_the_deadline, hosts=hosts)
    assert verdicts == verdicts[:1] * 3
    assert True in verdicts[0]


def with_long_timeouts(rank):
    results = []
    for timeout in (sys.maxsize, 1e13, 1e300, 10**400, Fraction(10**400, 3)):
        time.sleep(0.05 * rank.number)
        results.append(rank.attend(timeout=timeout))
    return results


@one_node_and_two
def test_any_finite_timeout_works(hosts):
    assert on_ranks(4, with_long_timeouts, hosts=hosts) == [[1.0] * 5] * 4


def waiting_for_the_last(rank):
    rank.check()
    rank.sync()
    time.sleep(1.5 * (rank.number == rank.size - 1))
    begun = time.thread_time()
    rank.check()
    return time.thread_time() - begun


@one_node_and_two
def test_waiting_ranks_sleep(hosts):
    assert max(on_ranks(4, waiting_for_the_last, hosts=hosts)) < 0.15  # seconds on a core, of 1.5


def pressing_ctrl_c(rank):
    """The signal comes from another thread, which could not run if the waiting one held the GIL."""
    rank.check()
    rank.sync()
    if rank.number == 0:
        with interrupted_after(0.3), pytest.raises(KeyboardInterrupt):
            rank.check()
    rank.sync()
    return outcome(rank.check)


@one_node_and_two
def test_ctrl_c_ends_the_wait_and_the_others_are_told(hosts):
    assert all("interrupted" in str(text) for text in on_ranks(4, pressing_ctrl_c, hosts=hosts))


def counting_operations(rank):
    counts = Counter()

    def counted(name, operation):
        return lambda *arguments: (counts.update([name]), operation(*arguments))[1]

    for name in ("set", "get", "add", "append", "wait", "check", "compare_set", "delete_key", "multi_get", "multi_set"):
        setattr(dist.Store, name, counted(name, getattr(dist.Store, name)))
    rank.check()
    rank.sync()
    counts.clear()
    for step in range(50):
        rank.check(tag=step)
    return counts


def test_store_traffic_grows_with_nodes_and_not_with_ranks():
    def writes(hosts):
        """Reads are polls, whose number depends on timing. A rank that waits long also makes a few."""
        counts = on_ranks(len(hosts), counting_operations, hosts=hosts)
        talkers = [rank for rank, count in enumerate(counts) if count.total() >= 25]
        assert talkers == ([] if len(set(hosts)) == 1 else [hosts.index(host) for host in sorted(set(hosts))])
        return sum(count["add"] + count["set"] + count["delete_key"] for count in counts)

    assert writes("aaaa") == 0
    assert writes("ab") == writes("aaabbb") == writes("abc") - 50


def sizes_of_the_stores_files(rank, folder):
    sizes = []
    for step in range(1, 301):
        rank.check(tag=step)
        if step % 100 == 0:
            rank.sync()
            sizes.append(sum(file.stat().st_size for file in folder.iterdir()))
            rank.sync()
    dist.destroy_process_group()
    rank.sync()
    return sizes


@pytest.mark.parametrize("hosts", [None, "aab"])
def test_a_file_store_does_not_grow(tmp_path, hosts):
    sizes = on_ranks(3, sizes_of_the_stores_files, tmp_path, hosts=hosts, file=tmp_path / "store")[0]
    assert max(sizes) < 1.05 * sizes[0]
    assert {file.name for file in tmp_path.iterdir()} <= {"store"}


def shared_files():
    links = {path: os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    return [path.stat() for path, target in links.items() if "memfd:sp_attn" in target]


def looking_at_the_memory(rank, spoiled):
    if spoiled and rank.number == 2:  # as in another container, where the same path leads to another file
        mock.patch("os.pread", return_value=b"another file").start()
    right = rank.attend() == 1.0 and "tag" in outcome(rank.check, tag=rank.number // 2)
    files = {(file.st_ino, stat.S_IMODE(file.st_mode), file.st_nlink) for file in shared_files()}
    rank.sync()
    dist.destroy_process_group()
    return right, files, shared_files()


@pytest.mark.parametrize("spoiled", [False, True])
def test_shared_memory_is_private_nameless_proven_and_released(spoiled):
    right, files, left = zip(*on_ranks(3, looking_at_the_memory, spoiled), strict=True)
    assert all(right)
    assert [file[1:] for file in files[0]] == [(0o600, 0)]  # with no name, it ends with the last process
    assert files[1] == files[0]
    assert (files[2] == files[0]) is not spoiled
    assert not any(left)
