"""How often integers, pairs of them, or values in a range occur."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import dtypes
from eagerflow.array import creation
from eagerflow.array.casting import cast, stop_gradient
from eagerflow.array.gathering import scatter_nd
from eagerflow.array.joining import stack
from eagerflow.array.selecting import where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_indices, as_int, as_tensor, as_tensors
from eagerflow.core.examples import may_differ
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.math.arithmetic import floor, maximum, minimum
from eagerflow.math.segments import unsorted_segment_sum


def bincount(
    arr: TensorLike,
    weights: TensorLike | None = None,
    minlength: TensorLike | None = None,
    maxlength: TensorLike | None = None,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
    axis: int | None = None,
    binary_output: bool = False,
) -> Tensor:
    """How often each integer occurs, or the sum of its weights; with `axis=-1`, in each row."""
    if (weights is not None and binary_output) or axis not in (None, 0, -1):
        raise ValueError("bincount takes weights or binary_output, and an axis of None, 0 or -1.")
    values = cast(as_indices(arr), dtypes.int64)
    numbers = values._escape()
    if (numbers < 0).any():
        raise InvalidArgumentError("Bincount: the values must not be negative.")
    length = max(int(numbers.max(initial=-1)) + 1, 0 if minlength is None else as_int(minlength))
    length = length if maxlength is None else min(length, as_int(maxlength))
    outer = numbers.shape[:-1] if axis == -1 else ()
    offsets = np.arange(math.prod(outer)).reshape(*outer, 1) * length if outer else 0
    terms = creation.ones_like(values, dtype) if weights is None else as_tensor(weights)
    ids = where(values < length, values + offsets, -1)
    counts = reshape(unsorted_segment_sum(terms, ids, math.prod(outer) * length), (*outer, length))
    return minimum(counts, 1) if binary_output else counts


def confusion_matrix(
    labels: TensorLike,
    predictions: TensorLike,
    num_classes: TensorLike | None = None,
    weights: TensorLike | None = None,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """At `[i, j]`, how often the label `i` was predicted as `j`, or the sum of those weights."""
    pairs = stack([cast(reshape(each, [-1]), dtypes.int64) for each in (labels, predictions)], 1)
    count = int(pairs._escape().max(initial=-1)) + 1 if num_classes is None else as_int(num_classes)
    terms = creation.ones([len(pairs)], dtype) if weights is None else cast(weights, dtype)
    return scatter_nd(pairs, reshape(terms, [-1]), (count, count))


def _histogram_operands(
    values: TensorLike, value_range: TensorLike, nbins: TensorLike
) -> tuple[Tensor, Tensor, int]:
    (x, ends), count = map(stop_gradient, as_tensors((values, value_range))), as_int(nbins)
    if ends.shape != [2] or count <= 0:
        raise InvalidArgumentError(
            f"A histogram takes two ends and at least one bin, not {ends._describe()} and {count}."
        )
    if not may_differ(ends) and not ends[0] < ends[1]:
        raise InvalidArgumentError(f"The range of a histogram must rise: {ends.numpy()}.")
    return x, ends, count


def _bin_at(places: Tensor, count: int, dtype: DTypeLike) -> Tensor:
    """The bin for each position, clamped to the range of bins. NaN gets -1, which is no bin."""
    inside = minimum(maximum(floor(places), 0), count - 1)
    return cast(where(places == places, inside, -1), dtype)


def histogram_fixed_width_bins(
    values: TensorLike,
    value_range: TensorLike,
    nbins: TensorLike = 100,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """The index of each value's bin, among `nbins` equal bins that cover `value_range`.

    Values outside the range get the first bin or the last.
    """
    x, ends, count = _histogram_operands(values, value_range, nbins)
    return _bin_at((x - ends[0]) / (ends[1] - ends[0]) * count, count, dtype)


def histogram_fixed_width(
    values: TensorLike,
    value_range: TensorLike,
    nbins: TensorLike = 100,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """How many values fall into each of `nbins` equal bins that cover `value_range`.

    Values outside the range count for the first bin or the last, and NaN is left out. The edges are
    computed in float64.
    """
    x, ends, count = _histogram_operands(values, value_range, nbins)
    x, ends = cast(reshape(x, [-1]), dtypes.float64), cast(ends, dtypes.float64)
    bins = _bin_at((x - ends[0]) / ((ends[1] - ends[0]) / count), count, dtypes.int32)
    return unsorted_segment_sum(creation.ones_like(bins, dtype), bins, count)
