"""A `Program` as one vector loop over arrays that broadcast."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.source import VECTORISED
from eagerflow.kernels.cpu.vectorised import compiled
from eagerflow.kernels.scalar import Program

Shape = tuple[int, ...]
_SHORTEST_ROW = 4


def functions_for(real: str) -> frozenset[str]:
    """What a loop can compute. All but exp and tanh, within 3 ulp, round exactly as NumPy does."""
    return frozenset(VECTORISED).union(("exp", "tanh") if real == "float32" else ())


def write_loop(
    code: Any, program: Program, patterns: tuple[str, ...], start: Any, stop: Any, *arrays: Any
) -> None:
    """Over `start:stop` of the first axis. A pattern has "-" for each axis that is broadcast."""
    sizes = arrays[-1].shape

    def nest(axis: int, pointers: Sequence[Any]) -> None:
        low, high = (start, stop) if axis == 0 else (0, sizes[axis])
        if axis == len(sizes) - 1:
            return row(pointers, low, high)
        for index in code.range(low, high):
            moves = [pattern[axis] != "-" for pattern in patterns]
            pairs = zip(pointers, moves, strict=True)
            nest(axis + 1, [p + index * p.strides[axis] if move else p for p, move in pairs])

    def row(pointers: Sequence[Any], low: Any, high: Any) -> None:
        inputs = list(zip(pointers[: program.num_elements], patterns, strict=False))
        fixed = [pointer[0] if pattern[-1] == "-" else None for pointer, pattern in inputs]
        for index, count in code.vectors(high, low):
            values: dict[Any, Any] = {
                f"x{i}": pointer.load(index, count) if fixed[i] is None else fixed[i]
                for i, (pointer, _) in enumerate(inputs)
            }
            for name, function, args, _ in program.steps:
                values[name] = code.apply(function, *[values.get(arg, arg) for arg in args])
            for pointer, result in zip(pointers[len(inputs) :], program.results, strict=True):
                pointer.store(index, values.get(result, result), count)

    nest(0, arrays)


def _merged(shapes: Sequence[Shape], shape: Shape) -> tuple[Shape, list[str]]:
    """Fewer axes for the same loop, and each operand's pattern over those."""
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(axes, lambda axis: ["-x"[each[axis] != 1] for each in padded])
    groups = [(marks, math.prod(shape[axis] for axis in run)) for marks, run in runs]
    groups = groups or [(["x"] * len(shapes), 1)]
    patterns = ["".join(marks[i] for marks, _ in groups) for i in range(len(shapes))]
    return tuple([size for _, size in groups]), patterns


def is_worthwhile(shapes: Sequence[Shape]) -> bool:
    """Whether the rows are long enough for vectors."""
    sizes = _merged(shapes, np.broadcast_shapes(*shapes))[0]
    return sizes[-1] >= _SHORTEST_ROW or len(sizes) == 1


class Loop:
    """A program compiled for some shapes and dtypes: those of its elements, then of its results."""

    def __init__(
        self, program: Program, shapes: Sequence[Shape], dtypes: Sequence[np.dtype]
    ) -> None:
        self.shape = np.broadcast_shapes(*shapes)
        self.sizes, patterns = _merged([*shapes, *[self.shape] * len(program.results)], self.shape)
        self._result_dtypes = dtypes[len(shapes) :]
        self.views = [
            tuple([1 if mark == "-" else size for mark, size in zip(each, self.sizes, strict=True)])
            for each in patterns
        ]
        names = [dtype.name for dtype in dtypes]
        parameters = " ".join(["int int", *[f"{name}:{len(self.sizes)}" for name in names]])
        real = "float64" if "float64" in names else "float32"
        self.kernel = compiled(write_loop, real, parameters, program, tuple(patterns))
        self.spans = pool.spans(self.sizes[0], math.prod(self.sizes))

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        results = [np.empty(self.shape, dtype) for dtype in self._result_dtypes]
        self.run(*map(along_memory, (*arrays, *results), self.views))
        return results

    def run(self, *views: np.ndarray) -> None:
        """On arrays that went through `along_memory`. A result may be one of the elements."""
        if len(self.spans) == 1:
            return self.kernel(*self.spans[0], *views)
        pool.run_pieces([functools.partial(self.kernel, *span, *views) for span in self.spans])


def along_memory(array: np.ndarray, shape: Shape) -> np.ndarray:
    """The array in this shape, with rows that vectors can be loaded from."""
    view = array.reshape(shape)
    if view.strides[-1] != view.itemsize and shape[-1] > 1:
        view = view.copy()
    return view.view(np.uint16) if view.itemsize == 2 else view
