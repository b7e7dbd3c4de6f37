"""Matrix products from tiles that stay in registers.

One form finds its left operand and its result through tables of offsets. With the right tables it
is a convolution, or either of its gradients, and no patch is ever copied. The other takes the place
of BLAS for products of a middle size. BLAS would wake its threads for those, and they then spin for
milliseconds on the cores that the next convolution needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagerflow.kernels import matrices
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.vectorised import FLOATS, compiled, vector_size

_LEAST, _MOST = 1 << 18, 1 << 24  # multiply-adds in one product
_PER_ELEMENT = 8  # multiply-adds that take as long as one element of an update
_DEPTH_IN_CACHE = 512


class Tile(NamedTuple):
    """The shape of the sums that stay in registers."""

    height: int
    vectors: int
    is_ragged: bool  # the last vector of a row may be partial


def _tile_for(dtype: np.dtype, width: int) -> tuple[Any, ...]:
    lanes, registers = vector_size(dtype)
    needed, widest = -(-width // lanes), registers // 8
    vectors = -(-needed // -(-needed // widest))  # the fewest passes, and those even
    height = 8 if vectors <= widest // 2 else 6
    return height, vectors, width % (vectors * lanes) != 0


def _write_tiles(
    code: Any, tile: Tile, sizes: Any, a: Any, columns: Any, b: Any, out: Any, adds: Any
) -> None:
    """`out(i)[j] = sum(a(i)[columns(k)] * b[k, j] for k in first:last)`, or `+=`."""
    count, first, last, width = sizes
    for j in code.range(0, width, tile.vectors * code.lanes):
        starts = [j + v * code.lanes for v in range(tile.vectors)]
        places = [(start, width - start if tile.is_ragged else None) for start in starts]
        for i in code.range(0, count, tile.height):
            lines = [a(np.minimum(i + r, count - 1)) for r in range(tile.height)]
            cells = [[code.cell(0.0) for _ in places] for _ in lines]
            for k in code.range(first, last):
                column, right = columns(k), [(b + k * b.strides[-2]).load(*at) for at in places]
                for line, sums in zip(lines, cells, strict=True):
                    left = line[column]
                    for cell, vector in zip(sums, right, strict=True):
                        cell.value = code.multiply_add(left, vector, cell.value)
            for r, sums in enumerate(cells):
                with code.when(i + r < count):
                    target = out(i + r)
                    for cell, (start, lanes) in zip(sums, places, strict=True):
                        with code.when(adds):
                            cell.value = cell.value + target.load(start, lanes)
                        target.store(start, cell.value, lanes)


def write_gathered(
    code: Any,
    tile: Any,
    a: Any,
    rows: Any,
    columns: Any,
    b: Any,
    out: Any,
    out_rows: Any,
    block: Any,
    adds: Any,
) -> None:
    """`out[out_rows[i] + j] = sum(a[rows[i] + columns[k]] * b[k, j] for k)`, or `+=`."""
    (count,), (depth, width) = rows.shape, b.shape
    for first in code.range(0, depth, block):
        sizes = count, first, np.minimum(first + block, depth), width
        finders = lambda i: a + rows[i], columns.__getitem__, b, lambda i: out + out_rows[i]
        _write_tiles(code, Tile(*tile), sizes, *finders, first + adds > 0)


@functools.cache
def gathered_product(dtype: np.dtype, width: int) -> Callable[..., None]:
    """The kernel of `write_gathered` for a result of this width."""
    parameters = "real:1 int64:1 int64:1 real:2 real:1 int64:1 int int"
    return compiled(write_gathered, dtype.name, parameters, _tile_for(dtype, width))


def _each_matrix(code: Any, write: Callable[..., None], *arrays: Any, axis: int = 0) -> None:
    if axis == len(arrays[0].shape) - 2:
        return write(*arrays)
    for index in code.range(0, arrays[0].shape[axis]):
        _each_matrix(code, write, *[x + index * x.strides[axis] for x in arrays], axis=axis + 1)


def write_matmul(code: Any, tile: Any, *arrays: Any) -> None:
    """`out = a @ b`, where `a` may have any strides."""

    def write(a: Any, b: Any, out: Any) -> None:
        (count, depth), (down, across) = a.shape[-2:], a.strides[-2:]
        finders = lambda i: a + i * down, lambda k: k * across, b, lambda i: out + i * b.shape[-1]
        for first in code.range(0, depth, _DEPTH_IN_CACHE):
            sizes = count, first, np.minimum(first + _DEPTH_IN_CACHE, depth), b.shape[-1]
            _write_tiles(code, Tile(*tile), sizes, *finders, first > 0)

    _each_matrix(code, write, *arrays)


def write_transpose(code: Any, *arrays: Any) -> None:
    """`out = x.mT`, a square of vectors at a time."""

    def write(x: Any, out: Any) -> None:
        height, width = x.shape[-2:]
        for i in code.range(0, height, code.lanes):
            for j in code.range(0, width, code.lanes):
                rows = [
                    x + np.minimum(i + r, height - 1) * x.strides[-2] for r in range(code.lanes)
                ]
                square = code.transposed([row.load(j, width - j) for row in rows])
                for r, vector in enumerate(square):
                    with code.when(j + r < width):
                        out.store((j + r) * height + i, vector, height - i)

    _each_matrix(code, write, *arrays)


@functools.cache
def _kernel(dtype: np.dtype, rank: int, width: int | None) -> Callable[..., None]:
    if width is None:
        return compiled(write_transpose, dtype.name, f"real:{rank} " * 2)
    return compiled(write_matmul, dtype.name, f"real:{rank} " * 3, _tile_for(dtype, width))


def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    """See `kernels.matrices.matmul`."""
    left, right = a.mT if transpose_a else a, b.mT if transpose_b else b
    *batch, depth, width = right.shape
    work = a.size * width
    if work <= _LEAST and not batch and depth == left.shape[-1] != 1:
        return left @ right
    is_ours = work > _LEAST and work <= _MOST * math.prod(batch) and a.dtype in FLOATS
    if not is_ours or left.shape != (*batch, left.shape[-2], depth) or width < 4:
        return matrices.matmul(left, right, False, False)
    if right.strides[-1] != right.itemsize:
        source, right = right.mT, np.empty(right.shape, right.dtype)
        if source.strides[-1] == source.itemsize:
            _kernel(a.dtype, a.ndim, None)(source, right)
        else:
            right[...] = source.mT
    out = np.empty((*left.shape[:-1], width), a.dtype)
    kernel, spans = _kernel(a.dtype, a.ndim, width), pool.spans(len(out), work // _PER_ELEMENT)
    parts = [(left[i:j], right[i:j] if batch else right, out[i:j]) for i, j in spans]
    pool.run_pieces([functools.partial(kernel, *part) for part in parts])
    return out
