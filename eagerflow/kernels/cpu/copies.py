"""Copies of large arrays, on all threads: joins, pads, transposes and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eagerflow.kernels import Shape, ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.fused import Layout, loop_for_any_layout, merged_axes
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOATS, Expr, Index, minimum
from eagerflow.kernels.scalar import trace

LARGE = 1 << 15  # elements; NumPy copies fewer as fast
_copy = loop_for_any_layout(trace(lambda x: x, 1))
_add = loop_for_any_layout(trace(np.add, 2))
_clear = loop_for_any_layout(trace(lambda: 0.0, 0))
_TILE = 64  # rows and columns of a transpose that stay in the cache


def write_transposed(
    code: Code, x: Pointer, stride: Expr, size: tuple[Expr, Expr], out: Pointer, out_stride: Index
) -> None:
    """`out[j, i] = x[i, j]`, a square of vectors at a time."""
    height, width = size
    for i in code.range(0, height, code.lanes):
        for j in code.range(0, width, code.lanes):
            square = code.scratch(code.lanes)  # loops over it compile faster than unrolled code
            places = range(0, code.lanes**2, code.lanes)
            for r in code.range(0, minimum(code.lanes, height - i)):
                x.prefetch((i + r) * stride + j + 4 * code.lanes)
                square.store(r * code.lanes, x.load_up_to((i + r) * stride + j, width - j))
            columns = code.transposed([square.load(at) for at in places])
            for at, column in zip(places, columns, strict=True):
                square.store(at, column)
            for r in code.range(0, minimum(code.lanes, width - j)):
                out.store_up_to((j + r) * out_stride + i, square.load(r * code.lanes), height - i)


@vector_kernel
def _transpose(code: Code, chunk: Chunk, x: Pointer, out: Pointer) -> None:
    """`out[b] = x[b].T`. The chunk covers strips of the rows of `x`, through all matrices."""
    _, height, width = x.shape
    strips = (height + _TILE - 1) // _TILE
    for strip in code.range(chunk.start, chunk.stop):
        matrix, first = strip // strips, strip % strips * _TILE
        rows, target = x.row(matrix).row(first), out.row(matrix) + first
        for j in code.range(0, width, _TILE):
            size = minimum(_TILE, height - first), minimum(_TILE, width - j)
            write_transposed(
                code, rows + j, x.strides[1], size, target + j * out.strides[1], out.strides[1]
            )


def _is_large_float(x: np.ndarray) -> bool:
    """Whether a kernel copies it faster than NumPy does."""
    return x.size >= LARGE and x.dtype in FLOATS


def copy_into(out: np.ndarray, x: np.ndarray) -> None:
    """`out[...] = x`, for arrays of one shape and dtype."""
    if _is_large_float(out):
        copy_by_kernel(out, x)
    else:
        out[...] = x


def copy_by_kernel(out: np.ndarray, x: np.ndarray) -> None:
    """`copy_into` by a compiled kernel, however small the arrays are."""
    if x.ndim > 1 and x.strides[-1] != x.itemsize and x.dtype in FLOATS:
        layouts = [Layout(each.dtype, each.shape, each.strides) for each in (x, out)]
        sizes, (source, target) = merged_axes(x.shape, layouts)
        is_transpose = len(sizes) in (2, 3) and source[-2] == target[-1] == x.itemsize
        if is_transpose and min(sizes[-2:]) >= 8:
            x, out = [each.reshape(-1, *sizes[-2:]) for each in (x, out)]
            strips = len(x) * ceil_divide(sizes[-1], _TILE)
            _transpose(pool.split(strips, x.size), x.mT, out)
            return
    _copy(x, out)


def add_into(out: np.ndarray, x: np.ndarray) -> None:
    """`out += x`, for arrays of one shape and dtype."""
    if _is_large_float(out):
        _add(out, x, out)
    else:
        out += x


def zeros(shape: Shape, dtype: np.dtype, like: np.ndarray) -> np.ndarray:
    """`np.zeros`."""
    if dtype not in FLOATS or math.prod(shape) < 4 * LARGE:
        return np.zeros(shape, dtype, like=like)
    result = np.empty(shape, dtype, like=like)
    _clear(result)
    return result


def padded(x: np.ndarray, block: Sequence[slice], shape: Shape) -> np.ndarray:
    """Zeros of `shape` with `x` in a block of adjacent elements. Only the margins are cleared."""
    result = inside = np.empty(shape, x.dtype, like=x)
    for axis, part in enumerate(block):
        start, leading = part.indices(shape[axis])[0], (slice(None),) * axis
        stop = start + x.shape[axis]
        for margin in (inside[*leading, :start], inside[*leading, stop:]):
            if _is_large_float(margin):
                _clear(margin)
            else:
                margin[...] = 0
        inside = inside[*leading, start:stop]
    copy_into(inside, x)
    return result


def contiguous(x: np.ndarray) -> np.ndarray:
    """`x` in C order: itself, or a copy."""
    if x.flags.c_contiguous:
        return x
    result = np.empty(x.shape, x.dtype, like=x)
    copy_into(result, x)
    return result


def with_adjacent_rows(x: np.ndarray) -> np.ndarray:
    """`x` with its last axis along memory, where vectors are loaded: itself, or a copy."""
    return x if x.strides[-1] == x.itemsize else contiguous(x)


def reshape(x: np.ndarray, shape: Shape) -> np.ndarray:
    """`x.reshape(shape)`."""
    if x.flags.c_contiguous:
        return x.reshape(shape)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return contiguous(x).reshape(shape)


def concatenate(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """`np.concatenate`, for an axis that is not negative."""
    if not _is_large_float(parts[0]) and not _is_large_float(parts[-1]):
        return np.concatenate(parts, axis)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        return np.concatenate(parts, axis)  # to raise NumPy's error about the shapes
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(x.shape[axis] for x in parts)
    result = np.empty(shape, parts[0].dtype, like=parts[0])
    for x in parts:
        copy_into(result[*[slice(None)] * axis, start : start + x.shape[axis]], x)
        start += x.shape[axis]
    return result


def stack(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """`np.stack`, for an axis that is not negative."""
    if not _is_large_float(parts[0]) or len({x.shape for x in parts}) > 1:
        return np.stack(parts, axis)
    return concatenate([np.expand_dims(x, axis) for x in parts], axis)


def converted(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`x.astype(dtype)`."""
    if x.size < LARGE or not (dtype in FLOATS and (x.dtype in FLOATS or x.dtype == bool)):
        return x.astype(dtype)
    result = np.empty(x.shape, dtype, like=x)
    _copy(x, result)
    return result
