"""Products of vectors, matrices and tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import as_number, convert_to_tensor, promoted
from keras_eagerflow.src.ops.numpy.elementwise import multiply
from keras_eagerflow.src.ops.numpy.shapes import moveaxis, ravel


def _factors(*values: TensorLike) -> tuple[list[Tensor], tf.DType]:
    """The values in one numeric dtype, and the dtype of their product, which for int8 is int32."""
    tensors = promoted(*values)
    dtype = tf.int32 if tensors[0].dtype is tf.int8 else tensors[0].dtype
    return [as_number(tf.cast(x, dtype)) for x in tensors], dtype


def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    (a, b), dtype = _factors(x1, x2)
    y = tf.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return tf.cast(tf.squeeze(y, added) if added else y, dtype)


def einsum(subscripts: str, *operands: TensorLike, optimize: str = "greedy") -> Tensor:
    tensors, dtype = _factors(*operands)
    return tf.cast(tf.einsum(subscripts, *tensors, optimize=optimize), dtype)


def tensordot(x1: TensorLike, x2: TensorLike, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    a, b = promoted(x1, x2)
    return tf.cast(tf.tensordot(as_number(a), as_number(b), axes), a.dtype)


def dot(x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b = promoted(x1, x2)
    return (
        tensordot(a, b, [[a.ndim - 1], [max(b.ndim - 2, 0)]])
        if a.ndim and b.ndim
        else multiply(a, b)
    )


def inner(x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b = promoted(x1, x2)
    return tensordot(a, b, [[a.ndim - 1], [b.ndim - 1]]) if a.ndim and b.ndim else multiply(a, b)


def vdot(x1: TensorLike, x2: TensorLike) -> Tensor:
    return dot(tf.math.conj(ravel(x1)), ravel(x2))


def outer(x1: TensorLike, x2: TensorLike) -> Tensor:
    return multiply(ravel(x1)[:, None], ravel(x2))


def kron(x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b = promoted(x1, x2)
    rank = max(a.ndim, b.ndim)
    left, right = [np.array([*[1] * (rank - x.ndim), *x.shape], int) for x in (a, b)]
    ones = np.ones(rank, int)
    a, b = tf.reshape(a, np.c_[left, ones].ravel()), tf.reshape(b, np.c_[ones, right].ravel())
    return tf.reshape(multiply(a, b), left * right)


def cross(
    x1: TensorLike,
    x2: TensorLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    pair = [moveaxis(x, each, -1) for x, each in zip(promoted(x1, x2), (axisa, axisb), strict=True)]
    sizes = [x.shape[-1] for x in pair]
    if not {*sizes} <= {2, 3}:
        raise ValueError(f"cross needs vectors of 2 or 3 numbers, not {sizes}.")
    a, b = [(*tf.unstack(x, axis=-1), tf.zeros([], x.dtype)) for x in pair]
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return parts[2] if sizes == [2, 2] else moveaxis(tf.stack(parts, -1), -1, axisc)


def slogdet(x: TensorLike) -> tuple[Tensor, Tensor]:
    sign, logarithm = tf.linalg.slogdet(convert_to_tensor(x))
    return sign, logarithm
