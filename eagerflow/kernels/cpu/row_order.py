"""Orders the entries of a sparse matrix by row, once for each array of indices."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from eagerflow.interrupts import entry_ref
from eagerflow.kernels import SMALL, Shape, frozen, sparse
from eagerflow.kernels.cpu.compiler import Faults, Indices, Int, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer


class RowOrder(NamedTuple):
    """The CSR form of some indices. Within a row, the entries stay in the order that they had."""

    bounds: np.ndarray  # row `r` has the entries from `bounds[r]` to `bounds[r + 1]`
    columns: np.ndarray  # of each entry
    places: np.ndarray  # where each entry is among the indices, and so among the values


class _Kept(NamedTuple):
    indices: np.ndarray  # while it is held, its memory is neither written nor given to another
    owner: object  # the weak reference that removes this
    by_axis: dict[int, tuple[Shape, RowOrder]]


# The key is the indices' memory, since a replay has no tensors, and may have another view of it.
_KEPT: dict[Hashable, _Kept] = {}


def _memory_of(indices: np.ndarray) -> Hashable:
    return indices.ctypes.data, indices.shape, indices.strides


def keep_orders(indices: np.ndarray, owner: object) -> None:
    """Keeps the orders of these indices, by row and by column, for as long as `owner` lives."""
    if (key := _memory_of(indices)) not in _KEPT:
        _KEPT.setdefault(key, _Kept(indices, entry_ref(owner, _KEPT, key), {}))


@vector_kernel
def _counting_sort(
    code: Code, rows: Indices, others: Indices, width: Int, *order: Pointer
) -> Faults:
    """`bounds` starts as zeros, and is one longer than that of a `RowOrder`."""
    bounds, columns, places = order
    height, faults = bounds.shape[0] - 2, code.local(0)
    for k in code.range(0, rows.shape[0]):
        row, column = rows.row(k)[0], others.row(k)[0]
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        faults.value += ~is_inside
        with code.when(is_inside):
            bounds[row + 2] += 1
    for row in code.range(1, bounds.shape[0]):
        bounds[row] += bounds[row - 1]
    with code.when(faults.value == 0):
        for k in code.range(0, rows.shape[0]):
            next_free = bounds + (rows.row(k)[0] + 1)
            place = next_free[0]
            columns[place], places[place], next_free[0] = others.row(k)[0], k, place + 1
    return faults.value


def _sorted(indices: np.ndarray, shape: Shape, axis: int) -> RowOrder:
    count, rows, others = len(indices), indices[:, axis], indices[:, 1 - axis]
    dtype = np.int32 if max(count, *shape) <= np.iinfo(np.int32).max else np.int64
    bounds = np.zeros(shape[axis] + 2, dtype)
    columns, places = np.empty(count, dtype), np.empty(count, dtype)
    if count < SMALL:
        sparse.check_matrix_indices(indices, shape)
        order = np.argsort(rows, kind="stable")
        places[:], columns[:] = order, others[order]
        bounds[1:-1] = np.bincount(rows, minlength=shape[axis]).cumsum()
    elif _counting_sort(rows, others, shape[1 - axis], bounds, columns, places):
        sparse.check_matrix_indices(indices, shape)  # raises, and names the bad index
    return RowOrder(*map(frozen, (bounds[:-1], columns, places)))


def row_order(indices: np.ndarray, shape: Shape, axis: int) -> RowOrder:
    """Checks the indices of a matrix, and orders them by their coordinate `axis`."""
    kept = _KEPT.get(_memory_of(indices))
    by_axis = {} if kept is None else kept.by_axis
    found = by_axis.get(axis)
    if found is None or found[0] != shape:
        found = by_axis[axis] = shape, _sorted(indices, shape, axis)
    return found[1]
