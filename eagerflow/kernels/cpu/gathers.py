"""Gathers and sums by index, for large arrays. See `kernels.indexing` for what each one is.

Rows with the same index add up in their order, in float64, so the threads make no difference.
"""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import SMALL, Shape, indexing, usually
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Doubles, Indices, vector_kernel
from eagerflow.kernels.cpu.copies import add_into, contiguous, converted, zeros
from eagerflow.kernels.cpu.reductions import is_large
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import FLOAT64, FLOATS, minimum
from eagerflow.kernels.precision import BLOCK

_AHEAD = 8  # how many rows ahead to prefetch, since they are scattered over memory
_SHORTEST_SORTED = 16  # shorter rows add up faster on one thread than their indices sort


@vector_kernel
def _take(
    code: Code, chunk: Chunk, table: Pointer, rows: Indices, out: Pointer, *, most_lanes: int
) -> None:
    """`out[k] = table[rows[k]]`, or zeros for a negative row."""
    code.lanes, width = min(code.lanes, most_lanes), out.shape[1]
    for k in code.range(chunk.start, chunk.stop):
        table.row(rows[minimum(k + _AHEAD, chunk.stop - 1)]).prefetch(0)
        with code.when(rows[k] >= 0):
            source = table.row(rows[k])
            for c, count in code.vectors(0, width):
                out.row(k).store(c, source.load(c, count), count)
        with code.when(rows[k] < 0):
            for c, count in code.vectors(0, width):
                out.row(k).store(c, 0.0, count)


@vector_kernel
def _group(code: Code, rows: Indices, bounds: Indices, order: Indices) -> None:
    """A counting sort: `order[bounds[r] : bounds[r + 1]]` gets the places of the row `r`.

    `bounds` starts as zeros, and is two longer than the table.
    """
    for k in code.range(0, rows.shape[0]):
        with code.when(rows[k] >= 0):
            bounds[rows[k] + 2] += 1
    for row in code.range(1, bounds.shape[0]):
        bounds[row] += bounds[row - 1]
    for k in code.range(0, rows.shape[0]):
        with code.when(rows[k] >= 0):
            order[bounds[rows[k] + 1]] = k
            bounds[rows[k] + 1] += 1


@vector_kernel
def _sum_groups(
    code: Code, chunk: Chunk, values: Pointer, bounds: Indices, order: Indices, out: Pointer
) -> None:
    last = bounds[out.shape[0]] - 1
    for row in code.range(chunk.start, chunk.stop):
        start, stop = bounds[row], bounds[row + 1]
        for c, count in code.vectors(0, out.shape[1]):
            total = code.local(code.vector(code.constant(0, FLOAT64)))
            for k in code.range(start, stop):
                values.row(order[minimum(k + _AHEAD, last)]).prefetch(c)
                total.value += values.row(order[k]).load(c, count)
            out.row(row).store(c, total.value, count)


@vector_kernel
def _add_rows(code: Code, values: Pointer, rows: Indices, sums: Doubles) -> None:
    for k in code.range(0, rows.shape[0]):
        with code.when(rows[k] >= 0):
            target = sums.row(rows[k])
            for c in code.range(0, sums.shape[1]):
                target[c] += values.row(k)[c]


@vector_kernel
def _within_rows(
    code: Code,
    chunk: Chunk,
    whole: Pointer,
    places: Indices,
    picked: Pointer,
    *,
    is_transposed: bool,
) -> None:
    """`picked[b, i, k] = whole[b, i, places[b, k]]`; or `picked` is added to those of `whole`."""
    for batch, i in code.grid(chunk.start, chunk.stop, whole.shape[1]):
        own, row, values = places.row(batch), whole.row(batch).row(i), picked.row(batch).row(i)
        for k in code.range(0, picked.shape[2]):
            if is_transposed:
                row[own[k]] += values[k]
            else:
                values[k] = row[own[k]]


def _as_int64(indices: np.ndarray) -> np.ndarray:
    return contiguous(indices.astype(np.int64, copy=False))


def _is_within_rows(
    x: np.ndarray, shape: Shape, indices: np.ndarray, axis: int, batch_dims: int
) -> bool:
    is_whole = indices.size > 0 and shape[:batch_dims] == indices.shape[:batch_dims]
    return (
        0 < axis == len(shape) - 1 and is_whole and math.prod(shape) >= SMALL and x.dtype in FLOATS
    )


def _run_within_rows(
    whole: np.ndarray, indices: np.ndarray, picked: np.ndarray, batch_dims: int, is_transposed: bool
) -> None:
    places = _as_int64(indices).reshape(math.prod(whole.shape[:batch_dims]), -1)
    rows = whole.reshape(len(places), -1, whole.shape[-1])
    task = pool.split(whole.size // whole.shape[-1], 2 * max(whole.size, picked.size))
    _within_rows(
        task, rows, places, picked.reshape(*rows.shape[:2], -1), is_transposed=is_transposed
    )


def take_rows(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`table[rows]` for a vector of rows that have been checked, with zeros for negative ones."""
    width = math.prod(table.shape[1:])
    if table.dtype not in FLOATS or len(rows) * width < pool.CHUNK or not table.size:
        return indexing.take_rows(table, rows)
    result = np.empty((len(rows), *table.shape[1:]), table.dtype, like=table)
    rows = _as_int64(rows)
    if table.ndim != 2 or (width > 1 and table.strides[1] != table.itemsize):
        table = contiguous(table).reshape(-1, width)
    task = pool.split(len(rows), result.size)
    _take(task, table, rows, result.reshape(-1, width), most_lanes=lanes_for(width))
    return result


def gather(params: np.ndarray, indices: np.ndarray, axis: int, batch_dims: int) -> np.ndarray:
    """See `kernels.indexing.gather`."""
    if (
        _is_within_rows(params, params.shape, indices, axis, batch_dims)
        and params.flags.c_contiguous
    ):
        indexing.check_indices(indices, params.shape[axis])
        result = np.empty(
            params.shape[:axis] + indices.shape[batch_dims:], params.dtype, like=params
        )
        _run_within_rows(params, indices, result, batch_dims, is_transposed=False)
        return result
    if axis or not indices.ndim or not params.flags.c_contiguous:
        return indexing.gather(params, indices, axis, batch_dims)
    if indices.size * params.size < pool.CHUNK * len(params):
        return indexing.gather(params, indices, axis, batch_dims)
    indexing.check_indices(indices, len(params))
    return take_rows(params, indices.ravel()).reshape(indices.shape + params.shape[1:])


def sum_rows(values: np.ndarray, rows: np.ndarray, shape: Shape, leading_axes: int) -> np.ndarray:
    """See `kernels.indexing.sum_rows`. A negative row is left out."""
    height, width = math.prod(shape[:leading_axes]), math.prod(shape[leading_axes:])
    is_sparse = width < _SHORTEST_SORTED and height > 8 * rows.size
    if not is_large(values) or is_sparse:
        if not usually(rows >= 0):
            values, rows = values.reshape(rows.size, width)[rows >= 0], rows[rows >= 0]
        return indexing.sum_rows(values, rows, shape, leading_axes)
    values, rows = contiguous(values).reshape(-1, width), _as_int64(rows)
    if width < _SHORTEST_SORTED:
        sums = zeros((height, width), FLOAT64, like=values)
        _add_rows(values, rows, sums)
        return (sums if values.dtype == FLOAT64 else converted(sums, values.dtype)).reshape(shape)
    bounds, order = np.zeros(height + 2, np.int64, like=rows), np.empty_like(rows)
    _group(rows, bounds, order)
    result = np.empty((height, width), values.dtype, like=values)
    _sum_groups(pool.split(height, values.size + result.size), values, bounds, order, result)
    return result.reshape(shape)


def gather_transposed(
    values: np.ndarray, indices: np.ndarray, shape: Shape, axis: int, batch_dims: int
) -> np.ndarray:
    """See `kernels.indexing.gather_transposed`."""
    is_short = math.prod(indices.shape[batch_dims:]) <= BLOCK  # no sum is long enough for float64
    if not (is_short and _is_within_rows(values, shape, indices, axis, batch_dims)):
        return indexing.gather_transposed(values, indices, shape, axis, batch_dims, sum_rows)
    indexing.check_gathered(values, indices, shape, axis, batch_dims)
    result = zeros(shape, values.dtype, like=values)
    _run_within_rows(result, indices, contiguous(values), batch_dims, is_transposed=True)
    return result


def scatter_nd(updates: np.ndarray, indices: np.ndarray, shape: Shape) -> np.ndarray:
    """See `kernels.indexing.scatter_nd`."""
    return indexing.scatter_nd(updates, indices, shape, sum_rows)


def scatter_add(tensor: np.ndarray, updates: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`tensor` plus `scatter_nd`, for large updates."""
    result = scatter_nd(updates, indices, tensor.shape)
    add_into(result, tensor)
    return result


@vector_kernel
def _mark(code: Code, chunk: Chunk, places: Indices, out: Pointer) -> None:
    for row in code.range(chunk.start, chunk.stop):
        with code.when((places[row] >= 0) & (places[row] < out.shape[1])):
            out.row(row)[places[row]] = 1


def one_hot(indices: np.ndarray, depth: int, axis: int, dtype: np.dtype) -> np.ndarray:
    """See `kernels.indexing.one_hot`."""
    if axis != indices.ndim or indices.size * depth < pool.CHUNK or dtype not in FLOATS:
        return indexing.one_hot(indices, depth, axis, dtype)
    result, places = zeros((indices.size, depth), dtype, like=indices), _as_int64(indices)
    _mark(pool.split(indices.size, indices.size), places.ravel(), result)
    return result.reshape(*indices.shape, depth)
