"""Windows that taper a frame. Each is computed in float64, and rounded once."""

from __future__ import annotations

import numpy as np

from eagerflow import dtypes, math
from eagerflow.array.casting import cast
from eagerflow.array.joining import concat
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.signal.arguments import as_float_dtype, as_length


def _raised_cosine(
    window_length: TensorLike, periodic: TensorLike, dtype: DTypeLike, mean: float
) -> Tensor:
    length, dtype = as_length(window_length, "window_length"), as_float_dtype(dtype)
    if length == 1:
        return as_tensor([1.0], dtype)
    period = length if periodic and length % 2 == 0 else length - 1
    return as_tensor(mean - (1 - mean) * np.cos(2 * np.pi * np.arange(length) / period), dtype)


def hann_window(
    window_length: TensorLike,
    periodic: TensorLike = True,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """One period of a cosine, raised to start at zero.

    A `periodic` window is the symmetric one of one more sample, without its last. As in TensorFlow,
    a window of odd length is always symmetric.
    """
    return _raised_cosine(window_length, periodic, dtype, 0.5)


def hamming_window(
    window_length: TensorLike,
    periodic: TensorLike = True,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """`hann_window`, but raised to start at 0.08."""
    return _raised_cosine(window_length, periodic, dtype, 0.54)


def kaiser_window(
    window_length: TensorLike,
    beta: TensorLike = 12.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Kaiser's window, which narrows as `beta` grows. It has a gradient for `beta`."""
    length, dtype = as_length(window_length, "window_length", 1), as_float_dtype(dtype)
    heights = np.sqrt(1 - np.linspace(-1, 1, length) ** 2) if length > 1 else np.ones(1)
    peak = abs(cast(beta, dtypes.float64))
    if peak.ndim:
        raise ValueError(f"beta must be a scalar, not {peak._describe()}.")
    x = peak * heights
    # i0(x) / i0(peak), either of which could overflow.
    return cast(math.bessel_i0e(x) / math.bessel_i0e(peak) * math.exp(x - peak), dtype)


def kaiser_bessel_derived_window(
    window_length: TensorLike,
    beta: TensorLike = 12.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """A window for `mdct`, from the running sum of Kaiser's. An odd length is rounded down."""
    half = as_length(window_length, "window_length") // 2
    sums = math.cumsum(kaiser_window(half + 1, beta, dtypes.float64))
    rising = math.sqrt(sums[:-1] / sums[-1])
    return cast(concat([rising, rising[::-1]], 0), as_float_dtype(dtype))


def vorbis_window(
    window_length: TensorLike, dtype: DTypeLike = dtypes.float32, name: str | None = None
) -> Tensor:
    """A window for `mdct`: the squares of its two halves add up to one."""
    length = as_length(window_length, "window_length")
    angles = np.pi * (np.arange(length) + 0.5) / length
    return as_tensor(np.sin(np.pi / 2 * np.sin(angles) ** 2), as_float_dtype(dtype))
