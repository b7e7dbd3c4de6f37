"""Portable convolution and pooling, on images of `[batch, height, width, depth]`.

A *tap* is one place in the window, and the *margins* are the padding around an image. Each kernel
makes one pass for each tap, so its scratch memory is the size of one image tensor, however large
the window is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Array, ceil_divide

Pair = tuple[int, int]
Margins = tuple[Pair, Pair]  # before and after the height, and the width
_Key = tuple[slice, ...]


class Window(NamedTuple):
    """How a window slides over images that, with their margins, are large enough for it."""

    image: Pair
    size: Pair
    strides: Pair
    dilations: Pair
    margins: Margins = ((0, 0), (0, 0))

    @property
    def spans(self) -> Pair:
        """The height and width that the window covers."""
        (height, width), (down, across) = self.size, self.dilations
        return (height - 1) * down + 1, (width - 1) * across + 1

    @property
    def padded(self) -> Pair:
        """The height and width of an image with its margins."""
        (top, bottom), (left, right) = self.margins
        return top + self.image[0] + bottom, left + self.image[1] + right

    @property
    @functools.lru_cache(maxsize=256)  # noqa: B019 - a window is a few integers
    def positions(self) -> Pair:
        """The height and width of the result."""
        axes = zip(self.padded, self.spans, self.strides, strict=True)
        height, width = [max((length - span) // stride + 1, 0) for length, span, stride in axes]
        return height, width

    @property
    def is_pointwise(self) -> bool:
        """Whether it sees each pixel alone, so that a convolution is one matrix product."""
        return self.size == self.strides == (1, 1) and self.padded == self.image

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def backwards(self) -> Window | None:
        """The window over the result that gives the images' gradient, with the filters flipped."""
        vertical, horizontal = [
            (span - 1 - before, span - 1 - after)
            for span, (before, after) in zip(self.spans, self.margins, strict=True)
        ]
        if self.strides != (1, 1) or min(vertical + horizontal) < 0:
            return None
        return self._replace(image=self.positions, margins=(vertical, horizontal))

    def taps(self) -> Iterator[tuple[Pair, _Key, _Key]]:
        """Each place in the window, the slices of the pixels under it, and those of their results.

        The slices leave out the positions at which that place is in a margin.
        """
        for place in itertools.product(range(self.size[0]), range(self.size[1])):
            under, results = [slice(None)], [slice(None)]
            for axis, stride in enumerate(self.strides):
                offset = place[axis] * self.dilations[axis] - self.margins[axis][0]
                first = max(ceil_divide(-offset, stride), 0)
                stop = min(ceil_divide(self.image[axis] - offset, stride), self.positions[axis])
                start, count = first * stride + offset, max(stop - first, 0)
                under.append(slice(start, start + count * stride, stride))
                results.append(slice(first, first + count))
            yield place, tuple(under), tuple(results)


def _zeros(like: Array, sizes: Pair, depth: int) -> Array:
    return np.zeros((len(like), *sizes, depth), like.dtype, like=like)


def _pixels(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1] * x.shape[2], x.shape[3])


def _times(x: Array, matrix: Array) -> Array:
    return (_pixels(x) @ matrix).reshape(*x.shape[:3], matrix.shape[1])


def unfold(x: Array, window: Window) -> Array:
    """The pixels under each window, as `[batch, rows, columns, taps, depth]` (im2col)."""
    shape = (len(x), *window.positions, window.size[0] * window.size[1], x.shape[3])
    patches = np.zeros(shape, x.dtype)
    for tap, (_, under, results) in enumerate(window.taps()):
        patches[:, :, :, tap][results] = x[under]
    return patches


def fold(patches: Array, window: Window) -> Array:
    """The transpose of `unfold`: adds each patch to the pixels under its window."""
    x = _zeros(patches, window.image, patches.shape[4])
    for tap, (_, under, results) in enumerate(window.taps()):
        x[under] += patches[:, :, :, tap][results]
    return x


def convolve(x: Array, filters: Array, window: Window) -> Array:
    """The convolution with filters of `[height, width, depth, new depth]`."""
    y = _zeros(x, window.positions, filters.shape[3])
    for place, under, results in window.taps():
        y[results] += _times(x[under], filters[place])
    return y


def convolve_for_input(g: Array, filters: Array, window: Window) -> Array:
    """The gradient of `convolve` for its images."""
    dx = _zeros(g, window.image, filters.shape[2])
    for place, under, results in window.taps():
        dx[under] += _times(g, filters[place].T)[results]
    return dx


def convolve_for_filters(x: Array, g: Array, window: Window) -> Array:
    """The gradient of `convolve` for its filters."""
    parts = [_pixels(x[under]).T @ _pixels(g[results]) for _, under, results in window.taps()]
    return np.stack(parts).reshape(*window.size, x.shape[3], g.shape[3])


def depthwise(x: Array, filters: Array, window: Window) -> Array:
    """Convolves each channel by itself, with filters of `[height, width, depth]`."""
    y = _zeros(x, window.positions, x.shape[3])
    for place, under, results in window.taps():
        y[results] += x[under] * filters[place]
    return y


def depthwise_for_input(g: Array, filters: Array, window: Window) -> Array:
    """The gradient of `depthwise` for its images."""
    dx = _zeros(g, window.image, g.shape[3])
    for place, under, results in window.taps():
        dx[under] += g[results] * filters[place]
    return dx


def depthwise_for_filters(x: Array, g: Array, window: Window) -> Array:
    """The gradient of `depthwise` for its filters."""
    parts = [(x[under] * g[results]).sum(2).sum(1).sum(0) for _, under, results in window.taps()]
    return np.stack(parts).reshape(*window.size, x.shape[3])


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and the number of the first tap that has it. NaN wins."""
    best = _zeros(x, window.positions, x.shape[3]) - x.dtype.type(np.inf)
    winners = np.zeros(best.shape, np.int32, like=x)
    for tap, (_, under, results) in enumerate(window.taps()):
        wins = (x[under] > best[results]) | (x[under] != x[under])
        best[results] = np.where(wins, x[under], best[results])
        winners[results] = np.where(wins, np.int32(tap), winners[results])
    return best, winners


def unpool(g: Array, winners: Array, window: Window) -> Array:
    """Images of zeros, plus each of `g` at its window's winning tap."""
    dx = _zeros(g, window.image, g.shape[3])
    for tap, (_, under, results) in enumerate(window.taps()):
        dx[under] += np.where(winners[results] == tap, g[results], g.dtype.type(0))
    return dx


def pick(x: Array, winners: Array, window: Window) -> Array:
    """Each window's value at its winning tap."""
    y = _zeros(x, window.positions, x.shape[3])
    for tap, (_, under, results) in enumerate(window.taps()):
        y[results] = np.where(winners[results] == tap, x[under], y[results])
    return y
