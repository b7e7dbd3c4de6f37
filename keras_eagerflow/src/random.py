"""`keras.random`, on eagerflow's stateless draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.nn.dropouts import dropped_out
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import DTypeName, as_dtype, convert_to_tensor

Seed: TypeAlias = private.Keras  # an integer, a `SeedGenerator` or None


def __getattr__(name: str) -> object:
    """Looks Keras's seed helpers up at first use, because their module imports this one."""
    if name in ("SeedGenerator", "make_default_seed", "draw_seed"):
        return getattr(private, name)
    raise AttributeError(name)


def seed_dtype() -> str:
    return "int32"


def _next(seed: Seed) -> Tensor:
    return convert_to_tensor(private.draw_seed(seed))


def _parameters(dtype: DTypeName, *values: TensorLike) -> list[TensorLike]:
    """Numbers stay numbers, so that a scale of 1 costs no op."""
    return [
        x if isinstance(x, int | float) else convert_to_tensor(x, as_dtype(dtype)) for x in values
    ]


def normal(
    shape: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeName = None,
    seed: Seed = None,
) -> Tensor:
    return tf.random.stateless_normal(
        shape, _next(seed), *_parameters(dtype, mean, stddev), as_dtype(dtype)
    )


def truncated_normal(
    shape: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeName = None,
    seed: Seed = None,
) -> Tensor:
    moments = _parameters(dtype, mean, stddev)
    return tf.random.stateless_truncated_normal(shape, _next(seed), *moments, as_dtype(dtype))


def uniform(
    shape: TensorLike,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
    dtype: DTypeName = None,
    seed: Seed = None,
) -> Tensor:
    low, high = _parameters(dtype, minval, maxval)
    return tf.random.stateless_uniform(shape, _next(seed), low, high, as_dtype(dtype))


def randint(
    shape: TensorLike,
    minval: TensorLike,
    maxval: TensorLike,
    dtype: DTypeName = "int32",
    seed: Seed = None,
) -> Tensor:
    wide = tf.int32 if as_dtype(dtype).size < 4 or as_dtype(dtype) is tf.int32 else tf.int64
    low, high = convert_to_tensor(minval, wide), convert_to_tensor(maxval, wide)
    return tf.cast(
        tf.random.stateless_uniform(shape, _next(seed), low, high, wide), as_dtype(dtype)
    )


def categorical(
    logits: TensorLike, num_samples: int, dtype: DTypeName = "int32", seed: Seed = None
) -> Tensor:
    classes = tf.random.stateless_categorical(convert_to_tensor(logits), num_samples, _next(seed))
    return tf.cast(classes, as_dtype(dtype))


def dropout(
    inputs: TensorLike,
    rate: float,
    noise_shape: Sequence[int | None] | None = None,
    seed: Seed = None,
) -> Tensor:
    x, key = convert_to_tensor(inputs), _next(seed)
    if isinstance(rate, int | float) and rate == 1:
        return tf.zeros_like(x)
    if not x.dtype.is_floating:
        x = tf.cast(x, as_dtype(None))

    def draw(shape: list[int], dtype: tf.DType) -> Tensor:
        return tf.random.stateless_uniform(shape, key, dtype=dtype)

    return dropped_out(x, rate, noise_shape, draw)


def shuffle(x: TensorLike, axis: int = 0, seed: Seed = None) -> Tensor:
    x = convert_to_tensor(x)
    keys = tf.random.stateless_uniform([x.shape[axis]], _next(seed), dtype=tf.float64)
    return tf.gather(x, tf.argsort(keys), axis=axis)


def _gamma(shape: TensorLike, key: Tensor, alpha: TensorLike) -> Tensor:
    alphas = tf.broadcast_to(convert_to_tensor(alpha, tf.float64), shape)
    return tf.random.stateless_gamma(shape, key, alphas, dtype=tf.float64)


def gamma(
    shape: TensorLike, alpha: TensorLike, dtype: DTypeName = None, seed: Seed = None
) -> Tensor:
    alphas = tf.broadcast_to(convert_to_tensor(alpha, as_dtype(dtype)), shape)
    return tf.random.stateless_gamma(shape, _next(seed), alphas, dtype=as_dtype(dtype))


def _beta(shape: TensorLike, key: Tensor, alpha: TensorLike, beta: TensorLike) -> Tensor:
    first, second = tf.random.split(key)
    x, y = _gamma(shape, first, alpha), _gamma(shape, second, beta)
    return x / (x + y)


def beta(
    shape: TensorLike,
    alpha: TensorLike,
    beta: TensorLike,
    dtype: DTypeName = None,
    seed: Seed = None,
) -> Tensor:
    return tf.cast(_beta(shape, _next(seed), alpha, beta), as_dtype(dtype))


def binomial(
    shape: TensorLike,
    counts: TensorLike,
    probabilities: TensorLike,
    dtype: DTypeName = None,
    seed: Seed = None,
) -> Tensor:
    """Counts how many of n uniform numbers lie below p, by bisection.

    Each round draws their median, which has a beta distribution. If it is below p, so is the lower
    half; if not, neither is the upper half. The next round looks at the half that is undecided.
    """
    n, p = [
        tf.broadcast_to(convert_to_tensor(x, tf.float64), shape) for x in (counts, probabilities)
    ]
    is_known = isinstance(counts, int | float | np.ndarray | list)
    rounds = int(np.asarray(counts).max(initial=0)).bit_length() if is_known else 53
    successes = tf.zeros_like(p)
    for key in tf.random.split(_next(seed), rounds):
        rank, is_open = tf.floor(n / 2) + 1, n >= 1
        middle = _beta(shape, key, rank, tf.maximum(n + 1 - rank, 1))
        is_below = is_open & (middle < p)
        successes += tf.where(is_below, rank, 0)
        n = tf.where(is_below, n - rank, tf.where(is_open, rank - 1, 0))
        p = tf.where(is_below, (p - middle) / (1 - middle), p / middle)
    return tf.cast(successes, as_dtype(dtype))
