"""New tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import eagerflow as tf
from eagerflow.array.shaping import move_axis
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import (
    DTypeName,
    as_dtype,
    as_float,
    convert_to_tensor,
    promoted,
)


def array(x: TensorLike, dtype: DTypeName = None) -> Tensor:
    return convert_to_tensor(x, dtype)


def zeros(shape: TensorLike, dtype: DTypeName = None) -> Tensor:
    return tf.zeros(as_ints(shape), as_dtype(dtype))


def ones(shape: TensorLike, dtype: DTypeName = None) -> Tensor:
    return tf.ones(as_ints(shape), as_dtype(dtype))


empty = zeros


def full(shape: TensorLike, fill_value: TensorLike, dtype: DTypeName = None) -> Tensor:
    return tf.broadcast_to(convert_to_tensor(fill_value, as_dtype(dtype)), as_ints(shape))


def zeros_like(x: TensorLike, dtype: DTypeName = None) -> Tensor:
    return tf.zeros_like(convert_to_tensor(x), dtype and as_dtype(dtype))


def ones_like(x: TensorLike, dtype: DTypeName = None) -> Tensor:
    return tf.ones_like(convert_to_tensor(x), dtype and as_dtype(dtype))


def full_like(x: TensorLike, fill_value: TensorLike, dtype: DTypeName = None) -> Tensor:
    x = convert_to_tensor(x)
    return full(x.shape, fill_value, dtype or x.dtype)


def _diagonal_numbers(rows: int, columns: int | None) -> Tensor:
    return tf.range(rows if columns is None else columns) - tf.range(rows)[:, None]


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeName = None) -> Tensor:
    return tf.cast(_diagonal_numbers(N, M) == k, as_dtype(dtype))


def identity(n: int, dtype: DTypeName = None) -> Tensor:
    return tf.eye(n, dtype=as_dtype(dtype))


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeName = None) -> Tensor:
    return tf.cast(_diagonal_numbers(N, M) <= k, as_dtype(dtype))


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike | None = None,
    dtype: DTypeName = None,
) -> Tensor:
    bounds = (0, start) if stop is None else (start, stop)
    given = (*bounds, 1 if step is None else step)
    dtype = promoted(*given)[0].dtype if dtype is None else as_dtype(dtype)
    numbers = [
        x if isinstance(x, int | float) else convert_to_tensor(x).numpy().item() for x in given
    ]
    return convert_to_tensor(np.arange(*numbers), dtype)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeName = None,
    axis: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    if num < 0:
        raise ValueError(f"linspace needs a count of at least 0, not {num}.")
    first, last = promoted(start, stop, at_least=float)
    step = (last - first) / (num - endpoint if num > endpoint else np.nan)
    points = tf.linspace(first, last, max(num + (not endpoint), 1))[:num]
    points = move_axis(points, 0, axis % points.ndim)
    if dtype is not None:
        points = tf.cast(
            tf.floor(points) if as_dtype(dtype).is_integer else points, as_dtype(dtype)
        )
    return (points, step) if retstep else points


def logspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    base: TensorLike = 10,
    dtype: DTypeName = None,
    axis: int = 0,
) -> Tensor:
    exponents = linspace(start, stop, num, endpoint, axis=axis)
    assert isinstance(exponents, Tensor)
    return convert_to_tensor(tf.pow(convert_to_tensor(base, exponents.dtype), exponents), dtype)


def meshgrid(*x: TensorLike, indexing: str = "xy") -> Sequence[Tensor]:
    return tf.meshgrid(*map(convert_to_tensor, x), indexing=indexing)


def vander(x: TensorLike, N: int | None = None, increasing: bool = False) -> Tensor:
    x = convert_to_tensor(x)
    exponents = tf.cast(tf.range(len(x) if N is None else N), x.dtype)
    return tf.pow(x[:, None], exponents if increasing else exponents[::-1])


def bartlett(x: TensorLike) -> Tensor:
    return convert_to_tensor(np.bartlett(int(convert_to_tensor(x))), as_dtype(None))


def kaiser(x: TensorLike, beta: TensorLike) -> Tensor:
    return convert_to_tensor(
        np.kaiser(int(convert_to_tensor(x)), float(as_float(beta))), as_dtype(None)
    )
