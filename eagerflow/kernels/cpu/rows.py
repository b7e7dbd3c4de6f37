"""Sums, softmax and normalisation of large arrays, as matrices. NumPy is slow on short rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from eagerflow.kernels import SMALL, Axes, ceil_divide, normalization, softmax
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Float, Task, vector_kernel
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import FLOATS, Expr, apply, minimum, where
from eagerflow.kernels.formulas import X
from eagerflow.kernels.precision import accurate_sum

_BLOCK = 256  # rows that are added one by one
_ONES = {dtype: np.ones(_BLOCK, dtype) for dtype in FLOATS}
_AT_ONCE = 8  # rows for each store
LONGEST_ROW = 8192  # a lane adds its share of a row term by term


def _along_rows(x: np.ndarray, axes: Axes) -> bool:
    is_large = x.size >= SMALL and x.dtype in FLOATS
    return is_large and axes == (x.ndim - 1,) and 4 <= x.shape[-1] <= LONGEST_ROW


def _along_columns(x: np.ndarray, axes: Axes) -> bool:
    is_large = x.size >= SMALL and x.dtype in FLOATS and x.strides[-1] == x.itemsize
    return is_large and axes == tuple(range(len(axes))) and math.prod(x.shape[len(axes) :]) >= 4


def _matrix(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1, x.shape[-1])


def _each_row(x: np.ndarray) -> Task:
    return pool.split(x.size // x.shape[-1], x.size)


def _write_row_sum(code: Code, width: Expr, term: Callable[[Expr, Count], Expr]) -> Expr:
    """The sum of `term(index, count)` over a row."""
    total = code.local(code.vector(0.0))
    for c, count in code.vectors(0, width):
        value = term(c, count)
        total.value += value if count is None else where(code.first(count), value, 0.0)
    return code.across(lambda a, b: a + b, total.value)


@vector_kernel
def _column_sums(code: Code, chunk: Chunk, x: Pointer, sums: Pointer) -> None:
    """Each row of `sums`, which starts as zeros, gets a block of the rows of `x`."""
    height, width = x.shape
    for block in code.range(chunk.start, chunk.stop):
        last = minimum((block + 1) * _BLOCK, height)
        for first in code.range(block * _BLOCK, last, _AT_ONCE):
            for c, count in code.vectors(0, width):
                total = code.local(sums.load(block * width + c, count))
                for row in code.range(first, minimum(first + _AT_ONCE, last)):
                    total.value += x.load(row * width + c, count)
                sums.store(block * width + c, total.value, count)


@vector_kernel
def _row_sums(code: Code, chunk: Chunk, x: Pointer, sums: Pointer) -> None:
    for row in code.range(chunk.start, chunk.stop):
        sums[row] = _write_row_sum(code, x.shape[1], x.row(row).load)


def small_sum(x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
    """For the gradient of a bias, a product with ones takes a quarter of the time of a sum."""
    if axes == (0,) and x.ndim == 2 and not keepdims and len(x) <= _BLOCK and x.dtype in _ONES:
        return _ONES[x.dtype][: len(x)].dot(x)
    return accurate_sum(x, axes, keepdims)


def summed(x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
    """See `accurate_sum`."""
    if axes and _along_columns(x, axes):
        matrix = np.ascontiguousarray(x).reshape(-1, math.prod(x.shape[len(axes) :]))
        sums = np.zeros((ceil_divide(len(matrix), _BLOCK), matrix.shape[1]), x.dtype)
        _column_sums(pool.split(len(sums), x.size), matrix, sums)
        total = sums if len(sums) == 1 else accurate_sum(sums, (0,), False)
        kept = (1,) * len(axes) if keepdims else ()
        return total.reshape(kept + x.shape[len(axes) :])
    if _along_rows(x, axes):
        sums = np.empty(x.size // x.shape[-1], x.dtype)
        _row_sums(_each_row(x), _matrix(x), sums)
        return sums.reshape((*x.shape[:-1], 1) if keepdims else x.shape[:-1])
    return accurate_sum(x, axes, keepdims)


def write_softmax_row(code: Code, x: Pointer, y: Pointer, width: Expr) -> tuple[Expr, Expr]:
    """Writes `y = softmax(x)`, and returns the maximum and the sum of `exp(x - maximum)`."""
    highest = code.local(code.vector(-math.inf))
    for c, count in code.vectors(0, width):
        seen = x.load(c, count)
        wins = seen > highest.value
        wins = wins if count is None else wins & code.first(count)
        highest.value = where(wins, seen, highest.value)
    shift = code.across(lambda a, b: where(a > b, a, b), highest.value)

    def exponential(c: Expr, count: Count) -> Expr:
        value = apply("exp", x.load(c, count) - shift)
        y.store(c, value, count)
        return value

    total = _write_row_sum(code, width, exponential)
    scale = 1.0 / total
    for c, count in code.vectors(0, width):
        y.store(c, y.load(c, count) * scale, count)
    return shift, total


@vector_kernel
def _softmax(code: Code, chunk: Chunk, x: Pointer, y: Pointer) -> None:
    for row in code.range(chunk.start, chunk.stop):
        write_softmax_row(code, x.row(row), y.row(row), x.shape[1])


def softmax_of_rows(x: np.ndarray) -> np.ndarray:
    """See `kernels.softmax.softmax`."""
    if x.dtype != np.float32 or not _along_rows(x, (x.ndim - 1,)):
        return softmax.softmax(x)
    y = np.empty(x.shape, x.dtype)
    _softmax(_each_row(x), _matrix(x), _matrix(y))
    return y


def _write_standardized_row(code: Code, x: Pointer, y: Pointer, epsilon: Expr) -> tuple[Expr, Expr]:
    (width,) = x.shape
    mean = _write_row_sum(code, width, x.load) / width
    variance = _write_row_sum(code, width, lambda *at: apply("square", x.load(*at) - mean)) / width
    scale = 1.0 / apply("sqrt", variance + epsilon)
    for c, count in code.vectors(0, width):
        y.store(c, (x.load(c, count) - mean) * scale, count)
    return mean, variance


@vector_kernel
def _standardize(
    code: Code,
    chunk: Chunk,
    x: Pointer,
    epsilon: Float,
    y: Pointer,
    means: Pointer,
    variances: Pointer,
) -> None:
    for row in code.range(chunk.start, chunk.stop):
        means[row], variances[row] = _write_standardized_row(code, x.row(row), y.row(row), epsilon)


def _write_gradient_row(code: Code, g: Pointer, y: Pointer, dx: Pointer, scale: Expr) -> None:
    (width,) = g.shape
    mean = _write_row_sum(code, width, g.load) / width
    along = _write_row_sum(code, width, lambda *at: g.load(*at) * y.load(*at)) / width
    for c, count in code.vectors(0, width):
        dx.store(c, (g.load(c, count) - mean - y.load(c, count) * along) * scale, count)


@vector_kernel
def _standardize_gradient(
    code: Code, chunk: Chunk, g: Pointer, y: Pointer, scales: Pointer, dx: Pointer
) -> None:
    for row in code.range(chunk.start, chunk.stop):
        _write_gradient_row(code, g.row(row), y.row(row), dx.row(row), scales[row])


def _squared_distance(x: X, mean: X) -> X:
    return np.square(x - mean)


def _shifted_and_scaled(x: X, mean: X, scale: X) -> X:
    return (x - mean) * scale


def _projected(g: X, y: X, mean: X, along: X, scale: X) -> X:
    return (g - mean - y * along) * scale


def standardize(x: np.ndarray, axes: Axes, epsilon: float) -> tuple[np.ndarray, ...]:
    """See `kernels.normalization.standardize`."""
    if _along_rows(x, axes):
        y, one_per_row = np.empty(x.shape, x.dtype), (*x.shape[:-1], 1)
        mean, variance = np.empty(one_per_row, x.dtype), np.empty(one_per_row, x.dtype)
        _standardize(_each_row(x), _matrix(x), epsilon, _matrix(y), mean.ravel(), variance.ravel())
        return y, mean, variance
    if not _along_columns(x, axes):
        return normalization.standardize(x, axes, epsilon)
    count = math.prod(x.shape[: len(axes)])
    mean = summed(x, axes, True) / count
    variance = summed(run_fused(_squared_distance, (x, mean), x.dtype), axes, True) / count
    scale = 1 / np.sqrt(variance + epsilon)
    return run_fused(_shifted_and_scaled, (x, mean, scale), x.dtype), mean, variance


def standardize_gradient(g: np.ndarray, y: np.ndarray, scale: np.ndarray, axes: Axes) -> np.ndarray:
    """See `kernels.normalization.standardize_gradient`."""
    if _along_rows(y, axes):
        dx = np.empty(y.shape, y.dtype)
        _standardize_gradient(_each_row(y), *map(_matrix, (g, y, scale, dx)))
        return dx
    if not _along_columns(y, axes):
        return normalization.standardize_gradient(g, y, scale, axes)
    count, weighted = math.prod(y.shape[: len(axes)]), run_fused(np.multiply, (g, y), y.dtype)
    means = [summed(each, axes, True) / count for each in (g, weighted)]
    return run_fused(_projected, (g, y, *means, scale), y.dtype)


def _chosen(condition: X, x: X, y: X) -> X:
    return np.where(condition, x, y)


def select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`np.where`, which branches on each element."""
    if x.dtype not in FLOATS or max(condition.size, x.size, y.size) < SMALL:
        return np.where(condition, x, y)
    return run_fused(_chosen, (condition, x, y), x.dtype)
