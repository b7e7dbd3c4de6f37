"""Spreads a long loop over the cores.

Kernels are serial and release the GIL; plain threads run them on pieces. Numba's own parallel
layers are avoided: their workers spin against those of BLAS, die in a forked child, or abort when
two threads call them. These threads sleep when idle, and the caller takes pieces too, so it never
waits for a helper that has not found a free core.
"""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

# Elements in a piece. Waking a thread costs about as much as updating a fifth of one.
PIECE = 1 << 18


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


def _help(invitations: queue.SimpleQueue[tuple[_Job, threading.Lock]]) -> None:
    while True:
        job, seat = invitations.get()
        if seat.acquire(blocking=False):  # or else the job is over
            try:
                job.work()
            except BaseException as error:
                job.errors.append(error)
            seat.release()
        del job


@functools.cache
def _helpers() -> tuple[queue.SimpleQueue[Any], int]:
    from numba import config

    invitations: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for count in range(config.NUMBA_NUM_THREADS - 1):
        try:
            threading.Thread(None, _help, "eagerflow", (invitations,), daemon=True).start()
        except RuntimeError:  # no new threads, as while Python exits
            return invitations, count
    return invitations, config.NUMBA_NUM_THREADS - 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def run_pieces(pieces: list[Callable[[], None]]) -> None:
    """Calls each piece once, in any order and on any thread."""
    if len(pieces) == 1:
        return pieces[0]()
    invitations, count = _helpers()
    job = _Job(pieces, min(count, len(pieces) - 1))
    try:
        for seat in job.seats:
            invitations.put((job, seat))
        job.work()
    finally:
        job.work()  # after Ctrl-C too: nothing is left half-written
        for seat in job.seats:
            seat.acquire()
    if job.errors:
        raise job.errors[0]


def spans(length: int, elements: int) -> list[tuple[int, int]]:
    """`range(length)` cut into pieces, where all of it covers this many elements."""
    step = max(-(-length // max(elements // PIECE, 1)), 1)
    return [(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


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
