"""The ranks' agreement check in replay: what a meeting costs real processes, and a stand-in that takes as long.

All of replay's use of `sp_attn.comm.agreement` is here.
"""

import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention
from sp_attn.comm import agreement
from sp_attn.comm.group import Group

_HOST = "127.0.0.1"
_TIMEOUT = timedelta(seconds=120)
_ROUNDS = 9
_MEETINGS_PER_ROUND = 40


@contextmanager
def replayed_meetings(seconds: float, on_meeting: Callable[[], None]) -> Iterator[None]:
    """A call's check runs up to the meeting, where the host is kept busy for `seconds` and all ranks agree."""
    meetings: Counter[int] = Counter()  # by rank

    def agree(group: Group, _claim: object, shared: Any, timeout: float | None) -> list[Any]:
        end = time.perf_counter() + seconds
        meetings[group.rank] += 1
        on_meeting()
        while time.perf_counter() < end:  # a sleep would overshoot by more than a meeting takes
            pass
        return [shared] * group.size

    def last_call(group: Group) -> int:
        return meetings[group.rank]

    def report_failure(group: Group, error: Exception, timeout: float | None) -> None:
        """There is no other rank to tell."""

    with _replaced(agree=agree, last_call=last_call, report_failure=report_failure):
        yield


def measure_meeting(ranks: int) -> float:
    """The seconds that one meeting takes among so many processes on this host, when all arrive together."""
    store = dist.TCPStore(_HOST, 0, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)
    # The processes are forked from one that has imported PyTorch, which saves each of them seconds.
    multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(_time_meetings, (ranks, store.port), ranks, start_method="forkserver")
    return max(float(store.get(f"seconds/{rank}")) for rank in range(ranks))


def _time_meetings(rank: int, ranks: int, port: int) -> None:
    """Repeat the meeting of a real call. The rest of the check is not timed, since replay runs it."""
    store = dist.TCPStore(_HOST, port, timeout=_TIMEOUT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)
    # Alone in its group, a rank meets nobody.
    seconds = _median_meeting_seconds(ranks) if ranks > 1 else 0.0
    store.set(f"seconds/{rank}", repr(seconds))
    dist.barrier()
    dist.destroy_process_group()


def _median_meeting_seconds(ranks: int) -> float:
    agree = agreement.agree
    watched = Mock(wraps=agree)
    token = torch.zeros(1, 1, ranks, 16)
    with _replaced(agree=watched):
        SPAttention(strategy="ulysses")(token, token, token, Layout.contiguous(ranks))
    arguments, keywords = watched.call_args

    samples = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_MEETINGS_PER_ROUND):
            agree(*arguments, **keywords)
        samples.append((time.perf_counter() - start) / _MEETINGS_PER_ROUND)
    return statistics.median(samples)


@contextmanager
def _replaced(**stand_ins: Callable[..., Any]) -> Iterator[None]:
    """Replace functions of `agreement`, in the modules that import them by name too."""
    modules = [module for name, module in sys.modules.items() if name.startswith("sp_attn.")]
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            real = getattr(agreement, name)
            for module in modules:
                if vars(module).get(name) is real:
                    patches.enter_context(patch.object(module, name, stand_in))
        yield
