"""Portable kernels for batch and layer normalisation."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import Array, Axes, Shape
from eagerflow.kernels.precision import accurate_sum


def _mean(x: Array, axes: Axes) -> Array:
    return accurate_sum(x, axes, True) / math.prod([x.shape[axis] for axis in axes])


def _summed_to(x: Array, shape: Shape) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple([axis for axis, size in enumerate(padded) if size == 1])
    return accurate_sum(x, axes, True).reshape(shape)


def normalize(
    x: Array, scale: Array, offset: Array, axes: Axes, epsilon: float
) -> tuple[Array, Array, Array]:
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, and that mean and variance.

    The mean and the variance keep their axes. `scale` and `offset` have one shape, which broadcasts
    to that of `x`.
    """
    mean = _mean(x, axes)
    centred = x - mean
    variance = _mean(centred * centred, axes)
    return centred / np.sqrt(variance + epsilon) * scale + offset, mean, variance


def normalize_gradient(
    g: Array, x: Array, scale: Array, mean: Array, variance: Array, axes: Axes, epsilon: float
) -> tuple[Array, Array, Array]:
    """The gradients for `x`, the scale and the offset, from that for `normalize`'s first result."""
    factor = 1 / np.sqrt(variance + epsilon)
    y, scaled = (x - mean) * factor, g * scale
    dx = (scaled - _mean(scaled, axes) - y * _mean(scaled * y, axes)) * factor
    return dx, _summed_to(g * y, scale.shape), _summed_to(g, scale.shape)


def _in_range(x: Array, variance: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """`x` and `epsilon` in a unit in which no `variance` overflows, and that unit."""
    unit = np.where(np.isfinite(variance), 1, abs(x).max(axes, keepdims=True))
    return x / unit, np.maximum(epsilon / unit / unit, np.finfo(x.dtype).tiny), unit


def normalize_huge(
    x: Array, scale: Array, offset: Array, variance: Array, axes: Axes, epsilon: float
) -> tuple[Array, Array, Array]:
    """`normalize` again, after it gave a `variance` that is not finite."""
    x, epsilon, unit = _in_range(x, variance, axes, epsilon)
    y, mean, variance = normalize(x, scale, offset, axes, epsilon)
    return y, mean * unit, variance * unit * unit


def normalize_huge_gradient(
    g: Array, x: Array, scale: Array, variance: Array, axes: Axes, epsilon: float
) -> tuple[Array, Array, Array]:
    """`normalize_gradient` for a `variance` that is not finite."""
    x, epsilon, unit = _in_range(x, variance, axes, epsilon)
    _, mean, variance = normalize(x, scale, scale, axes, epsilon)
    dx, for_scale, for_offset = normalize_gradient(g, x, scale, mean, variance, axes, epsilon)
    return dx / unit, for_scale, for_offset
