"""The one hook by which a higher layer learns that new variables are in place.

A variable is in place when it is put into an attribute, when the `build` that made it ends, or at
the latest just before its first use. `eagerflow.train` listens while a restore waits for variables.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from eagerflow.core.tensor import Stateful
from eagerflow.interrupts import block, uninterrupted

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class News:
    """The announcements that a `batch` block has collected for the listener."""

    def __init__(self) -> None:
        # The new handles' ids, which grow if the listener itself uses a new variable.
        self.ids: set[int] = set()
        self.owners: list[object] = []  # the modules that got them, so the listener can look there
        self.may_be_anywhere = False


listener: Callable[[News], None] | None = None


class _Batch(threading.local):
    news: News | None = None


_batch = _Batch()


def announce(variables: Iterable[Stateful] | None = None, owner: object = None) -> None:
    """Tells the listener of new variables: now, or at the end of the present batch.

    Without `variables`, it asks the listener to look everywhere. Without a listener, it does
    nothing.
    """
    if listener is not None:
        uninterrupted(_announce, variables, owner)


def _announce(variables: Iterable[Stateful] | None, owner: object) -> None:
    with batch() as news:
        news.ids.update([variable._handle._id for variable in variables or ()])
        news.may_be_anywhere |= variables is None
        if owner is not None:
            news.owners.append(owner)


def unbroken(
    function: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result:
    """Calls a function that makes and announces variables. With a listener, Ctrl-C waits for it.

    Otherwise a variable could miss its saved value, or take it and then be made a second time.
    """
    if listener is None:
        return function(*args, **kwargs)
    return uninterrupted(function, *args, **kwargs)


def is_in_batch() -> bool:
    """Whether this thread is inside a `batch` block."""
    return _batch.news is not None


@block
def batch() -> Iterator[News]:
    """Holds back announcements until the outermost such block ends."""
    if _batch.news is not None:
        yield _batch.news
        return
    try:
        news = _batch.news = News()
        yield news
        if listener is not None:
            listener(news)
    finally:
        _batch.news = None


@block
def outside_any_batch() -> Iterator[None]:
    """Inside the block, announcements do not wait for an enclosing `batch` to end."""
    outer, _batch.news = _batch.news, None
    try:
        yield
    finally:
        _batch.news = outer
