"""Matrix products from tiles that stay in registers.

One form finds its left operand and its result through tables of offsets. With the right tables it
is a convolution, or either of its gradients, and no patch is ever copied. The other takes the place
of BLAS, whose threads spin for milliseconds after a product, on the cores that the next op needs.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from eagerflow.kernels import matrices
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.vectorised import FLOATS, compiled, vector_size

# In multiply-adds. Without AVX-512, this has only been measured to match BLAS up to `_MOST`.
_LEAST, _MOST, _PIECE = 1 << 18, 1 << 24, 1 << 20
_PANEL_DEPTH = 512  # rows of the right operand that are copied side by side at a time
_AHEAD = 16  # of those rows are fetched early: the hardware cannot foresee so long a stride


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
    """`out(i)[j] = sum(a(i)[columns(k)] * b(k, j) for k in first:last)`, or `+=`."""
    count, first, last, width = sizes
    for j in code.range(0, width, tile.vectors * code.lanes):
        starts = [j + v * code.lanes for v in range(tile.vectors)]
        places = [(start, width - start if tile.is_ragged else None) for start in starts]
        for i in code.range(0, count, tile.height):
            lines = [a(np.minimum(i + r, count - 1)) for r in range(tile.height)]
            cells = [[code.cell(0.0) for _ in places] for _ in lines]
            for r, start in itertools.product(range(tile.height), starts):
                out(np.minimum(i + r, count - 1)).prefetch(start)
            for k in code.range(first, last):
                column, right = columns(k), [b(k, *at) for at in places]
                for line, sums in zip(lines, cells, strict=True):
                    left = line[column]
                    for cell, vector in zip(sums, right, strict=True):
                        cell.value = code.multiply_add(left, vector, cell.value)
            for r, sums in enumerate(cells):
                with code.when(i + r < count):
                    target = out(i + r)
                    with code.when(adds):
                        for cell, place in zip(sums, places, strict=True):
                            cell.value = cell.value + target.load(*place)
                    for cell, (start, lanes) in zip(sums, places, strict=True):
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

    def right(k: Any, *at: Any) -> Any:
        return (b + k * b.strides[0]).load(*at)

    for first in code.range(0, depth, block):
        sizes = count, first, np.minimum(first + block, depth), width
        finders = lambda i: a + rows[i], columns.__getitem__, right, lambda i: out + out_rows[i]
        _write_tiles(code, Tile(*tile), sizes, *finders, first + adds > 0)


@functools.cache
def gathered_product(dtype: np.dtype, width: int) -> Callable[..., None]:
    """The kernel of `write_gathered` for a result of this width."""
    parameters = "real:1 int64:1 int64:1 real:2 real:1 int64:1 int int"
    return compiled(write_gathered, dtype.name, parameters, _tile_for(dtype, width))


def _write_transposed(
    code: Any, x: Any, stride: Any, sizes: Any, out: Any, out_stride: Any
) -> None:
    """`out[j, i] = x[i, j]`, a square of vectors at a time."""
    height, width = sizes
    for i in code.range(0, height, code.lanes):
        for j in code.range(0, width, code.lanes):
            square = code.scratch(code.lanes)  # loops over it compile faster than unrolled code
            places = range(0, code.lanes**2, code.lanes)
            for r in code.range(0, np.minimum(code.lanes, height - i)):
                x.prefetch((i + r) * stride + j + 4 * code.lanes)
                square.store(r * code.lanes, x.load((i + r) * stride + j, width - j))
            for at, column in zip(
                places, code.transposed(list(map(square.load, places))), strict=True
            ):
                square.store(at, column)
            for r in code.range(0, np.minimum(code.lanes, width - j)):
                out.store((j + r) * out_stride + i, square.load(r * code.lanes), height - i)


def write_matmul(code: Any, tile: Any, flipped: bool, piece: Any, step: Any, *arrays: Any) -> None:
    """A piece of `out = a @ b`: `step` rows of one matrix, and one tile's width of its columns.

    `a` may have any strides. `b` runs along memory in its rows, or if `flipped` in its columns.
    """
    tile, (count, depth), width = Tile(*tile), arrays[0].shape[-2:], arrays[1].shape[-1]
    span, places = tile.vectors * code.lanes, []
    for size in [(count + step - 1) // step, (width + span - 1) // span, *arrays[0].shape[-3::-1]]:
        places.append(piece - piece // size * size)
        piece = piece // size
    row, column, *batch = places
    a, b, out = (x + sum(map(operator.mul, batch, x.strides[-3::-1]), 0 * row) for x in arrays)
    (down, across), panel = a.strides[-2:], code.scratch(_PANEL_DEPTH * tile.vectors)
    a, b = a + row * step * down, b + column * span * b.strides[-1]
    out = out + (row * step * width + column * span)
    height, used = np.minimum(step, count - row * step), np.minimum(span, width - column * span)
    with code.when(used < span):  # what is not used must not be slow to compute with
        for index in code.range(0, _PANEL_DEPTH * span, code.lanes):
            panel.store(index, 0.0)
    for first in code.range(0, depth, _PANEL_DEPTH):
        length, part = np.minimum(_PANEL_DEPTH, depth - first), b + first * b.strides[-2]
        if flipped:
            _write_transposed(code, part, b.strides[-1], (used, length), panel, span)
        for k in () if flipped else code.range(0, length):
            for j in range(0, span, code.lanes):
                part.prefetch((k + _AHEAD) * b.strides[-2] + j)
                panel.store(k * span + j, part.load(k * b.strides[-2] + j, used - j))
        left = a + first * across
        _write_tiles(
            code,
            tile,
            (height, 0, length, used),
            lambda i, left=left: left + i * down,
            lambda k: k * across,
            lambda k, j, _: panel.load(k * span + j),
            lambda i: out + i * width,
            first > 0,
        )


@functools.lru_cache(maxsize=1024)
def _plan(dtype: np.dtype, shape: tuple[int, ...], width: int, flipped: bool) -> Any:
    """The kernel for a left operand of this shape, the number of pieces, and the rows of each."""
    *batch, count, _ = shape
    (lanes, _), (height, vectors, _) = vector_size(dtype), _tile_for(dtype, width)
    panels = math.prod(batch) * -(-width // (vectors * lanes))
    work = math.prod(shape) * width
    if lanes * dtype.itemsize < 64 and work > _MOST * math.prod(batch):
        return None
    # Each piece copies its panel, which some dozens of rows must pay for.
    blocks = max(min(work // _PIECE // panels, 4 * pool.threads() // panels, count // 48), 1)
    step = -(-count // (blocks * height)) * height
    parameters = "shared int" + f" real:{len(shape)}" * 3
    kernel = compiled(write_matmul, dtype.name, parameters, (height, vectors, True), flipped)
    return kernel, panels * -(-count // step), step


def matrix_product(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> Any:
    """`matmul` without a batch."""
    left, right = a.T if transpose_a else a, b.T if transpose_b else b
    depth, width = right.shape
    if a.size * width <= _LEAST and depth == left.shape[1] != 1:
        return left.dot(right)  # `@` takes half a microsecond longer to reach BLAS
    return matmul(left, right, False, False)


def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    """See `kernels.matrices.matmul`."""
    left, right = a.mT if transpose_a else a, b.mT if transpose_b else b
    *batch, depth, width = right.shape
    is_ours = a.size * width > _LEAST and a.dtype in FLOATS and min(width, left.shape[-2]) >= 4
    if is_ours and left.shape == (*batch, left.shape[-2], depth):
        right = right if a.itemsize in right.strides[-2:] else right.copy()
        is_flipped = right.strides[-1] != a.itemsize
        if plan := _plan(a.dtype, left.shape, width, is_flipped):
            (kernel, count, step), out = plan, np.empty((*left.shape[:-1], width), a.dtype)
            kernel(pool.board(count), count, step, left, right, out)
            return out
    return matrices.matmul(left, right, False, False)
