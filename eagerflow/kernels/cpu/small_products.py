"""Products whose operands stay in the cache as they are. Eager calls leave these to BLAS."""

from __future__ import annotations

import functools
import math

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import with_adjacent_rows
from eagerflow.kernels.cpu.rows import write_row_sum
from eagerflow.kernels.cpu.thin_products import FEW
from eagerflow.kernels.cpu.tiles import Factors, Tiling, tiling_for, write_row, write_sums
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import minimum
from eagerflow.kernels.precision import MOST_IN_ONE_SUM

_LEAST_DOT = 16  # terms from which a thin result is faster as dot products than in tiles


@vector_kernel
def _in_tiles(
    code: Code,
    chunk: Chunk,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    *,
    tiling: Tiling,
    most_lanes: int,
) -> None:
    """The chunk covers matrices. `b` and `out` run along memory in their rows."""
    code.lanes, (_, height, depth), width = min(code.lanes, most_lanes), a.shape, b.shape[2]
    for matrix in code.range(chunk.start, chunk.stop):
        left, right, result = a.row(matrix), b.row(matrix), out.row(matrix)
        factors = Factors(
            left.row,
            lambda k: k * a.strides[2],
            lambda k, j, count, right=right: right.row(k).load(j, count),  # type: ignore[misc]
            result.row,
        )
        for j in code.range(0, width, tiling.vectors * code.lanes):
            starts = [j + v * code.lanes for v in range(tiling.vectors)]
            places = [(start, width - start if tiling.is_ragged else None) for start in starts]
            for i in code.range(0, height, tiling.height):
                # Rows beyond the last repeat it, and store the same values again.
                rows = [minimum(i + r, height - 1) for r in range(tiling.height)]
                term = functools.partial(factors.term, places)
                tile = write_sums(code, list(map(left.row, rows)), (0, depth), term, len(starts))
                for row, sums in zip(rows, tile, strict=True):
                    write_row(result.row(row), sums, places)


@vector_kernel
def _in_dots(code: Code, chunk: Chunk, a: Pointer, b: Pointer, out: Pointer) -> None:
    """`out = a @ b.mT`. The chunk covers matrices."""
    for matrix in code.range(chunk.start, chunk.stop):
        for i in code.range(0, a.shape[1]):
            for j in code.range(0, b.shape[1]):
                x, y = a.row(matrix).row(i), b.row(matrix).row(j)
                out.row(matrix).row(i)[j] = write_row_sum(
                    code, a.shape[2], lambda *at, x=x, y=y: x.load(*at) * y.load(*at)
                )


def _runs_along_rows(x: np.ndarray) -> bool:
    return x.strides[-1] == x.itemsize or x.shape[-1] == 1


def of_small_operands(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, for sums that are not empty."""
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    (height, depth), width = left.shape[-2:], right.shape[-1]
    if width == 1 < height and _runs_along_rows(left.mT):
        return of_small_operands(right.mT, left.mT).mT
    result = np.empty((*batch, height, width), left.dtype, like=left)
    a, b, out = [
        np.broadcast_to(x, batch + x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])
        for x in (left, right, result)
    ]
    task = pool.split(len(out), result.size * depth // 16)
    has_dots = min(height, width) < FEW and depth >= _LEAST_DOT and _runs_along_rows(b.mT)
    if depth > MOST_IN_ONE_SUM or (has_dots and _runs_along_rows(a)):  # dots add up in blocks
        _in_dots(task, with_adjacent_rows(a), with_adjacent_rows(b.mT), out)
        return result
    tiling = tiling_for(left.dtype, width)
    tiling = tiling._replace(
        height=min((tiling.height, 4, 1), key=lambda n: _estimated_time(height, n))
    )
    lanes = lanes_for(2 * width - 1, may_be_scalar=False)
    b = b if _runs_along_rows(b) else with_adjacent_rows(b)
    _in_tiles(task, a, b, out, tiling=tiling, most_lanes=lanes)
    return result


def _estimated_time(height: int, rows: int) -> int:
    """About the time for so many rows in tiles of `rows`. Each also loads the right operand."""
    return ceil_divide(height, rows) * (rows + 1)
