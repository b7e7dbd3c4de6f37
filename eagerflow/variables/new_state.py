"""The one hook by which a higher layer learns that new variables are in place.

A variable is in place when it is put into an attribute, when the `build` that made it ends, or at
the latest just before its first use. `eagerflow.train` listens while a restore waits for variables.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator

from eagerflow.core.tensor import Stateful
from eagerflow.interrupts import block

# It gets the ids of the new handles. That set grows if the listener itself uses a new variable.
listener: Callable[[set[int]], None] | None = None


class _Batch(threading.local):
    ids: set[int] | None = None


_batch = _Batch()


def announce(variables: Iterable[Stateful] = ()) -> None:
    """Calls the listener, now or at the end of the batch. Without one, it costs nothing more."""
    if listener is not None:
        with batch() as ids:
            ids.update([variable._handle._id for variable in variables])


def is_in_batch() -> bool:
    """Whether this thread is inside a `batch` block."""
    return _batch.ids is not None


@block
def batch() -> Iterator[set[int]]:
    """Holds back announcements until the outermost such block ends."""
    if _batch.ids is not None:
        yield _batch.ids
        return
    ids = _batch.ids = set()
    try:
        yield ids
        if listener is not None:
            listener(ids)
    finally:
        _batch.ids = None


@block
def outside_any_batch() -> Iterator[None]:
    """For code that must not wait for the batch around it to end."""
    outer, _batch.ids = _batch.ids, None
    try:
        yield
    finally:
        _batch.ids = outer
