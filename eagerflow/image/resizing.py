"""Images at another size."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.gathering import take
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, size_of, target_size
from eagerflow.image.cropping import pad_to_bounding_box
from eagerflow.image.filters import METHODS, nearest_pixels, resizing_taps
from eagerflow.image.resampling import resample


class ResizeMethod:
    """The names of the methods of `resize`."""

    AREA = "area"
    BICUBIC = "bicubic"
    BILINEAR = "bilinear"
    GAUSSIAN = "gaussian"
    LANCZOS3 = "lanczos3"
    LANCZOS5 = "lanczos5"
    MITCHELLCUBIC = "mitchellcubic"
    NEAREST_NEIGHBOR = "nearest"


def _as_size(size: TensorLike) -> tuple[int, int]:
    try:
        sizes = as_ints(size)
    except (TypeError, InvalidArgumentError) as error:
        raise ValueError(f"resize: size must be two integers. {error}") from None
    if len(sizes) != 2:
        raise ValueError(f"resize: size must be a height and a width, not {list(sizes)}.")
    return sizes[0], sizes[1]


def resize(
    images: TensorLike,
    size: TensorLike,
    method: str = ResizeMethod.BILINEAR,
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    name: str | None = None,
) -> Tensor:
    """An image, or a batch of them, at `size = [height, width]`, by a `ResizeMethod`.

    The result is float32, on the scale of the input; only "nearest" keeps the dtype. With
    `preserve_aspect_ratio` it is as large as fits into `size`. With `antialias`, a filter widens
    as the image shrinks, so that every pixel counts; "nearest" and "area" have no such filter.
    """
    x, (new_height, new_width) = as_images(images, "resize"), _as_size(size)
    if method not in METHODS:
        raise ValueError(f"resize: the method must be one of {METHODS}, not {method!r}.")
    height, width = size_of(x)
    if preserve_aspect_ratio:
        scale = np.float32(min(new_height / height, new_width / width))
        new_height, new_width = round(scale * height), round(scale * width)
    if min(new_height, new_width) <= 0 or x.dtype not in dtypes.REAL:
        raise InvalidArgumentError(
            f"resize({x._describe()}) to {[new_height, new_width]}: it takes real numbers, and "
            "the new size must be positive."
        )
    if method == "nearest" and x.dtype.is_integer:  # floats would round large labels
        x = take(x, nearest_pixels(height, new_height), x.ndim + HEIGHT)
        return take(x, nearest_pixels(width, new_width), x.ndim + WIDTH)
    rows = resizing_taps(method, height, new_height, bool(antialias))
    columns = resizing_taps(method, width, new_width, bool(antialias))
    return cast(resample(x, rows, columns), x.dtype if method == "nearest" else dtypes.float32)


def resize_with_pad(
    image: TensorLike,
    target_height: TensorLike,
    target_width: TensorLike,
    method: str = ResizeMethod.BILINEAR,
    antialias: bool = False,
) -> Tensor:
    """The image resized to fit the target without distortion, and centred in zeros."""
    x = as_images(image, "resize_with_pad")
    target = target_size(target_height, target_width, "resize_with_pad")
    old, new = np.array(size_of(x), np.float32), np.array(target, np.float32)
    fitted = old / (old / new).max()  # in float32, which decides how TensorFlow rounds it
    top, left = [max(math.floor(margin), 0) for margin in (new - fitted) / 2]
    resized = resize(x, list(map(math.floor, fitted)), method, antialias=antialias)
    return pad_to_bounding_box(resized, top, left, *target)
