"""Spreads a long loop over the cores.

Kernels release the GIL, and plain threads help with their pieces. Numba's own parallel layers are
avoided: their workers spin against those of BLAS, die in a forked child, or abort when two threads
call them. Here the caller takes pieces too, so it never waits for a helper without a free
core, and helpers sleep after a fraction of a millisecond without work.

Pieces are Python calls (`run_pieces`), or parts of one vector kernel (`board`), which costs a
fiftieth as much to hand over.
"""

from __future__ import annotations

import atexit
import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

# Elements in a piece that is a Python call. Waking a thread takes a fifth as long as one.
PIECE = 1 << 18
_SHARED_PIECE = 1 << 15


class Board:
    """Positions in the array through which vector kernels share pieces: see `sharing`."""

    TAKEN, FUNCTION, ARGUMENTS, LEFT, UNFINISHED, RECALLED, SIZE = range(7)


class _Job:
    """Pieces, and a seat for each helper that may join. A seat is held while its helper works."""

    def __init__(self, pieces: list[Callable[[], None]], helpers: int) -> None:
        self.pieces = deque(pieces)
        self.seats = [threading.Lock() for _ in range(helpers)]
        self.errors: list[BaseException] = []

    def work(self) -> None:
        while self.pieces:
            try:
                piece = self.pieces.popleft()
            except IndexError:
                return
            piece()

    def join(self, seat: threading.Lock) -> None:
        if seat.acquire(blocking=False):  # or else the job is over
            try:
                self.work()
            except BaseException as error:
                self.errors.append(error)
            seat.release()


class _Pool:
    most_threads = sys.maxsize

    def __init__(self) -> None:
        from numba import config

        self.board = np.zeros(Board.SIZE, np.int64)
        self.tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.size = 0
        self.watchers: list[None] = []  # one entry for each helper that is asked to watch the board
        try:
            for _ in range(min(config.NUMBA_NUM_THREADS, _Pool.most_threads) - 1):
                threading.Thread(None, self._help, "eagerflow", daemon=True).start()
                self.size += 1
        except RuntimeError:  # no new threads, as while Python exits
            pass

    def _help(self) -> None:
        while True:
            self.tasks.get()()

    @functools.cached_property
    def watching(self) -> Callable[[], None]:
        from eagerflow.kernels.cpu.sharing import write_helper
        from eagerflow.kernels.cpu.vectorised import compiled

        kernel = compiled(write_helper, "float32", "int64:1")

        def watch() -> None:
            kernel(self.board)
            self.watchers.pop()

        return watch


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@atexit.register
def _recall() -> None:
    """No helper may still be in compiled code when Numba frees it."""
    if _pool.cache_info().currsize and _pool().watchers:
        _pool().board[Board.RECALLED] = 1
        time.sleep(0.005)


def board(pieces: int) -> np.ndarray:
    """What a shared kernel takes first. Helpers are woken for that many pieces."""
    pool = _pool()
    while pieces > 1 and len(pool.watchers) < min(pool.size, pieces - 1):
        task, pool.board[Board.RECALLED] = pool.watching, 0
        pool.watchers.append(None)
        pool.tasks.put(task)
    return pool.board


def limit_threads(count: int) -> None:
    """From now on, at most this many work on a kernel."""
    _Pool.most_threads = count
    if _pool.cache_info().currsize:
        _pool().size = min(_pool().size, count - 1)


def threads() -> int:
    """How many can work at once."""
    return _pool().size + 1


def shares(length: int, elements: int) -> tuple[int, int]:
    """How many pieces to cut `range(length)` into, and their length, for this many elements."""
    step = max(-(-length // max(elements // _SHARED_PIECE, 1)), 1)
    return -(-length // step), step


def run_pieces(pieces: list[Callable[[], None]]) -> None:
    """Calls each piece once, in any order and on any thread."""
    if len(pieces) == 1:
        return pieces[0]()
    pool = _pool()
    job, pool.board[Board.RECALLED] = _Job(pieces, min(pool.size, len(pieces) - 1)), 1
    try:
        for seat in job.seats:
            pool.tasks.put(functools.partial(job.join, seat))
        job.work()
    finally:
        job.work()  # after Ctrl-C too: nothing is left half-written
        for seat in job.seats:
            seat.acquire()
    if job.errors:
        raise job.errors[0]


def split(kernel: Callable[..., None], scalars: Any, arrays: list[Any]) -> Callable[[], None]:
    """The call `kernel(scalars, *arrays)` on flat arrays, in pieces if they are long."""
    length = len(arrays[0])
    if length < 2 * PIECE:
        return functools.partial(kernel, scalars, *arrays)
    pieces: list[Callable[[], None]] = [
        functools.partial(kernel, scalars, *[array[start : start + PIECE] for array in arrays])
        for start in range(0, length, PIECE)
    ]
    return functools.partial(run_pieces, pieces)
