"""`Executable`: a finished plan, encoded as commands for `machine`, and the loop that runs it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from eagerflow.interrupts import let_overdue_interrupt_in
from eagerflow.kernels import Shape
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.native import machine
from eagerflow.kernels.native.memory import ARENA, FIRST_ARRAY, Arenas, Place, lay_out
from eagerflow.kernels.native.plan import Command, InPython, Jump, Launch, Plan

_SPARE_WORDS = 3  # see `machine.compiled`


def _length(command: Command) -> int:
    if isinstance(command, Launch):
        return 5 + len(command.words) + 2 * len(command.arrays)
    return 1 if command is None else 3 if command.unless is None else 4


def _encoded(command: Command, positions: list[int]) -> list[int]:
    """The command's words, in the format that `machine` describes."""
    if command is None:
        return [machine.STOP]
    if isinstance(command, Jump):
        if (flag := command.unless) is None:
            return [machine.JUMP, positions[command.target], command.cost]
        offset = flag.block.offset + flag.offset
        return [machine.SKIP_UNLESS, positions[command.target], flag.block.slot, offset]
    kernel, chunks, words, arrays = command
    words = words[:]
    pairs: list[int] = []
    for index, block in arrays:
        words[index] += block.offset
        pairs += index, block.slot
    return [machine.LAUNCH, kernel.body, chunks, len(words), len(arrays), *words, *pairs]


class Executable:
    """Call it, from any thread, with a contiguous array for each of the plan's given blocks."""

    def __init__(self, plan: Plan, results: Sequence[Place], arenas: Arenas) -> None:
        self._arenas, self._num_given = arenas, plan.num_arrays
        self._fresh: list[tuple[Shape, np.dtype]] = []  # each run makes these, for its results
        self._results = [self._returned(place) for place in results]
        self._num_slots = FIRST_ARRAY + plan.num_arrays + len(self._fresh)
        for view, slot in plan.views:
            view.slot, slot.offset = self._num_slots, 8 * self._num_slots
            self._num_slots += 1
        self.size = lay_out([b for b in plan.blocks if b.slot == ARENA], 8 * self._num_slots)

        commands = [*plan.commands, None]
        positions = list(itertools.accumulate(map(_length, commands), initial=0))
        words = [word for command in commands for word in _encoded(command, positions)]
        self._words, self._end = np.array(words + [0] * _SPARE_WORDS, np.int64), len(words) - 1
        self._in_python = {
            positions[number]: (step, positions[step.next_command])
            for number, step in plan.in_python.items()
        }
        launches = [command for command in commands if isinstance(command, Launch)]
        self.num_launches = len(launches)
        self._most_chunks = max([launch.chunks for launch in launches], default=1)
        self._run = machine.compiled()
        # The words hold only the addresses of machine code and constants, so keep those alive.
        self._kept = {launch.kernel for launch in launches}, plan.constants

    def _returned(self, place: Place) -> int | Place:
        """Moves a result from the arena to an array that each run makes anew.

        Returns the number of that array if the result is all of it, and otherwise the place.
        """
        if (block := place.block.root).slot != ARENA:
            return place
        block.slot = FIRST_ARRAY + self._num_given + len(self._fresh)
        if place.fills(block):
            self._fresh.append((place.shape, place.dtype))
            return block.slot - FIRST_ARRAY
        self._fresh.append(((block.size,), np.dtype(np.uint8)))
        return place

    def __call__(self, given: list[np.ndarray]) -> list[np.ndarray]:
        arrays = (*given, *itertools.starmap(np.empty, self._fresh))
        arena, position = self._arenas.take(self.size), 0
        while True:
            queue = pool.task(self._most_chunks, 1)[0]
            position = self._run(self._words, position, queue, arena, id(arrays), len(arrays))
            if position == self._end:
                break
            if position in self._in_python:
                step, position = self._in_python[position]
                self._run_in_python(step, arena, arrays)
            let_overdue_interrupt_in()  # a long loop pauses for Ctrl-C
        results = [
            arrays[each] if isinstance(each, int) else self._array(each, arena, arrays)
            for each in self._results
        ]
        self._arenas.spare.append(arena)
        return results

    def _run_in_python(self, step: InPython, arena: np.ndarray, arrays: tuple) -> None:
        inputs = [self._array(x, arena, arrays) if type(x) is Place else x for x in step.inputs]
        for place, result in zip(step.outputs, step.function(*inputs), strict=True):
            if place.block.root.constant is None:
                self._array(place, arena, arrays)[...] = result

    def _array(self, place: Place, arena: np.ndarray, arrays: tuple) -> np.ndarray:
        block, offset, dtype, shape, strides = place
        root = block.root
        if block is not root:
            slots = arena[: 8 * self._num_slots].view(np.int64)
            offset += slots.item(block.slot) - slots.item(root.slot) - root.offset
        if root.slot == ARENA:
            return np.ndarray(shape, dtype, arena, root.offset + offset, strides)
        memory = arrays[root.slot - FIRST_ARRAY] if root.constant is None else root.constant
        return np.ndarray(shape, dtype, memory, offset, strides)
