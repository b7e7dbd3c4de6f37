"""Portable gather and scatter kernels. Each checks its indices before it reads or writes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from eagerflow import dtypes
from eagerflow.kernels import SMALL, Array, Kernel, Shape, usually
from eagerflow.kernels.precision import BLOCK
from eagerflow.kernels.rule import Loop

# What does `combine_rows` for arrays that are not NumPy's, by their type. Each back end adds its
# own, as `writer(ufunc, loop, table, rows, values)`.
ROW_WRITERS: dict[type, Callable[..., None]] = {}
# The same for `check_indices`, where a device has its own.
INDEX_CHECKERS: dict[type, Callable[[Array, int, str], None]] = {}
_NARROW = {*dtypes.HALF, dtypes.float32}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class LateIndexError(IndexError):
    """A check that was deferred has failed. `place` is that of its instruction in a replay."""

    def __init__(self, message: str, place: int) -> None:
        super().__init__(message)
        self.place = place


def check_indices(indices: Array, limit: int, what: str = "indices") -> None:
    """Raises unless every index is in `[0, limit)`. NumPy would wrap a negative one."""
    if not indices.size:
        return
    if type(indices) in INDEX_CHECKERS:
        INDEX_CHECKERS[type(indices)](indices, limit, what)
        return
    # Seen as unsigned, a negative index is huge, so one pass finds both faults.
    unsigned = indices.ravel().view(_UNSIGNED[indices.itemsize])
    sign_bit = 1 << (8 * indices.itemsize - (indices.dtype.kind == "i"))
    bound = min(limit, sign_bit)
    if type(indices) is np.ndarray:
        is_within = unsigned.item(unsigned.argmax()) < bound
    else:
        is_within = bound > 0 and usually(unsigned <= bound - 1)
    if not is_within:
        position = np.argwhere((indices < 0) | (indices >= limit))[0].tolist()
        value = int(indices[tuple(position)])
        raise IndexError(f"{what}{position or ''} = {value} is not in [0, {limit})")


def _flat_rows(shape: Shape, indices: Array, axis: int, batch_dims: int) -> Array:
    """The rows that a gather reads, once the axes up to and including `axis` are flattened."""
    if axis == 0:
        return indices.ravel()
    batches, between = math.prod(shape[:batch_dims]), math.prod(shape[batch_dims:axis])
    length, per_batch = max(shape[axis], 1), math.prod(indices.shape[batch_dims:])
    starts = np.arange(0, batches * between * length, length, like=indices)
    places = indices.reshape(batches, 1, per_batch).astype(np.int64, copy=False)
    return (starts.reshape(batches, between, 1) + places).ravel()


def _as_rows(x: Array, leading_axes: int) -> Array:
    return x.reshape(math.prod(x.shape[:leading_axes]), *x.shape[leading_axes:])


def gather(params: Array, indices: Array, axis: int, batch_dims: int) -> Array:
    """A copy of the slices of `params` at `indices` along `axis`."""
    shape = params.shape
    check_indices(indices, shape[axis])
    if batch_dims == 0:
        return params.take(indices, axis)
    if shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the first {batch_dims} dimensions of params and indices must be equal")
    rows = _as_rows(params, axis + 1).take(_flat_rows(shape, indices, axis, batch_dims), 0)
    return rows.reshape(shape[:axis] + indices.shape[batch_dims:] + shape[axis + 1 :])


def take_rows(table: Array, rows: Array) -> Array:
    """`table[rows]` for a vector of rows that have been checked, with zeros for negative ones."""
    zeros = np.zeros((1, *table.shape[1:]), table.dtype, like=table)
    return np.concatenate([zeros, table]).take(np.maximum(rows.astype(np.int64), -1) + 1, 0)


def check_gathered(values: Array, indices: Array, shape: Shape, axis: int, batch_dims: int) -> None:
    """Raises unless a gather from an array of `shape` could have given `values`."""
    check_indices(indices, shape[axis])
    expected = shape[:axis] + indices.shape[batch_dims:] + shape[axis + 1 :]
    if values.shape != expected:
        raise ValueError(f"the values must have shape {list(expected)}")


def gather_transposed(
    values: Array,
    indices: Array,
    shape: Shape,
    axis: int,
    batch_dims: int,
    summing: Kernel | None = None,
) -> Array:
    """Zeros of `shape`, plus each of `values` where `gather` would have read it."""
    check_gathered(values, indices, shape, axis, batch_dims)
    rows = _flat_rows(shape, indices, axis, batch_dims)
    return (summing or sum_rows)(values, rows, shape, axis + 1)


def sum_rows(values: Array, rows: Array, shape: Shape, leading_axes: int) -> Array:
    """Zeros of `shape`, plus `values` at `rows`, which count through the leading axes."""
    size = math.prod(shape)
    if type(values) is np.ndarray and values.dtype.kind == "f" and size <= SMALL and values.size:
        elements = _elements_of(rows, values.size // rows.size)
        return np.bincount(elements, values.ravel(), size).astype(values.dtype).reshape(shape)
    result = np.zeros(shape, values.dtype, like=values)
    table = _as_rows(result, leading_axes)
    values = values.reshape(rows.size, *table.shape[1:])
    if type(table) is not np.ndarray:
        ROW_WRITERS[type(table)](np.add, Loop.MERGED_ROWS, table, rows, values)
        return result
    touched, positions = np.unique(rows, return_inverse=True)
    if touched.size == rows.size:
        table[rows] = values
        return result
    # A row may be hit millions of times, so floats add up in double precision.
    wide = values.dtype if values.dtype.kind in "iub" else np.result_type(values.dtype, np.float64)
    sums = np.zeros((touched.size, *table.shape[1:]), wide, like=values)
    combine_rows(np.add, sums, positions, values.astype(wide))
    table[touched] = sums
    return result


def combine_rows(ufunc: np.ufunc | None, table: Array, rows: Array, values: Array) -> None:
    """`table[row] = ufunc(table[row], value)` for each row in order; None replaces the row."""
    if type(table) is not np.ndarray:
        ROW_WRITERS[type(table)](ufunc, Loop.ROWS, table, rows, values)
        return
    if ufunc is None:
        table[rows] = values
        return
    is_narrow_sum = ufunc in (np.add, np.subtract) and dtypes.as_dtype(table.dtype) in _NARROW
    if is_narrow_sum and _repeats_often(rows):
        touched, positions = np.unique(rows, return_inverse=True)
        sums = table[touched].astype(np.float64)
        combine_rows(ufunc, sums, positions, values.astype(np.float64))
        table[touched] = sums
        return
    # `at` is some ten times faster on one-dimensional operands.
    elements = _elements_of(rows, math.prod(table.shape[1:]))
    ufunc.at(table.reshape(-1), elements, values.reshape(-1) if values.ndim else values)


def _repeats_often(rows: np.ndarray) -> bool:
    """Whether a row gets so many terms that their rounding errors would pile up."""
    if rows.size <= BLOCK:
        return False
    ordered = np.sort(rows, None)
    return bool((ordered[BLOCK:] == ordered[:-BLOCK]).any())


def _elements_of(rows: np.ndarray, width: int) -> np.ndarray:
    """The flat places of all elements of these rows."""
    rows = rows.astype(np.int64, copy=False).ravel()
    return rows if width == 1 else (rows[:, None] * width + np.arange(width)).ravel()


def nd_rows(shape: Shape, indices: Array) -> Array:
    """The flat rows that index vectors, along the last axis of `indices`, point to."""
    if indices.ndim == 0 or indices.shape[-1] > len(shape):
        raise ValueError(f"the last axis of indices must hold at most {len(shape)} coordinates")
    rows = np.zeros(indices.shape[:-1], np.int64, like=indices)
    for axis in range(indices.shape[-1]):
        check_indices(indices[..., axis], shape[axis], f"coordinate {axis} of indices")
        rows = rows * shape[axis] + indices[..., axis].astype(np.int64)
    return rows.ravel()


def _check_updates(shape: Shape, indices: Array, updates: Array) -> None:
    expected = indices.shape[:-1] + shape[indices.shape[-1] :]
    if updates.shape != expected:
        raise ValueError(f"the updates must have shape {list(expected)}")


def gather_nd(params: Array, indices: Array) -> Array:
    """A copy of the slices of `params` that the index vectors point to."""
    rows, depth = nd_rows(params.shape, indices), indices.shape[-1]
    return _as_rows(params, depth).take(rows, 0).reshape(indices.shape[:-1] + params.shape[depth:])


def scatter_nd(updates: Array, indices: Array, shape: Shape, summing: Kernel = sum_rows) -> Array:
    """Zeros of `shape`, plus each of `updates` where its index vector points."""
    rows = nd_rows(shape, indices)
    _check_updates(shape, indices, updates)
    return summing(updates, rows, shape, indices.shape[-1])


def combine_nd(ufunc: np.ufunc | None, target: Array, indices: Array, updates: Array) -> None:
    """`combine_rows` at index vectors, in a C-contiguous `target`."""
    rows = nd_rows(target.shape, indices)
    _check_updates(target.shape, indices, updates)
    table = _as_rows(target, indices.shape[-1])
    combine_rows(ufunc, table, rows, updates.reshape(rows.size, *table.shape[1:]))


def one_hot(indices: Array, depth: int, axis: int, dtype: np.dtype) -> Array:
    """A new axis of size `depth`, with a one at each index that is in range."""
    if depth < 0:
        raise ValueError(f"depth must not be negative, got {depth}")
    before, after = indices.shape[:axis], indices.shape[axis:]
    classes = np.arange(depth, like=indices).reshape(depth, *[1] * len(after))
    return (indices.reshape(*before, 1, *after) == classes).astype(dtype)
