"""The weights of each way to resize one axis.

Positions are computed in float32, as in TensorFlow, since their rounding decides which pixel is
the nearest one and which lies just outside a filter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from eagerflow.kernels.resampling import Taps

_HALF = np.float32(0.5)
_CUBIC_STEPS = 1024  # without antialiasing, TensorFlow looks bicubic weights up in such a table


class _Filter(NamedTuple):
    radius: float
    weight: Callable[[np.ndarray], np.ndarray]  # of distances below the radius


def _cubic(b: float, c: float) -> _Filter:
    """Mitchell and Netravali's family of cubic splines."""
    near = [12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b]
    far = [-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c]
    return _Filter(2, lambda x: np.where(x < 1, np.polyval(near, x), np.polyval(far, x)) / 6)


def _lanczos(radius: int) -> _Filter:
    return _Filter(radius, lambda x: np.sinc(x) * np.sinc(x / radius))


_FILTERS = {
    "bilinear": _Filter(1, lambda x: 1 - x),
    "bicubic": _cubic(0, 0.5),
    "mitchellcubic": _cubic(1 / 3, 1 / 3),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": _Filter(1.5, lambda x: np.exp(-2 * x * x)),  # of deviation 0.5
}
METHODS = ("nearest", "area", *_FILTERS)


def _centres(new_length: int, step: np.float32) -> np.ndarray:
    """Where the new pixels lie. Old pixel `j` reaches from `j` to `j + 1`."""
    return (np.arange(new_length, dtype=np.float32) + _HALF) * step


def nearest_pixels(length: int, new_length: int) -> np.ndarray:
    """For each new pixel, the old one in which its centre lies."""
    centres = _centres(new_length, np.float32(length / new_length))
    return np.minimum(centres.astype(np.int64), length - 1)


def _normalized(sources: np.ndarray, weights: np.ndarray, length: int) -> Taps:
    """Pixels beyond the edge are left out, and the weights of the others add up to 1."""
    weights = np.where((sources >= 0) & (sources < length), weights, 0)
    return Taps.of_rows(sources, weights / weights.sum(1, keepdims=True), length)


def _area_taps(length: int, new_length: int) -> Taps:
    """Each old pixel counts by its overlap with the new one, in units of `1 / new_length`."""
    starts = np.arange(new_length)[:, None] * length
    sources = starts // new_length + np.arange(length // new_length + 2)
    ends = np.minimum(starts + length, (sources + 1) * new_length)
    overlaps = ends - np.maximum(starts, sources * new_length)
    return _normalized(sources, np.maximum(overlaps, 0), length)


def _filter_taps(method: str, length: int, new_length: int, antialias: bool) -> Taps:
    radius, weight = _FILTERS[method]
    is_plain = method in ("bilinear", "bicubic") and not antialias
    step = np.float32(length / new_length) if is_plain else 1 / np.float32(new_length / length)
    centres = _centres(new_length, step)[:, None]
    if is_plain and method == "bicubic":
        centres = np.rint((centres - _HALF) * _CUBIC_STEPS) / _CUBIC_STEPS + _HALF
    stretch = max(step, np.float32(1)) if antialias else np.float32(1)
    reach = math.ceil(radius * stretch)
    sources = centres.astype(np.int64) + np.arange(-reach, reach + 1)
    distances = abs((sources.astype(np.float32) + _HALF - centres) * (1 / stretch))
    weights = np.where(distances < radius, weight(distances.astype(np.float64)), 0)
    return _normalized(sources, weights, length)


@functools.lru_cache(maxsize=64)
def resizing_taps(method: str, length: int, new_length: int, antialias: bool) -> Taps:
    """The map from `length` pixels to `new_length`, by one of `METHODS`."""
    if method == "nearest":
        return Taps.of_rows(nearest_pixels(length, new_length)[:, None], np.ones(1), length)
    if method == "area":
        return _area_taps(length, new_length)
    return _filter_taps(method, length, new_length, antialias)
