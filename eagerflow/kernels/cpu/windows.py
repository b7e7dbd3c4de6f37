"""Convolution and pooling as vector loops along the depth. See `kernels.windows` for what each is.

A chunk is some images of the batch. In it, a pixel of a window is at the offset of the window's
corner plus that of the tap.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from eagerflow.kernels import Array, Kernel, Shape, ceil_divide, windows
from eagerflow.kernels.caches import cached_arrays
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.cache import Compiled
from eagerflow.kernels.cpu.compiler import Chunk, Indices, Int, Task, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.products import Factors, Tiling, tiling_for, write_tiles
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import FLOATS, INT64, Expr, Index, minimum, multiply_add, where
from eagerflow.kernels.windows import Window

_CHUNK = 1 << 24  # multiply-adds; an element of a pass over memory counts as `_ELEMENT`
_ELEMENT = 64
_MOST_PARTIAL_SUMS = 16  # of a filter's gradient, each of its size
_PIXELS_IN_CACHE = 128
_FORWARD, _FOR_INPUT, _FOR_FILTERS = range(3)  # the passes of a convolution


@cached_arrays
def _corners(window: Window, count: int, depth: int) -> np.ndarray:
    """The offset of each window in `count` images."""
    (height, width), (down, across) = window.image, window.strides
    images, rows, columns = np.ogrid[:count, : window.positions[0], : window.positions[1]]
    return (((images * height + rows * down) * width + columns * across) * depth).ravel()


@cached_arrays
def _taps(window: Window, depth: int, each: int) -> np.ndarray:
    """The offset in a window of the first `each` values of each tap."""
    rows, columns, values = np.ogrid[: window.size[0], : window.size[1], :each]
    down, across = window.dilations
    return ((rows * down * window.image[1] + columns * across) * depth + values).ravel()


@cached_arrays
def _steps(count: int, step: int) -> np.ndarray:
    return np.arange(count) * step


def _split(
    images: np.ndarray, window: Window, cost: int, most: int = 1 << 30
) -> tuple[Task, np.ndarray]:
    """The task for a batch in at most `most` chunks, and the corners of a whole chunk."""
    batch = len(images)
    step = ceil_divide(batch, min(max(cost // _CHUNK, 1), most, batch))
    corners = _corners(window, step, images.shape[3])
    return pool.task(batch, step), corners


def _partial_sums(task: Task, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """One for each chunk, so that their sum does not depend on which thread took which."""
    _, batch, step = task
    return np.empty((ceil_divide(batch, step), *shape), dtype)


def _or_else(portable: Kernel) -> Callable[[Kernel], Kernel]:
    """The decorated kernel gets contiguous floats that are not empty, and `portable` the rest."""

    def decorate(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def either(*args: Array) -> object:
            *arrays, window = args
            if arrays[0].dtype in FLOATS and all(x.size for x in arrays) and all(window.positions):
                return kernel(*map(contiguous, arrays), window)
            return portable(*args)

        return either

    return decorate


def _empty(like: np.ndarray, sizes: tuple[int, int], depth: int) -> np.ndarray:
    return np.empty((len(like), *sizes, depth), like.dtype)


def _write_zeros(code: Code, x: Pointer, copies: Index) -> None:
    """Clears that many arrays of the shape of `x`, from `x` on."""
    for index, count in code.vectors(0, functools.reduce(operator.mul, x.shape, copies)):
        x.store(index, 0.0, count)


@vector_kernel
def _convolution(
    code: Code,
    chunk: Chunk,
    which: Int,
    positions: Int,
    a: Pointer,
    rows: Indices,
    columns: Indices,
    b: Pointer,
    out: Pointer,
    out_rows: Indices,
    starts: Indices,
    *,
    tiling: Tiling,
) -> None:
    """`out[starts[m] + out_rows[i] + j] = sum(a[rows[i] + columns[k]] * b[m, k, j] for k)`.

    With the right tables of offsets this is any of the three passes, and no patch is ever copied.
    They share the kernel so that it compiles once. An image has `positions` pixels of the result.
    Those count along `i`, but along `k` for the filters, where each chunk has its own row of `out`.
    """
    images, width = chunk.stop - chunk.start, b.shape[2]
    pixels, for_filters = images * positions, which == _FOR_FILTERS
    height = where(for_filters, rows.shape[0], pixels)
    depth = where(for_filters, pixels, columns.shape[0])
    block = where(for_filters, _PIXELS_IN_CACHE, depth)
    a, out = a.row(chunk.start), out.row(where(for_filters, chunk.number, chunk.start))
    b += where(for_filters, chunk.start * positions * width, 0)
    with code.when(which == _FOR_INPUT):  # windows overlap, so this pass adds to its result
        _write_zeros(code, out, images)

    def write_product(right: Pointer, target: Pointer) -> None:
        factors = Factors(
            left=lambda i: a + rows[i],
            column=lambda k: columns[k],
            right=lambda k, j, count: right.row(k).load(j, count),
            out=lambda i: target + out_rows[i],
        )
        for first in code.range(0, depth, block):
            adds, last = (first > 0) | (which == _FOR_INPUT), minimum(first + block, depth)
            write_tiles(code, tiling, factors, (height, width), (first, last), adds)

    for m in code.range(0, starts.shape[0]):
        write_product(b.row(m), out + starts[m])


@functools.lru_cache(maxsize=256)
def _convolution_for(real: np.dtype, width: int) -> Compiled:
    images, table = (real, 4), (INT64, 1)
    types = images, table, table, (real, 3), images, table, table
    return _convolution.compiled(*types, tiling=tiling_for(real, width))


def _run_pass(task: Task, which: int, window: Window, width: int, *arrays: np.ndarray) -> None:
    _convolution_for(arrays[0].dtype, width)(task, which, math.prod(window.positions), *arrays)


@_or_else(windows.convolve)
def convolve(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    y, taps = _empty(x, window.positions, count), _taps(window, depth, depth)
    task, corners = _split(x, window, y.size * (len(taps) + _ELEMENT))
    operands = x, corners, taps, filters.reshape(1, -1, count)
    result = y, _steps(len(corners), count), _steps(1, 0)
    _run_pass(task, _FORWARD, window, count, *operands, *result)
    return y


@_or_else(windows.convolve_for_input)
def convolve_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    dx = _empty(g, window.image, depth)
    run = window.size[1] if window.dilations[1] == 1 else 1  # taps that are adjacent in memory
    matrices = np.ascontiguousarray(filters.reshape(-1, run * depth, count).swapaxes(1, 2))
    task, corners = _split(dx, window, g.size * filters.size // count)
    operands = g, _steps(len(corners), count), _steps(count, 1), matrices
    result = dx, corners, _taps(window, depth, 1)[::run].copy()
    _run_pass(task, _FOR_INPUT, window, run * depth, *operands, *result)
    return dx


@_or_else(windows.convolve_for_filters)
def convolve_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    depth, count = x.shape[3], g.shape[3]
    taps = _taps(window, depth, depth)
    task, corners = _split(x, window, g.size * (len(taps) + _ELEMENT), _MOST_PARTIAL_SUMS)
    sums = _partial_sums(task, (*window.size, depth * count), x.dtype)
    operands = x, taps, corners, g.reshape(1, -1, count)
    result = sums, _steps(len(taps), count), _steps(1, 0)
    _run_pass(task, _FOR_FILTERS, window, count, *operands, *result)
    return (sums if len(sums) == 1 else sums.sum(0)).reshape(*window.size, depth, count)


def _vectors(code: Code, chunk: Chunk, y: Pointer) -> Iterator[tuple[Expr, Expr, Expr, Count]]:
    """A loop over the chunk's images, of which `y` is the first, and along the depth of each pixel.

    It gives the pixel's number, the vector's offset in the pixel and from `y`, and its `count`.
    """
    height, width, depth = y.shape
    for pixel in code.range(0, (chunk.stop - chunk.start) * height * width):
        for c, count in code.vectors(0, depth):
            yield pixel, c, pixel * depth + c, count


@vector_kernel
def _depthwise(
    code: Code, chunk: Chunk, corners: Indices, taps: Indices, *arrays: Pointer, which: int
) -> None:
    """`y = sum(x * filters)` over each window, or the gradient for `x` or for the filters."""
    x, y, filters = arrays[0].row(chunk.start), arrays[1].row(chunk.start), arrays[2]
    if which == _FOR_INPUT:
        _write_zeros(code, x, chunk.stop - chunk.start)
    if which == _FOR_FILTERS:
        filters = filters.row(chunk.number)
        _write_zeros(code, filters, 1)
    for pixel, c, at, count in _vectors(code, chunk, y):
        corner = x + corners[pixel]
        total = code.local(code.vector(0.0) if which == _FORWARD else y.load(at, count))
        for tap in code.range(0, taps.shape[0]):
            under, weight = corner + taps[tap], filters + tap * y.shape[2]
            seen, weights = under.load(c, count), weight.load(c, count)
            if which == _FORWARD:
                total.value = multiply_add(seen, weights, total.value)
            elif which == _FOR_INPUT:
                under.store(c, multiply_add(total.value, weights, seen), count)
            else:
                weight.store(c, multiply_add(total.value, seen, weights), count)
        if which == _FORWARD:
            y.store(at, total.value, count)


def _run_depthwise(
    which: int, x: np.ndarray, y: np.ndarray, filters: np.ndarray | None, window: Window
) -> np.ndarray:
    """Returns the filters. Without any, those are the partial sums of their gradient."""
    taps = _taps(window, x.shape[3], 1)
    task, corners = _split(x, window, y.size * (4 * len(taps) + _ELEMENT))
    if filters is None:
        filters = _partial_sums(task, (*window.size, x.shape[3]), x.dtype)
    _depthwise(task, corners, taps, x, y, filters, which=which)
    return filters


@_or_else(windows.depthwise)
def depthwise(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    y = _empty(x, window.positions, x.shape[3])
    _run_depthwise(_FORWARD, x, y, filters, window)
    return y


@_or_else(windows.depthwise_for_input)
def depthwise_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    dx = _empty(g, window.image, g.shape[3])
    _run_depthwise(_FOR_INPUT, dx, g, filters, window)
    return dx


@_or_else(windows.depthwise_for_filters)
def depthwise_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    return _run_depthwise(_FOR_FILTERS, x, g, None, window).sum(0)


@vector_kernel
def _max_pool(code: Code, chunk: Chunk, corners: Indices, taps: Indices, *images: Pointer) -> None:
    x, y, winners = [each.row(chunk.start) for each in images]
    for pixel, c, at, count in _vectors(code, chunk, y):
        corner = x + corners[pixel]
        best = code.local(corner.load(c, count))
        winner = code.local(code.vector(0).astype(np.int32))
        for tap in code.range(1, taps.shape[0]):
            seen = (corner + taps[tap]).load(c, count)
            wins = (seen > best.value) | (seen != seen)
            best.value = where(wins, seen, best.value)
            winner.value = where(wins, tap.astype(np.int32), winner.value)
        y.store(at, best.value, count)
        winners.store(at, winner.value, count)


@vector_kernel
def _unpool(code: Code, chunk: Chunk, corners: Indices, taps: Indices, *images: Pointer) -> None:
    dx, g, winners = [each.row(chunk.start) for each in images]
    _write_zeros(code, dx, chunk.stop - chunk.start)
    for pixel, c, at, count in _vectors(code, chunk, g):
        corner, slope, winner = dx + corners[pixel], g.load(at, count), winners.load(at, count)
        for tap in code.range(0, taps.shape[0]):
            under, share = corner + taps[tap], where(winner == tap.astype(np.int32), slope, 0.0)
            under.store(c, under.load(c, count) + share, count)


@_or_else(windows.max_pool)
def max_pool(x: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    y = _empty(x, window.positions, x.shape[3])
    winners, taps = np.empty(y.shape, np.int32), _taps(window, x.shape[3], 1)
    _max_pool(*_split(x, window, x.size * _ELEMENT), taps, x, y, winners)
    return y, winners


@_or_else(windows.unpool)
def unpool(g: np.ndarray, winners: np.ndarray, window: Window) -> np.ndarray:
    dx, taps = _empty(g, window.image, g.shape[3]), _taps(window, g.shape[3], 1)
    _unpool(*_split(dx, window, dx.size * _ELEMENT), taps, dx, g, winners)
    return dx
