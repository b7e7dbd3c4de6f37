"""Keeping 16-bit arithmetic and long sums accurate."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import Array, Axes, Kernel

# Adding this many float32 terms one by one loses a few units in the sixth digit.
BLOCK = 512
MOST_IN_ONE_SUM = 2 * BLOCK  # terms that a tile of products adds up before it stores them
_sum: Kernel = np.add.reduce


def in_float32(kernel: Kernel, half: np.dtype, num_arrays: int) -> Kernel:
    """`kernel` for arrays of a 16-bit float type: it computes in float32 and rounds once."""

    def narrow(result: Array) -> Array:
        if isinstance(result, tuple):
            return tuple(map(narrow, result))
        return result.astype(half) if result.dtype == np.float32 else result

    def widened(*args: Array) -> Array:
        arrays = [x.astype(np.float32) if x.dtype == half else x for x in args[:num_arrays]]
        return narrow(kernel(*arrays, *args[num_arrays:]))

    return widened


def in_float64(kernel: Kernel, *args: Array) -> Array:
    """Calls a kernel with its float32 arrays widened, and rounds its float results once."""

    def converted(value: Array, old: type, new: type) -> Array:
        if isinstance(value, np.ndarray) and value.dtype == old:
            return value.astype(new)
        return value

    result = kernel(*[converted(x, np.float32, np.float64) for x in args])
    if isinstance(result, tuple):
        return tuple([converted(x, np.float64, np.float32) for x in result])
    return converted(result, np.float64, np.float32)


def accurate_sum(x: Array, axes: Axes, keepdims: bool) -> Array:
    """The sum over sorted `axes`.

    NumPy sums pairwise only along memory, and term by term across it: a float32 column of two
    million rows comes out 1.5% off. So long axes are summed in blocks.
    """
    if type(x) is not np.ndarray:  # a GPU sums in a tree
        return x.sum(axes, x.dtype, None, keepdims)
    if x.size <= BLOCK or (axes == (0,) and len(x) <= BLOCK) or x.dtype.kind in "iu":
        return _sum(x, axes, x.dtype, None, keepdims)
    shape = x.shape
    along_memory = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    if along_memory or math.prod([shape[axis] for axis in axes]) <= BLOCK:
        return _sum(x, axes, None, None, keepdims)
    for axis in axes:
        x = _sum_in_blocks(x, axis)
    return x if keepdims else x.squeeze(axes)


def _sum_in_blocks(x: Array, axis: int) -> Array:
    while x.shape[axis] > BLOCK:
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        width, left_over = divmod(length, BLOCK)
        leading = (slice(None),) * axis
        blocks = x[*leading, left_over:].reshape(*before, BLOCK, width, *after).sum(axis)
        blocks[*leading, :1] += x[*leading, :left_over].sum(axis, keepdims=True)
        x = blocks
    return x.sum(axis, keepdims=True)


def half_sum_of_squares(x: Array) -> Array:
    """`sum(x ** 2) / 2` by BLAS, in blocks, without a temporary of the size of `x`."""
    if type(x) is not np.ndarray:
        return (x * x).sum() / 2
    flat, width = x.ravel("K"), 16 * BLOCK  # BLAS keeps at least 16 partial sums
    if len(flat) < width:
        return np.dot(flat, flat) / 2
    whole = len(flat) - len(flat) % width
    blocks, rest = flat[:whole].reshape(-1, width), flat[whole:]
    return (np.vecdot(blocks, blocks).sum() + np.dot(rest, rest)) / 2
