"""How alike two images are. The axes before the last three broadcast, and results are float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.selecting import drop_where, where
from eagerflow.core.conversion import as_int
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, size_of
from eagerflow.image.conversion import convert_image_dtype
from eagerflow.image.resampling import resample
from eagerflow.kernels.resampling import Taps
from eagerflow.math.arithmetic import square, squared_difference
from eagerflow.math.exponentials import log
from eagerflow.math.reductions import reduce_mean

_POWER_FACTORS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)  # Wang, Simoncelli and Bovik (2003)


def _on_one_scale(
    first: TensorLike, second: TensorLike, max_val: TensorLike, caller: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Both images and their range in float32. The range is given in the first image's dtype."""
    x, y = as_images(first, caller, None), as_images(second, caller, None)
    if x._array.shape[-3:] != y._array.shape[-3:]:
        raise ValueError(
            f"{caller}: the images {x._describe()} and {y._describe()} differ in size."
        )
    x, y, peak = [convert_image_dtype(t, dtypes.float32) for t in (x, y, cast(max_val, x.dtype))]
    return x, y, peak


def psnr(a: TensorLike, b: TensorLike, max_val: TensorLike, name: str | None = None) -> Tensor:
    """The peak signal-to-noise ratio of each pair, in decibels. `max_val` is their range."""
    x, y, peak = _on_one_scale(a, b, max_val, "psnr")
    error = reduce_mean(squared_difference(x, y), (-3, -2, -1))
    return (2.0 * log(peak) - log(error)) * (10 / math.log(10))


@functools.lru_cache(maxsize=64)
def _gaussian_taps(length: int, size: int, sigma: float) -> Taps:
    """A weighted mean for each window that fits."""
    squares = (np.arange(size) - (size - 1) / 2) ** 2
    weights = np.exp((squares.min() - squares) / (2 * sigma**2))
    sources = np.arange(length - size + 1)[:, None] + np.arange(size)
    return Taps.of_rows(sources, weights / weights.sum(), length)


@functools.lru_cache(maxsize=64)
def _halving_taps(length: int) -> Taps:
    """The mean of each two pixels. An odd one at the end stays as it is."""
    pairs = np.arange(0, length, 2)[:, None] + np.arange(2)
    return Taps.of_rows(np.minimum(pairs, length - 1), np.array(0.5), length)


def _check_window(x: Tensor, size: int, sigma: float, scales: int, caller: str) -> None:
    if size < 1 or not sigma > 0:
        raise ValueError(f"{caller}: filter_size and filter_sigma must be > 0: {size}, {sigma}.")
    least = (size - 1) * 2 ** (scales - 1) + 1
    if min(size_of(x)) < least:
        fewer = ", or fewer power_factors" if scales > 1 else ""
        raise InvalidArgumentError(
            f"{caller} needs images of at least {least} by {least} pixels, not {x._describe()}. "
            f"Give it a smaller filter_size{fewer}."
        )


def _luminance_and_structure(
    x: Tensor, y: Tensor, peak: Tensor, size: int, sigma: float, k1: float, k2: float
) -> tuple[Tensor, Tensor]:
    """The two factors of the similarity, for each window and channel."""
    rows, columns = [_gaussian_taps(length, size, sigma) for length in size_of(x)]
    mean_x, mean_y = resample(x, rows, columns), resample(y, rows, columns)
    product, squares = 2.0 * mean_x * mean_y, square(mean_x) + square(mean_y)
    covariance = 2.0 * resample(x * y, rows, columns) - product
    variances = resample(square(x) + square(y), rows, columns) - squares
    c1, c2 = square(peak * k1), square(peak * k2)
    return (product + c1) / (squares + c1), (covariance + c2) / (variances + c2)


def ssim(
    img1: TensorLike,
    img2: TensorLike,
    max_val: TensorLike,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    return_index_map: bool = False,
) -> Tensor:
    """The structural similarity of each pair (Wang et al., 2004), which is 1 for equal images.

    It is the mean over channels and Gaussian windows, or with `return_index_map` over channels.
    """
    x, y, peak = _on_one_scale(img1, img2, max_val, "ssim")
    size, sigma = as_int(filter_size), float(filter_sigma)
    _check_window(x, size, sigma, 1, "ssim")
    luminance, structure = _luminance_and_structure(x, y, peak, size, sigma, k1, k2)
    return reduce_mean(luminance * structure, -1 if return_index_map else (-3, -2, -1))


def ssim_multiscale(
    img1: TensorLike,
    img2: TensorLike,
    max_val: TensorLike,
    power_factors: Sequence[float] = _POWER_FACTORS,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
) -> Tensor:
    """`ssim` at several scales, each half as large as the last, weighted by `power_factors`.

    A channel whose similarity is negative at some scale counts as 0, and has a gradient of 0.
    """
    x, y, peak = _on_one_scale(img1, img2, max_val, "ssim_multiscale")
    size, sigma, scales = as_int(filter_size), float(filter_sigma), len(power_factors)
    if not scales:
        raise ValueError("ssim_multiscale needs at least one power factor.")
    _check_window(x, size, sigma, scales, "ssim_multiscale")
    factors = []
    for scale, power in enumerate(power_factors):
        if scale:
            rows, columns = map(_halving_taps, size_of(x))
            x, y = resample(x, rows, columns), resample(y, rows, columns)
        luminance, structure = _luminance_and_structure(x, y, peak, size, sigma, k1, k2)
        each_window = luminance * structure if scale == scales - 1 else structure
        factors.append(_power_of_positive(reduce_mean(each_window, (HEIGHT, WIDTH)), power))
    return reduce_mean(math.prod(factors[1:], start=factors[0]), -1)


def _power_of_positive(x: Tensor, power: float) -> Tensor:
    """`maximum(x, 0) ** power`, without the infinite slope at 0."""
    exponent = cast(power, x.dtype)
    is_zero = (x <= 0.0) & (exponent > 0.0)
    return drop_where(is_zero, where(x <= 0.0, 1.0, x) ** exponent)
