"""Spreads a long loop over the cores.

Kernels are serial and release the GIL; plain threads run them on pieces. Numba's own parallel
layers are avoided: their workers spin against those of BLAS, die in a forked child, or abort when
two threads call them. These threads sleep when idle, and the caller takes pieces too, so it never
waits for a helper that has not found a free core.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import Any

# Elements in a piece. Waking a thread costs about as much as updating a fifth of one.
PIECE = 1 << 18


@functools.cache
def _helpers() -> tuple[Any, int]:
    from concurrent.futures import ThreadPoolExecutor

    from numba import config

    count = config.NUMBA_NUM_THREADS - 1
    return ThreadPoolExecutor(max(count, 1), "eagerflow"), count


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)


def _work(pieces: deque[Callable[[], None]]) -> None:
    while True:
        try:
            piece = pieces.popleft()
        except IndexError:
            return
        piece()


def run_pieces(pieces: list[Callable[[], None]]) -> None:
    """Calls each piece once, in any order and on any thread."""
    if len(pieces) == 1:
        return pieces[0]()
    executor, count = _helpers()
    queue, futures = deque(pieces), []
    try:
        with contextlib.suppress(RuntimeError):  # no new threads, as while Python exits
            for _ in range(min(count, len(pieces) - 1)):
                futures.append(executor.submit(_work, queue))
        _work(queue)
    finally:
        _work(queue)  # after Ctrl-C too: nothing is left half-written
        for future in futures:
            if not future.cancel():
                future.result()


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
