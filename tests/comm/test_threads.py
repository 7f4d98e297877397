"""Threads on one group get right results or an error, and threads that take turns are left alone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from sp_attn import SPAttention
from tests.comm.ranks import on_ranks, outcome

VALUES = (1.0, 4.0)


def run_together(*targets):
    threads = [threading.Thread(target=target) for target in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_opposite_orders(rank, tagged, pooled):
    """No two calls overlap on a rank, so a lock sees nothing."""
    results, first_is_done = [None, None], threading.Event()

    def call(index):
        if index != rank.number:
            first_is_done.wait()
        time.sleep(0.1)  # both threads have started, or the first has ended
        results[index] = outcome(rank.attend, VALUES[index], tag=index if tagged else None)
        first_is_done.set()

    if pooled:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(call, (0, 1)))
    else:
        run_together(lambda: call(0), lambda: call(1))
    return results, rank.attend(2.0)


@pytest.mark.parametrize(("tagged", "pooled"), [(False, False), (False, True), (True, False)])
def test_threads_in_opposite_orders_are_refused_and_the_main_thread_goes_on(tagged, pooled):
    for results, afterwards in on_ranks(2, in_opposite_orders, tagged, pooled):
        assert all(("tag: " if tagged else "several threads") in str(result) for result in results), results
        assert afterwards == 2.0


def racing(rank):
    results = [], []

    def calls(index):
        results[index].extend(outcome(rank.attend, VALUES[index]) for _ in range(20))

    run_together(lambda: calls(0), lambda: calls(1))
    return results


def test_racing_threads_get_right_results_or_errors():
    for results in on_ranks(2, racing):
        for value, own in zip(VALUES, results, strict=True):
            assert len(own) == 20
            assert all(result == value or "several threads" in str(result) for result in own), own


def overlapping(rank, tagged, check):
    """On rank 0 the second thread calls while the first waits for rank 1."""
    rank.attend()
    results = {}

    def call(index, delay):
        time.sleep(delay)
        results[index] = outcome(rank.attend, VALUES[index], tag=index if tagged else None, check=check)

    rank.sync()
    if rank.number == 0:
        run_together(lambda: call(0, 0), lambda: call(1, 0.3))
    else:
        call(0, 0.8), call(1, 0)
    return [results[0], results[1]]


def test_overlapping_calls_with_tags_are_right():
    assert on_ranks(2, overlapping, True, True) == [list(VALUES)] * 2


def unchecked_overlap(rank):
    """A GPU's exchange does not block the host, so the call is held up at the exchange instead."""
    start = dist.batch_isend_irecv, dist.all_to_all_single

    def slowly(original):
        return lambda *arguments, **named: (time.sleep(0.6), original(*arguments, **named))[1]

    with mock.patch.multiple(dist, batch_isend_irecv=slowly(start[0]), all_to_all_single=slowly(start[1])):
        return overlapping(rank, False, False)


def test_overlapping_calls_are_refused_where_they_overlap_even_without_check():
    assert all("several threads" in str(result) for result in on_ranks(2, unchecked_overlap)[0])


def taking_turns(rank):
    results = [rank.attend(1.0)]
    if rank.number == 0:  # a server's thread here, and the main one elsewhere
        run_together(lambda: results.extend(rank.attend(value) for value in (2.0, 3.0)))
    else:
        results.extend(rank.attend(value) for value in (2.0, 3.0))
    for value in (4.0, 5.0):  # a new thread for each call, which has another number on rank 0
        run_together(lambda value=value: results.append(rank.attend(value)))
    with ThreadPoolExecutor(1, "first") as first, ThreadPoolExecutor(1, "second") as second:
        pools = (first, second) if rank.number else (second, first)  # whichever worker is free takes the call
        results.extend(pools[index % 2].submit(rank.attend, 6.0 + index).result() for index in range(3))
    return [*results, rank.attend(9.0)]


def test_threads_that_take_turns_need_no_tag():
    assert on_ranks(2, taking_turns) == [[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0]] * 2


def checkpointed(rank, reentrant):
    """On a GPU the recomputation and the backward run in a thread of autograd's."""
    v = torch.ones(1, 2, 1, 128, dtype=torch.bfloat16, device=rank.device, requires_grad=True)
    for _ in range(2):
        checkpoint(lambda v: SPAttention()(v.detach() * 0, v.detach(), v), v, use_reentrant=reentrant).sum().backward()
    return v.grad.unique().tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_autograds_thread_needs_no_tag(reentrant):
    assert on_ranks(2, checkpointed, reentrant) == [[2.0]] * 2
