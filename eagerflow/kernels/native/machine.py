"""The kernel that runs a plan. It is compiled once, and takes the plan as an array of commands."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow.kernels.cpu import launcher, work_queue
from eagerflow.kernels.cpu.compiler import Indices, Int, vector_kernel
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import INT64, Expr
from eagerflow.kernels.native.memory import ARENA, FIRST_ARRAY, NOWHERE

# The first word of a command, and those that follow it:
LAUNCH = 0  # a kernel, its chunks, its numbers of words and arrays; the words; (word, slot) pairs
SKIP_UNLESS = 1  # where to go on, and the slot and the offset of a bool
JUMP = 2  # where to go on, and what a turn of the loop costs
STOP = 3  # nothing: Python takes over
MOST_WORDS = 2048  # of a launch
# A loop returns to Python when its turns have cost this much, about in nanoseconds, for Ctrl-C.
_FUEL = 1 << 24
MOST_COST = _FUEL - 1
_TUPLE_ITEMS = tuple.__basicsize__ // 8


def _write_launch(code: Code, command: Pointer, slots: Pointer, queue: Expr) -> Expr:
    """Calls a kernel, and returns its number of faults."""
    function, chunks, count, arrays = [command[i] for i in range(1, 5)]
    words, pairs = Pointer(code, code.allocate("i64", MOST_WORDS), INT64), command + (5 + count)
    for index in code.range(0, count, code.lanes):
        words.store(index, command.load(5 + index))
    for index in code.range(0, 2 * arrays, 2):
        words[pairs[index]] = command[5 + pairs[index]] + slots[pairs[index + 1]]
    arguments, faults = code.integer(words.address), code.local(0)
    with code.when(chunks == 1):
        faults.value = work_queue.write_chunk(code, function, arguments, code.as_expr(0))
    with code.when(chunks > 1):
        faults.value = work_queue.write_task(code, queue, chunks, function, arguments)
    return faults.value


@vector_kernel
def _run(
    code: Code, commands: Indices, start: Int, queue: Int, arena: Pointer, arrays: Int, count: Int
) -> Expr:
    """Goes from `start` to a stop, a fault or the end of its fuel, and returns where that is.

    `arrays` is the address of a tuple of `count` arrays. The slots are at the start of the arena.
    """
    code.lanes = 4
    slots = Pointer(code, arena.address, INT64)
    items = Pointer(code, code.address(arrays), INT64) + _TUPLE_ITEMS
    slots[NOWHERE], slots[ARENA] = 0, code.integer(arena.address)
    for index in code.range(0, count):
        array = Pointer(code, code.address(items[index]), INT64)
        slots[FIRST_ARRAY + index] = array[launcher.DATA]
    position, fuel = code.local(start), code.local(_FUEL)
    with work_queue.keeping_workers(code, queue), code.repeat_while(lambda: fuel.value > 0):
        command = commands + position.value
        kind = command[0]
        with code.when(kind == LAUNCH):
            faults = _write_launch(code, command, slots, queue)
            with code.when(faults == 0):
                position.value += 5 + command[3] + 2 * command[4]
            with code.when(faults != 0):
                fuel.value = 0
        with code.when(kind == SKIP_UNLESS):
            flag = Pointer(code, code.address(slots[command[2]] + command[3]), np.dtype(bool))
            position.value = code.choose(flag[0], [command[1], position.value + 4])
        with code.when(kind == JUMP):
            fuel.value -= command[2]
            with code.when(fuel.value > 0):
                position.value = command[1]
        with code.when(kind == STOP):
            fuel.value = 0
    return position.value


@functools.cache
def compiled() -> Compiled:
    """The machine code of `_run`. It reads up to three words beyond the last command."""
    return _run.compiled((INT64, 1), (np.dtype(np.uint8), 0))
