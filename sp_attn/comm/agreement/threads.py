"""Calls from several threads on one group."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from sp_attn.comm.group import Group

_TURNS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def one_at_a_time(group: Group) -> AbstractContextManager[Any]:
    """Hold this around a whole call or backward, from before `agree` until its last exchange has started."""
    if group.size == 1:
        return nullcontext()
    return _TURNS.get(group.members) or _TURNS.setdefault(group.members, threading.RLock())
