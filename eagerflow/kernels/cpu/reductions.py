"""Reductions of large arrays over any axes.

Adjacent axes count as one, so each kernel sees `[outer, length, inner]` and works along `length`.
A long axis is reduced in blocks, and then those results are. That keeps sums accurate, and makes
them independent of the number of threads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from eagerflow.kernels import SMALL, Axes, Shape, ceil_divide, is_planned
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.inner_formulas import Formula, source
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import FLOATS, apply, minimum, where
from eagerflow.kernels.precision import accurate_sum
from eagerflow.kernels.scalar import ScalarProgram

NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}
_ROW_BLOCK, _COLUMN_BLOCK = 4096, 256  # terms of one block, along memory and across it
TILE = 512  # columns that a thread takes at a time
_AT_ONCE = 8  # rows for each store
_CHAINS = 4  # independent sums of one row, so that no addition waits for the one before
_SHORT = 8  # rows of fewer terms are added one by one
_LEAST_TILES = 4  # for threads to share evenly
_ONES = {dtype: np.ones(_COLUMN_BLOCK, dtype) for dtype in FLOATS}


def is_large(x: np.ndarray) -> bool:
    """Whether `x` is floats for a compiled kernel: many, or planned, which NumPy cannot take."""
    is_wanted = x.size >= SMALL or (type(x) is not np.ndarray and is_planned(x) and x.ndim > 0)
    return is_wanted and x.size > 0 and x.dtype in FLOATS


@vector_kernel
def _reduce_rows(
    code: Code,
    chunk: Chunk,
    out: Pointer,
    *arrays: Pointer,
    formula: Formula | None,
    function: str,
    most_lanes: int,
) -> None:
    """`out[row, block]` gets a block of `x[row]`. The chunk covers the elements of `out`."""
    x = source(code, formula, arrays)
    code.lanes, neutral = min(code.lanes, most_lanes), NEUTRAL[function]
    chains = _CHAINS if most_lanes > 8 else 1
    for row, block in code.grid(chunk.start, chunk.stop, out.shape[1]):
        terms = x.row(row) + block * _ROW_BLOCK
        length = minimum(_ROW_BLOCK, x.shape[1] - block * _ROW_BLOCK)
        totals = [code.local(code.vector(neutral)) for _ in range(chains)]
        whole = length - length % (chains * code.lanes)
        for first in code.range(0, whole, chains * code.lanes):
            for chain, total in enumerate(totals):
                total.value = apply(function, total.value, terms.load(first + chain * code.lanes))
        for total in totals[1:]:
            totals[0].value = apply(function, totals[0].value, total.value)
        for index, count in code.vectors(whole, length):
            seen = code.masked(terms.load(index, count), count, neutral)
            totals[0].value = apply(function, totals[0].value, seen)
        out.row(row)[block] = code.across(lambda a, b: apply(function, a, b), totals[0].value)


@vector_kernel
def _reduce_short_rows(
    code: Code, chunk: Chunk, x: Pointer, out: Pointer, *, function: str, length: int
) -> None:
    for row in code.range(chunk.start, chunk.stop):
        terms = [x[row * length + i] for i in range(length)]
        out[row] = functools.reduce(lambda a, b: apply(function, a, b), terms)


@vector_kernel
def _reduce_columns(
    code: Code,
    chunk: Chunk,
    out: Pointer,
    *arrays: Pointer,
    formula: Formula | None,
    function: str,
    most_lanes: int,
) -> None:
    """`out[i, block]` gets a block of the rows of `x[i]`. The chunk covers tiles of those."""
    x = source(code, formula, arrays)
    code.lanes, (_, blocks, width) = min(code.lanes, most_lanes), out.shape
    tiles = (width + TILE - 1) // TILE
    for matrix, item in code.grid(chunk.start, chunk.stop, blocks * tiles):
        block = item.astype(np.int32) // tiles.astype(np.int32)
        rows, top, start = (
            x.row(matrix),
            block.astype(np.int64) * _COLUMN_BLOCK,
            (item - block * tiles) * TILE,
        )
        target, bottom = out.row(matrix).row(block), minimum(top + _COLUMN_BLOCK, x.shape[1])
        for first in code.range(top, bottom, _AT_ONCE):
            for c, count in code.vectors(start, minimum(start + TILE, width)):
                total = code.local(code.vector(NEUTRAL[function]))
                for row in code.range(first, minimum(first + _AT_ONCE, bottom)):
                    total.value = apply(function, total.value, rows.row(row).load(c, count))
                before = where(first > top, target.load(c, count), NEUTRAL[function])
                target.store(c, apply(function, before, total.value), count)


def _in_blocks(
    function: str, formula: Formula | None, arrays: Sequence[np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """From `[outer, length]` or `[outer, length, inner]` to `[outer, blocks, inner]`."""
    x = arrays[0]
    outer, length, inner = (*x.shape, 1)[:3]
    blocks = ceil_divide(length, _ROW_BLOCK if inner == 1 else _COLUMN_BLOCK)
    out = np.empty((outer, blocks, inner), dtype, like=x)
    if inner == 1:
        task, lanes = pool.split(out.size, x.size), lanes_for(length)
        _reduce_rows(
            task, out[..., 0], *arrays, formula=formula, function=function, most_lanes=lanes
        )
    else:
        task, lanes = (
            pool.split(outer * blocks * ceil_divide(inner, TILE), x.size),
            lanes_for(inner),
        )
        _reduce_columns(task, out, *arrays, formula=formula, function=function, most_lanes=lanes)
    return out


def _reduce_axis(x: np.ndarray, function: str) -> np.ndarray:
    """From a contiguous `[outer, length, inner]` to `[outer, 1, inner]`."""
    while (length := x.shape[1]) > 1:
        outer, _, inner = x.shape
        if x.size < SMALL and not is_planned(x):
            return getattr(np, function).reduce(x, 1, keepdims=True)
        if inner == 1 and length < _SHORT:
            out = np.empty((outer, 1, 1), x.dtype, like=x)
            _reduce_short_rows(pool.split(outer, x.size), x, out, function=function, length=length)
            return out
        x = _in_blocks(function, None, [x[..., 0] if inner == 1 else x], x.dtype)
    return x


def takes_formulas(shape: Shape) -> bool:
    """Whether a formula runs as fast inside the reduction of `[outer, length, inner]` as alone."""
    outer, length, inner = shape
    if inner == 1:
        return length >= 2 * _SHORT
    tiles = outer * ceil_divide(length, _COLUMN_BLOCK) * ceil_divide(inner, TILE)
    return inner >= 2 * _SHORT and (tiles >= _LEAST_TILES or math.prod(shape) <= pool.CHUNK)


def of_formula(
    function: str, program: ScalarProgram, arrays: Sequence[np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """Reduces a formula's last result along axis 1, to `[outer, 1, inner]`. See `Computed`."""
    return _reduce_axis(_in_blocks(function, Formula.on(program, arrays), arrays, dtype), function)


def reduced(function: str, x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
    """The reduction of a large array by "add", "multiply", "maximum" or "minimum"."""
    result, sizes = contiguous(x), list(x.shape)
    for is_reduced, group in itertools.groupby(range(x.ndim), axes.__contains__):
        if is_reduced:
            run = list(group)
            first, last = run[0], run[-1]
            outer, inner = math.prod(sizes[:first]), math.prod(sizes[last + 1 :])
            result = _reduce_axis(result.reshape(outer, -1, inner), function)
            sizes[first : last + 1] = [1] * (last + 1 - first)
    if result.size == x.size:
        result = result.copy()  # callers count on new memory
    return result.reshape([size for axis, size in enumerate(sizes) if keepdims or axis not in axes])


def small_sum(x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
    """`accurate_sum`, but column sums (a bias's gradient) are a product with ones: 4x as fast."""
    is_short = x.ndim == 2 and len(x) <= _COLUMN_BLOCK and x.dtype in _ONES
    if axes == (0,) and is_short and not keepdims and type(x) is np.ndarray:
        return _ONES[x.dtype][: len(x)].dot(x)
    return accurate_sum(x, axes, keepdims)


def summed(x: np.ndarray, axes: Axes, keepdims: bool) -> np.ndarray:
    """See `accurate_sum`."""
    if not is_large(x) or (axes == (0,) and x.size <= pool.CHUNK and len(x) <= _COLUMN_BLOCK):
        return small_sum(x, axes, keepdims)
    return reduced("add", x, axes, keepdims)
