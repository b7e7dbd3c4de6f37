"""Reshaping, joining and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

import eagerflow as tf
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import (
    Axis,
    DTypeName,
    as_axes,
    as_axis,
    as_dtype,
    convert_to_tensor,
    promoted,
)


def ndim(x: TensorLike) -> int:
    return convert_to_tensor(x).ndim


def size(x: TensorLike) -> int:
    return math.prod(convert_to_tensor(x).shape)


def reshape(x: TensorLike, newshape: TensorLike) -> Tensor:
    return tf.reshape(convert_to_tensor(x), as_ints(newshape))


def ravel(x: TensorLike) -> Tensor:
    return reshape(x, -1)


def broadcast_to(x: TensorLike, shape: TensorLike) -> Tensor:
    return tf.broadcast_to(convert_to_tensor(x), as_ints(shape))


def expand_dims(x: TensorLike, axis: int | Sequence[int]) -> Tensor:
    x = convert_to_tensor(x)
    for each in sorted(as_axes(axis, x.ndim + len(as_ints(axis)))):
        x = tf.expand_dims(x, each)
    return x


def squeeze(x: TensorLike, axis: Axis = None) -> Tensor:
    x = convert_to_tensor(x)
    if axis is not None and any(x.shape[each] != 1 for each in as_axes(axis, x.ndim)):
        raise ValueError(f"Cannot squeeze axis={axis} of the shape {x.shape}: its size is not 1.")
    return tf.squeeze(x, axis)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    x = convert_to_tensor(x)
    return tf.transpose(x, None if axes is None else as_axes(as_ints(axes), x.ndim))


def moveaxis(x: TensorLike, source: Axis, destination: Axis) -> Tensor:
    x = convert_to_tensor(x)
    sources, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return tf.transpose(x, order)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    order = list(range(ndim(x)))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(x, order)


def flip(x: TensorLike, axis: Axis = None) -> Tensor:
    x = convert_to_tensor(x)
    return tf.reverse(x, as_axes(axis, x.ndim))


def rot90(array: TensorLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    x = convert_to_tensor(array)
    if x.ndim < 2 or len(set(as_axes(axes, x.ndim))) != 2:
        raise ValueError(f"rot90 needs two different axes, not {axes} of the shape {x.shape}.")
    for _ in range(k % 4):
        x = swapaxes(flip(x, axes[1]), *axes)
    return x


def roll(x: TensorLike, shift: TensorLike, axis: Axis = None) -> Tensor:
    x = convert_to_tensor(x)
    if axis is None:
        return tf.reshape(tf.roll(ravel(x), tf.reduce_sum(shift), 0), x.shape)
    shape = np.broadcast_shapes(tuple(convert_to_tensor(shift).shape), np.shape(axis))
    return tf.roll(x, tf.broadcast_to(shift, shape), np.broadcast_to(axis, shape))


def view(x: TensorLike, dtype: DTypeName = None) -> Tensor:
    x = convert_to_tensor(x)
    new = x.dtype if dtype is None else as_dtype(dtype)
    if new.size == x.dtype.size:
        return tf.bitcast(x, new)
    if not x.ndim or x.shape[-1] * x.dtype.size % new.size:
        raise ValueError(f"The rows of {x.dtype.name}{list(x.shape)} are no whole {new.name}s.")
    parts = tf.reshape(x, [-1, new.size // x.dtype.size]) if new.size > x.dtype.size else x
    return tf.reshape(tf.bitcast(parts, new), [*x.shape[:-1], -1])


def concatenate(xs: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    parts = promoted(*xs)
    return tf.concat(list(map(ravel, parts)), 0) if axis is None else tf.concat(parts, axis)


def append(x1: TensorLike, x2: TensorLike, axis: int | None = None) -> Tensor:
    return concatenate([x1, x2], axis)


def stack(x: Sequence[TensorLike], axis: int = 0) -> Tensor:
    return tf.stack(promoted(*x), axis)


def hstack(xs: Sequence[TensorLike]) -> Tensor:
    parts = [x if x.ndim else x[None] for x in promoted(*xs)]
    return tf.concat(parts, min(parts[0].ndim - 1, 1))


def vstack(xs: Sequence[TensorLike]) -> Tensor:
    return tf.concat([x if x.ndim > 1 else tf.reshape(x, [1, -1]) for x in promoted(*xs)], 0)


def column_stack(xs: Sequence[TensorLike]) -> Tensor:
    return tf.concat([x if x.ndim > 1 else tf.reshape(x, [-1, 1]) for x in promoted(*xs)], 1)


def _along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[*[slice(None)] * as_axis(axis, x.ndim), part]


def split(x: TensorLike, indices_or_sections: TensorLike, axis: int = 0) -> list[Tensor]:
    x, numbers = convert_to_tensor(x), as_ints(indices_or_sections)
    if ndim(indices_or_sections):
        return [_along(x, axis, slice(*ends)) for ends in itertools.pairwise((0, *numbers, None))]
    if x.shape[axis] % numbers[0]:
        raise ValueError(f"A size of {x.shape[axis]} does not split into {numbers[0]} equal parts.")
    return tf.split(x, numbers[0], axis)


def diff(a: TensorLike, n: int = 1, axis: int = -1) -> Tensor:
    x = convert_to_tensor(a)
    if n < 0:
        raise ValueError(f"The order of diff must not be negative, but is {n}.")
    for _ in range(n):
        later, earlier = _along(x, axis, slice(1, None)), _along(x, axis, slice(-1))
        x = later != earlier if x.dtype.is_bool else later - earlier
    return x


def tile(x: TensorLike, repeats: TensorLike) -> Tensor:
    x, counts = convert_to_tensor(x), as_ints(repeats)
    x = tf.reshape(x, [*[1] * (len(counts) - x.ndim), *x.shape])
    return tf.tile(x, [*[1] * (x.ndim - len(counts)), *counts])


def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Tensor:
    return tf.repeat(convert_to_tensor(x), repeats, axis)


def pad(
    x: TensorLike,
    pad_width: TensorLike,
    mode: str = "constant",
    constant_values: TensorLike | None = None,
) -> Tensor:
    x = convert_to_tensor(x)
    widths = np.broadcast_to(np.asarray(convert_to_tensor(pad_width)), (x.ndim, 2)).tolist()
    if mode == "constant":
        value = convert_to_tensor(0 if constant_values is None else constant_values, x.dtype)
        return tf.pad(x, widths, constant_values=value)
    if constant_values is not None:
        raise ValueError(f"constant_values is only for the mode 'constant', not {mode!r}.")
    if mode not in ("reflect", "symmetric", "edge", "wrap"):
        raise ValueError(f"pad has no mode {mode!r}.")
    for axis, margins in enumerate(widths):
        if any(margins):
            x = tf.gather(x, np.pad(np.arange(x.shape[axis]), margins, mode), axis=axis)  # type: ignore[call-overload]
    return x
