"""Gathers, diagonals, sorting and sets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import as_axis, as_number, convert_to_tensor, promoted
from keras_eagerflow.src.ops.numpy.creation import tri
from keras_eagerflow.src.ops.numpy.reductions import sum
from keras_eagerflow.src.ops.numpy.shapes import moveaxis, ravel


def _from_the_front(indices: TensorLike, length: int) -> Tensor:
    given = convert_to_tensor(indices)
    given = given if given.dtype in (tf.int32, tf.int64) else tf.cast(given, tf.int64)
    return tf.where(given < 0, given + length, given)


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """From a variable it reads only those rows, and the gradient is sparse."""
    source = x if isinstance(x, tf.Variable) else convert_to_tensor(x)
    source, axis = (ravel(source), 0) if axis is None else (source, axis)
    return tf.gather(source, _from_the_front(indices, source.shape[axis]), axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    x = convert_to_tensor(x)
    if axis is None:
        return take(x, ravel(indices))
    x, places = moveaxis(x, axis, -1), moveaxis(_from_the_front(indices, x.shape[axis]), axis, -1)
    if x.ndim != places.ndim:
        raise ValueError(
            f"The tensor and the indices need one rank, not {x.ndim} and {places.ndim}."
        )
    outer = np.broadcast_shapes(tuple(x.shape[:-1]), tuple(places.shape[:-1]))
    x, places = [tf.broadcast_to(each, (*outer, each.shape[-1])) for each in (x, places)]
    return moveaxis(tf.gather(x, places, batch_dims=len(outer)), -1, axis)


def unravel_index(indices: TensorLike, shape: Sequence[int]) -> tuple[Tensor, ...]:
    if None in shape:
        raise ValueError(f"unravel_index needs a whole shape, not {shape}.")
    rest, coordinates = convert_to_tensor(indices), []
    for size in reversed(shape):
        coordinates.append(rest % size)
        rest //= size
    return tuple(coordinates[::-1])


def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    matrices = moveaxis(x, (axis1, axis2), (-2, -1))
    return tf.linalg.diag_part(matrices[..., max(-offset, 0) :, max(offset, 0) :])


def diag(x: TensorLike, k: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, not the shape {x.shape}.")
    if x.ndim == 2:
        return diagonal(x, k)
    above, below = max(k, 0), max(-k, 0)
    return tf.pad(
        tf.linalg.diag(x), [[below, above], [above, below]], constant_values=tf.zeros([], x.dtype)
    )


def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return sum(diagonal(x, offset, axis1, axis2), -1)


def tril(x: TensorLike, k: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    return tf.where(tri(x.shape[-2], x.shape[-1], k, tf.bool), x, tf.zeros([], x.dtype))


def triu(x: TensorLike, k: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    return tf.where(tri(x.shape[-2], x.shape[-1], k - 1, tf.bool), tf.zeros([], x.dtype), x)


def sort(x: TensorLike, axis: int | None = -1) -> Tensor:
    x = ravel(x) if axis is None else convert_to_tensor(x)
    return tf.cast(tf.sort(as_number(x), axis or 0), x.dtype)


def argsort(x: TensorLike, axis: int | None = -1) -> Tensor:
    x = as_number(ravel(x) if axis is None else x)
    return tf.argsort(x, axis or 0, stable=True) if x.ndim else tf.zeros([], tf.int32)


def searchsorted(sorted_sequence: TensorLike, values: TensorLike, side: str = "left") -> Tensor:
    ordered, wanted = map(as_number, promoted(sorted_sequence, values))
    if ordered.ndim != 1:
        raise ValueError(f"searchsorted needs a vector to search, not the shape {ordered.shape}.")
    return tf.reshape(tf.searchsorted(ordered, ravel(wanted), side), wanted.shape)


def digitize(x: TensorLike, bins: TensorLike) -> Tensor:
    return searchsorted(bins, x, "right")


def isin(
    x1: TensorLike, x2: TensorLike, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """`assume_unique` is a hint, which would save nothing."""
    x, members = promoted(x1, x2)
    members = sort(members, None)
    return (searchsorted(members, x, "left") == searchsorted(members, x, "right")) == invert


def _fitted(x: Tensor, size: int | None, filler: TensorLike) -> Tensor:
    if size is None:
        return x
    missing = tf.broadcast_to(
        convert_to_tensor(filler, x.dtype), [max(size - len(x), 0), *x.shape[1:]]
    )
    return tf.concat([x[:size], missing], 0)


def unique(
    x: TensorLike,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: TensorLike | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """NumPy finds the places, so `function` guards the values."""
    x = convert_to_tensor(x)
    rows = ravel(x) if axis is None else moveaxis(x, as_axis(axis, x.ndim), 0)
    plain = np.asarray(tf.cast(rows, tf.float32) if rows.dtype is tf.bfloat16 else rows)
    _, firsts, inverse, counts = np.unique(
        plain, True, True, True, axis=None if axis is None else 0
    )
    if not sorted:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    values = _fitted(tf.gather(rows, firsts), size, 0 if fill_value is None else fill_value)
    extras = [
        (return_index, _fitted(tf.constant(firsts, tf.int32), size, 1)),
        (
            return_inverse,
            tf.constant(inverse.reshape(tuple(x.shape) if axis is None else -1), tf.int32),
        ),
        (return_counts, _fitted(tf.constant(counts, tf.int32), size, 0)),
    ]
    results = (
        values if axis is None else moveaxis(values, 0, axis),
        *[y for wanted, y in extras if wanted],
    )
    return results if len(results) > 1 else results[0]
