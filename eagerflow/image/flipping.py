"""Mirrored and turned images."""

from __future__ import annotations

from eagerflow import dtypes
from eagerflow.array.selecting import where
from eagerflow.array.shaping import move_axis, reshape
from eagerflow.array.slicing import slice_along
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, is_known, size_of
from eagerflow.math.comparisons import equal


def _flipped(x: Tensor, axis: int) -> Tensor:
    return slice_along(x, axis, slice(None, None, -1))


def _transposed(x: Tensor) -> Tensor:
    return move_axis(x, x.ndim + HEIGHT, x.ndim + WIDTH)


def flipped_where(condition: Tensor, x: Tensor, axis: int) -> Tensor:
    """`x`, mirrored if the condition holds. That is a scalar, or has an entry for each image."""
    if not condition.ndim and is_known(condition):
        return _flipped(x, axis) if condition else x
    return where(reshape(condition, (*condition._array.shape, 1, 1, 1)), _flipped(x, axis), x)


def flip_left_right(image: TensorLike) -> Tensor:
    """An image, or each of a batch, with its columns in reverse order."""
    return _flipped(as_images(image, "flip_left_right"), WIDTH)


def flip_up_down(image: TensorLike) -> Tensor:
    """An image, or each of a batch, with its rows in reverse order."""
    return _flipped(as_images(image, "flip_up_down"), HEIGHT)


def transpose(image: TensorLike, name: str | None = None) -> Tensor:
    """An image, or each of a batch, with height and width swapped."""
    return _transposed(as_images(image, "transpose"))


def rot90(image: TensorLike, k: TensorLike = 1, name: str | None = None) -> Tensor:
    """An image, or each of a batch, turned counter-clockwise by `k` right angles."""
    x, turns = as_images(image, "rot90"), as_tensor(k, dtypes.int32)
    if turns.ndim or not turns.dtype.is_integer:
        raise ValueError(f"rot90: k must be one integer, not {turns._describe()}.")
    height, width = size_of(x)
    if is_known(turns) or height != width:  # then the shape of the result depends on `k`
        count = as_int(turns % 4)
        x = _transposed(x) if count % 2 else x
        x = _flipped(x, HEIGHT) if count in (1, 2) else x
        return _flipped(x, WIDTH) if count in (2, 3) else x
    turns %= 4
    x = where(equal(turns % 2, 1), _transposed(x), x)
    x = flipped_where((turns >= 1) & (turns <= 2), x, HEIGHT)
    return flipped_where(turns >= 2, x, WIDTH)
