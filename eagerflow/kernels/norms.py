"""Euclidean norms, right even where the squares overflow or vanish.

On the CPU each kernel first sums the plain squares, and rescales only if that sum is out of range.
A GPU would have to wait for the answer, so it always rescales.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from eagerflow.kernels import Array, Axes, usually
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.precision import accurate_sum, half_sum_of_squares

# By item size. In a sum above this, the squares that vanished made no difference.
_LEAST_SAFE_SUM = {4: 1e-25, 8: 1e-280}


def _unit(largest: Array) -> Array:
    """What to divide by, so that the largest magnitude becomes 1 if it can."""
    return np.where((largest > 0) & (largest < np.inf), largest, 1)


def euclidean_norm(x: Array, axes: Axes, scale: float) -> Array:
    """`scale * sqrt(sum(x ** 2))` over `axes`, which are kept."""
    if not x.size:
        return accurate_sum(x, axes, True) * scale
    unit = _unit(abs(x).max(axes, keepdims=True))
    return np.sqrt(accurate_sum(np.square(x / unit), axes, True)) * scale * unit


def euclidean_norm_on_cpu(x: np.ndarray, axes: Axes, scale: float) -> np.ndarray:
    """See `euclidean_norm`."""
    if len(axes) == x.ndim:
        return global_norm(x, scale).reshape((1,) * x.ndim)
    squares = summed(np.square(x), axes, True)
    least = _LEAST_SAFE_SUM[x.itemsize]
    if x.size and usually((least < squares) & (squares < np.inf)):
        return np.sqrt(squares) * scale
    # Only the doubtful rows are done again: rows of zeros, as for padding, are common.
    norms = np.sqrt(squares) * scale
    is_doubtful = ((squares <= least) | (squares == np.inf)).squeeze(axes)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))[is_doubtful]
    norms.squeeze(axes)[is_doubtful] = euclidean_norm(
        rows, tuple(range(1, rows.ndim)), scale
    ).ravel()
    return norms


def global_norm(*arrays_and_scale: Array) -> Array:
    """`scale * sqrt(sum(x ** 2))` over all elements of several arrays. The scale comes last."""
    *arrays, scale = arrays_and_scale
    first = arrays[0]
    if type(first) is np.ndarray:
        squares = 2 * sum([float(half_sum_of_squares(x)) for x in arrays])
        if _LEAST_SAFE_SUM[first.itemsize] < squares < math.inf:
            return np.array(math.sqrt(squares) * scale, first.dtype)
    arrays = [x for x in arrays if x.size]
    if not arrays:
        return first.sum() * scale
    unit = _unit(functools.reduce(np.maximum, [abs(x).max() for x in arrays]))
    return np.sqrt(2 * sum([half_sum_of_squares(x / unit) for x in arrays])) * scale * unit


def norm_in_float64(x: Array) -> Array:
    """The norm of all elements. That of float32 numbers may be too large for float32."""
    if type(x) is np.ndarray:
        squares = 2 * float(half_sum_of_squares(x))
        if _LEAST_SAFE_SUM[x.itemsize] < squares < math.inf:
            return np.float64(math.sqrt(squares))
        if x.dtype == np.float32:  # without a copy
            flat = x.ravel("K")
            return np.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))
    wide = x.astype(np.float64, copy=False)
    return np.sqrt(2 * half_sum_of_squares(wide)) if x.dtype == np.float32 else global_norm(x, 1.0)
