"""Cutting a signal into frames that may overlap, and its transpose, which adds them up again."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from eagerflow.kernels import Array, ceil_divide


def frames(x: Array, axis: int, length: int, step: int) -> Array:
    """`axis` becomes two: the frames that fit, and the samples of each."""
    starts = np.arange(0, x.shape[axis] - length + 1, step, like=x)
    return x.take(starts[:, None] + np.arange(length, like=x), axis)


def frames_on_cpu(x: np.ndarray, axis: int, length: int, step: int) -> np.ndarray:
    """`frames`, as a view of `x` and not a copy."""
    if length > x.shape[axis]:
        return frames(x, axis, length, step)
    windows = sliding_window_view(x, length, axis)[*[slice(None)] * axis, ::step]
    return np.moveaxis(windows, -1, axis + 1)


def overlap_and_add(x: Array, axis: int, size: int, step: int) -> Array:
    """A signal of `size` samples, from frames along `axis` whose samples are on the next axis."""
    before, (count, length), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    step = min(step, max(size, 1))  # a longer one leaves room for only one frame anyway
    # The result is seen as rows of `step` samples. A frame covers some pieces of that width, and
    # the same piece of all frames is added in one go.
    pieces, leading = ceil_divide(length, step), [slice(None)] * axis
    rows = max(count + pieces, ceil_divide(size, step))
    total: Array = np.zeros((*before, rows, step, *after), x.dtype, like=x)
    for i in range(pieces):
        piece = x[*leading, :, i * step : (i + 1) * step]
        target = total[*leading, i : i + count, : piece.shape[axis + 1]]
        np.add(target, piece, out=target)
    return total.reshape(*before, rows * step, *after)[*leading, :size]
