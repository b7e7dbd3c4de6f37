"""Colours, resizing and warps of images."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

import eagerflow as tf
from eagerflow.array.casting import widened
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src import private, random
from keras_eagerflow.src.ops.conversion import as_float, convert_to_tensor
from keras_eagerflow.src.ops.nn.windows import depthwise_conv, with_channels_last
from keras_eagerflow.src.ops.numpy.elementwise import chosen
from keras_eagerflow.src.ops.numpy.shapes import moveaxis

_ORDERS = {"nearest": 0, "bilinear": 1}


def _on_batch(
    function: Callable[[Tensor], Tensor], images: TensorLike, data_format: str | None
) -> Tensor:
    """Applies a function of `[batch, height, width, channels]`, and keeps the images' dtype."""
    x = convert_to_tensor(images)
    if x.ndim not in (3, 4):
        raise ValueError(
            f"Expected an image of rank 3 or a batch of rank 4, not the shape {x.shape}."
        )
    y = with_channels_last(function, x if x.ndim == 4 else x[None], data_format)
    y = tf.round(y) if x.dtype.is_integer and y.dtype.is_floating else y
    return tf.cast(y if x.ndim == 4 else y[0], x.dtype)


def _require_one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, not {value!r}.")


def rgb_to_grayscale(images: TensorLike, data_format: str | None = None) -> Tensor:
    def gray(x: Tensor) -> Tensor:
        if x.shape[-1] == 1:
            return x
        weights = tf.constant([0.2989, 0.5870, 0.1140], as_float(x).dtype)
        return tf.cast(tf.reduce_sum(as_float(x) * weights, -1, True), x.dtype)

    return _on_batch(gray, images, data_format)


def _colour_map(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def mapped(images: TensorLike, data_format: str | None = None) -> Tensor:
        if not (x := convert_to_tensor(images)).dtype.is_floating:
            raise ValueError(f"The images must be floats, not {x.dtype.name}.")
        return _on_batch(function, x, data_format)

    return mapped


rgb_to_hsv, hsv_to_rgb = _colour_map(tf.image.rgb_to_hsv), _colour_map(tf.image.hsv_to_rgb)


def resize(
    images: TensorLike,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    _require_one_of("fill_mode", fill_mode, ["constant"])
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Only one of crop_to_aspect_ratio and pad_to_aspect_ratio can be true.")

    def resized(x: Tensor) -> Tensor:
        old = np.array(x.shape[1:3])
        # The height that gives the old width the new aspect ratio, and the width likewise.
        fitting = old[::-1] * np.array(size) // np.array(size)[::-1]
        if crop_to_aspect_ratio:
            height, width = new = np.clip(fitting, 1, old)
            top, left = (old - new) // 2
            x = x[:, top : top + height, left : left + width]
        elif pad_to_aspect_ratio:
            margins = [(each, each) for each in (np.maximum(fitting, old) - old) // 2]
            x = tf.pad(x, [(0, 0), *margins, (0, 0)], constant_values=tf.cast(fill_value, x.dtype))
        return tf.image.resize(x, size, interpolation, antialias=antialias)

    x = convert_to_tensor(images)
    return _on_batch(
        resized, x if interpolation == "nearest" else tf.cast(x, tf.float32), data_format
    )


def _mirrored(index: Tensor, size: int) -> Tensor:
    """Reflects an index back into the image, about the centres of the outermost pixels."""
    last = max(size - 1, 1)
    return tf.minimum(tf.abs((index + last) % (2 * last) - last), size - 1)


_FILL_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda index, size: tf.clip_by_value(index, 0, size - 1),
    "nearest": lambda index, size: tf.clip_by_value(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "mirror": _mirrored,
    "reflect": lambda index, size: tf.minimum(index % (2 * size), (-1 - index) % (2 * size)),
}


def _nearest_integer(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return tf.sign(x) * tf.floor(tf.abs(x) + 0.5)


def _sampled(
    x: Tensor,
    coordinates: Sequence[Tensor],
    order: int,
    fill_mode: str,
    fill_value: float,
    batch_dims: int = 0,
) -> Tensor:
    """Interpolates `x` at coordinates for the axes after the batch. Later axes are taken whole."""
    _require_one_of("The order", order, [0, 1])
    _require_one_of("fill_mode", fill_mode, list(_FILL_MODES))
    x, neighbours = widened(as_float(x)), []
    for place, size in zip(coordinates, x.shape[batch_dims:], strict=False):
        below = tf.floor(place) if order else _nearest_integer(place)
        share, index = tf.cast(place - below, x.dtype), tf.cast(below, tf.int32)
        pairs = (
            [(index, 1 - share), (index + 1, share)] if order else [(index, tf.ones_like(share))]
        )
        neighbours.append(
            [(_FILL_MODES[fill_mode](i, size), (i >= 0) & (i < size), w) for i, w in pairs]
        )
    whole_axes, terms = (..., *[None] * (x.ndim - batch_dims - len(coordinates))), []
    for corner in itertools.product(*neighbours):
        indices, are_inside, weights = zip(*corner, strict=True)
        values = tf.gather_nd(x, tf.stack(indices, -1), batch_dims)
        if fill_mode == "constant":
            values = chosen(
                functools.reduce(operator.and_, are_inside)[whole_axes], values, fill_value
            )
        terms.append(values * functools.reduce(operator.mul, weights)[whole_axes])
    return tf.add_n(terms)


def map_coordinates(
    inputs: TensorLike,
    coordinates: TensorLike,
    order: int,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
) -> Tensor:
    x, places = convert_to_tensor(inputs), as_float(coordinates)
    if places.ndim < 2 or len(places) != x.ndim:
        raise ValueError(
            f"Coordinates of {places.shape} do not have a row for each axis of {x.shape}."
        )
    y = _sampled(x, tf.unstack(places), order, fill_mode, fill_value)
    return tf.cast(tf.round(y) if x.dtype.is_integer else y, x.dtype)


def _grid(images: Tensor) -> Sequence[Tensor]:
    """Each pixel's row and column."""
    return tf.meshgrid(
        *[tf.range(size, dtype=tf.float32) for size in images.shape[1:3]], indexing="ij"
    )


def _projected(images: Tensor, transform: Tensor) -> list[Tensor]:
    """The rows and columns that each pixel is taken from."""
    numbers = tf.broadcast_to(tf.cast(transform, tf.float32), [len(images), 8])
    y, x = _grid(images)
    a0, a1, a2, b0, b1, b2, c0, c1 = tf.unstack(numbers[:, None, None], axis=-1)
    depth = c0 * x + c1 * y + 1
    return [(b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth]


def _moved_inside(place: Tensor, size: int, fill_mode: str) -> Tensor:
    """Applies the fill mode to coordinates before they are rounded, as TensorFlow's warp does."""
    if fill_mode == "reflect":
        outside = tf.where(place < 0, -place - 1, place) % (2 * size)
        place = tf.where(outside >= size, 2 * size - 1 - outside, outside) * tf.cast(
            (place >= 0) | (place <= -1), place.dtype
        )
    elif fill_mode == "wrap":
        period = max(size - 1, 1)
        before = place + size * (tf.floor(-place / period) + 1)
        place = tf.where(
            place < 0,
            before,
            tf.where(place > size - 1, place - size * tf.floor(place / period), place),
        )
    return place if fill_mode == "constant" else tf.clip_by_value(place, 0, size - 1)


def affine_transform(
    images: TensorLike,
    transform: TensorLike,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    _require_one_of("interpolation", interpolation, list(_ORDERS))
    _require_one_of("fill_mode", fill_mode, ["constant", "nearest", "wrap", "reflect"])

    def warped(x: Tensor) -> Tensor:
        places = _projected(x, tf.stop_gradient(convert_to_tensor(transform)))
        inside = [
            _moved_inside(*pair, fill_mode) for pair in zip(places, x.shape[1:3], strict=True)
        ]
        return tf.cast(
            _sampled(x, inside, _ORDERS[interpolation], "constant", fill_value, 1), x.dtype
        )

    return _on_batch(warped, images, data_format)


def compute_homography_matrix(start_points: TensorLike, end_points: TensorLike) -> Tensor:
    """The eight numbers of the projective transform from the end points to the start points."""
    starts, ends = [
        tf.reshape(convert_to_tensor(x, tf.float64), [-1, 4, 2]) for x in (start_points, end_points)
    ]
    (u, v), (x, y) = tf.unstack(starts, axis=-1), tf.unstack(ends, axis=-1)
    one, zero = tf.ones_like(x), tf.zeros_like(x)
    for_columns = tf.stack([x, y, one, zero, zero, zero, -u * x, -u * y], -1)
    for_rows = tf.stack([zero, zero, zero, x, y, one, -v * x, -v * y], -1)
    solution = tf.linalg.solve(
        tf.concat([for_columns, for_rows], 1), tf.concat([u, v], 1)[..., None]
    )
    return tf.cast(solution[..., 0], as_float(start_points).dtype)


def perspective_transform(
    images: TensorLike,
    start_points: TensorLike,
    end_points: TensorLike,
    interpolation: str = "bilinear",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    transform = compute_homography_matrix(start_points, end_points)
    return affine_transform(images, transform, interpolation, "constant", fill_value, data_format)


def gaussian_blur(
    images: TensorLike,
    kernel_size: Sequence[int] = (3, 3),
    sigma: TensorLike = (1.0, 1.0),
    data_format: str | None = None,
) -> Tensor:
    def blurred(x: Tensor) -> Tensor:
        x, bells = as_float(x), []
        for size, width in zip(
            kernel_size, tf.unstack(convert_to_tensor(sigma, x.dtype)), strict=True
        ):
            bell = tf.exp(
                -0.5 * tf.square((tf.cast(tf.range(size), x.dtype) - (int(size) - 1) / 2) / width)
            )
            bells.append(bell / tf.reduce_sum(bell))
        kernel = tf.tile((bells[0][:, None] * bells[1])[..., None, None], [1, 1, x.shape[-1], 1])
        return depthwise_conv(x, kernel, 1, "same", "channels_last")

    return _on_batch(blurred, images, data_format)


def elastic_transform(
    images: TensorLike,
    alpha: float = 20.0,
    sigma: float = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: random.Seed = None,
    data_format: str | None = None,
) -> Tensor:
    _require_one_of("interpolation", interpolation, list(_ORDERS))

    def warped(x: Tensor) -> Tensor:
        size, width = int(6 * sigma) | 1, convert_to_tensor(sigma, tf.float32)

        noise = random.normal([2, *x.shape[:3]], 0.0, width, tf.float32, seed)
        smooth = gaussian_blur(
            moveaxis(noise, 0, -1), (size, size), (width, width), "channels_last"
        )
        across, down = tf.unstack(convert_to_tensor(alpha, tf.float32) * smooth, axis=-1)
        places = [place + shift for place, shift in zip(_grid(x), (down, across), strict=True)]
        return _sampled(x, places, _ORDERS[interpolation], fill_mode, fill_value, 1)

    return _on_batch(warped, images, data_format)


def _lanczos(radius: int) -> Callable[[Tensor], Tensor]:
    def weight(x: Tensor) -> Tensor:
        waves = radius * tf.sin(math.pi * x) * tf.sin(math.pi * x / radius)
        return chosen(x > radius, 0, chosen(x > 1e-3, waves / tf.square(math.pi * x), 1))

    return weight


def _keys_cubic(x: Tensor) -> Tensor:
    return chosen(
        x >= 2, 0, chosen(x >= 1, ((2.5 - 0.5 * x) * x - 4) * x + 2, (1.5 * x - 2.5) * x * x + 1)
    )


_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(
        ["linear", "bilinear", "trilinear", "triangle"], lambda x: tf.maximum(1 - x, 0)
    ),
    **dict.fromkeys(["cubic", "bicubic", "tricubic"], _keys_cubic),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
}


def scale_and_translate(
    images: TensorLike,
    output_shape: Sequence[int],
    scale: TensorLike,
    translation: TensorLike,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    _require_one_of("method", method, list(_KERNELS))
    x = convert_to_tensor(images)
    y = widened(as_float(x))
    factors, shifts = [
        tf.unstack(convert_to_tensor(each, y.dtype)) for each in (scale, translation)
    ]
    for axis, factor, shift in zip(spatial_dims, factors, shifts, strict=True):
        old, new = [
            tf.cast(tf.range(size), y.dtype) for size in (y.shape[axis], output_shape[axis])
        ]
        centres = (new + 0.5 - shift) / factor - 0.5
        reach = tf.maximum(1 / factor, 1) if antialias else 1
        weights = _KERNELS[method](tf.abs(centres - old[:, None]) / reach)
        total = tf.reduce_sum(weights, 0)
        is_inside = (centres >= -0.5) & (centres <= len(old) - 0.5) & (tf.abs(total) > 1e-4)
        y = moveaxis(
            tf.tensordot(y, chosen(is_inside, weights / total, 0), [[axis], [0]]), -1, axis
        )
    if x.dtype.is_integer:
        y = tf.clip_by_value(
            tf.round(y), tf.cast(tf.reduce_min(x), y.dtype), tf.cast(tf.reduce_max(x), y.dtype)
        )
    return tf.cast(y, x.dtype)


def sobel_edges(images: TensorLike, data_format: str | None = None) -> Tensor:
    x = as_float(images)
    if private.standardize_data_format(data_format) == "channels_last":
        return tf.image.sobel_edges(x)
    return moveaxis(tf.image.sobel_edges(moveaxis(x, 1, -1)), 3, 1)
