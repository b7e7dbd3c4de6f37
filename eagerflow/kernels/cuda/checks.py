"""Checks indices on the GPU. A replay does not wait for each check, but reads one flag for many.

So each kernel that follows a check must be safe with bad indices: CuPy's wrap them around, and ours
skip them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from eagerflow.kernels import Array, Kernel, indexing
from eagerflow.kernels.cuda import launch

# The copy is for the error's message: by then a replay may have written over the indices.
_CHECK = """
copy[i] = indices[i];
if (indices[i] < 0 || (uint64)indices[i] >= (uint64)limit) flag[0] = true;
"""


class _Check(NamedTuple):
    indices: Array
    limit: int
    what: str
    place: int | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.flag: Array = None  # it is false, unless a check has failed
        self.unread: list[_Check] = []
        self.place: int | None = None  # while a kernel of a replay runs


_thread = _Thread()


def check(indices: Array, limit: int, what: str) -> None:
    """See `indexing.check_indices`."""
    if _thread.flag is None:
        _thread.flag = cupy.zeros(1, bool)
    arguments = {"indices": launch.contiguous(indices), "limit": limit, "flag": _thread.flag}
    copy = cupy.empty(indices.shape, indices.dtype)
    launch.for_each(_CHECK, indices.size, copy=copy, **arguments)
    _thread.unread.append(_Check(copy, limit, what, _thread.place))
    if _thread.place is None:
        finish()


def finish() -> None:
    """Waits for the unread checks, if there are any, and raises for the first that has failed."""
    unread, _thread.unread = _thread.unread, []
    if not unread or not _thread.flag.get()[0]:
        return
    _thread.flag = None
    for indices, limit, what, place in unread:
        try:
            indexing.check_indices(np.asarray(indices.get()), limit, what)
        except IndexError as error:
            raise error if place is None else indexing.LateIndexError(str(error), place) from None


def deferring(kernel: Kernel, place: int) -> Callable[..., object]:
    """See `Gpu.deferring`."""

    def run(*arrays: Array) -> object:
        try:
            _thread.place = place
            return kernel(*arrays)
        finally:
            _thread.place = None

    return run
