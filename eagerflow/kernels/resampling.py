"""Separable linear maps of images, such as a resize or a blur, and their portable kernel."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow.kernels import Array, frozen


class Taps:
    """A sparse matrix that maps the `length` pixels of one axis to `new_length` pixels.

    New pixel `i` is the sum of `weights[k] * pixels[sources[k]]` over the `k` from `bounds[i]` up
    to `bounds[i + 1]`. No weight is zero, so a NaN reaches only the pixels that depend on it.
    """

    def __init__(
        self, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray, shape: tuple[int, int]
    ) -> None:
        """From the row, column and value of each entry. Entries in one place add up."""
        self.new_length, self.length = shape
        kept = np.flatnonzero(weights)
        order = kept[np.argsort(targets[kept], kind="stable")]
        self.targets = frozen(targets[order].astype(np.int64))
        self.sources = frozen(sources[order].astype(np.int64))
        self.weights = frozen(weights[order].astype(np.float64))
        starts = np.searchsorted(self.targets, np.arange(self.new_length + 1))
        self.bounds = frozen(starts.astype(np.int64))

    @classmethod
    def of_rows(cls, sources: np.ndarray, weights: np.ndarray, length: int) -> Taps:
        """From a row of sources for each new pixel, and weights that broadcast to them."""
        targets = np.repeat(np.arange(len(sources)), sources.shape[1])
        each_weight = np.broadcast_to(weights, sources.shape).ravel()
        return cls(targets, sources.ravel(), each_weight, (len(sources), length))

    @functools.cached_property
    def transposed(self) -> Taps:
        """The map that takes gradients back."""
        return Taps(self.sources, self.targets, self.weights, (self.length, self.new_length))

    @functools.cached_property
    def as_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The sources and weights with a row for each new pixel, filled up with zeros."""
        shape = self.new_length, np.diff(self.bounds).max(initial=1)
        places = self.targets, np.arange(len(self.targets)) - self.bounds[self.targets]
        sources, weights = np.zeros(shape, np.int64), np.zeros(shape)
        sources[places], weights[places] = self.sources, self.weights
        return frozen(sources), frozen(weights)

    def __repr__(self) -> str:
        return f"<{len(self.weights)} taps from {self.length} to {self.new_length}>"


def result_dtype(images: np.dtype) -> np.dtype:
    """Integers are read as they are, which saves a float copy of a whole photo."""
    return images if images == np.float64 else np.dtype(np.float32)


def _beside(x: Array, table: np.ndarray) -> Array:
    """The table on the device of `x`."""
    return table if isinstance(x, np.ndarray) else np.array(table.tolist(), table.dtype, like=x)


def _along(x: Array, taps: Taps, axis: int) -> Array:
    dtype, (sources, weights) = result_dtype(x.dtype), taps.as_rows
    factors = _beside(x, weights.astype(dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis)))
    terms = x.take(_beside(x, sources), axis).astype(dtype, copy=False) * factors
    return np.where(factors != 0, terms, dtype.type(0)).sum(axis + 1)


def resample(x: Array, rows: Taps, columns: Taps) -> Array:
    """Maps the height and the width of `[..., height, width, channels]`."""
    return _along(_along(x, rows, x.ndim - 3), columns, x.ndim - 2)
