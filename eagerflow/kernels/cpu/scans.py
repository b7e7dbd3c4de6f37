"""Running sums, products and linear recurrences along one axis of a large array."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Int, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.reductions import NEUTRAL, TILE
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer, lanes_for
from eagerflow.kernels.expr import FLOAT64, Expr, apply, minimum, where


@vector_kernel
def _scan(
    code: Code, chunk: Chunk, tile: Int, *arrays: Pointer, function: str, most_lanes: int
) -> None:
    """`out[row] = function(out[row - 1], *inputs[row])`, carried in float64. `out` is the last.

    The chunk covers `tile` columns of one matrix. Rows may run backwards through memory.
    """
    code.lanes, (_, length, width) = min(code.lanes, most_lanes), arrays[0].shape
    tiles, neutral = (width + tile - 1) // tile, NEUTRAL.get(function, 0.0)
    running = Pointer(code, code.allocate("double", TILE + code.lanes), FLOAT64)

    def write_step(before: Expr, matrices: list[Pointer], row: Expr, c: Expr, count: Count) -> Expr:
        *inputs, out = [x.row(row) for x in matrices]
        seen = [x.load(c, count) for x in inputs]
        if function == "multiply_add":  # the first factor does not count
            seen[0] = where(row > 0, seen[0], 0.0)
        after = apply(function, before, *seen)
        out.store(c, after, count)
        return after

    for matrix, number in code.grid(chunk.start, chunk.stop, tiles):
        matrices, start = [x.row(matrix) for x in arrays], number * tile
        stop = minimum(start + tile, width)
        if most_lanes == 1:
            for c in code.range(start, stop):
                total = code.local(code.constant(neutral, FLOAT64))
                for row in code.range(0, length):
                    total.value = write_step(total.value, matrices, row, c, None)
        else:
            for row in code.range(0, length):
                for c, count in code.vectors(start, stop):
                    before = where(row > 0, running.load(c - start), neutral)
                    running.store(c - start, write_step(before, matrices, row, c, count))


def _as_three_axes(x: np.ndarray, axis: int) -> np.ndarray:
    is_flipped = x.strides[axis] < 0  # as for a reverse scan, which then needs no copy
    x = contiguous(np.flip(x, axis) if is_flipped else x)
    x = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    return x[:, ::-1] if is_flipped else x


def scanned(function: str, axis: int, *inputs: np.ndarray) -> np.ndarray:
    """The running "add", "multiply" or "multiply_add" of large arrays of one shape."""
    x = inputs[-1]
    result = np.empty(x.shape, x.dtype, like=x)
    result = np.flip(result, axis) if x.strides[axis] < 0 else result
    arrays = [_as_three_axes(each, axis) for each in (*inputs, result)]
    outer, _, inner = arrays[0].shape
    tile = TILE if outer > 1 else min(TILE, ceil_divide(inner, 32) * 16)
    task = pool.split(outer * ceil_divide(inner, tile), x.size)
    _scan(task, tile, *arrays, function=function, most_lanes=lanes_for(inner))
    return result
