"""Changes of brightness and colour. Integers are scaled to floats, and clipped on the way back."""

from __future__ import annotations

import math

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.joining import stack, unstack
from eagerflow.array.selecting import keep_where, where
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, error_for, for_checks
from eagerflow.image.color_spaces import check_colors, hue_of, value_and_chroma, with_hue
from eagerflow.image.conversion import as_floats, convert_image_dtype
from eagerflow.math.arithmetic import floor, maximum, square
from eagerflow.math.exponentials import rsqrt
from eagerflow.math.reductions import reduce_mean


def _scalar(value: TensorLike, dtype: DType, what: str) -> Tensor:
    number = cast(value, dtype)
    if number.ndim:
        raise InvalidArgumentError(f"{what} must be a scalar, not {number._describe()}.")
    return number


def _like(x: Tensor, adjusted: Tensor) -> Tensor:
    return convert_image_dtype(adjusted, x.dtype, saturate=True)


def _colors_of(x: Tensor, caller: str) -> list[Tensor]:
    floats = as_floats(as_images(x, caller, None, InvalidArgumentError))
    check_colors(floats, caller)
    return unstack(floats, axis=-1)


def adjust_brightness(image: TensorLike, delta: TensorLike) -> Tensor:
    """`image + delta`, on the scale where white is 1."""
    x = as_tensor(image)
    floats = as_floats(x)
    return _like(x, floats + cast(delta, floats.dtype))


def adjust_contrast(images: TensorLike, contrast_factor: TensorLike) -> Tensor:
    """Multiplies how far each pixel is from the mean of its channel in its image."""
    x = as_images(images, "adjust_contrast", None, InvalidArgumentError)
    floats = as_floats(x)
    factor = _scalar(contrast_factor, floats.dtype, "contrast_factor")
    mean = reduce_mean(floats, (HEIGHT, WIDTH), keepdims=True)
    return _like(x, (floats - mean) * factor + mean)


def adjust_gamma(image: TensorLike, gamma: TensorLike = 1, gain: TensorLike = 1) -> Tensor:
    """`gain * image ** gamma`, on the scale where white is 1."""
    if (for_checks(gamma) < 0).any():
        raise error_for(gamma)(f"gamma must not be negative, not {for_checks(gamma)}.")
    x = as_tensor(image)
    floats = as_floats(x)
    return _like(x, cast(gain, floats.dtype) * floats ** cast(gamma, floats.dtype))


def adjust_hue(image: TensorLike, delta: TensorLike, name: str | None = None) -> Tensor:
    """Turns the hue of RGB images by `delta`, from -1 to 1 whole turns."""
    if (abs(for_checks(delta)) > 1).any():
        raise ValueError(f"adjust_hue: delta must be in [-1, 1], not {for_checks(delta)}.")
    x = as_tensor(image)
    red, green, blue = _colors_of(x, "adjust_hue")
    value, chroma = value_and_chroma(red, green, blue)
    hue = hue_of(red, green, blue, chroma) + _scalar(delta, red.dtype, "delta")
    return _like(x, with_hue(hue - floor(hue), value, chroma))


def adjust_saturation(
    image: TensorLike, saturation_factor: TensorLike, name: str | None = None
) -> Tensor:
    """Multiplies the saturation of RGB images, up to the full one."""
    x = as_tensor(image)
    channels = _colors_of(x, "adjust_saturation")
    value, chroma = value_and_chroma(*channels)
    factor = maximum(_scalar(saturation_factor, value.dtype, "saturation_factor"), 0.0)
    # Each channel moves away from the largest, until the least one is 0.
    is_limited = factor * chroma > value
    limit = value / where(is_limited & (chroma > 0.0), chroma, 1.0)
    factor = keep_where(value >= 0.0, where(is_limited, limit, factor))
    return _like(x, stack([value - (value - each) * factor for each in channels], -1))


def per_image_standardization(image: TensorLike) -> Tensor:
    """Each image with mean 0 and variance 1, in float32.

    The deviation that it divides by is at least `1 / sqrt(elements)`, so a flat image gives zeros.
    """
    x = cast(as_images(image, "per_image_standardization", None), dtypes.float32)
    centred = x - reduce_mean(x, (-3, -2, -1), keepdims=True)
    variance = reduce_mean(square(centred), (-3, -2, -1), keepdims=True)
    return centred * rsqrt(maximum(variance, 1 / math.prod(x._array.shape[-3:])))
