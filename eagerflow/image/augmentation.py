"""Random changes of images. Each has a stateless form, a function of a seed of two integers.

What is drawn stays a tensor, so a replay draws anew, and so does each example of `vmap`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from eagerflow import dtypes
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.image.adjustments import (
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
)
from eagerflow.image.arguments import HEIGHT, WIDTH, as_images, for_checks
from eagerflow.image.cropping import crop_along
from eagerflow.image.flipping import flipped_where
from eagerflow.random import stateless_uniform, uniform

# `uniform` or `stateless_uniform`, with its seed.
_Uniform: TypeAlias = Callable[..., Tensor]


def _from_stream(seed: int | None) -> _Uniform:
    return functools.partial(uniform, seed=seed)


def _from_seed(seed: TensorLike | None) -> _Uniform:
    if seed is None:
        raise ValueError("A stateless function needs a seed of two integers, not None.")
    return functools.partial(stateless_uniform, seed=seed)


def _crop(value: TensorLike, size: TensorLike, draw: _Uniform) -> Tensor:
    x, sizes = as_tensor(value), as_ints(size)
    spare = [length - count for length, count in zip(x._array.shape, sizes, strict=False)]
    if len(sizes) != x.ndim or min([*sizes, *spare], default=0) < 0:
        raise InvalidArgumentError(
            f"random_crop: {x._describe()} has no block of {list(sizes)}. The size needs an entry "
            "for each axis, the channels too."
        )
    numbers = draw([x.ndim], minval=0, maxval=dtypes.int32.max, dtype=dtypes.int32)
    for axis, (count, room) in enumerate(zip(sizes, spare, strict=True)):
        if room:
            x = crop_along(x, axis, numbers[axis] % (room + 1), count)
    return x


def _flip(image: TensorLike, axis: int, draw: _Uniform) -> Tensor:
    x = as_images(image, "random_flip_up_down" if axis == HEIGHT else "random_flip_left_right")
    coins = draw(x._array.shape[:-3], minval=0, maxval=2, dtype=dtypes.int32)
    return flipped_where(coins > 0, x, axis)


def _delta(max_delta: TensorLike, draw: _Uniform, limit: float = float("inf")) -> Tensor:
    known = for_checks(max_delta)
    if not ((known >= 0) & (known <= limit)).all():
        raise ValueError(f"max_delta must be in [0, {limit}], not {known}.")
    return draw((), minval=-1.0, maxval=1.0) * as_tensor(max_delta, dtypes.float32)


def _factor(lower: TensorLike, upper: TensorLike, draw: _Uniform) -> Tensor:
    low, high = for_checks(lower), for_checks(upper)
    if not ((low >= 0).all() and (low < high).all()):
        raise ValueError(f"The bounds must have 0 <= lower < upper, not {low} and {high}.")
    return draw((), minval=lower, maxval=upper)


def random_crop(
    value: TensorLike, size: TensorLike, seed: int | None = None, name: str | None = None
) -> Tensor:
    """A block at a random place. `size` has an entry for each axis, so a batch is cut alike."""
    return _crop(value, size, _from_stream(seed))


def stateless_random_crop(
    value: TensorLike, size: TensorLike, seed: TensorLike, name: str | None = None
) -> Tensor:
    """`random_crop`, as a function of `seed`."""
    return _crop(value, size, _from_seed(seed))


def random_flip_left_right(image: TensorLike, seed: int | None = None) -> Tensor:
    """`flip_left_right` half of the time. Each image of a batch has its own draw."""
    return _flip(image, WIDTH, _from_stream(seed))


def stateless_random_flip_left_right(image: TensorLike, seed: TensorLike) -> Tensor:
    """`random_flip_left_right`, as a function of `seed`."""
    return _flip(image, WIDTH, _from_seed(seed))


def random_flip_up_down(image: TensorLike, seed: int | None = None) -> Tensor:
    """`flip_up_down` half of the time. Each image of a batch has its own draw."""
    return _flip(image, HEIGHT, _from_stream(seed))


def stateless_random_flip_up_down(image: TensorLike, seed: TensorLike) -> Tensor:
    """`random_flip_up_down`, as a function of `seed`."""
    return _flip(image, HEIGHT, _from_seed(seed))


def random_brightness(image: TensorLike, max_delta: TensorLike, seed: int | None = None) -> Tensor:
    """`adjust_brightness`, by one draw from `[-max_delta, max_delta)`."""
    return adjust_brightness(image, _delta(max_delta, _from_stream(seed)))


def stateless_random_brightness(
    image: TensorLike, max_delta: TensorLike, seed: TensorLike
) -> Tensor:
    """`random_brightness`, as a function of `seed`."""
    return adjust_brightness(image, _delta(max_delta, _from_seed(seed)))


def random_contrast(
    image: TensorLike, lower: TensorLike, upper: TensorLike, seed: int | None = None
) -> Tensor:
    """`adjust_contrast`, by one draw from `[lower, upper)`."""
    return adjust_contrast(image, _factor(lower, upper, _from_stream(seed)))


def stateless_random_contrast(
    image: TensorLike, lower: TensorLike, upper: TensorLike, seed: TensorLike
) -> Tensor:
    """`random_contrast`, as a function of `seed`."""
    return adjust_contrast(image, _factor(lower, upper, _from_seed(seed)))


def random_hue(image: TensorLike, max_delta: TensorLike, seed: int | None = None) -> Tensor:
    """`adjust_hue`, by one draw from `[-max_delta, max_delta)`. `max_delta` is at most 0.5."""
    return adjust_hue(image, _delta(max_delta, _from_stream(seed), 0.5))


def stateless_random_hue(image: TensorLike, max_delta: TensorLike, seed: TensorLike) -> Tensor:
    """`random_hue`, as a function of `seed`."""
    return adjust_hue(image, _delta(max_delta, _from_seed(seed), 0.5))


def random_saturation(
    image: TensorLike, lower: TensorLike, upper: TensorLike, seed: int | None = None
) -> Tensor:
    """`adjust_saturation`, by one draw from `[lower, upper)`."""
    return adjust_saturation(image, _factor(lower, upper, _from_stream(seed)))


def stateless_random_saturation(
    image: TensorLike, lower: TensorLike, upper: TensorLike, seed: TensorLike | None = None
) -> Tensor:
    """`random_saturation`, as a function of `seed`, which must be given."""
    return adjust_saturation(image, _factor(lower, upper, _from_seed(seed)))
