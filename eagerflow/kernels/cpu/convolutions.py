"""Convolution as a tiled product. See `kernels.windows` for what each function is."""

from __future__ import annotations

import functools
import math

import numpy as np

from eagerflow.kernels import frozen, usually, windows
from eagerflow.kernels.caches import cached_arrays
from eagerflow.kernels.cpu import winograd
from eagerflow.kernels.cpu.compiler import Chunk, Indices, Int, vector_kernel
from eagerflow.kernels.cpu.copies import add_into, contiguous, copy_into, zeros
from eagerflow.kernels.cpu.image_blocks import (
    ELEMENT_COST,
    MOST_PARTIAL_SUMS,
    Block,
    Blocks,
    each_block,
    empty_images,
    in_blocks,
    sums_over_taps,
    tap_offsets,
    with_fallback,
)
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.products import matrix_product
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.cpu.tiles import Factors, Tiling, tiling_for, write_tiles
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import INT64, Expr, minimum, where
from eagerflow.kernels.precision import MOST_IN_ONE_SUM
from eagerflow.kernels.windows import Window

_PIXELS_IN_CACHE = 128
# Fewer channels leave a vector mostly empty, so the transposed pass is used, with flipped filters.
_FEW_CHANNELS = 8
_MANY_FILTERS = 128
_FORWARD, _FOR_INPUT, _FOR_FILTERS = range(3)  # the passes


@cached_arrays
def _steps(count: int, step: int) -> np.ndarray:
    return np.arange(count) * step


@vector_kernel
def _convolution(
    code: Code,
    chunk: Chunk,
    cut: Indices,
    scratch: Pointer,
    which: Int,
    rows: Indices,
    columns: Indices,
    out_rows: Indices,
    starts: Indices,
    *arrays: Pointer,
    tiling: Tiling,
) -> None:
    """`out[starts[m] + out_rows[i] + j] = sum(a[rows[i] + columns[k]] * b[m, k, j] for k)`.

    With the right tables of offsets this is any of the three passes, and no patch is ever copied.
    They share the kernel so that it compiles once. A block's windows count along `i`, but along `k`
    for the filters, where each chunk has its own row of them.
    """
    images, results, filters = arrays
    for_input, for_filters, width = which == _FOR_INPUT, which == _FOR_FILTERS, filters.shape[2]

    def write_product(block: Block, m: Expr) -> None:
        result = results + block.first * results.shape[3]
        a = code.choose_pointer(for_input, [block.pixels, result])
        b = code.choose_pointer(for_filters, [filters.row(m), result])
        out = code.choose_pointer(which, [result, block.pixels, filters.row(chunk.number)])
        factors = Factors(
            left=lambda i: a + rows[i],
            column=lambda k: columns[k],
            right=lambda k, j, count: (b + k * width).load(j, count),
            out=lambda i: out + (starts[m] + out_rows[i]),
        )
        height = where(for_filters, rows.shape[0], block.windows)
        depth = where(for_filters, block.windows, columns.shape[0])
        step = where(for_filters, _PIXELS_IN_CACHE, MOST_IN_ONE_SUM)
        for first in code.range(0, depth, step):
            adds = (first > 0) | for_input | (for_filters & ~block.opens_chunk)
            terms = first, minimum(first + step, depth)
            write_tiles(code, tiling, factors, (height, width), terms, adds)

    for block in each_block(code, chunk, cut, scratch, images, spreads=for_input):
        for m in code.range(0, starts.shape[0]):
            write_product(block, m)


@functools.lru_cache(maxsize=256)
def _convolution_for(real: np.dtype, width: int) -> Compiled:
    images, table = (real, 4), (INT64, 1)
    types = table, (real, 2), *[table] * 4, images, images, (real, 3)
    return _convolution.compiled(*types, tiling=tiling_for(real, width))


def _run_pass(blocks: Blocks, which: int, *arrays: np.ndarray) -> None:
    kernel = _convolution_for(arrays[-1].dtype, arrays[-1].shape[2])
    kernel(blocks.task, blocks.cut, blocks.scratch, which, *arrays)


def _pixels(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[3])


def _is_mostly_filters(batch: int, window: Window, count: int) -> bool:
    """Whether the filters are so large that threads should share them, and not the images."""
    return count >= _MANY_FILTERS and batch * math.prod(window.positions) <= 4 * count


def _patches(x: np.ndarray, window: Window) -> np.ndarray:
    """A matrix with a row for each window: its pixels, as the filters have their weights."""
    if window.is_pointwise:
        return _pixels(x)
    patches = zeros((len(x), *window.positions, *window.size, x.shape[3]), x.dtype, like=x)
    for (row, column), under, results in window.taps():
        copy_into(patches[results][:, :, :, row, column], x[under])
    return patches.reshape(-1, math.prod(patches.shape[3:]))


def _from_patches(matrix: np.ndarray, window: Window) -> np.ndarray:
    """The transpose of `_patches`."""
    depth = matrix.shape[1] // math.prod(window.size)
    if window.is_pointwise:
        return matrix.reshape(-1, *window.image, depth)
    patches = matrix.reshape(-1, *window.positions, *window.size, depth)
    images = zeros((len(patches), *window.image, depth), matrix.dtype, like=matrix)
    for (row, column), under, results in window.taps():
        add_into(images[under], patches[results][:, :, :, row, column])
    return images


def _flipped(filters: np.ndarray) -> np.ndarray:
    """The filters for `Window.backwards`."""
    return contiguous(contiguous(filters.mT)[::-1, ::-1])


@with_fallback(windows.convolve)
def convolve(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    if window.is_pointwise or _is_mostly_filters(len(x), window, count):
        y = matrix_product(_patches(x, window), filters.reshape(-1, count), False, False)
        return y.reshape(len(x), *window.positions, count)
    if count < _FEW_CHANNELS <= depth and (back := window.backwards()):
        return convolve_for_input(x, _flipped(filters), back)
    # A tap that is masked with zeros must have no effect at all, not even by rounding.
    if winograd.is_faster(x, window, count) and usually(filters):
        return winograd.convolve(x, filters, window)
    y, taps = empty_images(x, window.positions, count), tap_offsets(window, depth, depth)
    blocks = in_blocks(x, window, y.size * (len(taps) + ELEMENT_COST))
    tables = blocks.corners, taps, _steps(len(blocks.corners), count), _steps(1, 0)
    _run_pass(blocks, _FORWARD, *tables, x, y, filters.reshape(1, -1, count))
    return y


@with_fallback(windows.convolve_for_input)
@sums_over_taps
def convolve_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    if window.is_pointwise or _is_mostly_filters(len(g), window, count):
        patches = matrix_product(_pixels(g), filters.reshape(-1, count), False, True)
        return _from_patches(patches, window)
    if depth >= _FEW_CHANNELS and (back := window.backwards()):
        return convolve(g, _flipped(filters), back)
    dx = empty_images(g, window.image, depth)
    run = window.size[1] if window.dilations[1] == 1 else 1  # taps that are adjacent in memory
    matrices = contiguous(filters.reshape(-1, run * depth, count).mT)
    blocks = in_blocks(
        dx, window, g.size * filters.size // count + dx.size * ELEMENT_COST, spreads=True
    )
    operands = _steps(len(blocks.corners), count), _steps(count, 1)
    result = blocks.corners, frozen(tap_offsets(window, depth, 1)[::run].copy())
    _run_pass(blocks, _FOR_INPUT, *operands, *result, dx, g, matrices)
    return dx


@with_fallback(windows.convolve_for_filters)
def convolve_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    depth, count = x.shape[3], g.shape[3]
    if window.is_pointwise or _is_mostly_filters(len(x), window, count):
        matrix = matrix_product(_patches(x, window), _pixels(g), True, False)
        return matrix.reshape(*window.size, depth, count)
    if count < _FEW_CHANNELS <= depth and (back := window.backwards()):
        return _flipped(convolve_for_filters(g, x, back))
    if winograd.is_faster(x, window, count):
        return winograd.convolve_for_filters(x, g, window)
    taps = tap_offsets(window, depth, depth)
    most = min(MOST_PARTIAL_SUMS, max(g.size // count // (2 * _PIXELS_IN_CACHE), 2))
    blocks = in_blocks(x, window, g.size * (len(taps) + ELEMENT_COST), most=most)
    sums = np.empty((blocks.chunks, len(taps), count), x.dtype, like=x)
    tables = taps, blocks.corners, _steps(len(taps), count), _steps(1, 0)
    _run_pass(blocks, _FOR_FILTERS, *tables, x, g, sums)
    return summed(sums, (0,), False).reshape(*window.size, depth, count)
