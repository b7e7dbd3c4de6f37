"""Matrix products from tiles that stay in registers.

`write_tiles` finds its operands through functions, so it also serves convolutions. The product here
takes the place of BLAS, whose threads spin for milliseconds after a product, on the cores that the
next op needs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels import Shape, ceil_divide, matrices
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Int, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous, padded, write_transposed
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.llvm import Local, processor
from eagerflow.kernels.cpu.thin_products import FEW, of_small_matrices, of_thin_matrices
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import FLOATS, Expr, Index, minimum, multiply_add, where

# In multiply-adds. Without AVX-512, panels are so narrow that BLAS wins beyond `_MOST`.
_LEAST, _MOST, _CHUNK = 1 << 18, 1 << 30, 1 << 20
_WORTH_TRANSPOSING = 12  # vectors of a row of the result, each of which reads the left operand
_MOST_IN_SMALL = 144  # elements of a right operand
_PARTS = 8
_NO_BIAS = {dtype: np.empty(0, dtype) for dtype in FLOATS}
_PANEL_DEPTH = 512  # rows of the right operand that are copied side by side at a time
_AHEAD = 16  # of those rows are fetched early: the hardware cannot foresee so long a stride
_Places: TypeAlias = Sequence[tuple[Expr, Count]]  # where the vectors of a tile's row are


class Tiling(NamedTuple):
    """The shape of the sums that stay in registers."""

    height: int
    vectors: int
    is_ragged: bool  # the last vector of a row may be partial

    def span(self, dtype: np.dtype) -> int:
        """Its width in elements."""
        return self.vectors * processor().vector_bytes // dtype.itemsize


def tiling_for(dtype: np.dtype, width: int) -> Tiling:
    """The best one for a result of this width."""
    lanes, widest = processor().vector_bytes // dtype.itemsize, processor().vector_registers // 8
    needed = ceil_divide(width, lanes)
    if widest == 2 and needed in (3, 9):  # pairs of vectors would leave one idle
        return Tiling(4, 3, width % lanes != 0)
    vectors = ceil_divide(needed, ceil_divide(needed, widest))  # the fewest passes, and those even
    height = 8 if vectors <= widest // 2 else 6
    return Tiling(height, vectors, width % (vectors * lanes) != 0)


def whole_tiling(dtype: np.dtype, height: int, width: int) -> Tiling:
    """The best one for a result that is padded to whole tiles: it wastes the fewest rows."""
    tiling = tiling_for(dtype, width)
    return Tiling(min((tiling.height, 4), key=lambda rows: -height % rows), tiling.vectors, False)


def in_panels(right: np.ndarray, tiling: Tiling) -> np.ndarray:
    """Matrices as `[..., panel, row, column]`: each panel is a tile wide, and padded with zeros."""
    span, width = tiling.span(right.dtype), right.shape[-1]
    if width % span:
        whole = (*right.shape[:-1], ceil_divide(width, span) * span)
        right = padded(right, [slice(size) for size in right.shape], whole)
    return contiguous(right.reshape(*right.shape[:-1], -1, span).swapaxes(-2, -3))


def write_sums(
    code: Code,
    lines: list[Pointer],
    terms: tuple[Index, Expr],
    term: Callable[[Expr], tuple[Expr, list[Expr]]],
    vectors: int,
) -> list[list[Local]]:
    """One tile: for each line and vector, the sum of `line[column] * vector` over `range(*terms)`.

    `term(k)` gives that column and the vectors.
    """
    tile = [[code.local(code.vector(0.0)) for _ in range(vectors)] for _ in lines]
    for k in code.range(*terms):
        column, rights = term(k)
        for line, sums in zip(lines, tile, strict=True):
            left = code.vector(line[column])
            for total, right in zip(sums, rights, strict=True):
                total.value = multiply_add(left, right, total.value)
    return tile


class Factors(NamedTuple):
    """Where the terms of `out(i)[j] = sum(left(i)[column(k)] * right(k, j) for k)` are."""

    left: Callable[[Expr], Pointer]
    column: Callable[[Expr], Expr]
    right: Callable[[Expr, Expr, Count], Expr]  # loads a vector
    out: Callable[[Expr], Pointer]

    def term(self, places: _Places, k: Expr) -> tuple[Expr, list[Expr]]:
        return self.column(k), [self.right(k, *place) for place in places]


class Epilogue(NamedTuple):
    """What happens to finished sums before they are stored."""

    applies: Expr
    bias: Pointer  # a value for each column
    rectifies: Expr

    def write(self, code: Code, tile: list[list[Local]], places: _Places) -> None:
        with code.when(self.applies):
            for column, place in enumerate(places):
                bias = self.bias.load(*place)
                for sums in tile:
                    total = sums[column].value + bias
                    sums[column].value = where(self.rectifies & (total <= 0.0), 0.0, total)


def write_tiles(
    code: Code,
    tiling: Tiling,
    factors: Factors,
    size: tuple[Expr, Expr],
    terms: tuple[Index, Expr],
    adds: Expr,
    epilogue: Epilogue | None = None,
) -> None:
    """A result of `size`, summed over `k in range(*terms)`. With `adds`, it is added to `out`.

    The rows of `out` may overlap, unless there is an epilogue.
    """
    height, width = size
    for j in code.range(0, width, tiling.vectors * code.lanes):
        starts = [j + v * code.lanes for v in range(tiling.vectors)]
        places = [(start, width - start if tiling.is_ragged else None) for start in starts]
        for i in code.range(0, height, tiling.height):
            rows = [minimum(i + r, height - 1) for r in range(tiling.height)]
            lines, targets = list(map(factors.left, rows)), list(map(factors.out, rows))
            for target, start in itertools.product(targets, starts):
                target.prefetch(start)
            term = functools.partial(factors.term, places)
            tile = write_sums(code, lines, terms, term, tiling.vectors)
            if epilogue is None:
                for r, sums in enumerate(tile):
                    with code.when(i + r < height):
                        target = factors.out(i + r)
                        _write_earlier_sums(code, adds, [target], [sums], places)
                        _write_row(target, sums, places)
            else:  # rows beyond the last repeat it, and store the same values again
                _write_earlier_sums(code, adds, targets, tile, places)
                epilogue.write(code, tile, places)
                for target, sums in zip(targets, tile, strict=True):
                    _write_row(target, sums, places)


def _write_earlier_sums(
    code: Code, adds: Expr, targets: list[Pointer], tile: list[list[Local]], places: _Places
) -> None:
    with code.when(adds):
        for target, sums in zip(targets, tile, strict=True):
            for total, place in zip(sums, places, strict=True):
                total.value += target.load(*place)


def _write_row(target: Pointer, sums: list[Local], places: _Places) -> None:
    for total, (start, count) in zip(sums, places, strict=True):
        if count is None or processor().vector_bytes == 64:
            target.store(start, total.value, count)
        else:
            target.store_up_to(start, total.value, count)


@vector_kernel
def _matmul(
    code: Code,
    chunk: Chunk,
    step: Int,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    bias: Pointer,
    rectifies: Int,
    *,
    tiling: Tiling,
    is_flipped: bool,
) -> None:
    """A chunk of `out = a @ b` is `step` rows of one matrix, and one tile's width of its columns.

    `a` may have any strides. `b` runs along memory in its rows, or if flipped in its columns.
    Unless `bias` is empty, it is added to each row, and the sum may be rectified.
    """
    (*batch, count, depth), width = a.shape, b.shape[-1]
    span, rest, places = tiling.vectors * code.lanes, chunk.number, []
    for size in [(count + step - 1) // step, (width + span - 1) // span, *reversed(batch)]:
        places.append(rest % size)
        rest //= size
    row, column = places[0] * step, places[1] * span
    for index in reversed(places[2:]):
        a, b, out = a.row(index), b.row(index), out.row(index)
    (down, across), panel = a.strides, code.scratch(_PANEL_DEPTH * tiling.vectors)
    a, b, out = a + row * down, b + column * b.strides[1], out + (row * width + column)
    height, used = minimum(step, count - row), minimum(span, width - column)
    with code.when(used < span):  # what is not used must not be slow to compute with
        for index in code.range(0, _PANEL_DEPTH * span, code.lanes):
            panel.store(index, 0.0)
    for first in code.range(0, depth, _PANEL_DEPTH):
        length, part = minimum(_PANEL_DEPTH, depth - first), b + first * b.strides[0]
        if is_flipped:
            write_transposed(code, part, b.strides[1], (used, length), panel, span)
        else:
            for k in code.range(0, length):
                for j in range(0, span, code.lanes):
                    part.prefetch((k + _AHEAD) * b.strides[0] + j)
                    panel.store(k * span + j, part.load(k * b.strides[0] + j, used - j))
        factors = Factors(
            left=(a + first * across).row,
            column=lambda k: k * across,
            right=lambda k, j, count: panel.load(k * span + j),  # the panel has whole vectors
            out=lambda i: out + i * width,
        )
        finishes = (first + length == depth) & (bias.shape[0] > 0)
        epilogue = Epilogue(finishes, bias + column, rectifies != 0)
        write_tiles(code, tiling, factors, (height, used), (0, length), first > 0, epilogue)


def _in_parts(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A small result of long sums, as a batch of shorter ones, which threads can share."""
    depth, width = right.shape
    whole = depth - depth % _PARTS
    lefts = left[:, :whole].reshape(len(left), _PARTS, -1).swapaxes(0, 1)
    parts = matmul(lefts, right[:whole].reshape(_PARTS, -1, width), False, False)
    return parts.sum(0) + left[:, whole:] @ right[whole:]


@functools.lru_cache(maxsize=1024)
def _plan(
    dtype: np.dtype, shape: Shape, width: int, is_flipped: bool
) -> tuple[Compiled, int, int] | None:
    """The kernel for a left operand of this shape, the number of chunks, and the rows of each."""
    *batch, count, _ = shape
    work, vector_bytes = math.prod(shape) * width, processor().vector_bytes
    if vector_bytes < 64 and work > _MOST * math.prod(batch):
        return None
    tiling = tiling_for(dtype, width)._replace(is_ragged=True)  # one kernel for many widths
    panels = math.prod(batch) * ceil_divide(width * dtype.itemsize, tiling.vectors * vector_bytes)
    # Each chunk copies its panel, which some dozens of rows must pay for.
    blocks = max(min(work // _CHUNK // panels, 4 * pool.threads() // panels, count // 48), 1)
    step = ceil_divide(count, blocks * tiling.height) * tiling.height
    types = *[(dtype, len(shape))] * 3, (dtype, 1)
    kernel = _matmul.compiled(*types, tiling=tiling, is_flipped=is_flipped)
    return kernel, panels * ceil_divide(count, step), step


def matrix_product(
    a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool
) -> np.ndarray:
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
    is_large = a.size * width > _LEAST and a.dtype in FLOATS
    if is_large and left.shape == (*batch, left.shape[-2], depth):
        if depth == 1:
            return run_fused(np.multiply, (left, right), a.dtype)
        if depth * width <= _MOST_IN_SMALL and (batch or max(depth, width) < 8 or 1 < width < 8):
            return of_small_matrices(left, right)
        if not batch and min(len(left), width) < FEW:
            return of_thin_matrices(left, right)
        if not batch and max(len(left), width) <= 64 and depth >= _PARTS * _PANEL_DEPTH:
            return _in_parts(left, right)
        if (out := _in_tiles(left, right, _NO_BIAS[a.dtype], False)) is not None:
            return out
    return matrices.matmul(left, right, False, False)


def affine(x: np.ndarray, w: np.ndarray, bias: np.ndarray, rectifies: bool = False) -> np.ndarray:
    """See `kernels.matrices.affine`."""
    is_ours = x.size * len(bias) > _LEAST and x.dtype in FLOATS
    out = _in_tiles(x, w, contiguous(bias), rectifies) if is_ours else None
    return matrices.affine(x, w, bias, rectifies, matrix_product) if out is None else out


def _in_tiles(
    left: np.ndarray, right: np.ndarray, bias: np.ndarray, rectifies: bool
) -> np.ndarray | None:
    """The product, or None where BLAS is faster."""
    width, itemsize = right.shape[-1], left.itemsize
    if min(width, left.shape[-2]) < FEW:
        return None
    right = right if itemsize in right.strides[-2:] else right.copy()
    if (plan := _plan(left.dtype, left.shape, width, right.strides[-1] != itemsize)) is None:
        return None
    is_wide = width * itemsize >= _WORTH_TRANSPOSING * processor().vector_bytes
    if is_wide and left.strides[-1] > itemsize:
        left = contiguous(left)
    (kernel, count, step), out = plan, np.empty((*left.shape[:-1], width), left.dtype)
    kernel(pool.task(count, 1), step, left, right, out, bias, rectifies)
    return out
