"""Tells the restores that still wait for variables when there may be new ones.

A variable takes a saved value when it is put into an attribute, when the `build` that made it
ends, or just before its first use. After that it may have been trained, and is left alone.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# Each has `catch_up(ids of the handles that may take a value)`. See `eagerflow.train.restoring`.
waiting: weakref.WeakSet[Any] = weakref.WeakSet()
_unused: set[int] = set()


class _Postponed(threading.local):
    ids: set[int] | None = None


postponed = _Postponed()


def catch_up(attached: Iterable[Any] = ()) -> None:
    """Gives their values to the variables that are unused, or have just been `attached`."""
    if waiting:
        with postponing():
            postponed.ids.update([variable._handle._id for variable in attached])  # type: ignore[union-attr]


@contextmanager
def postponing() -> Iterator[bool]:
    """Catches up once, at the end. It gives whether this is the outermost such block."""
    if postponed.ids is not None:
        yield False
        return
    ids: set[int] = set()
    postponed.ids = ids
    try:
        yield True
        for restore in list(waiting):
            restore.catch_up(ids | _unused)
    finally:
        postponed.ids = None
        _unused.difference_update(ids)


def before_first_use(variable: Any) -> None:
    """Makes the first use of a new variable catch up: by then it is in its list or attribute.

    Every use goes through `_handle`. For one moment that is a property, so reads pay nothing later.
    """
    if waiting:
        _unused.add(variable._handle._id)
        variable.__class__ = _before_use(variable.__class__)


@functools.cache
def _before_use(cls: type) -> type:
    def handle(variable: Any) -> Any:
        variable.__class__ = cls
        catch_up([variable])
        _unused.discard(variable._handle._id)
        return variable._handle

    def reduce(variable: Any, protocol: int) -> Any:
        handle(variable)
        return variable.__reduce_ex__(protocol)

    members = {"_handle": property(handle), "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)
