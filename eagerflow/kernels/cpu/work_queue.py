"""The machine code by which threads share a kernel's work, without Python or the GIL.

The work queue is an array of a few integers, and holds one task at a time: a function, its
arguments and a number of chunks. The caller posts its task, and takes chunks as the workers do. So
it only ever waits for a chunk that a worker has begun. If the queue is in use, it works alone.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from eagerflow.kernels.cpu.llvm import Local, typed
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import INT64, Expr, Index

# The fields of the queue.
IN_USE = 0  # 1 while a caller's task is in the queue
FUNCTION = 1
ARGUMENTS = 2
UNCLAIMED = 3  # chunks that no thread has begun
UNFINISHED = 4  # chunks that no thread has finished
TOTAL = 5  # the sum of the chunks' results
CLOSED = 6  # 1 when Python exits
DEPARTURES = 7  # how often a worker has stopped polling
HOLDS = 8  # callers that keep the workers awake: see `keeping_workers`
SIZE = 9
_POLLS_BETWEEN_YIELDS = 256
_POLLS_BEFORE_SLEEP = 16384  # some 300 microseconds, which bridges the Python between two kernels


class _Queue:
    """Writes atomic accesses to the queue's fields."""

    def __init__(self, code: Code, fields: Pointer) -> None:
        self._code, self._fields = code, fields

    def _at(self, field: int) -> str:
        return f"ptr {(self._fields + field).address}"

    def __getitem__(self, field: int) -> Expr:
        return self._code.compute(f"load atomic i64, {self._at(field)} acquire, align 8", INT64)

    def __setitem__(self, field: int, value: Index) -> None:
        stored = typed(self._code.as_expr(value))
        self._code.write(f"store atomic {stored}, {self._at(field)} release, align 8")

    def change(self, field: int, operation: str, value: Index) -> Expr:
        """Applies "add" or "xchg" (exchange), and returns the old value."""
        operand = typed(self._code.as_expr(value))
        text = f"atomicrmw {operation} {self._at(field)}, {operand} seq_cst"
        return self._code.compute(text, INT64)


def _idle(code: Code, polls: Local) -> None:
    """One more poll has found nothing. Now and then, another thread may have the core."""
    polls.value += 1
    if platform.machine().lower() in ("x86_64", "amd64"):
        code.write(code.call("llvm.x86.sse2.pause", "void"))
    if os.name == "posix":
        with code.when(polls.value % _POLLS_BETWEEN_YIELDS == 0):
            code.assign(code.call("sched_yield", "i32"))


def write_chunk(code: Code, function: Expr, arguments: Expr, index: Expr) -> Expr:
    """Calls a kernel's body."""
    callee, given = code.address(function), code.address(arguments)
    return code.compute(f"call i64 {callee}(ptr {given}, {typed(index)})", INT64)


def _take_chunks(code: Code, queue: _Queue) -> None:
    unclaimed = code.local(queue.change(UNCLAIMED, "add", -1))
    with code.repeat_while(lambda: unclaimed.value > 0):
        # The task stays in the queue at least until this chunk is finished.
        result = write_chunk(code, queue[FUNCTION], queue[ARGUMENTS], unclaimed.value - 1)
        with code.when(result != 0):
            queue.change(TOTAL, "add", result)
        queue.change(UNFINISHED, "add", -1)
        unclaimed.value = queue.change(UNCLAIMED, "add", -1)


def write_task(code: Code, address: Expr, count: Expr, function: Expr, arguments: Expr) -> Expr:
    """Sums `function(arguments, index)` over `count` chunks. An `address` of 0 means no queue."""
    queue = _Queue(code, Pointer(code, code.address(address), INT64))
    is_alone, total, polls = code.local(1), code.local(0), code.local(0)
    with code.when(address != 0):
        is_alone.value = queue.change(IN_USE, "xchg", 1)
    with code.when(is_alone.value != 0):
        for index in code.range(0, count):
            total.value += write_chunk(code, function, arguments, index)
    with code.when(is_alone.value == 0):
        queue[FUNCTION], queue[ARGUMENTS] = function, arguments
        queue[TOTAL], queue[UNFINISHED] = 0, count
        queue[UNCLAIMED] = count  # from here on, workers may begin
        _take_chunks(code, queue)
        with code.repeat_while(lambda: queue[UNFINISHED] > 0):
            _idle(code, polls)
        total.value = queue[TOTAL]
        queue[IN_USE] = 0
    return total.value


@contextmanager
def keeping_workers(code: Code, address: Expr) -> Iterator[None]:
    """While what is written inside runs, no worker goes to sleep: only Python could wake it."""
    queue = _Queue(code, Pointer(code, code.address(address), INT64))
    with code.when(address != 0):
        queue.change(HOLDS, "add", 1)
    yield
    with code.when(address != 0):
        queue.change(HOLDS, "add", -1)


def write_worker(code: Code, fields: Pointer) -> None:
    """Takes chunks until there have been none for a while, or the queue is closed."""
    queue, polls = _Queue(code, fields), code.local(0)
    with code.repeat_while(lambda: (polls.value < _POLLS_BEFORE_SLEEP) & (queue[CLOSED] == 0)):
        with code.when(queue[UNCLAIMED] > 0):
            _take_chunks(code, queue)
            polls.value = 0
        _idle(code, polls)
        with code.when((polls.value == _POLLS_BEFORE_SLEEP) & (queue[HOLDS] > 0)):
            polls.value = 0
    queue.change(DEPARTURES, "add", 1)
