"""Cross-entropies and encodings of classes."""

from __future__ import annotations

import math

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import (
    DTypeName,
    as_dtype,
    as_float,
    as_floats,
    convert_to_tensor,
    decline,
)
from keras_eagerflow.src.ops.nn.activations import logits_behind
from keras_eagerflow.src.ops.numpy.shapes import moveaxis


def one_hot(
    x: TensorLike, num_classes: int, axis: int = -1, dtype: DTypeName = None, sparse: bool = False
) -> Tensor:
    if sparse:
        decline("sparse tensors")
    return tf.one_hot(convert_to_tensor(x, tf.int64), num_classes, axis=axis, dtype=as_dtype(dtype))


def multi_hot(
    x: TensorLike, num_classes: int, axis: int = -1, dtype: DTypeName = None, sparse: bool = False
) -> Tensor:
    each = one_hot(x, num_classes, axis, tf.bool, sparse)
    return tf.cast(tf.reduce_any(each, int(each.ndim > 2)), as_dtype(dtype))


def _logits_of(output: Tensor, from_logits: bool, axis: int | None) -> Tensor | None:
    if from_logits:
        return output
    logits, own_axis = logits_behind.get(output) or (None, None)
    return logits if own_axis == axis else None


def _clipped(probabilities: Tensor) -> Tensor:
    return tf.clip_by_value(probabilities, private.epsilon(), 1 - private.epsilon())


def _alike(target: TensorLike, output: TensorLike) -> tuple[Tensor, Tensor]:
    predicted = as_float(output)
    wanted = convert_to_tensor(target, predicted.dtype)
    if wanted.shape != predicted.shape:
        raise ValueError(
            f"The target and the output need one shape, not {wanted.shape} and {predicted.shape}."
        )
    return wanted, predicted


def binary_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False
) -> Tensor:
    target, output = _alike(target, output)
    if (logits := _logits_of(output, from_logits, None)) is not None:
        return tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
    chance = _clipped(output)
    return -(target * tf.math.log(chance) + (1 - target) * tf.math.log(1 - chance))


def categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> Tensor:
    target, output = _alike(target, output)
    if not output.ndim:
        raise ValueError("The target and the output need an axis for the classes.")
    if (logits := _logits_of(output, from_logits, axis % output.ndim)) is not None:
        return tf.nn.softmax_cross_entropy_with_logits(target, logits, axis)
    shares = _clipped(output / tf.reduce_sum(output, axis, True))
    return -tf.reduce_sum(target * tf.math.log(shares), axis)


def sparse_categorical_crossentropy(
    target: TensorLike, output: TensorLike, from_logits: bool = False, axis: int = -1
) -> Tensor:
    output, classes = as_float(output), convert_to_tensor(target)
    classes = classes if classes.dtype in (tf.int32, tf.int64) else tf.cast(classes, tf.int64)
    if not output.ndim:
        raise ValueError("The output needs an axis for the classes.")
    logits = _logits_of(output, from_logits, axis % output.ndim)
    logits = moveaxis(tf.math.log(_clipped(output)) if logits is None else logits, axis, -1)
    if classes.ndim == logits.ndim and classes.shape[axis] == 1:
        classes = tf.squeeze(classes, axis)
    if classes.shape != logits.shape[:-1]:
        raise ValueError(
            "The target must have the shape of the output without its classes, not "
            f"{classes.shape} for {output.shape}."
        )
    return tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits)


def psnr(x1: TensorLike, x2: TensorLike, max_val: float) -> Tensor:
    x, y = as_floats(x1, x2)
    if x.shape != y.shape:
        raise ValueError(f"psnr needs signals of one shape, not {x.shape} and {y.shape}.")
    peak = convert_to_tensor(max_val, x.dtype)
    error = tf.reduce_mean(tf.square(x - y))
    return (20 * tf.math.log(peak) - 10 * tf.math.log(error)) / math.log(10)
