"""Products that are too thin for tiles: with a vector, or of many small matrices."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous, with_adjacent_rows
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.cpu.rows import write_row_sum
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import minimum, multiply_add, where

FEW = 4  # a result is thin if it has fewer rows or columns
_BLOCK, _TILE = 256, 1024  # rows and columns of the large operand that a thread takes at a time
_AT_ONCE = 8  # of those rows, for each store


@vector_kernel
def _small_products(
    code: Code, chunk: Chunk, a: Pointer, b: Pointer, out: Pointer, *, most_lanes: int
) -> None:
    """The chunk covers the rows of all matrices."""
    code.lanes, (_, height, depth) = min(code.lanes, most_lanes), a.shape
    for matrix, i in code.grid(chunk.start, chunk.stop, height):
        line, right = a.row(matrix).row(i), b.row(matrix)
        for c, count in code.vectors(0, out.shape[2]):
            total = code.local(code.vector(0.0))
            for k in code.range(0, depth):
                total.value = multiply_add(line.row(k)[0], right.row(k).load(c, count), total.value)
            out.row(matrix).row(i).store(c, total.value, count)


def of_small_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, where each matrix of `right` is small."""
    depth, width = right.shape[-2:]
    out = np.empty((*left.shape[:-1], width), left.dtype, like=left)
    arrays = [x.reshape(-1, *x.shape[-2:]) for x in (left, contiguous(right), out)]
    task = pool.split(out.size // width, out.size * depth)
    _small_products(task, *arrays, most_lanes=lanes_for(width, may_be_scalar=width == 1))
    return out


@vector_kernel
def _dots(code: Code, chunk: Chunk, few: Pointer, many: Pointer, out: Pointer) -> None:
    """`out = many @ few.T`. The chunk covers the rows of `many`."""
    for i, j in code.grid(chunk.start * few.shape[0], chunk.stop * few.shape[0], few.shape[0]):
        x, y = many.row(i), few.row(j)
        out.row(i).row(j)[0] = write_row_sum(
            code, few.shape[1], lambda *at, x=x, y=y: x.load(*at) * y.load(*at)
        )


@vector_kernel
def _weighted_rows(
    code: Code,
    chunk: Chunk,
    weights: Pointer,
    x: Pointer,
    out: Pointer,
    *,
    height: int,
    most_lanes: int,
) -> None:
    """`out[block]` gets `weights @ x` over a block of the rows of `x`. The chunk covers tiles."""
    code.lanes, (depth, width) = min(code.lanes, most_lanes), x.shape
    for block, tile in code.grid(chunk.start, chunk.stop, (width + _TILE - 1) // _TILE):
        top, bottom = block * _BLOCK, minimum((block + 1) * _BLOCK, depth)
        for first in code.range(top, bottom, _AT_ONCE):
            for c, count in code.vectors(tile * _TILE, minimum((tile + 1) * _TILE, width)):
                totals = [code.local(code.vector(0.0)) for _ in range(height)]
                for k in code.range(first, minimum(first + _AT_ONCE, bottom)):
                    values = x.row(k).load(c, count)
                    for r, total in enumerate(totals):
                        total.value = multiply_add(weights.row(r).row(k)[0], values, total.value)
                for r, total in enumerate(totals):
                    target = out.row(block).row(r)
                    before = where(first > top, target.load(c, count), 0.0)
                    target.store(c, before + total.value, count)


def of_thin_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for two matrices, where the result is thin. The large one is read once."""
    is_tall = len(left) > right.shape[1]
    few, many = (right.T, left.T) if is_tall else (left, right)
    (height, depth), width = few.shape, many.shape[1]
    if many.strides[0] == many.itemsize:
        out = np.empty((len(left), right.shape[1]), left.dtype, like=left)
        task = pool.split(width, many.size * height)
        _dots(task, contiguous(few), many.T, out if is_tall else out.T)
        return out
    parts = np.empty((ceil_divide(depth, _BLOCK), height, width), left.dtype, like=left)
    task = pool.split(len(parts) * ceil_divide(width, _TILE), many.size * height)
    lanes = lanes_for(width, may_be_scalar=False)
    _weighted_rows(task, few, with_adjacent_rows(many), parts, height=height, most_lanes=lanes)
    total = summed(parts, (0,), False)
    return contiguous(total.T) if is_tall else total
