"""Portable kernels for batch and layer normalisation."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import Array, Axes
from eagerflow.kernels.precision import accurate_sum


def _mean(x: Array, axes: Axes) -> Array:
    return accurate_sum(x, axes, True) / math.prod([x.shape[axis] for axis in axes])


def standardize(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """`(x - mean) / sqrt(variance + epsilon)`, and that mean and variance, with their axes kept."""
    mean = _mean(x, axes)
    centred = x - mean
    variance = _mean(centred * centred, axes)
    return centred / np.sqrt(variance + epsilon), mean, variance


def standardize_gradient(g: Array, y: Array, scale: Array, axes: Axes) -> Array:
    """That for `x`, where `y` is the first result above and `scale` the factor that led to it."""
    return (g - _mean(g, axes) - y * _mean(g * y, axes)) * scale
