"""Portable convolution and pooling, without padding, on images of `[batch, height, width, depth]`.

Each makes one pass for each position in the window, so its scratch memory is the size of one image
tensor, whatever the window's.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Array

Pair = tuple[int, int]


class Window(NamedTuple):
    """How a window slides over images of `height` and `width`, which are large enough for it."""

    image: Pair
    size: Pair
    strides: Pair
    dilations: Pair

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019 - a window is a few integers
    def positions(self) -> Pair:
        """The height and width of the result."""
        height, width = [
            max((length - (size - 1) * dilation - 1) // stride + 1, 0)
            for length, size, stride, dilation in zip(*self, strict=True)
        ]
        return height, width

    def taps(self) -> Iterator[tuple[Pair, tuple[slice, ...]]]:
        """Each place in the window, and the key for the pixels that pass under it."""
        for place in itertools.product(range(self.size[0]), range(self.size[1])):
            parts = zip(place, self.dilations, self.strides, self.positions, strict=True)
            yield place, (slice(None), *[slice(i * d, i * d + n * s, s) for i, d, s, n in parts])


def _zeros(like: Array, sizes: Pair, depth: int) -> Array:
    return np.zeros((len(like), *sizes, depth), like.dtype, like=like)


def _pixels(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1] * x.shape[2], x.shape[3])


def convolve(x: Array, filters: Array, window: Window) -> Array:
    y = _zeros(x, window.positions, filters.shape[3])
    for place, key in window.taps():
        y += (_pixels(x[key]) @ filters[place]).reshape(y.shape)
    return y


def convolve_for_input(g: Array, filters: Array, window: Window) -> Array:
    dx = _zeros(g, window.image, filters.shape[2])
    for place, key in window.taps():
        dx[key] += (_pixels(g) @ filters[place].T).reshape(*g.shape[:3], dx.shape[3])
    return dx


def convolve_for_filters(x: Array, g: Array, window: Window) -> Array:
    parts = [_pixels(x[key]).T @ _pixels(g) for _, key in window.taps()]
    return np.stack(parts).reshape(*window.size, x.shape[3], g.shape[3])


def depthwise(x: Array, filters: Array, window: Window) -> Array:
    """With filters of `[height, width, depth]`."""
    y = _zeros(x, window.positions, x.shape[3])
    for place, key in window.taps():
        y += x[key] * filters[place]
    return y


def depthwise_for_input(g: Array, filters: Array, window: Window) -> Array:
    dx = _zeros(g, window.image, g.shape[3])
    for place, key in window.taps():
        dx[key] += g * filters[place]
    return dx


def depthwise_for_filters(x: Array, g: Array, window: Window) -> Array:
    parts = [(x[key] * g).sum(2).sum(1).sum(0) for _, key in window.taps()]
    return np.stack(parts).reshape(*window.size, x.shape[3])


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and the number of the first tap that has it. NaN wins."""
    keys = [key for _, key in window.taps()]
    best = x[keys[0]].copy()
    winners = np.zeros(best.shape, np.int32, like=x)
    for tap, key in enumerate(keys[1:], 1):
        wins = (x[key] > best) | (x[key] != x[key])
        best, winners = np.where(wins, x[key], best), np.where(wins, np.int32(tap), winners)
    return best, winners


def unpool(g: Array, winners: Array, window: Window) -> Array:
    """Images of zeros, plus each of `g` at its window's winning tap."""
    dx = _zeros(g, window.image, g.shape[3])
    for tap, (_, key) in enumerate(window.taps()):
        dx[key] += np.where(winners == tap, g, g.dtype.type(0))
    return dx


def pick(x: Array, winners: Array, window: Window) -> Array:
    """Each window's value at its winning tap."""
    y = _zeros(x, window.positions, x.shape[3])
    for tap, (_, key) in enumerate(window.taps()):
        y = np.where(winners == tap, x[key], y)
    return y
