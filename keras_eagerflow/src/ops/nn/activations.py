"""Activation functions."""

from __future__ import annotations

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.attached import AttachedValues
from keras_eagerflow.src.ops.conversion import as_float, convert_to_tensor, on_floats
from keras_eagerflow.src.ops.numpy.elementwise import chosen
from keras_eagerflow.src.ops.numpy.shapes import moveaxis, ravel

# For probabilities: their logits, and the softmax's axis or None for a sigmoid. As on TensorFlow, a
# cross-entropy uses those, so its gradient does not vanish where a prediction is sure and wrong.
logits_behind: AttachedValues[tuple[Tensor, int | None]] = AttachedValues()


tanh, softplus, softsign = map(on_floats, (tf.tanh, tf.nn.softplus, tf.nn.softsign))
silu, selu = on_floats(tf.nn.silu), on_floats(tf.nn.selu)
log_sigmoid = on_floats(tf.math.log_sigmoid)
hard_sigmoid = on_floats(lambda x: tf.nn.relu6(x + 3) / 6)
hard_silu = on_floats(lambda x: x * hard_sigmoid(x))
hard_tanh = on_floats(lambda x: tf.clip_by_value(x, -1, 1))
tanh_shrink = on_floats(lambda x: x - tf.tanh(x))
sparse_sigmoid = on_floats(lambda x: chosen(x <= -1, 0, chosen(x >= 1, 1, (x + 1) / 2)))
sparse_plus = on_floats(lambda x: chosen(x <= -1, 0, chosen(x < 1, tf.square(x + 1) / 4, x)))


def relu(x: TensorLike) -> Tensor:
    return tf.nn.relu(convert_to_tensor(x))


def relu6(x: TensorLike) -> Tensor:
    return tf.nn.relu6(convert_to_tensor(x))


def sigmoid(x: TensorLike) -> Tensor:
    logits = as_float(x)
    logits_behind.set(result := tf.sigmoid(logits), (logits, None))
    return result


def softmax(x: TensorLike, axis: int | None = -1) -> Tensor:
    logits = as_float(x)
    if axis is None:
        return tf.reshape(tf.nn.softmax(ravel(logits)), logits.shape)
    logits_behind.set(result := tf.nn.softmax(logits, axis), (logits, axis % logits.ndim))
    return result


def log_softmax(x: TensorLike, axis: int | None = -1) -> Tensor:
    logits = as_float(x)
    if axis is None:
        return tf.reshape(tf.nn.log_softmax(ravel(logits)), logits.shape)
    return tf.nn.log_softmax(logits, axis)


def leaky_relu(x: TensorLike, negative_slope: float = 0.2) -> Tensor:
    return tf.nn.leaky_relu(as_float(x), negative_slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    y = tf.nn.elu(x := as_float(x))
    return y if alpha == 1 else tf.where(x > 0, y, alpha * y)


def celu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    return chosen((x := as_float(x)) > 0, x, alpha * tf.math.expm1(x / alpha))


def gelu(x: TensorLike, approximate: bool = True) -> Tensor:
    return tf.nn.gelu(as_float(x), approximate)


def glu(x: TensorLike, axis: int = -1) -> Tensor:
    x = as_float(x)
    if x.shape[axis] % 2:
        raise ValueError(f"glu needs an even size along the axis {axis}, not the shape {x.shape}.")
    values, gates = tf.split(x, 2, axis)
    return values * tf.sigmoid(gates)


def soft_shrink(x: TensorLike, threshold: float = 0.5) -> Tensor:
    x = as_float(x)
    return chosen(x > threshold, x - threshold, chosen(x < -threshold, x + threshold, 0))


def hard_shrink(x: TensorLike, threshold: float = 0.5) -> Tensor:
    return chosen(tf.abs(x := as_float(x)) > threshold, x, 0)


def threshold(x: TensorLike, threshold: float, default_value: float) -> Tensor:
    return chosen((x := as_float(x)) > threshold, x, default_value)


def sparsemax(x: TensorLike, axis: int = -1) -> Tensor:
    """The nearest point of the simplex (Martins and Astudillo, 2016)."""
    logits = moveaxis(as_float(x), axis, -1)
    ordered = tf.sort(logits, direction="DESCENDING")
    ranks = tf.cast(tf.range(1, logits.shape[-1] + 1), logits.dtype)
    in_support = ordered * ranks > tf.cumsum(ordered, -1) - 1
    count = tf.reduce_sum(tf.cast(in_support, logits.dtype), -1, True)
    level = (tf.reduce_sum(chosen(in_support, ordered, 0), -1, True) - 1) / count
    return moveaxis(tf.maximum(logits - level, 0), -1, axis)
