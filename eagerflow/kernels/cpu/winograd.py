"""Convolution with filters of 3 x 3 by Winograd's method F(2 x 2, 3 x 3).

Along one axis, two results of a filter `w` over four pixels `d` take four products, not six:

    m = (d0 - d2, d1 + d2, d2 - d1, d3 - d1) * (w0, (w0 + w1 + w2) / 2, (w0 - w1 + w2) / 2, w2)
    y = (m0 + m1 + m2, m1 - m2 + m3)

Along both, a *patch* of 4 x 4 pixels gives 2 x 2 results from 16 products in the place of 36.
Summed over the channels, each of the 16 is a matrix product. The gradient for the filters runs the
same steps backwards.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import products
from eagerflow.kernels.cpu.compiler import Chunk, Indices, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.image_blocks import (
    MOST_PARTIAL_SUMS,
    each_block,
    empty_images,
    in_blocks,
    write_filled,
)
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.cpu.tiles import Tiling, in_panels, whole_tiling, write_sums
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOAT32, Expr, minimum
from eagerflow.kernels.windows import Window

_Values: TypeAlias = Sequence[Expr]
_PRODUCTS = 16
_GROUP = 48  # patches that are multiplied at a time: a multiple of each tile's height
# With less, the transforms cost more than the products save.
_LEAST_DEPTH, _LEAST_SIDE, _LEAST_PATCHES = 16, 4, 128
_FOR_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_FILTER_TRANSFORM = np.kron(_FOR_ONE_AXIS, _FOR_ONE_AXIS)


def is_faster(x: np.ndarray, window: Window, count: int) -> bool:
    """Whether this method is the faster one for `count` filters. float64 keeps to plain sums."""
    return (
        window.size == (3, 3)
        and window.strides == window.dilations == (1, 1)
        and x.dtype == FLOAT32
        and min(x.shape[3], count) >= _LEAST_DEPTH
        and min(window.positions) >= _LEAST_SIDE
        and len(x) * math.prod(window.positions) >= 4 * _LEAST_PATCHES
    )


def _from_pixels(d: _Values) -> _Values:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _to_results(m: _Values) -> _Values:
    return m[0] + m[1] + m[2], m[1] - m[2] + m[3]


def _from_results(y: _Values) -> _Values:
    """The transpose of `_to_results`."""
    return y[0], y[0] + y[1], y[0] - y[1], y[1]


def _write_transform(
    code: Code,
    transform: Callable[[_Values], _Values],
    sources: Sequence[Pointer],
    targets: Sequence[Pointer],
    depth: Expr,
) -> None:
    """Applies `transform` along both axes of a square of pixels, which is given row by row."""
    side = math.isqrt(len(sources))
    for c, count in code.vectors(0, depth):
        values = [source.load(c, count) for source in sources]
        columns = [transform(values[column::side]) for column in range(side)]
        results = [each for row in zip(*columns, strict=True) for each in transform(row)]
        for target, result in zip(targets, results, strict=True):
            target.store(c, result, count)


def _parts(patches: Pointer, number: Expr, length: Expr) -> list[Pointer]:
    """Where a patch of the group has its factor for each product."""
    return [patches.row(number) + part * length for part in range(_PRODUCTS)]


def _each_group(
    code: Code, chunk: Chunk, cut: Pointer, corners: Pointer, scratch: Pointer, *arrays: Pointer
) -> Iterator[tuple[Expr, Expr]]:
    """A loop that transforms each group of patches, and gives its first patch and its size."""
    x, inputs = arrays
    depth = x.shape[3]
    for block in each_block(code, chunk, cut, scratch, x):
        for start in code.range(0, block.windows, _GROUP):
            size = minimum(_GROUP, block.windows - start)
            for i in code.range(0, size):
                corner = block.pixels + corners[start + i]
                pixels = [corner + (r * block.line + c * depth) for r in range(4) for c in range(4)]
                _write_transform(code, _from_pixels, pixels, _parts(inputs, i, depth), depth)
            yield block.first + start, size


def _each_square(
    code: Code, y: Pointer, first: Expr, size: Expr, spare: Pointer
) -> Iterator[tuple[Expr, list[Pointer]]]:
    """A loop over the 2 x 2 results of each patch of a group. Those beyond the edge are `spare`."""
    _, height, width, _ = y.shape
    down, across = (height + 1) // 2, (width + 1) // 2
    for line, column in code.grid(first, first + size, across):
        top, left, image = 2 * (line % down), 2 * column, y.row(line // down)
        places = [(top + r, left + c) for r in range(2) for c in range(2)]
        square = [
            code.choose_pointer((r < height) & (c < width), [spare, image.row(r).row(c)])
            for r, c in places
        ]
        yield line * across + column - first, square


@vector_kernel
def _forward(
    code: Code, chunk: Chunk, cut: Indices, corners: Indices, *arrays: Pointer, tiling: Tiling
) -> None:
    scratch, x, y, filters, inputs, outputs = arrays
    inputs, outputs = inputs.row(chunk.number), outputs.row(chunk.number)
    _, panels, depth, _ = filters.shape
    span = tiling.vectors * code.lanes
    width = panels * span
    # A tile's rows beyond the group's last are computed too, and must not be slow to compute with.
    write_filled(code, inputs, 0, _GROUP * inputs.strides[0])

    def write_tile(part: Expr, panel: Expr, i: Expr) -> None:
        lines = [inputs.row(i + r) + part * depth for r in range(tiling.height)]
        right = filters.row(part).row(panel)
        vectors = range(0, span, code.lanes)

        def term(k: Expr) -> tuple[Expr, list[Expr]]:
            return k, [right.load(k * span + j) for j in vectors]

        tile = write_sums(code, lines, (0, depth), term, tiling.vectors)
        for r, sums in enumerate(tile):
            for j, total in zip(vectors, sums, strict=True):
                outputs.row(i + r).store(part * width + panel * span + j, total.value)

    for first, size in _each_group(code, chunk, cut, corners, scratch, x, inputs):
        for part in code.range(0, _PRODUCTS):
            for panel in code.range(0, panels):
                for i in code.range(0, size, tiling.height):
                    write_tile(part, panel, i)
        for i, square in _each_square(code, y, first, size, outputs.row(_GROUP)):
            _write_transform(code, _to_results, _parts(outputs, i, width), square, y.shape[3])


@vector_kernel
def _for_filters(
    code: Code, chunk: Chunk, cut: Indices, corners: Indices, *arrays: Pointer, tiling: Tiling
) -> None:
    """Each chunk has its own row of `sums`, with the gradient for the transformed filters."""
    scratch, x, g, sums, inputs, outputs = arrays
    sums, inputs, outputs = [each.row(chunk.number) for each in (sums, inputs, outputs)]
    (_, height, width), depth = sums.shape, x.shape[3]
    vectors = range(0, tiling.vectors * code.lanes, code.lanes)
    write_filled(code, sums, 0, _PRODUCTS * height * width)
    # Whole tiles read beyond the channels, and the spare row stands for what is beyond the edge.
    for patches in (inputs, outputs):
        write_filled(code, patches, 0, patches.shape[0] * patches.strides[0])

    def write_tile(part: Expr, i: Expr, column: Expr, size: Expr) -> None:
        lines = [inputs + (part * depth + i + r) for r in range(tiling.height)]
        right = outputs + (part * width + column)

        def term(k: Expr) -> tuple[Expr, list[Expr]]:
            return k * inputs.strides[0], [right.row(k).load(j) for j in vectors]

        tile = write_sums(code, lines, (0, size), term, tiling.vectors)
        for r, row in enumerate(tile):
            target = sums.row(part).row(i + r) + column
            for j, total in zip(vectors, row, strict=True):
                target.store(j, target.load(j) + total.value)

    for first, size in _each_group(code, chunk, cut, corners, scratch, x, inputs):
        for i, square in _each_square(code, g, first, size, outputs.row(_GROUP)):
            _write_transform(code, _from_results, square, _parts(outputs, i, width), g.shape[3])
        for part in code.range(0, _PRODUCTS):
            for column in code.range(0, width, vectors.stop):
                for i in code.range(0, depth, tiling.height):
                    write_tile(part, i, column, size)


@functools.lru_cache(maxsize=256)
def _patches(window: Window) -> Window:
    """The window that slides from patch to patch. An odd size is made even by a wider margin."""
    (top, bottom), (left, right) = window.margins
    height, width = window.positions
    margins = (top, bottom + height % 2), (left, right + width % 2)
    return Window(window.image, (4, 4), (2, 2), (1, 1), margins)


def _groups(like: np.ndarray, chunks: int, *depths: int) -> list[np.ndarray]:
    """For each depth, room for each chunk's transformed patches and for a spare one."""
    # The extra length keeps rows from being a power of two apart, which caches dislike.
    return [
        np.empty((chunks, _GROUP + 1, _PRODUCTS * depth + 16), FLOAT32, like=like)
        for depth in depths
    ]


def convolve(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    """See `kernels.windows.convolve`."""
    depth, count = filters.shape[2:]
    tiling = whole_tiling(FLOAT32, _GROUP, count)
    panels = in_panels(filters.reshape(9, depth, count), tiling)
    transform = np.array(_FILTER_TRANSFORM, like=x)
    transformed = products.matrix_product(transform, panels.reshape(9, -1), False, False)
    transformed = transformed.reshape(_PRODUCTS, *panels.shape[1:])
    y = empty_images(x, window.positions, count)
    blocks = in_blocks(x, _patches(window), 9 * depth * y.size)
    groups = _groups(x, blocks.chunks, depth, panels[0].size // depth)
    _forward(*blocks, x, y, transformed, *groups, tiling=tiling)
    return y


def convolve_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    """See `kernels.windows.convolve_for_filters`."""
    depth, count = x.shape[3], g.shape[3]
    tiling = whole_tiling(FLOAT32, depth, count)
    span = tiling.span(FLOAT32)
    height, width = (
        ceil_divide(depth, tiling.height) * tiling.height,
        ceil_divide(count, span) * span,
    )
    # Each chunk must have enough patches to pay for its sums, in time and in memory.
    worthwhile = g.size // (4 * count) // max(2 * _LEAST_PATCHES, 2 * depth)
    most = min(max(worthwhile // 2 * 2, 2), MOST_PARTIAL_SUMS)
    blocks = in_blocks(x, _patches(window), 9 * depth * g.size, most=most)
    sums = np.empty((blocks.chunks, _PRODUCTS, height, width), FLOAT32, like=x)
    _for_filters(*blocks, x, g, sums, *_groups(x, blocks.chunks, depth, width), tiling=tiling)
    total = summed(sums, (0,), False).reshape(_PRODUCTS, -1)
    whole = products.matrix_product(np.array(_FILTER_TRANSFORM, like=x), total, True, False)
    return contiguous(whole.reshape(3, 3, height, width)[:, :, :depth, :count])
