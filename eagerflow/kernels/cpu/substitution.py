"""Triangular systems with many right-hand sides.

SciPy's BLAS could solve them, but its threads would spin beside NumPy's and ours.
"""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import ceil_divide, lapack
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import copy_into
from eagerflow.kernels.cpu.reductions import is_large
from eagerflow.kernels.cpu.tiles import write_sums
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import Expr, minimum

_HEIGHT, _VECTORS = 4, 2  # of a tile
_STRIP = 32  # columns, in whole tiles


@vector_kernel
def _substitute(code: Code, chunk: Chunk, matrices: Pointer, sides: Pointer) -> None:
    """Turns each of `sides` into its solution, for lower triangles. The chunk covers strips."""
    _, size, width = sides.shape
    for number, strip in code.grid(chunk.start, chunk.stop, (width + _STRIP - 1) // _STRIP):
        a, x = matrices.row(number), sides.row(number)
        stop = minimum((strip + 1) * _STRIP, width)
        for start in code.range(strip * _STRIP, stop, _VECTORS * code.lanes):
            _write_columns(code, a, x + start, size, width - start)


def _write_columns(code: Code, a: Pointer, x: Pointer, size: Expr, width: Expr) -> None:
    """Solves for a tile's width of columns, from the top down."""
    places = [(v * code.lanes, width - v * code.lanes) for v in range(_VECTORS)]

    def term(k: Expr) -> tuple[Expr, list[Expr]]:
        return k * a.strides[1], [x.row(k).load(*place) for place in places]

    for top in code.range(0, size, _HEIGHT):
        lines = [a.row(minimum(top + r, size - 1)) for r in range(_HEIGHT)]
        known = write_sums(code, lines, (0, top), term, _VECTORS)
        for r, line in enumerate(lines):
            with code.when(top + r < size):
                for v, (start, count) in enumerate(places):
                    rest = x.row(top + r).load(start, count) - known[r][v].value
                    solved = rest / line.row(top + r)[0]
                    x.row(top + r).store_up_to(start, solved, count)
                    for below in range(r + 1, _HEIGHT):
                        known[below][v].value += lines[below].row(top + r)[0] * solved


def triangular_solve(matrix: np.ndarray, rhs: np.ndarray, lower: bool) -> np.ndarray:
    """See `kernels.lapack.triangular_solve`."""
    if not (is_large(rhs) and rhs.ndim > 1 and rhs.shape[-1] >= 8 and matrix.size):
        return lapack.triangular_solve(matrix, rhs, lower)
    lapack.check_system(matrix, rhs)
    (size, width), batch = rhs.shape[-2:], np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    result = np.empty((*batch, size, width), rhs.dtype)
    copy_into(result, np.broadcast_to(rhs, result.shape))
    a = np.broadcast_to(matrix, (*batch, size, size)).reshape(-1, size, size)
    x = result.reshape(-1, size, width)
    if not lower:  # seen backwards, it is a lower triangle
        a, x = a[:, ::-1, ::-1], x[:, ::-1]
    strips = math.prod(batch) * ceil_divide(width, _STRIP)
    _substitute(pool.split(strips, result.size * size // 8), a, x)
    return result
