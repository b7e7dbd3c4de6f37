"""Tells the restores that still wait for variables when there may be new ones."""

from __future__ import annotations

import functools
import weakref
from typing import Any

# Each has `catch_up()`. See `eagerflow.train.restoring`.
waiting: weakref.WeakSet[Any] = weakref.WeakSet()


def catch_up() -> None:
    """Gives the variables that have been made since a restore their values from it."""
    for restore in list(waiting):
        restore.catch_up()


def before_first_use(variable: Any) -> None:
    """Makes the first use of a new variable catch up: by then it is in its list or attribute.

    Every use goes through `_handle`. For one moment that is a property, so reads pay nothing later.
    """
    variable.__class__ = _unused(variable.__class__)


@functools.cache
def _unused(cls: type) -> type:
    def handle(variable: Any) -> Any:
        variable.__class__ = cls
        catch_up()
        return variable._handle

    def reduce(variable: Any, protocol: int) -> Any:
        handle(variable)
        return variable.__reduce_ex__(protocol)

    members = {"_handle": property(handle), "__reduce_ex__": reduce, "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members)
