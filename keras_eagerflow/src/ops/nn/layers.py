"""Normalisation and attention."""

from __future__ import annotations

from collections.abc import Sequence

import eagerflow as tf
from eagerflow.array.casting import widened
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.distributed.world import has_other_ranks
from eagerflow.nn.normalization import normalized
from keras_eagerflow.src.ops.conversion import (
    Axis,
    as_axes,
    as_float,
    as_floats,
    convert_to_tensor,
    decline,
)
from keras_eagerflow.src.ops.numpy.creation import tri


def moments(
    x: TensorLike, axes: Axis, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    if synchronized and has_other_ranks():
        decline("synchronized moments across processes")
    x = as_float(x)
    mean, variance = tf.nn.moments(widened(x), axes, keepdims=keepdims)
    if x.dtype is tf.float16:
        variance = tf.minimum(variance, float(tf.float16.max))
    return tf.cast(mean, x.dtype), tf.cast(variance, x.dtype)


def _along(
    axes: Sequence[int], x: Tensor, values: TensorLike, dtype: tf.DType | None = None
) -> Tensor:
    """Values for these axes of `x`, in a shape that broadcasts."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return tf.reshape(convert_to_tensor(values, dtype or x.dtype), sizes[min(axes) :])


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    axis: int,
    offset: TensorLike | None = None,
    scale: TensorLike | None = None,
    epsilon: float = 1e-3,
) -> Tensor:
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    shift, factor = [None if each is None else _along(axes, x, each) for each in (offset, scale)]
    return tf.nn.batch_normalization(
        x, _along(axes, x, mean), _along(axes, x, variance), shift, factor, epsilon
    )


def _normalized(
    x: Tensor,
    over: Sequence[int],
    axes: Sequence[int],
    gamma: TensorLike | None,
    beta: TensorLike | None,
    epsilon: float,
) -> Sequence[Tensor]:
    """The result, the mean and the variance. `gamma` and `beta` are for `axes`."""
    sizes = [x.shape[each] for each in axes]
    wide = tf.float64 if x.dtype is tf.float64 else tf.float32
    scale = _along(axes, x, tf.ones(sizes) if gamma is None else gamma, wide)
    offset = _along(axes, x, tf.zeros(sizes) if beta is None else beta, wide)
    y, mean, variance = normalized(x, scale, offset, over, epsilon)
    return tf.cast(y, x.dtype), mean, variance


def batch_normalized(
    x: TensorLike, axis: int, gamma: TensorLike | None, beta: TensorLike | None, epsilon: float
) -> tuple[Tensor, ...]:
    """`x` normalised by the batch's own mean and variance, and then that mean and variance."""
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    others = [each for each in range(x.ndim) if each not in axes]
    y, *statistics = _normalized(x, others, axes, gamma, beta, epsilon)
    return y, *[tf.reshape(tf.stop_gradient(each), [-1]) for each in statistics]


def layer_normalization(
    x: TensorLike, gamma: TensorLike | None, beta: TensorLike | None, axis: Axis, epsilon: float
) -> Tensor:
    x = as_float(x)
    axes = sorted(as_axes(axis, x.ndim))
    return _normalized(x, axes, axes, gamma, beta, epsilon)[0]


def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: TensorLike | None = None,
    mask: TensorLike | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`flash_attention` asks for memory that is linear in the length, which the CPU always has."""
    if attn_logits_soft_cap is not None:
        decline("attn_logits_soft_cap")
    q, k, v = as_floats(query, key, value)
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(
            f"Attention needs tensors of rank 4, not {q.shape}, {k.shape} and {v.shape}."
        )
    bias = None if bias is None else convert_to_tensor(bias, q.dtype)
    mask = allowed = None if mask is None else convert_to_tensor(mask, tf.bool)
    if is_causal and mask is not None:
        earlier = tri(q.shape[1], k.shape[1], dtype=tf.bool)
        allowed = mask & earlier
    if len(q) != len(k) or len(k) != len(v):
        q, k, v = [
            tf.broadcast_to(x, [max(len(q), len(k), len(v)), *x.shape[1:]]) for x in (q, k, v)
        ]
    result = tf.nn.dot_product_attention(q, k, v, bias, mask, scale, is_causal)
    if allowed is None:
        return result
    # In Keras, a query whose keys are all masked gets the mean of all values.
    sees_any = tf.broadcast_to(tf.reduce_any(allowed, -1), [len(q), q.shape[2], q.shape[1]])
    average = tf.repeat(tf.reduce_mean(v, 1, True), q.shape[2] // v.shape[2], 2)
    return tf.where(tf.transpose(sees_any, [0, 2, 1])[..., None], result, average)
