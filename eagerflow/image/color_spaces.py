"""Colours in other coordinates. The channels are the last axis."""

from __future__ import annotations

from collections.abc import Sequence

from eagerflow import dtypes
from eagerflow.array.casting import cast, widened
from eagerflow.array.joining import concat, stack, unstack
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.conversion import as_floats, convert_image_dtype

# A row for each channel that goes in, and a column for each that comes out.
_GRAY = [[0.2989], [0.587], [0.114]]
_TO_YUV = [
    [0.299, -0.14714119, 0.61497538],
    [0.587, -0.28886916, -0.51496512],
    [0.114, 0.43601035, -0.10001026],
]
_FROM_YUV = [[1.0, 1.0, 1.0], [0.0, -0.394642334, 2.03206185], [1.13988303, -0.58062185, 0.0]]
_TO_YIQ = [
    [0.299, 0.59590059, 0.2115],
    [0.587, -0.27455667, -0.52273617],
    [0.114, -0.32134392, 0.31119955],
]
_FROM_YIQ = [
    [1.0, 1.0, 1.0],
    [0.95598634, -0.27201283, -1.10674021],
    [0.6208248, -0.64720424, 1.70423049],
]


def check_colors(x: Tensor, caller: str, not_floats: type[Exception] = TypeError) -> None:
    """Raises unless `x` is of floats, with three channels."""
    if x._array.shape[-1:] != (3,):
        raise InvalidArgumentError(f"{caller} needs a last axis of 3, not {x._describe()}.")
    if not x.dtype.is_floating:
        raise not_floats(f"{caller} takes floats, not {x.dtype.name}. Use convert_image_dtype.")


def _mixed(images: TensorLike, matrix: Sequence[Sequence[float]], caller: str) -> Tensor:
    x = as_tensor(images)
    check_colors(x, caller)
    mixed = reshape(x, (-1, 3)) @ as_tensor(matrix, x.dtype)
    return reshape(mixed, (*x._array.shape[:-1], len(matrix[0])))


def rgb_to_grayscale(images: TensorLike, name: str | None = None) -> Tensor:
    """The brightness of each pixel, as one channel of the same dtype."""
    x = as_tensor(images)
    return convert_image_dtype(_mixed(as_floats(x), _GRAY, "rgb_to_grayscale"), x.dtype)


def grayscale_to_rgb(images: TensorLike, name: str | None = None) -> Tensor:
    """The one channel, three times."""
    x = as_tensor(images)
    if x.ndim < 2 or x.shape[-1] != 1:
        raise ValueError(f"grayscale_to_rgb needs pixels of one channel, not {x._describe()}.")
    return concat([x, x, x], -1)


def rgb_to_yuv(images: TensorLike) -> Tensor:
    """The brightness, and the two colour differences of PAL television."""
    return _mixed(images, _TO_YUV, "rgb_to_yuv")


def yuv_to_rgb(images: TensorLike) -> Tensor:
    """The inverse of `rgb_to_yuv`."""
    return _mixed(images, _FROM_YUV, "yuv_to_rgb")


def rgb_to_yiq(images: TensorLike) -> Tensor:
    """The brightness, and the two colour differences of NTSC television."""
    return _mixed(images, _TO_YIQ, "rgb_to_yiq")


def yiq_to_rgb(images: TensorLike) -> Tensor:
    """The inverse of `rgb_to_yiq`."""
    return _mixed(images, _FROM_YIQ, "yiq_to_rgb")


# A colour with two equal channels lies between two sixths of the circle of hues. All functions here
# take the later sixth, so that their one-sided slopes fit together.


def _is_largest(channel: Tensor, next_one: Tensor, previous: Tensor) -> Tensor:
    return (channel > next_one) & (channel >= previous)


def value_and_chroma(red: Tensor, green: Tensor, blue: Tensor) -> tuple[Tensor, Tensor]:
    """The largest channel, and how far the least lies below it."""

    def largest(r: Tensor, g: Tensor, b: Tensor) -> Tensor:
        return where(_is_largest(g, b, r), g, where(_is_largest(b, r, g), b, r))

    value = largest(red, green, blue)
    return value, value + largest(-red, -green, -blue)


def hue_of(red: Tensor, green: Tensor, blue: Tensor, chroma: Tensor) -> Tensor:
    """The angle from red, in turns from 0 to 1. It is 0 for grey."""
    is_green, is_blue = _is_largest(green, blue, red), _is_largest(blue, red, green)
    difference = where(is_green, blue - red, where(is_blue, red - green, green - blue))
    sixths = difference / where(chroma > 0.0, chroma, 1.0)
    reddish = where(sixths < 0.0, sixths + 6.0, sixths)
    return where(is_green, sixths + 2.0, where(is_blue, sixths + 4.0, reddish)) / 6.0


def with_hue(hue: Tensor, value: Tensor, chroma: Tensor) -> Tensor:
    """The RGB colours of these hues from 0 to 1."""
    sixths = hue * 6.0

    def rise(start: float) -> Tensor:
        return where(sixths < start, 0.0, where(sixths >= start + 1, 1.0, sixths - start))

    # How far each channel lies below the largest, as a share of the chroma.
    shares = rise(1.0) - rise(4.0), 1.0 - rise(0.0) + rise(3.0), 1.0 - rise(2.0) + rise(5.0)
    return stack([value - chroma * share for share in shares], -1)


def rgb_to_hsv(images: TensorLike, name: str | None = None) -> Tensor:
    """Hue, saturation and value, each from 0 to 1 if the colours are."""
    x = as_tensor(images, dtypes.float32)
    check_colors(x, "rgb_to_hsv", InvalidArgumentError)
    red, green, blue = unstack(widened(x), axis=-1)
    value, chroma = value_and_chroma(red, green, blue)
    hue, is_lit = hue_of(red, green, blue, chroma), value > 0.0
    saturation = keep_where(is_lit, chroma / where(is_lit, value, 1.0))
    return cast(stack([hue, saturation, value], -1), x.dtype)


def hsv_to_rgb(images: TensorLike, name: str | None = None) -> Tensor:
    """The inverse of `rgb_to_hsv`."""
    x = as_tensor(images, dtypes.float32)
    check_colors(x, "hsv_to_rgb", InvalidArgumentError)
    hue, saturation, value = unstack(widened(x), axis=-1)
    return cast(with_hue(hue, value, value * saturation), x.dtype)
