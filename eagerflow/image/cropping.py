"""Blocks of images, and images in larger blocks of zeros.

An offset may be a drawn tensor. Where Python must not look at it, gathers stand in for slices.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.gathering import GATHER_GRAD, take
from eagerflow.array.slicing import STRIDED_SLICE_GRAD, slice_along
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.image.arguments import (
    HEIGHT,
    WIDTH,
    as_images,
    error_for,
    is_known,
    size_of,
    target_size,
)


def _places(offset: TensorLike, count: int) -> Tensor:
    start = as_tensor(offset)
    if start.ndim or not start.dtype.is_integer:
        raise TypeError(f"An offset must be one integer, not {start._describe()}.")
    return cast(start, dtypes.int64) + as_tensor(np.arange(count))


def _checked_slice(offset: TensorLike, count: int, length: int, what: Callable[[], str]) -> slice:
    start = as_int(offset)
    if not 0 <= start <= length - count:
        raise error_for(offset)(f"{what()}: {count} pixels from {start} on do not fit in {length}.")
    return slice(start, start + count)


def crop_along(x: Tensor, axis: int, offset: TensorLike, count: int) -> Tensor:
    """`count` slices from `offset` on."""
    if not is_known(offset):
        return take(x, _places(offset, count), axis % x.ndim)
    length = x._array.shape[axis]
    part = _checked_slice(offset, count, length, lambda: f"Cannot crop {_name_of(x, axis)}")
    return slice_along(x, axis, part)


def _name_of(x: Tensor, axis: int) -> str:
    return f"the {'height' if axis == HEIGHT else 'width'} of {x._describe()}"


def _pad_along(x: Tensor, axis: int, offset: TensorLike, length: int) -> Tensor:
    """The transpose of `crop_along`: zeros of this length, with `x` from `offset` on."""
    count, position = x._array.shape[axis], axis % x.ndim
    shape = (*x._array.shape[:position], length, *x._array.shape[position + 1 :])
    if not is_known(offset):
        return GATHER_GRAD.run((x, _places(offset, count)), (shape, position, 0))
    part = _checked_slice(offset, count, length, lambda: f"Cannot pad {_name_of(x, axis)}")
    key = (*[slice(None)] * position, part)
    return x if count == length else STRIDED_SLICE_GRAD.run((x,), (key, shape))


def crop_to_bounding_box(
    image: TensorLike,
    offset_height: TensorLike,
    offset_width: TensorLike,
    target_height: TensorLike,
    target_width: TensorLike,
) -> Tensor:
    """The block of the target's size whose top left corner is at the offsets."""
    x = as_images(image, "crop_to_bounding_box")
    height, width = target_size(target_height, target_width, "crop_to_bounding_box")
    return crop_along(crop_along(x, HEIGHT, offset_height, height), WIDTH, offset_width, width)


def pad_to_bounding_box(
    image: TensorLike,
    offset_height: TensorLike,
    offset_width: TensorLike,
    target_height: TensorLike,
    target_width: TensorLike,
) -> Tensor:
    """Zeros of the target's size, with the image's top left corner at the offsets."""
    x = as_images(image, "pad_to_bounding_box")
    height, width = target_size(target_height, target_width, "pad_to_bounding_box")
    return _pad_along(_pad_along(x, WIDTH, offset_width, width), HEIGHT, offset_height, height)


def central_crop(image: TensorLike, central_fraction: TensorLike) -> Tensor:
    """The middle of the image: at least this fraction of its height, and of its width."""
    x = as_images(image, "central_crop")
    fraction = as_tensor(central_fraction, dtypes.float64)._escape()
    if not 0 < fraction <= 1:
        raise ValueError(f"central_fraction must be within (0, 1], not {fraction}.")
    for axis, length in zip((HEIGHT, WIDTH), size_of(x), strict=True):
        margin = int((length - length * fraction) / 2)  # in the fraction's own precision
        x = crop_along(x, axis, margin, length - 2 * margin)
    return x


def resize_with_crop_or_pad(
    image: TensorLike, target_height: TensorLike, target_width: TensorLike
) -> Tensor:
    """The image, cut or padded with zeros on both sides of each axis to the target's size."""
    x = as_images(image, "resize_with_crop_or_pad")
    target = target_size(target_height, target_width, "resize_with_crop_or_pad")
    for axis, length, new_length in zip((HEIGHT, WIDTH), size_of(x), target, strict=True):
        fit = crop_along if new_length < length else _pad_along
        x = fit(x, axis, abs(new_length - length) // 2, new_length)
    return x
