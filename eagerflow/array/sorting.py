"""Ops that order and search elements."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.creation import ones_like
from eagerflow.array.gathering import GATHER_GRAD, take
from eagerflow.array.shaping import move_axis
from eagerflow.core.conversion import as_axis, as_int, as_tensor
from eagerflow.core.derivatives import not_implemented
from eagerflow.core.elementwise import operands
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Kernels, Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import BOOL, REAL, DTypeLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array, ordering
from eagerflow.kernels.cpu import selection


class Unique(NamedTuple):
    """The distinct values `y`, and for each input element its position `idx` among them."""

    y: Tensor
    idx: Tensor


class UniqueWithCounts(NamedTuple):
    """`Unique`, and how often each value occurs."""

    y: Tensor
    idx: Tensor
    count: Tensor  # type: ignore[assignment]


class TopK(NamedTuple):
    """The greatest values along the last axis, and where they were."""

    values: Tensor
    indices: Tensor


def _unique(x: Array, dtype: dtypes.DType) -> tuple[Array, Array]:
    if x.ndim != 1:
        raise ValueError("the input must be a vector")
    _, first, groups = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(first)
    return x[first[order]], np.argsort(order)[groups].astype(dtypes.numpy_dtype(dtype))


def _search(sequences: Array, values: Array, side: Literal["left", "right"]) -> Array:
    if not sequences.ndim or not values.ndim or sequences.shape[:-1] != values.shape[:-1]:
        raise ValueError("the operands must have the same shape before their last axis")
    places = np.empty(values.shape, np.int64, like=values)
    for row in np.ndindex(values.shape[:-1]):
        places[row] = np.searchsorted(sequences[row], values[row], side)
    return places


UNIQUE: Op[tuple[Tensor, Tensor], dtypes.DType] = Op(
    "Unique",
    _unique,
    [REAL | BOOL],
    [not_implemented("Unique")],
    widens=True,
    shape_varies=True,
    attrs=("dtype",),
    location=Location.HOST,
)
ARGSORT: Op[Tensor, int, bool] = Op(
    "ArgSort",
    ordering.first_places,
    [REAL],
    widens=True,
    attrs=("count", "descending"),
    fast=Kernels(cpu=selection.first_places),
)
SEARCH: Op[Tensor, str] = Op("SearchSorted", _search, [REAL], widens=True, attrs=("side",))


def _index_dtype(op_name: str, given: DTypeLike) -> dtypes.DType:
    dtype = dtypes.as_dtype(given)
    if not dtype.is_integer:
        raise InvalidArgumentError(f"{op_name}: indices need an integer type, not {dtype.name}.")
    return dtype


def unique(x: TensorLike, out_idx: DTypeLike = dtypes.int32, name: str | None = None) -> Unique:
    """The distinct values of a vector, in the order in which they first appear."""
    return Unique(*UNIQUE.run((as_tensor(x),), (_index_dtype(UNIQUE.name, out_idx),)))


def unique_with_counts(
    x: TensorLike, out_idx: DTypeLike = dtypes.int32, name: str | None = None
) -> UniqueWithCounts:
    """`unique`, and how often each value occurs."""
    y, idx = unique(x, out_idx)
    return UniqueWithCounts(y, idx, GATHER_GRAD.run((ones_like(idx), idx), ((len(y),), 0, 0)))


# Unlike `Unique`, it gives a shape that no value affects, so `function` can replay it.
UNIQUE_POSITIONS: Op[Tensor] = Op(
    "UniquePositions",
    lambda x: _unique(x, dtypes.int64)[1],
    [dtypes.INTEGER],
    location=Location.HOST,
)


def summed_rows(values: Tensor, indices: Tensor) -> Tensor:
    """The sum of the rows for each distinct index, padded with zeros to the shape of `values`."""
    positions = UNIQUE_POSITIONS.run((indices,))
    return GATHER_GRAD.run((values, positions), (values._array.shape, 0, 0))


def merge_rows(slices: IndexedSlices) -> IndexedSlices:
    """The same dense tensor, with each index just once."""
    rows, positions = unique(slices.indices)
    shape = (len(rows), *slices.values._array.shape[1:])
    sums = GATHER_GRAD.run((slices.values, positions), (shape, 0, 0))
    return IndexedSlices(sums, rows, slices._dense_shape)


def _sorting(values: TensorLike, axis: TensorLike, direction: str) -> tuple[Tensor, Tensor, int]:
    """The tensor with `axis` last, the order along that, and the axis."""
    if direction not in ("ASCENDING", "DESCENDING"):
        raise ValueError(f"direction must be 'ASCENDING' or 'DESCENDING', not {direction!r}.")
    x = as_tensor(values)
    axis = as_axis(axis, x.ndim, "Sort")
    x = move_axis(x, axis, -1)
    return x, ARGSORT.run((x,), (x._array.shape[-1], direction == "DESCENDING")), axis


def sort(
    values: TensorLike, axis: TensorLike = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    """`values` in order along an axis."""
    x, order, axis = _sorting(values, axis, direction)
    return move_axis(take(x, order, x.ndim - 1, x.ndim - 1), -1, axis)


def argsort(
    values: TensorLike,
    axis: TensorLike = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """The int32 indices that put `values` in order along an axis. The sort is always stable."""
    _, order, axis = _sorting(values, axis, direction)
    return move_axis(order, -1, axis)


def top_k(
    input: TensorLike,
    k: TensorLike = 1,
    sorted: bool = True,
    index_type: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> TopK:
    """The `k` greatest values along the last axis, and their indices.

    They are always in falling order, whatever `sorted` says. Of equal values, the first wins.
    """
    x = as_tensor(input)
    if not 0 <= as_int(k) <= x._array.shape[as_axis(-1, x.ndim, "TopKV2")]:
        raise InvalidArgumentError(f"TopKV2({x._describe()}): there are no {k} greatest.")
    best = ARGSORT.run((x,), (as_int(k), True))
    return TopK(
        take(x, best, x.ndim - 1, x.ndim - 1), cast(best, _index_dtype("TopKV2", index_type))
    )


def searchsorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    side: str = "left",
    out_type: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Where each value would go, along the last axis, to keep the sequence in order."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    places = SEARCH.run(operands(SEARCH.name, (sorted_sequence, values)), (side,))
    return cast(places, _index_dtype(SEARCH.name, out_type))
