"""Many parts of each image at once: boxes, and sliding windows."""

from __future__ import annotations

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.gathering import gather
from eagerflow.array.joining import concat, unstack
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import reshape
from eagerflow.array.slicing import slice_along
from eagerflow.array.tiling import pad
from eagerflow.core.conversion import as_indices, as_ints, as_tensor, convert_to_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError, OutOfRangeError, UnimplementedError
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, for_checks, size_of
from eagerflow.kernels import ceil_divide
from eagerflow.math.arithmetic import floor, minimum


def _positions(start: Tensor, stop: Tensor, count: int, length: int) -> tuple[Tensor, Tensor]:
    """For each box, where its samples lie along one axis; and whether that is in the image."""
    start, stop, last = start[:, None], stop[:, None], float(length - 1)
    if count == 1:
        positions = 0.5 * (start + stop) * last
    else:
        step = (stop - start) * last / float(count - 1)
        positions = start * last + as_tensor(np.arange(count), start.dtype) * step
    is_inside = (positions >= 0.0) & (positions <= last)
    return keep_where(is_inside, positions), is_inside


def _neighbours(positions: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels before and after each position, and how far it is on the way between them."""
    before = minimum(floor(positions), float(max(length - 2, 0)))
    index = cast(before, dtypes.int64)
    return index, index + min(length - 1, 1), positions - before


def _check_boxes(x: Tensor, boxes: Tensor, owners: Tensor, size: tuple[int, ...]) -> None:
    context = f"crop_and_resize({x._describe()}, {boxes._describe()}, {owners._describe()})"
    if owners.ndim != 1 or boxes.shape != [len(owners), 4] or not owners.dtype.is_integer:
        raise InvalidArgumentError(f"{context}: each box needs 4 numbers and an integer index.")
    if len(size) != 2 or min(size) <= 0:
        raise InvalidArgumentError(f"{context}: crop_size {list(size)} is not 2 positive sizes.")
    if not np.isfinite(for_checks(boxes)).all():
        raise InvalidArgumentError(f"{context}: a box is not finite.")
    indices = for_checks(owners)
    if ((indices < 0) | (indices >= len(x))).any():
        raise OutOfRangeError(f"{context}: a box index is not in [0, {len(x)}).")


def crop_and_resize(
    image: TensorLike,
    boxes: TensorLike,
    box_indices: TensorLike,
    crop_size: TensorLike,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """For each box, `crop_size` samples of the image with its index, in float32.

    A box is `[top, left, bottom, right]`, where 0 is the first pixel and 1 the last. Samples
    outside the image are `extrapolation_value`. The method is "bilinear", which has a gradient for
    the boxes too, or "nearest".
    """
    x = as_images(image, "crop_and_resize", (4,), InvalidArgumentError)
    corners, owners = convert_to_tensor(boxes, dtypes.float32), as_indices(box_indices)
    size, (height, width) = as_ints(crop_size), size_of(x)
    _check_boxes(x, corners, owners, size)
    if method not in ("bilinear", "nearest"):
        raise InvalidArgumentError(f"crop_and_resize: {method!r} is not 'bilinear' or 'nearest'.")
    top, left, bottom, right = unstack(corners, axis=1)
    ys, has_row = _positions(top, bottom, size[0], height)
    xs, has_column = _positions(left, right, size[1], width)
    pixels = reshape(x, (len(x) * height * width, x.shape[3]))
    first_rows = cast(owners, dtypes.int64)[:, None] * height

    def at(rows: Tensor, columns: Tensor) -> Tensor:
        places = ((first_rows + rows) * width)[:, :, None] + columns[:, None, :]
        return cast(gather(pixels, places), dtypes.float32)

    if method == "nearest":
        crops = at(cast(ys + 0.5, dtypes.int64), cast(xs + 0.5, dtypes.int64))
    else:
        above, below, down = _neighbours(ys, height)
        before, after, across = _neighbours(xs, width)
        down, across = down[:, :, None, None], across[:, None, :, None]
        upper, lower = [
            _between(at(rows, before), at(rows, after), across) for rows in (above, below)
        ]
        crops = _between(upper, lower, down)
    is_inside = has_row[:, :, None, None] & has_column[:, None, :, None]
    return where(is_inside, crops, float(extrapolation_value))


def _between(start: Tensor, stop: Tensor, fraction: Tensor) -> Tensor:
    return start + (stop - start) * fraction


def _spatial(numbers: TensorLike, what: str) -> tuple[int, ...]:
    each_axis = as_ints(numbers)
    if len(each_axis) != 4:
        raise InvalidArgumentError(f"extract_patches: {what} needs 4 numbers, not {each_axis}.")
    if each_axis[0] != 1 or each_axis[3] != 1:
        raise UnimplementedError(f"extract_patches: {what} must be 1 for batch and channels.")
    if min(each_axis) < 1:
        raise OutOfRangeError(f"extract_patches: {what} must be positive, not {each_axis}.")
    return each_axis[1:3]


def _windows(x: Tensor, axis: int, size: int, stride: int, rate: int, padding: str) -> Tensor:
    """The windows along one axis, with the pixels of each laid end to end along the channels."""
    length, span = x._array.shape[axis], (size - 1) * rate + 1
    if length - span + stride < 0 and padding == "VALID":
        raise InvalidArgumentError(f"extract_patches: {span} pixels do not fit in {length}.")
    count = ceil_divide(length if padding == "SAME" else length - span + 1, stride)
    if padding == "SAME" and (margin := (count - 1) * stride + span - length) > 0:
        widths = [[0, 0]] * 4
        widths[axis] = [margin // 2, margin - margin // 2]
        x = pad(x, widths)
    if axis == WIDTH and span == size == stride:  # those pixels lie end to end already
        batch, height, _, channels = x._array.shape
        whole = slice_along(x, axis, slice(count * size))
        return reshape(whole, (batch, height, count, size * channels))
    starts = range(0, span, rate)
    parts = [slice_along(x, axis, slice(at, at + count * stride, stride)) for at in starts]
    return concat(parts, 3)


def extract_patches(
    images: TensorLike,
    sizes: TensorLike,
    strides: TensorLike,
    rates: TensorLike,
    padding: str,
    name: str | None = None,
) -> Tensor:
    """The pixels that each window of a convolution sees, flattened into the last axis.

    `sizes`, `strides` and `rates` (dilations) are each `[1, down, across, 1]`. `padding` is
    "VALID", or "SAME" for zeros around the images.
    """
    x = as_images(images, "extract_patches", (4,), InvalidArgumentError)
    if padding not in ("SAME", "VALID"):
        raise InvalidArgumentError(f"extract_patches: {padding!r} is not 'SAME' or 'VALID'.")
    given = _spatial(sizes, "sizes"), _spatial(strides, "strides"), _spatial(rates, "rates")
    down, across = zip(*given, strict=True)
    return _windows(_windows(x, WIDTH, *across, padding), HEIGHT, *down, padding)
