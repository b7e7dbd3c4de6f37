"""A formula inside the loops of another kernel, which saves a pass over memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from eagerflow.kernels import Shape
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, Index
from eagerflow.kernels.scalar import ScalarProgram


class Formula(NamedTuple):
    """A program, and for each of its elements whether that is the same all along a row."""

    program: ScalarProgram
    is_broadcast: tuple[bool, ...]

    @classmethod
    def on(cls, program: ScalarProgram, arrays: Sequence[np.ndarray]) -> Self:
        """The formula that runs `program` on these arrays, which come from `seen_as`."""
        return cls(program, tuple([not x.strides[-1] for x in arrays[: program.num_elements]]))


def can_be_seen_as(own: Shape, shape: Shape, view: Shape) -> bool:
    """Whether `seen_as` needs no copy for a contiguous array of the shape `own`."""
    try:
        np.broadcast_to(np.empty(own, bool), shape).reshape(view, copy=False)
    except ValueError:
        return False
    return True


def seen_as(x: np.ndarray, shape: Shape, view: Shape) -> np.ndarray:
    """Broadcast to `shape` and reshaped to `view`. Each row is adjacent elements, or just one."""
    x = (x if x.shape == shape else np.broadcast_to(x, shape)).reshape(view)
    return x if x.strides[-1] in (0, x.itemsize) else x.copy()


class Computed:
    """Stands in for a `Pointer` to the last result of a formula, which need not be in memory.

    The arrays are the formula's elements, and then those of its results that each load stores.
    """

    def __init__(self, code: Code, formula: Formula, arrays: Sequence[Pointer]) -> None:
        self._code, self._formula, self._arrays = code, formula, arrays
        self.shape = arrays[0].shape

    def row(self, index: Index) -> Computed:
        return Computed(self._code, self._formula, [x.row(index) for x in self._arrays])

    def __add__(self, columns: Index) -> Computed:
        moved = [x + columns * x.strides[-1] for x in self._arrays]
        return Computed(self._code, self._formula, moved)

    def load(self, index: Index, count: Count = None) -> Expr:
        """Computes a vector of the last result. The lanes from `count` on are undefined."""
        code, (program, is_broadcast) = self._code, self._formula
        elements = [
            code.vector(x[0]) if is_fixed else x.load(index, count)
            for x, is_fixed in zip(self._arrays, is_broadcast, strict=False)
        ]
        results = code.run_program(program, elements, {})
        for x, result in zip(self._arrays[len(elements) :], results, strict=False):
            x.store(index, result, count)
        return code.vector(results[-1])


def source(code: Code, formula: Formula | None, arrays: Sequence[Pointer]) -> Pointer | Computed:
    """What a kernel loads from: its only array, or else the formula's result on all of them."""
    return arrays[0] if formula is None else Computed(code, formula, arrays)
