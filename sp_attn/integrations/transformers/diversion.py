"""Standing in for the functions that a model's file calls by name, while one of its layers runs.

Transformers has a registry for attention, but none for the kernels of recurrent layers.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

Handler = Callable[..., Any]  # (the function's name, the stock function, *its arguments, **its keywords)


class _Thread(threading.local):
    handler: Handler | None = None


_THREAD = _Thread()
_LOCK = threading.Lock()
_USERS: Counter[tuple[ModuleType, str]] = Counter()  # how many layers, on all threads, have a function diverted


@contextmanager
def diverted(source: ModuleType, names: Iterable[str], handler: Handler) -> Iterator[None]:
    """Send this thread's calls of the functions `names` of `source` to `handler`. Other threads get the stock ones."""
    names = tuple(names)
    with _LOCK:
        for name in names:
            if not _USERS[source, name]:
                setattr(source, name, partial(_dispatch, name, getattr(source, name)))
            _USERS[source, name] += 1
    outer, _THREAD.handler = _THREAD.handler, handler
    try:
        yield
    finally:
        _THREAD.handler = outer
        with _LOCK:
            for name in names:
                _USERS[source, name] -= 1
                if not _USERS[source, name]:
                    setattr(source, name, getattr(source, name).args[1])


def _dispatch(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    handler = _THREAD.handler
    return stock(*args, **kwargs) if handler is None else handler(name, stock, *args, **kwargs)
