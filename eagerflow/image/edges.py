"""Differences between neighbouring pixels."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.joining import stack
from eagerflow.array.tiling import pad
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.arguments import as_images, size_of
from eagerflow.image.resampling import resample
from eagerflow.kernels.resampling import Taps
from eagerflow.math.reductions import reduce_sum

_SLOPE, _SMOOTHING = (-1, 0, 1), (1, 2, 1)


def _differences(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., 1:, :, :] - x[..., :-1, :, :], x[..., 1:, :] - x[..., :-1, :]


def image_gradients(image: TensorLike) -> tuple[Tensor, Tensor]:
    """For a batch, the change from each pixel to the next one down, and across; 0 at the edge."""
    down, across = _differences(as_images(image, "image_gradients", (4,)))
    none, last = [0, 0], [0, 1]
    return pad(down, [none, last, none, none]), pad(across, [none, none, last, none])


def total_variation(images: TensorLike, name: str | None = None) -> Tensor:
    """For each image, the sum of the absolute differences between neighbouring pixels."""
    x = as_images(images, "total_variation")
    if x.dtype not in dtypes.SIGNED:
        raise InvalidArgumentError(
            f"total_variation({x._describe()}): differences need a dtype with a sign. Use cast()."
        )
    down, across = _differences(x)
    return reduce_sum(abs(down), (-3, -2, -1)) + reduce_sum(abs(across), (-3, -2, -1))


@functools.lru_cache(maxsize=32)
def _reflected_taps(length: int, weights: tuple[int, int, int]) -> Taps:
    pixels = np.pad(np.arange(length), 1, "reflect")
    sources = np.lib.stride_tricks.sliding_window_view(pixels, 3)
    return Taps.of_rows(sources, np.array(weights), length)


def sobel_edges(image: TensorLike) -> Tensor:
    """For a batch, Sobel's slopes down and across, along a new last axis. Edges are reflected."""
    x = as_images(image, "sobel_edges", (4,))
    height, width = size_of(x)
    if not x.dtype.is_floating or min(height, width) < 2:
        raise InvalidArgumentError(
            f"sobel_edges takes float images of at least 2 by 2 pixels, not {x._describe()}."
        )
    down = resample(x, _reflected_taps(height, _SLOPE), _reflected_taps(width, _SMOOTHING))
    across = resample(x, _reflected_taps(height, _SMOOTHING), _reflected_taps(width, _SLOPE))
    return cast(stack([down, across], -1), x.dtype)
