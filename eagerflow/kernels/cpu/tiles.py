"""Sums of products, in tiles that stay in registers.

A tile finds its operands through functions, so it serves matrices, convolutions and the fused ops.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu.copies import contiguous, padded
from eagerflow.kernels.cpu.llvm import Local, processor
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, Index, minimum, multiply_add, where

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
    """The best tiling for a result of this width."""
    lanes, widest = processor().vector_bytes // dtype.itemsize, processor().vector_registers // 8
    needed = ceil_divide(width, lanes)
    if widest == 2 and needed in (3, 9):  # pairs of vectors would leave one idle
        return Tiling(4, 3, width % lanes != 0)
    vectors = ceil_divide(needed, ceil_divide(needed, widest))  # the fewest passes, and those even
    height = 8 if vectors <= widest // 2 else 6
    return Tiling(height, vectors, width % (vectors * lanes) != 0)


def whole_tiling(dtype: np.dtype, height: int, width: int) -> Tiling:
    """The tiling that wastes the fewest rows of a result that is padded to whole tiles."""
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
) -> None:
    """A result of `size`, summed over `k in range(*terms)`. With `adds`, it is added to `out`.

    The rows of `out` may overlap.
    """
    height, width = size
    for j in code.range(0, width, tiling.vectors * code.lanes):
        for i in code.range(0, height, tiling.height):
            write_tile(code, tiling, factors, (i, j), size, terms, adds)


def write_tile(
    code: Code,
    tiling: Tiling,
    factors: Factors,
    corner: tuple[Index, Index],
    size: tuple[Expr, Expr],
    terms: tuple[Index, Expr],
    adds: Expr,
    epilogue: Epilogue | None = None,
) -> None:
    """The tile of `write_tiles` that starts at `corner`. With an epilogue, no rows may overlap."""
    (i, j), (height, width) = map(code.as_expr, corner), size
    starts = [j + v * code.lanes for v in range(tiling.vectors)]
    places = [(start, width - start if tiling.is_ragged else None) for start in starts]
    rows = [minimum(i + r, height - 1) for r in range(tiling.height)]
    lines, targets = list(map(factors.left, rows)), list(map(factors.out, rows))
    for target, start in itertools.product(targets, starts):
        target.prefetch(start)
    tile = write_sums(code, lines, terms, functools.partial(factors.term, places), tiling.vectors)
    if epilogue is None:
        for r, sums in enumerate(tile):
            with code.when(i + r < height):
                target = factors.out(i + r)
                _write_earlier_sums(code, adds, [target], [sums], places)
                write_row(target, sums, places)
    else:  # rows beyond the last repeat it, and store the same values again
        _write_earlier_sums(code, adds, targets, tile, places)
        epilogue.write(code, tile, places)
        for target, sums in zip(targets, tile, strict=True):
            write_row(target, sums, places)


def _write_earlier_sums(
    code: Code, adds: Expr, targets: list[Pointer], tile: list[list[Local]], places: _Places
) -> None:
    with code.when(adds):
        for target, sums in zip(targets, tile, strict=True):
            for total, place in zip(sums, places, strict=True):
                total.value += target.load(*place)


def write_row(target: Pointer, sums: list[Local], places: _Places) -> None:
    """Stores one row of a tile."""
    for total, (start, count) in zip(sums, places, strict=True):
        if count is None or processor().vector_bytes == 64:
            target.store(start, total.value, count)
        else:
            target.store_up_to(start, total.value, count)
