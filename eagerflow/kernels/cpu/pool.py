"""The worker threads, which take chunks of parallel kernels from the work queue.

Numba's own parallel layers are avoided: their workers spin against those of BLAS, die in a forked
child, or abort when two threads call them. Here the caller takes chunks too, so it never waits for
a worker without a free core, and workers sleep after a fraction of a millisecond without work.

A *task* is a range of indices that a kernel covers, and a *chunk* is the part of that range which
one thread takes at a time.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from functools import partial

import numpy as np

from eagerflow.interrupts import imported, uninterrupted, with_lock
from eagerflow.kernels import Write, at_most_once, ceil_divide
from eagerflow.kernels.cpu import work_queue
from eagerflow.kernels.cpu.compiler import Indices, Task, vector_kernel
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.vector_code import Code

CHUNK = 1 << 15  # elements that are worth handing to another thread
_most_threads = sys.maxsize


@vector_kernel
def _serve(code: Code, fields: Indices) -> None:
    work_queue.write_worker(code, fields)


class _Pool:
    """The work queue, and threads that sleep until `wake` sends them to poll it."""

    def __init__(self) -> None:
        self.fields = np.zeros(work_queue.SIZE, np.int64)
        self.address: int = self.fields.ctypes.data
        self.size = 0
        self._lock = threading.RLock()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._num_wakeups = 0
        self._is_started = False

    def start(self) -> None:
        if not self._is_started:
            uninterrupted(self._start)

    def _start(self) -> None:
        self._serve = _serve.compiled((self.fields.dtype, 1))
        with self._lock, contextlib.suppress(RuntimeError):  # while Python exits, no thread starts
            while self.size < threads() - 1:
                threading.Thread(None, self._work, "eagerflow", daemon=True).start()
                self.size += 1
        self._is_started = True

    def _work(self) -> None:
        while True:
            self._wakeups.get()
            self._serve(self.fields)

    def awake(self) -> int:
        """How many workers poll the queue, or are on their way there."""
        return self._num_wakeups - self.fields.item(work_queue.DEPARTURES)

    def wake(self, count: int) -> None:
        """Wakes workers until `count` of them are awake, or all are."""
        self.start()
        while self.awake() < min(count, self.size, _most_threads - 1):
            with_lock(self._lock, self._wake_one)

    def _wake_one(self) -> None:
        self._num_wakeups += 1
        self._wakeups.put(None)


_pool = _Pool()


def _forget_workers() -> None:
    """A forked child has none of the threads, and must not finish its parent's task."""
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


@atexit.register
def _close() -> None:
    """No worker may still be in compiled code when Numba frees it. Later kernels run alone."""
    limit_threads(1)
    _pool.fields[work_queue.CLOSED] = 1
    deadline = time.monotonic() + 1
    while _pool.awake() > 0 and time.monotonic() < deadline:
        time.sleep(0.0005)
    if _pool.size:
        time.sleep(0.001)  # a worker that has just left the queue needs the GIL to return


def limit_threads(count: int) -> None:
    """From now on, at most this many threads work on a kernel."""
    global _most_threads
    _most_threads = count


def threads() -> int:
    """How many threads may work on a kernel at once, the caller included."""
    return min(imported("numba").config.NUMBA_NUM_THREADS, _most_threads)


def chunk_length(length: int, elements: int) -> int:
    """How much of `range(length)` makes a chunk, if the whole range stands for so many elements."""
    return ceil_divide(length, elements // CHUNK or 1) or 1


def alone(length: int) -> Task:
    """The task of covering `range(length)` in one chunk, on the caller's thread."""
    return 0, length, length or 1


def task(length: int, step: int) -> Task:
    """The task of covering `range(length)` in chunks of `step`. Workers are woken for it now."""
    if length <= step:
        return 0, length, step
    _pool.wake((length - 1) // step)
    return _pool.address, length, step


def split(length: int, elements: int) -> Task:
    """The task for `range(length)`, in as many chunks as so many elements are worth."""
    return task(length, chunk_length(length, elements)) if elements > CHUNK else alone(length)


def deferred(kernel: Compiled, length: int, step: int, *arrays: np.ndarray) -> Write:
    """Prepares the call `kernel(task(length, step), *arrays)`, so that making it cannot fail."""
    if length <= step:
        return partial(kernel, (0, length, step), *arrays)
    _pool.start()
    run = at_most_once(kernel, (_pool.address, length, step), *arrays)

    def write() -> None:
        _pool.wake((length - 1) // step)
        run()

    return write
