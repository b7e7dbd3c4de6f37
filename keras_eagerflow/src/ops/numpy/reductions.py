"""Sums, extremes and statistics along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import eagerflow as tf
from eagerflow.array.casting import widened
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import (
    Axis,
    DTypeName,
    as_axes,
    as_float,
    as_floats,
    as_number,
    convert_to_tensor,
    decline,
    promoted,
)
from keras_eagerflow.src.ops.numpy.shapes import diff, moveaxis, ravel

_Function: TypeAlias = Callable[..., Tensor]


def _for_sums(x: TensorLike) -> Tensor:
    """Widens small integers and bools to 32 bits, since their sums would overflow."""
    x = convert_to_tensor(x)
    if x.dtype.size < 4 and not x.dtype.is_floating:
        return tf.cast(x, tf.uint32 if x.dtype.is_unsigned else tf.int32)
    return x


def _reduction(function: _Function, convert: Callable[[TensorLike], Tensor]) -> _Function:
    def reduced(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return function(convert(x), axis, keepdims)

    return reduced


def _as_bools(x: TensorLike) -> Tensor:
    return convert_to_tensor(x, tf.bool)


sum, mean = _reduction(tf.reduce_sum, _for_sums), _reduction(tf.reduce_mean, as_float)
var, std = _reduction(tf.math.reduce_variance, as_float), _reduction(tf.math.reduce_std, as_float)
all, any = _reduction(tf.reduce_all, _as_bools), _reduction(tf.reduce_any, _as_bools)


def prod(
    x: TensorLike, axis: Axis = None, keepdims: bool = False, dtype: DTypeName = None
) -> Tensor:
    return tf.reduce_prod(
        _for_sums(x) if dtype is None else convert_to_tensor(x, dtype), axis, keepdims
    )


def _extreme(reduce: _Function, of_two: _Function) -> _Function:
    def extreme(
        x: TensorLike, axis: Axis = None, keepdims: bool = False, initial: TensorLike | None = None
    ) -> Tensor:
        x = convert_to_tensor(x)
        if initial is None and 0 in [x.shape[each] for each in as_axes(axis, x.ndim)]:
            raise ValueError("An empty tensor has no extreme, unless `initial` is given.")
        found = reduce(as_number(x), axis, keepdims)
        if initial is not None:
            found = of_two(found, convert_to_tensor(initial, found.dtype))
        return tf.cast(found, x.dtype)

    return extreme


max = amax = _extreme(tf.reduce_max, tf.maximum)
min = amin = _extreme(tf.reduce_min, tf.minimum)


def ptp(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return max(x, axis, keepdims) - min(x, axis, keepdims)


def _place_of(find: _Function) -> _Function:
    def place(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = convert_to_tensor(x)
        found = find(ravel(x), 0, tf.int32) if axis is None else find(x, axis, tf.int32)
        return _with_axes(found, x, axis) if keepdims else found

    return place


def _with_axes(reduced: Tensor, x: Tensor, axis: Axis, leading: tuple[int, ...] = ()) -> Tensor:
    axes = as_axes(axis, x.ndim)
    return tf.reshape(reduced, [*leading, *[1 if i in axes else n for i, n in enumerate(x.shape)]])


argmax, argmin = _place_of(tf.argmax), _place_of(tf.argmin)


def count_nonzero(x: TensorLike, axis: Axis = None) -> Tensor:
    return sum(_as_bools(x), axis)


def _running(function: _Function) -> _Function:
    def running(x: TensorLike, axis: int | None = None, dtype: DTypeName = None) -> Tensor:
        x = as_number(convert_to_tensor(x, dtype))
        return function(ravel(x), 0) if axis is None else function(x, axis)

    return running


cumsum, cumprod = _running(tf.cumsum), _running(tf.math.cumprod)


def average(x: TensorLike, axis: Axis = None, weights: TensorLike | None = None) -> Tensor:
    if weights is None:
        return mean(x, axis)
    x, weights = as_floats(x, weights)
    if weights.ndim == 1 < x.ndim and isinstance(axis, int):
        weights = tf.reshape(weights, [-1, *[1] * (x.ndim - 1 - axis % x.ndim)])
    return sum(x * weights, axis) / sum(tf.broadcast_to(weights, x.shape), axis)


def trapezoid(
    y: TensorLike, x: TensorLike | None = None, dx: TensorLike = 1.0, axis: int = -1
) -> Tensor:
    heights = moveaxis(as_float(y), axis, -1)
    widths = convert_to_tensor(dx, heights.dtype)
    if x is not None:
        places = convert_to_tensor(x, heights.dtype)
        widths = diff(places if places.ndim == 1 else moveaxis(places, axis, -1))
    return sum(widths * (heights[..., 1:] + heights[..., :-1]) / 2, -1)


def quantile(
    x: TensorLike, q: TensorLike, axis: Axis = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    count = math.prod([x.shape[each] for each in axes])
    moved = moveaxis(widened(x), axes, list(range(len(axes))))
    ordered = tf.sort(tf.reshape(moved, [count, *moved.shape[len(axes) :]]), 0)
    place = convert_to_tensor(q, tf.float64) * (count - 1)

    def at(rounding: _Function) -> Tensor:
        return tf.gather(
            ordered, tf.clip_by_value(tf.cast(rounding(place), tf.int32), 0, count - 1)
        )

    roundings = {"lower": tf.floor, "higher": tf.math.ceil, "nearest": tf.round}
    if method in roundings:
        found = at(roundings[method])
    elif method in ("linear", "midpoint"):
        share = place - tf.floor(place) if method == "linear" else tf.ones_like(place) / 2
        share = tf.reshape(tf.cast(share, ordered.dtype), [*place.shape, *[1] * (ordered.ndim - 1)])
        low, high = at(tf.floor), at(tf.math.ceil)
        found = tf.where(low == high, low, low + (high - low) * share)
    else:
        raise ValueError(f"quantile has no method {method!r}.")
    found = tf.where(
        tf.reduce_any(tf.math.is_nan(ordered), 0), math.nan * tf.ones([], found.dtype), found
    )
    return tf.cast(_with_axes(found, x, axis, tuple(place.shape)) if keepdims else found, x.dtype)


def percentile(
    x: TensorLike, q: TensorLike, axis: Axis = None, method: str = "linear", keepdims: bool = False
) -> Tensor:
    return quantile(x, convert_to_tensor(q, tf.float64) / 100, axis, method, keepdims)


def median(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return quantile(x, 0.5, axis, "midpoint", keepdims)


def bincount(
    x: TensorLike, weights: TensorLike | None = None, minlength: int = 0, sparse: bool = False
) -> Tensor:
    if sparse:
        decline("sparse tensors")
    x = convert_to_tensor(x)
    weights = None if weights is None else promoted(x, weights)[1]
    return tf.math.bincount(tf.cast(x, tf.int32), weights, minlength, axis=-1)
