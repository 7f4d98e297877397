"""Checking on the host that all ranks of a group are about to make the same call.

`claim` is what a rank says. `channel` takes it through `joining` (once), `meeting` (digests) and, if those differ,
full records. `board` is their medium inside a node, and `ballot` in the store. `threads` guards against mixed threads.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

from sp_attn.comm import registry
from sp_attn.comm.agreement import messages, threads
from sp_attn.comm.agreement.ballot import Verdict
from sp_attn.comm.agreement.channel import Channel
from sp_attn.comm.agreement.claim import Claim, printed
from sp_attn.comm.group import Group
from sp_attn.errors import RankMismatchError

__all__ = ["Claim", "agree", "last_call", "node_count", "one_at_a_time", "printed", "report_failure"]

_LONGEST_QUOTE = 2000
_CHANNELS: WeakKeyDictionary[Any, Channel] = WeakKeyDictionary()
_NO_GUARD = nullcontext()
_ABOUT_THREADS = Claim({"meeting about": "threads"})


def agree(group: Group, claim: Claim, shared: tuple[int, ...] | None, timeout: float | None) -> list[Any]:
    """Raise `RankMismatchError` unless all ranks pass equal claims. Returns every rank's `shared`: up to 4 ints."""
    channel = _channel(group)
    turn = channel.turn
    with turn:
        channel.calls += 1
        turn.is_checked = True
        caller = threads.ANY_THREAD if claim.is_told_apart else turn.caller()
        verdict = channel.meet(group, claim, (caller, *shared) if shared else (caller,), timeout)
        if "alike" in verdict and caller != threads.CROWDED:
            return [shared] * group.size
        numbers = _by_rank(verdict, group)
        _refuse_mixed_threads(channel, group, [caller for caller, *_ in numbers], timeout)
        return [tuple(rest) or None for _, *rest in numbers]


def report_failure(group: Group, error: Exception, timeout: float | None) -> None:
    """Stand in for `agree` on a rank that is about to raise, so that the others raise too."""
    channel = _channel(group)
    # Under checkpointing a recomputed call's error passes through a backward too. The others meet only once for it.
    reported_in = vars(error).setdefault("_sp_attn_reported_in", [])
    if id(channel) in reported_in:
        return
    reported_in.append(id(channel))
    with channel.turn, suppress(RankMismatchError):
        channel.calls += 1
        channel.turn.is_checked = True
        channel.meet(group, f"{type(error).__name__}: {error}"[:_LONGEST_QUOTE], (), timeout)


def last_call(group: Group) -> int:
    """The number of the group's latest checked call, which is the same on all ranks."""
    return _channel(group).calls


def one_at_a_time(group: Group) -> AbstractContextManager[None]:
    """Hold this around a whole call or backward, checked or not, from before `agree` until its last exchange."""
    return _NO_GUARD if group.size == 1 else _channel(group).turn


def node_count(group: Group) -> int | None:
    """How many sets of ranks share memory. None until the group has met."""
    meetings = _channel(group).meetings
    return None if meetings is None else meetings.nodes


def _channel(group: Group) -> Channel:
    channel = _CHANNELS.get(group.members)
    if channel is None:
        channel = _CHANNELS.setdefault(group.members, Channel(group.timeout()))  # another thread may have been quicker
        registry.when_destroyed(group.owner(), channel.close)
    return channel


def _by_rank(verdict: Verdict, group: Group) -> list[Any]:
    return verdict.get("each") or [verdict["alike"]] * group.size


def _refuse_mixed_threads(channel: Channel, group: Group, callers: list[int], timeout: float | None) -> None:
    ranks = [rank for rank, caller in enumerate(callers) if caller == threads.CROWDED]
    if not ranks and len(set(callers)) > 1:
        verdict = channel.meet(group, _ABOUT_THREADS, (threads.at_work_here(callers),), timeout)
        ranks = threads.crossed_ranks(callers, [bits for (bits,) in _by_rank(verdict, group)])
    if ranks:
        channel.turn.distrust_threads()
        raise RankMismatchError(messages.threads(ranks, group))
