"""Reductions over the rows that share a segment number."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from eagerflow import dtypes
from eagerflow.array import creation
from eagerflow.array.casting import cast, widened
from eagerflow.array.gathering import gather, take
from eagerflow.array.joining import concat
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import reshape
from eagerflow.array.sorting import argsort
from eagerflow.core.conversion import as_indices, as_int, as_tensor
from eagerflow.core.derivatives import keep_all, keep_indices, keep_inputs
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import INDEX, NUMERIC, REAL
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array, Kernel, indexing, usually
from eagerflow.kernels.cpu import gathers
from eagerflow.math.arithmetic import maximum
from eagerflow.math.exponentials import sqrt
from eagerflow.math.scans import RECURRENCE


def _check(ids: Array, count: int) -> None:
    """Checks that all ids are below `count`. Negative ones are fine, even with no segment."""
    if not usually(ids < min(count, np.iinfo(ids.dtype).max)) and ids.max() >= count:
        indexing.check_indices(np.maximum(ids, 0), count, "segment_ids")


def _sum_on_cpu(data: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    _check(ids, count)
    return gathers.sum_rows(data, ids, (count, *data.shape[1:]), 1)


def _kernel(ufunc: np.ufunc, start: Callable[[dtypes.DType], float]) -> Kernel:
    """A kernel that combines the rows with each id. `start(dtype)` is an empty segment's value."""

    def kernel(data: Array, ids: Array, count: int) -> Array:
        _check(ids, count)
        data, ids, shape = data[ids >= 0], ids[ids >= 0], (count, *data.shape[1:])
        if ufunc is np.add:
            return indexing.sum_rows(data, ids, shape, 1)
        result = np.empty(shape, data.dtype, like=data)
        result.fill(start(dtypes.as_dtype(data.dtype)))
        indexing.combine_rows(ufunc, result, ids, data)
        return result

    return kernel


def _per_row(flags: Tensor, like: Tensor) -> Tensor:
    return reshape(flags, (len(flags), *[1] * (like.ndim - 1)))


def _of_own_segment(values: Tensor, ids: Tensor) -> Tensor:
    """For each id, that row of `values`, or zeros if it is negative."""
    return OF_OWN_SEGMENT.run((values, ids))


def _extreme_gradient(g: Tensor, data: Tensor, ids: Tensor, y: Tensor, count: int) -> Tensor:
    wins = cast((data == _of_own_segment(y, ids)) & _per_row(ids >= 0, data), g.dtype)
    return wins * _of_own_segment(g / maximum(SUM.run((wins, ids), (count,)), 1.0), ids)


def _products_before(rows: Tensor, ids: Tensor) -> Tensor:
    """For rows sorted by id, the product of the earlier ones in each one's segment."""
    continues = _per_row(concat([[False], ids[1:] == ids[:-1]], 0), rows)
    factors = keep_where(continues, concat([rows[:1], rows[:-1]], 0))
    return RECURRENCE.run((factors, where(continues, 0.0, creation.ones_like(rows))), (0,))


def _product_gradient(g: Tensor, data: Tensor, ids: Tensor, count: int) -> Tensor:
    if not len(ids):
        return creation.zeros_like(data)
    order = argsort(ids)
    rows, keys = take(data, order, 0), gather(ids, order)
    others = _products_before(rows, keys) * _products_before(rows[::-1], keys[::-1])[::-1]
    return take(others, argsort(order), 0) * _of_own_segment(g, ids)


SUM: Op[Tensor, int] = Op(
    "UnsortedSegmentSum",
    _kernel(np.add, lambda dtype: 0),
    [NUMERIC, INDEX],
    [lambda g, ids, count: _of_own_segment(g, ids), None],
    lambda inputs, output: inputs[1:],
    linear=True,
    widens=True,
    attrs=("num_segments",),
    fast=Kernels(cpu=_sum_on_cpu),
)
OF_OWN_SEGMENT: Op[Tensor] = Op(
    "UnsortedSegmentSumGrad",
    indexing.take_rows,
    [NUMERIC, INDEX],
    [lambda g, shape, ids: SUM.run((g, ids), (shape[0],)), None],
    keep_indices,
    linear=True,
    fast=Kernels(cpu=gathers.take_rows),
)
PROD: Op[Tensor, int] = Op(
    "UnsortedSegmentProd",
    _kernel(np.multiply, lambda dtype: 1),
    [NUMERIC, INDEX],
    [_product_gradient, None],
    keep_inputs,
    holomorphic=True,
    widens=True,
    attrs=("num_segments",),
)


def _extreme(name: str, kernel: Kernel) -> Op[Tensor, int]:
    return Op(
        name, kernel, [REAL, INDEX], [_extreme_gradient, None], keep_all, attrs=("num_segments",)
    )


MAX = _extreme("UnsortedSegmentMax", _kernel(np.maximum, lambda dtype: dtype.min))
MIN = _extreme("UnsortedSegmentMin", _kernel(np.minimum, lambda dtype: dtype.max))


def _reduce(
    op: Op[Tensor, int], data: TensorLike, segment_ids: TensorLike, num_segments: TensorLike
) -> Tensor:
    x, ids = as_tensor(data), as_indices(segment_ids)
    if ids._kind.dtype is dtypes.int16:  # the one narrow type that TensorFlow takes
        ids = cast(ids, dtypes.int32)
    if x._array.shape[: ids.ndim] != ids._array.shape or as_int(num_segments) < 0:
        raise InvalidArgumentError(
            f"{op.name}({x._describe()}, {ids._describe()}): the shape of the data must start with "
            f"that of the ids, and num_segments ({num_segments}) must not be negative."
        )
    rows = reshape(x, (ids._array.size, *x._array.shape[ids.ndim :]))
    return op.run((rows, reshape(ids, [-1])), (as_int(num_segments),))


def _sizes(ids: TensorLike, count: TensorLike, like: Tensor) -> Tensor:
    return _per_row(_reduce(SUM, creation.ones_like(ids, dtypes.int64), ids, count), like)


def _averaged(data: TensorLike, ids: TensorLike, count: TensorLike, root: bool = False) -> Tensor:
    x, ids = as_tensor(data), as_indices(ids)
    totals = _reduce(SUM, widened(x), ids, count)
    sizes = cast(maximum(_sizes(ids, count, totals), 1), totals.dtype)
    means = totals / (sqrt(sizes) if root else sizes)
    return cast(means, x.dtype) if x._kind.is_half else means


def _unsorted(reduce: Callable[..., Tensor], doc: str) -> Callable[..., Tensor]:
    def function(
        data: TensorLike, segment_ids: TensorLike, num_segments: TensorLike, name: str | None = None
    ) -> Tensor:
        return reduce(data, segment_ids, num_segments)

    function.__doc__ = f"{doc} of the slices with each id. A negative id drops its slice."
    return function


def _sorted(reduce: Callable[..., Tensor], doc: str, empty: int = 0) -> Callable[..., Tensor]:
    def function(data: TensorLike, segment_ids: TensorLike, name: str | None = None) -> Tensor:
        x, ids = as_tensor(data), as_indices(segment_ids)
        numbers = ids._escape()
        if numbers.ndim != 1 or (np.diff(numbers, prepend=0) < 0).any():
            raise InvalidArgumentError(
                "The segment ids must be a vector that rises from 0 or more."
            )
        count = int(numbers.max()) + 1 if numbers.size else 0
        result = cast(reduce(x, ids, count), x.dtype)
        return where(_sizes(ids, count, result) > 0, result, empty)

    function.__doc__ = (
        f"{doc} of the rows with each id, or {empty} without any. Ids must be sorted."
    )
    return function


unsorted_segment_sum = _unsorted(partial(_reduce, SUM), "The sum")
unsorted_segment_prod = _unsorted(partial(_reduce, PROD), "The product")
unsorted_segment_max = _unsorted(partial(_reduce, MAX), "The maximum")
unsorted_segment_min = _unsorted(partial(_reduce, MIN), "The minimum")
unsorted_segment_mean = _unsorted(_averaged, "The mean")
unsorted_segment_sqrt_n = _unsorted(
    partial(_averaged, root=True), "The sum, divided by the square root of the count,"
)
segment_sum = _sorted(unsorted_segment_sum, "The sum")
segment_prod = _sorted(unsorted_segment_prod, "The product", empty=1)
segment_max = _sorted(unsorted_segment_max, "The maximum")
segment_min = _sorted(unsorted_segment_min, "The minimum")
segment_mean = _sorted(unsorted_segment_mean, "The mean")
