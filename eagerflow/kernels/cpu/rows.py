"""Sums, softmax and normalisation of large arrays, as matrices. NumPy is slow on short rows."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from eagerflow.kernels import SMALL, Axes, normalization, softmax
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.cpu.vectorised import FLOATS, compiled
from eagerflow.kernels.precision import accurate_sum

_BLOCK = 256  # rows that are added one by one
_ONES = {dtype: np.ones(_BLOCK, dtype) for dtype in FLOATS}
_AT_ONCE = 8  # rows for each store
LONGEST_ROW = 8192  # a lane adds its share of a row term by term


def write_in_pieces(code: Any, name: str, piece: Any, step: Any, *matrices: Any) -> None:
    stop = np.minimum((piece + 1) * step, matrices[-1].shape[0])
    globals()[name](code, piece * step, stop, *matrices)


@functools.cache
def _kernel(writer: Any, dtype: np.dtype, count: int) -> Any:
    return compiled(write_in_pieces, dtype.name, "shared int" + " real:2" * count, writer.__name__)


def _run(writer: Any, *matrices: np.ndarray) -> None:
    """Calls `writer`'s kernel on spans of the rows of the last matrix."""
    count, step = pool.shares(len(matrices[-1]), matrices[0].size)
    _kernel(writer, matrices[0].dtype, len(matrices))(pool.board(count), count, step, *matrices)


def _along_rows(x: np.ndarray, axes: Axes) -> bool:
    is_large = x.size >= SMALL and x.dtype in FLOATS
    return is_large and axes == (x.ndim - 1,) and 4 <= x.shape[-1] <= LONGEST_ROW


def _along_columns(x: np.ndarray, axes: Axes) -> bool:
    is_large = x.size >= SMALL and x.dtype in FLOATS and x.strides[-1] == x.itemsize
    return is_large and axes == tuple(range(len(axes))) and math.prod(x.shape[len(axes) :]) >= 4


def _matrix(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1, x.shape[-1])


def _row_sum(code: Any, width: Any, term: Any) -> Any:
    """The sum of `term(index, count)` over a row, in every lane."""
    total = code.cell(0.0)
    for c, count in code.vectors(width):
        value = term(c, count)
        total.value = total.value + (
            value if count is None else np.where(code.first(count), value, 0.0)
        )
    return code.across(np.add, total.value)


def write_column_sums(code: Any, start: Any, stop: Any, x: Any, sums: Any) -> None:
    """Each row of `sums`, which starts as zeros, gets a block of the rows of `x`."""
    height, width = x.shape
    for block in code.range(start, stop):
        last = np.minimum((block + 1) * _BLOCK, height)
        for first in code.range(block * _BLOCK, last, _AT_ONCE):
            for c, count in code.vectors(width):
                total = code.cell(sums.load(block * width + c, count))
                for row in code.range(first, np.minimum(first + _AT_ONCE, last)):
                    total.value = total.value + x.load(row * width + c, count)
                sums.store(block * width + c, total.value, count)


def write_row_sums(code: Any, start: Any, stop: Any, x: Any, sums: Any) -> None:
    for row in code.range(start, stop):
        sums[row] = _row_sum(code, x.shape[1], (x + row * x.shape[1]).load)


def small_sum(x: np.ndarray, axes: Axes, keepdims: bool) -> Any:
    """For the gradient of a bias, a product with ones takes a quarter of the time of a sum."""
    if axes == (0,) and x.ndim == 2 and not keepdims and len(x) <= _BLOCK and x.dtype in _ONES:
        return _ONES[x.dtype][: len(x)].dot(x)
    return accurate_sum(x, axes, keepdims)


def summed(x: np.ndarray, axes: Axes, keepdims: bool) -> Any:
    """See `accurate_sum`."""
    if axes and _along_columns(x, axes):
        matrix = np.ascontiguousarray(x).reshape(-1, math.prod(x.shape[len(axes) :]))
        sums = np.zeros((-(-len(matrix) // _BLOCK), matrix.shape[1]), x.dtype)
        _run(write_column_sums, matrix, sums)
        total = sums if len(sums) == 1 else accurate_sum(sums, (0,), False)
        return total.reshape((1,) * (len(axes) * keepdims) + x.shape[len(axes) :])
    if _along_rows(x, axes):
        sums = np.empty((x.size // x.shape[-1], 1), x.dtype)
        _run(write_row_sums, _matrix(x), sums)
        return sums.reshape(x.shape[:-1] + (1,) * keepdims)
    return accurate_sum(x, axes, keepdims)


def _softmax_row(code: Any, x: Any, y: Any, width: Any) -> tuple[Any, Any]:
    highest = code.cell(-math.inf)
    for c, count in code.vectors(width):
        wins = (seen := x.load(c, count)) > highest.value
        wins = wins if count is None else wins & code.first(count)
        highest.value = np.where(wins, seen, highest.value)
    shift = code.across(lambda a, b: np.where(a > b, a, b), highest.value)

    def exponential(c: Any, count: Any) -> Any:
        y.store(c, value := np.exp(x.load(c, count) - shift), count)
        return value

    total = _row_sum(code, width, exponential)
    scale = 1.0 / total
    for c, count in code.vectors(width):
        y.store(c, y.load(c, count) * scale, count)
    return shift, total


def write_softmax(
    code: Any, start: Any, stop: Any, x: Any, y: Any, highest: Any, totals: Any
) -> None:
    for row in code.range(start, stop):
        at = row * x.shape[1]
        highest[row], totals[row] = _softmax_row(code, x + at, y + at, x.shape[1])


def softmax_with_parts(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The softmax of float32; and for each row, the maximum and the sum of `exp(x - maximum)`."""
    y, parts = np.empty(x.shape, x.dtype), np.empty((2, x.size // x.shape[-1], 1), x.dtype)
    _run(write_softmax, _matrix(x), _matrix(y), *parts)
    return y, parts[0, :, 0], parts[1, :, 0]


def softmax_of_rows(x: np.ndarray) -> np.ndarray:
    """See `kernels.softmax.softmax`."""
    is_ours = x.dtype == np.float32 and _along_rows(x, (x.ndim - 1,))
    return softmax_with_parts(x)[0] if is_ours else softmax.softmax(x)


def _standardize_row(code: Any, x: Any, y: Any, width: Any, epsilon: Any) -> tuple[Any, Any]:
    mean = _row_sum(code, width, x.load) / width
    variance = _row_sum(code, width, lambda *at: np.square(x.load(*at) - mean)) / width
    scale = 1.0 / np.sqrt(variance + epsilon)
    for c, count in code.vectors(width):
        y.store(c, (x.load(c, count) - mean) * scale, count)
    return mean, variance


def write_standardize(
    code: Any, start: Any, stop: Any, x: Any, epsilon: Any, y: Any, means: Any, variances: Any
) -> None:
    width = x.shape[1]
    for row in code.range(start, stop):
        at = row * width
        means[row], variances[row] = _standardize_row(code, x + at, y + at, width, epsilon[0])


def _standardize_row_gradient(code: Any, g: Any, y: Any, dx: Any, width: Any, scale: Any) -> None:
    mean = _row_sum(code, width, g.load) / width
    along = _row_sum(code, width, lambda *at: g.load(*at) * y.load(*at)) / width
    for c, count in code.vectors(width):
        dx.store(c, (g.load(c, count) - mean - y.load(c, count) * along) * scale, count)


def write_standardize_gradient(
    code: Any, start: Any, stop: Any, g: Any, y: Any, scales: Any, dx: Any
) -> None:
    width = g.shape[1]
    for row in code.range(start, stop):
        at = row * width
        _standardize_row_gradient(code, g + at, y + at, dx + at, width, scales[row])


def _squared_distance(x: Any, mean: Any) -> Any:
    return np.square(x - mean)


def _shifted_and_scaled(x: Any, mean: Any, scale: Any) -> Any:
    return (x - mean) * scale


def _projected(g: Any, y: Any, mean: Any, along: Any, scale: Any) -> Any:
    return (g - mean - y * along) * scale


def standardize(x: np.ndarray, axes: Axes, epsilon: float) -> Any:
    """See `kernels.normalization.standardize`."""
    if _along_rows(x, axes):
        results = [np.empty(shape, x.dtype) for shape in (x.shape, *[(*x.shape[:-1], 1)] * 2)]
        _run(
            write_standardize, _matrix(x), np.full((1, 1), epsilon, x.dtype), *map(_matrix, results)
        )
        return tuple(results)
    if not _along_columns(x, axes):
        return normalization.standardize(x, axes, epsilon)
    count = math.prod(x.shape[: len(axes)])
    mean = summed(x, axes, True) / count
    variance = summed(run_fused(_squared_distance, (x, mean), x.dtype), axes, True) / count
    scale = 1 / np.sqrt(variance + epsilon)
    return run_fused(_shifted_and_scaled, (x, mean, scale), x.dtype), mean, variance


def standardize_gradient(g: np.ndarray, y: np.ndarray, scale: np.ndarray, axes: Axes) -> Any:
    """See `kernels.normalization.standardize_gradient`."""
    if _along_rows(y, axes):
        dx = np.empty(y.shape, y.dtype)
        _run(write_standardize_gradient, *map(_matrix, (g, y, scale, dx)))
        return dx
    if not _along_columns(y, axes):
        return normalization.standardize_gradient(g, y, scale, axes)
    count, weighted = math.prod(y.shape[: len(axes)]), run_fused(np.multiply, (g, y), y.dtype)
    means = [summed(each, axes, True) / count for each in (g, weighted)]
    return run_fused(_projected, (g, y, *means, scale), y.dtype)


def _chosen(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y)


def select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`np.where`, which branches on each element."""
    if x.dtype not in FLOATS or max(condition.size, x.size, y.size) < SMALL:
        return np.where(condition, x, y)
    return run_fused(_chosen, (condition, x, y), x.dtype)
