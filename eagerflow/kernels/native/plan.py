"""`Plan`: collects kernel launches, branches and loops, and the memory that they need."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import launcher
from eagerflow.kernels.cpu.launcher import Machinery
from eagerflow.kernels.native import machine
from eagerflow.kernels.native.memory import (
    FIRST_ARRAY,
    NOWHERE,
    Block,
    Place,
)

_LAUNCH_COST = 20  # see `machine.JUMP`. Each element of an operand adds one.


class NotNative(TypeError):
    """A kernel needs something that a plan cannot do, such as a look at a value."""


class InPython(NamedTuple):
    """The Python that replaces some commands after a fault: `outputs[:] = function(*inputs)`."""

    function: Callable[..., Sequence[np.ndarray]]
    inputs: Sequence[Place | object]
    outputs: Sequence[Place]
    next_command: int


class Launch(NamedTuple):
    """The command that calls a kernel, with its arguments as 64-bit words."""

    kernel: Machinery
    chunks: int
    words: list[int]
    arrays: list[tuple[int, Block]]  # which words are offsets into blocks


@dataclass
class Jump:
    """The command that goes on at `target`: always, or unless the bool at `unless` is true."""

    target: int = 0
    unless: Place | None = None
    cost: int = 0


Command: TypeAlias = Launch | Jump | None  # None is a stop


class Plan:
    """See `kernels.native`. Times are counted in commands."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.num_arrays = 0  # that a run is given
        self.blocks: list[Block] = []  # in the arena
        self.views: list[tuple[Block, Block]] = []  # see `moving_block`
        self.in_python: dict[int, InPython] = {}  # for each command that may stop
        self.constants: list[np.ndarray] = []
        self._cost = 0

    def block(self, size: int) -> Block:
        """New memory in the arena."""
        self.blocks.append(Block(size, len(self.commands), len(self.commands)))
        return self.blocks[-1]

    def given_block(self) -> Block:
        """The block of the next array that a run is given."""
        self.num_arrays += 1
        return Block(0, 0, 0, FIRST_ARRAY + self.num_arrays - 1)

    def constant_block(self, array: np.ndarray) -> Block:
        """The block of a contiguous array that never changes."""
        self.constants.append(array)
        return Block(0, 0, 0, NOWHERE, array.ctypes.data, constant=array)

    def moving_block(self, parent: Block) -> tuple[Block, Block]:
        """The block of a view whose start is known only in a run, and one for that address."""
        block, slot = Block(0, 0, 0, parent=parent), Block(0, 0, 0)
        self.views.append((block, slot))
        return block, slot

    def use(self, places: Sequence[Place | object]) -> None:
        """Keeps their memory until after the next command."""
        for place in places:
            if isinstance(place, Place):
                place.block.root.last_use = len(self.commands)

    def launch(self, kernel: Machinery, args: Sequence[Place | Sequence[int] | float]) -> None:
        """Adds a call. Its arguments are as for the compiled kernel, with places for arrays."""
        if kernel.returns_value:
            raise NotNative("Python needs the result of this kernel.")
        words: list[int] = []
        arrays, chunks = [], 1
        for parameter, arg in zip(kernel.parameters, args, strict=True):
            if isinstance(arg, Place):
                arrays.append((len(words), arg.block))
                words += [arg.offset, *arg.shape[: parameter.rank], *arg.strides[: parameter.rank]]
                self._cost += math.prod(arg.shape)
            elif isinstance(arg, Sequence):
                words += [0, *arg[1:]]
                chunks = ceil_divide(*arg[1:])
            elif parameter.kind == launcher.FLOAT:
                words += struct.unpack("q", struct.pack("d", arg))
            else:
                words.append(int(arg))
        if len(words) > machine.MOST_WORDS:
            raise NotNative("This kernel has too many operands.")
        self.use(args)
        self._cost += _LAUNCH_COST
        self.commands.append(Launch(kernel, chunks, words, arrays))

    def stop(self) -> None:
        """Adds a command that always goes to Python: see `or_in_python`."""
        self.commands.append(None)

    def or_in_python(
        self,
        start: int,
        function: Callable[..., Sequence[np.ndarray]],
        inputs: Sequence[Place | object],
        outputs: Sequence[Place],
    ) -> None:
        """If a command from `start` on stops or finds a fault, the function does their work."""
        step = InPython(function, inputs, outputs, len(self.commands))
        for number, command in enumerate(self.commands[start:], start):
            may_stop = command is None or (type(command) is Launch and command.kernel.may_fault)
            if may_stop and number not in self.in_python:
                self.in_python[number] = step
                self.use([*inputs, *outputs])

    def undo(self, start: int) -> None:
        """Drops the commands from `start` on."""
        for number in range(start, len(self.commands)):
            self.in_python.pop(number, None)
        del self.commands[start:]
        while self.blocks and self.blocks[-1].first_use > start:
            self.blocks.pop()

    @contextmanager
    def when(self, flag: Place) -> Iterator[None]:
        """The commands that are added inside run only if the bool holds."""
        self.use([flag])
        self.commands.append(skip := Jump(unless=flag))
        yield
        skip.target = len(self.commands)

    @contextmanager
    def repeat_while(self, flag: Place) -> Iterator[None]:
        """The commands that are added inside run again and again, while the bool holds."""
        start, cost, older = len(self.commands), self._cost, len(self.blocks)
        with self.when(flag):
            yield
            for block in self.blocks[:older]:
                if block.last_use >= start:  # the next turn needs it too
                    block.last_use = len(self.commands)
            self.commands.append(Jump(start, cost=min(self._cost - cost + 1, machine.MOST_COST)))
