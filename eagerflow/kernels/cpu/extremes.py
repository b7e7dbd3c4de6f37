"""`argmax` and `argmin` along one axis of a large array."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.reductions import NEUTRAL, TILE
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer, lanes_for
from eagerflow.kernels.expr import Expr, apply, minimum, where


@vector_kernel
def _find_extreme(
    code: Code, chunk: Chunk, x: Pointer, places: Pointer, *, function: str, most_lanes: int
) -> None:
    """The chunk covers tiles of the columns of one `x[i]`."""
    code.lanes, (_, length, width) = min(code.lanes, most_lanes), x.shape
    tiles = (width + TILE - 1) // TILE
    for matrix, number in code.grid(chunk.start, chunk.stop, tiles):
        rows, start = x.row(matrix), number * TILE
        for c, count in code.vectors(start, minimum(start + TILE, width)):
            _, place = _write_extreme(code, function, length, rows + c, x.strides[1], count)
            places.row(matrix).store(c, place, count)


def _write_extreme(
    code: Code, function: str, length: Expr, x: Pointer, step: Expr | int, count: Count
) -> tuple[Expr, Expr]:
    """For each lane, the best of `length` vectors that are `step` apart, and the first's number."""
    best = code.local(code.vector(NEUTRAL[function]))
    place = code.local(code.vector(0).astype(np.int32))
    for row in code.range(0, length):
        seen = x.load(row * step, count)
        wins = seen > best.value if function == "maximum" else seen < best.value
        best.value = where(wins, seen, best.value)
        place.value = where(wins, row.astype(np.int32), place.value)
    return best.value, place.value


@vector_kernel
def _find_in_rows(code: Code, chunk: Chunk, x: Pointer, places: Pointer, *, function: str) -> None:
    """For rows of at least one whole vector. The last vector overlaps the one before it."""
    length = x.shape[1]
    for row in code.range(chunk.start, chunk.stop):
        line = x.row(row)
        best, number = _write_extreme(code, function, length // code.lanes, line, code.lanes, None)
        place = number.astype(np.int64) * code.lanes + code.lane_numbers()
        last = line.load(length - code.lanes)
        wins = last > best if function == "maximum" else last < best
        place = where(wins, length - code.lanes + code.lane_numbers(), place)
        best = where(wins, last, best)
        extreme = code.across(lambda a, b: apply(function, a, b), best)
        places[row] = code.across(minimum, where(best == extreme, place, length))


def extreme_places(function: str, x: np.ndarray, axis: int) -> np.ndarray:
    """The first position of the "maximum" or "minimum" of a large array. NaN never wins."""
    rows = contiguous(x).reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    outer, length, inner = rows.shape
    places = np.empty((outer, inner), np.int64, like=x)
    if inner == 1 and length >= 16:
        _find_in_rows(pool.split(outer, x.size), rows[..., 0], places, function=function)
    else:
        task = pool.split(outer * ceil_divide(inner, TILE), x.size)
        _find_extreme(task, rows, places, function=function, most_lanes=lanes_for(inner))
    return places.reshape(x.shape[:axis] + x.shape[axis + 1 :])
