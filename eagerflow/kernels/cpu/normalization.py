"""Layer and batch normalisation of large arrays whose scale runs along their last axes.

A layer's statistics are along the rows of that matrix, and a batch's along its columns. See
`kernels.normalization` for what each function is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow.kernels import Axes, ceil_divide, normalization, usually
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Float, Task, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.cpu.reductions import is_large, summed
from eagerflow.kernels.cpu.rows import write_row_sum
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, apply, minimum, multiply_add, where
from eagerflow.kernels.formulas import X

_BLOCK = 128  # rows whose column sums are added one by one
_AT_ONCE = 8  # rows for each store


@vector_kernel
def _normalize_rows(code: Code, chunk: Chunk, epsilon: Float, *arrays: Pointer) -> None:
    x, scale, offset, out, means, variances = arrays
    width = x.shape[1]

    def write_row(line: Pointer, target: Pointer) -> tuple[Expr, Expr]:
        mean = write_row_sum(code, width, line.load) / width
        squares = write_row_sum(code, width, lambda *at: apply("square", line.load(*at) - mean))
        factor = 1.0 / apply("sqrt", squares / width + epsilon)
        for c, count in code.vectors(0, width):
            y = (line.load(c, count) - mean) * factor
            target.store(c, multiply_add(y, scale.load(c, count), offset.load(c, count)), count)
        return mean, squares / width

    for row in code.range(chunk.start, chunk.stop):
        means[row], variances[row] = write_row(x.row(row), out.row(row))


def _write_column_sums(
    code: Code,
    block: Expr,
    height: Expr,
    terms: Callable[[Expr, Expr, Count], Sequence[Expr]],
    sums: Pointer,
) -> None:
    """`sums[block, i]` gets the sum of `terms(row, column, count)[i]` over a block, for i < 2."""
    top, targets = block * _BLOCK, [sums.row(block).row(i) for i in range(2)]
    bottom = minimum(top + _BLOCK, height)
    for first in code.range(top, bottom, _AT_ONCE):
        for c, count in code.vectors(0, sums.shape[2]):
            totals = [code.local(code.vector(0.0)) for _ in targets]
            for row in code.range(first, minimum(first + _AT_ONCE, bottom)):
                for total, term in zip(totals, terms(row, c, count), strict=True):
                    total.value += term
            for target, total in zip(targets, totals, strict=True):
                target.store(c, where(first > top, target.load(c, count), 0.0) + total.value, count)


@vector_kernel
def _row_gradients(code: Code, chunk: Chunk, epsilon: Float, *arrays: Pointer) -> None:
    """The gradients of `_normalize_rows`. `sums` gets each block's, for the scale and offset."""
    g, x, scale, means, variances, dx, sums = arrays
    height, width = x.shape
    factors = code.scratch(_BLOCK)

    def standardized(row: Expr, c: Expr, count: Count) -> Expr:
        return (x.row(row).load(c, count) - means[row]) * factors[row % _BLOCK]

    def write_row(row: Expr) -> None:
        def scaled(c: Expr, count: Count) -> Expr:
            return g.row(row).load(c, count) * scale.load(c, count)

        factors[row % _BLOCK] = factor = 1.0 / apply("sqrt", variances[row] + epsilon)
        mean = write_row_sum(code, width, scaled) / width
        along = write_row_sum(code, width, lambda *at: scaled(*at) * standardized(row, *at)) / width
        for c, count in code.vectors(0, width):
            slope = scaled(c, count) - mean - standardized(row, c, count) * along
            dx.row(row).store(c, slope * factor, count)

    def terms(row: Expr, c: Expr, count: Count) -> tuple[Expr, Expr]:
        upstream = g.row(row).load(c, count)
        return upstream * standardized(row, c, count), upstream

    for block in code.range(chunk.start, chunk.stop):
        for row in code.range(block * _BLOCK, minimum((block + 1) * _BLOCK, height)):
            write_row(row)
        _write_column_sums(code, block, height, terms, sums)


@vector_kernel
def _centred_sums(code: Code, chunk: Chunk, *arrays: Pointer, is_square: bool) -> None:
    """For blocks of rows, the column sums of `g * (x - mean)` and of `g`.

    Or those of `d * d` and `d`, where `d` is the distance from the block's first row. That is near
    enough to the mean for little to cancel, and needs no pass of its own.
    """
    g, x, mean, sums = arrays

    def terms(block: Expr, row: Expr, c: Expr, count: Count) -> tuple[Expr, Expr]:
        centre = x.row(block * _BLOCK) if is_square else mean
        centred = x.row(row).load(c, count) - centre.load(c, count)
        weight = centred if is_square else g.row(row).load(c, count)
        return weight * centred, weight

    for block in code.range(chunk.start, chunk.stop):
        _write_column_sums(code, block, x.shape[0], functools.partial(terms, block), sums)


@vector_kernel
def _moments(code: Code, x: Pointer, sums: Pointer, means: Pointer, variances: Pointer) -> None:
    """Joins the blocks' sums of distances and their squares, in float64."""
    height, width = x.shape
    for c, count in code.vectors(0, width):
        origin = x.load(c, count).astype(np.float64)
        total, squares = [code.local(code.vector(0.0).astype(np.float64)) for _ in range(2)]
        for block in code.range(0, sums.shape[0]):
            rows = minimum(_BLOCK, height - block * _BLOCK).astype(np.float64)
            shift = x.row(block * _BLOCK).load(c, count) - origin
            own_squares, own_total = [sums.row(block).row(i).load(c, count) for i in range(2)]
            total.value += own_total + rows * shift
            squares.value += own_squares + shift * (2.0 * own_total + rows * shift)
        mean = total.value / height
        means.store(c, origin + mean, count)
        variances.store(c, apply("maximum", squares.value / height - mean * mean, 0.0), count)


def _shifted_and_scaled(x: X, mean: X, factor: X, offset: X) -> X:
    return (x - mean) * factor + offset


def _projected(g: X, x: X, mean: X, mean_of_g: X, along: X, factor: X) -> X:
    return (g - mean_of_g - (x - mean) * along) * factor


def _as_matrix(x: np.ndarray, scale: np.ndarray, axes: Axes) -> np.ndarray | None:
    """`x` with a column for each value of the scale, if the kernels here can take it."""
    split = x.ndim - scale.ndim
    is_ours = axes in (tuple(range(split)), tuple(range(split, x.ndim))) and 0 < split < x.ndim
    if is_ours and is_large(x) and scale.shape == x.shape[split:]:
        return contiguous(x).reshape(-1, scale.size)
    return None


def _blocks(matrix: np.ndarray) -> tuple[Task, np.ndarray]:
    sums = np.empty(
        (ceil_divide(len(matrix), _BLOCK), 2, matrix.shape[1]), matrix.dtype, like=matrix
    )
    return pool.split(len(sums), 2 * matrix.size), sums


def _has_overflowed(x: np.ndarray, variance: np.ndarray) -> bool:
    return x.size > 0 and not usually(np.isfinite(variance))


def normalize(
    x: np.ndarray, scale: np.ndarray, offset: np.ndarray, axes: Axes, epsilon: float
) -> tuple[np.ndarray, ...]:
    results = _normalize(x, scale, offset, axes, epsilon)
    if _has_overflowed(x, results[2]):
        return normalization.normalize_huge(x, scale, offset, results[2], axes, epsilon)
    return results


def _normalize(
    x: np.ndarray, scale: np.ndarray, offset: np.ndarray, axes: Axes, epsilon: float
) -> tuple[np.ndarray, ...]:
    if (matrix := _as_matrix(x, scale, axes)) is None:
        return normalization.normalize(x, scale, offset, axes, epsilon)
    scale, offset = scale.ravel(), offset.ravel()
    if axes[0]:
        y = np.empty_like(matrix)
        mean, variance = np.empty(len(y), x.dtype, like=x), np.empty(len(y), x.dtype, like=x)
        task = pool.split(len(y), 2 * y.size)
        _normalize_rows(task, epsilon, matrix, scale, offset, y, mean, variance)
    else:
        mean, variance = np.empty_like(scale), np.empty_like(scale)
        task, sums = _blocks(matrix)
        _centred_sums(task, matrix, matrix, mean, sums, is_square=True)
        _moments(matrix, sums, mean, variance)
        factor = scale / np.sqrt(variance + epsilon)
        y = run_fused(_shifted_and_scaled, (matrix, mean, factor, offset), x.dtype)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return y.reshape(x.shape), mean.reshape(kept), variance.reshape(kept)


def normalize_gradient(
    g: np.ndarray,
    x: np.ndarray,
    scale: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    axes: Axes,
    epsilon: float,
) -> tuple[np.ndarray, ...]:
    if _has_overflowed(x, variance):
        return normalization.normalize_huge_gradient(g, x, scale, variance, axes, epsilon)
    if (matrix := _as_matrix(x, scale, axes)) is None:
        return normalization.normalize_gradient(g, x, scale, mean, variance, axes, epsilon)
    g, mean, variance = contiguous(g).reshape(matrix.shape), mean.ravel(), variance.ravel()
    task, sums = _blocks(matrix)
    if axes[0]:
        dx = np.empty_like(matrix)
        _row_gradients(task, epsilon, g, matrix, scale.ravel(), mean, variance, dx, sums)
        for_scale, for_offset = summed(sums, (0,), False)
    else:
        _centred_sums(task, g, matrix, mean, sums, is_square=False)
        factor, (centred, for_offset) = 1 / np.sqrt(variance + epsilon), summed(sums, (0,), False)
        for_scale = centred * factor
        means = for_offset / len(g), for_scale * factor / len(g)
        dx = run_fused(_projected, (g, matrix, mean, *means, factor * scale.ravel()), x.dtype)
    return dx.reshape(x.shape), for_scale.reshape(scale.shape), for_offset.reshape(scale.shape)
