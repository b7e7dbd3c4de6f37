"""How the kernels of convolution and pooling go through a batch: in blocks that fit the cache.

A block is some whole images, or a band of rows of one. Only a block is ever padded, in scratch
memory. In it, a pixel of a window is at the offset of the window's corner plus that of the tap.

A pass either *reads* the images under its windows, or *spreads* values over them, as the gradient
for the images does. Windows overlap, so a band that spreads first repeats some rows of the band
before, its *halo*, and then keeps only the pixels that are its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from eagerflow.kernels import Array, Kernel, Shape, ceil_divide, frozen
from eagerflow.kernels.caches import cached_arrays
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Task
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOATS, Expr, Index, apply, minimum, where
from eagerflow.kernels.precision import BLOCK, in_float64
from eagerflow.kernels.windows import Window

ELEMENT_COST = 64  # multiply-adds that take as long as an element of a pass over memory
MOST_PARTIAL_SUMS = 16  # of the filters' gradient; each takes as much memory as the filters
_CHUNK = 1 << 22  # multiply-adds that are worth handing to another thread
_BLOCK_ELEMENTS = 1 << 15
_LEAST_WINDOWS = 96  # in a block: each reads all of the filters
_Int = TypeVar("_Int", int, Expr)


class _Cut(NamedTuple, Generic[_Int]):
    """How a batch is cut into blocks. Kernels get it as an array."""

    images: _Int  # in a block
    bands: _Int  # of an image
    rows: _Int  # of windows in a band, without its halo
    halo: _Int
    is_copied: _Int  # if not, the kernel works on the images where they are
    stride: _Int  # between rows of windows
    span: _Int  # a window's height in pixels
    top: _Int
    left: _Int
    padded_height: _Int
    padded_width: _Int
    result_height: _Int
    result_width: _Int


class Blocks(NamedTuple):
    """The first arguments of a kernel that goes through blocks."""

    task: Task
    cut: np.ndarray
    corners: np.ndarray  # the offset of each window in a block
    scratch: np.ndarray  # a row for each chunk

    @property
    def chunks(self) -> int:
        return len(self.scratch)


class Block(NamedTuple):
    """One block, as the kernel's loop sees it."""

    pixels: Pointer  # with their margins
    line: Expr  # the distance between their rows
    first: Expr  # the number of its first window, among all of the batch
    windows: Expr
    opens_chunk: Expr  # whether it is the first block of its chunk


@cached_arrays
def _corners(window: Window, count: int, rows: int, depth: int) -> np.ndarray:
    (height, width), (down, across) = window.padded, window.strides
    images, row, column = np.ogrid[:count, :rows, : window.positions[1]]
    return (((images * height + row * down) * width + column * across) * depth).ravel()


@cached_arrays
def tap_offsets(window: Window, depth: int, each: int) -> np.ndarray:
    """The offset in a window of the first `each` values of each tap."""
    rows, columns, values = np.ogrid[: window.size[0], : window.size[1], :each]
    down, across = window.dilations
    return ((rows * down * window.padded[1] + columns * across) * depth + values).ravel()


@functools.lru_cache(maxsize=1024)
def _cut(window: Window, shape: Shape, spreads: bool) -> tuple[_Cut[int], np.ndarray, int]:
    """The cut for images of this shape, the same as an array, and the size of a block's copy."""
    (batch, _, _, depth), (height, width) = shape, window.positions
    stride, span, line = window.strides[0], window.spans[0], window.padded[1] * depth
    halo = (span - 1) // stride if spreads else 0
    rows = max(_BLOCK_ELEMENTS // (stride * line), ceil_divide(_LEAST_WINDOWS, width), 8 * halo)
    images = min(max(rows // height, 1), ceil_divide(batch, 8) if width * height > 48 else batch)
    rows = ceil_divide(height, max(height // rows, 1))
    halo = halo if rows < height else 0
    is_copied = window.padded != window.image or halo > 0
    (top, _), (left, _) = window.margins
    counts = images, ceil_divide(height, rows), rows, halo, int(is_copied)
    cut = _Cut(*counts, stride, span, top, left, *window.padded, height, width)
    lines = images * min(window.padded[0], (rows + halo) * stride + span)
    return cut, frozen(np.array(cut, np.int64)), lines * line if is_copied else 0


def in_blocks(
    images: np.ndarray, window: Window, cost: int, spreads: bool = False, most: int | None = None
) -> Blocks:
    """Divides a pass of `cost` multiply-adds into blocks, and those into at most `most` chunks.

    A pass that sums over chunks gives `most`, so that its result does not depend on the threads.
    """
    cut, as_array, size = _cut(window, images.shape, spreads)
    count = ceil_divide(len(images), cut.images) * cut.bands
    chunks = min(cost // _CHUNK, most or 8 * pool.threads()) if cost >= 2 * _CHUNK else 1
    step = ceil_divide(count, chunks)
    corners = _corners(window, cut.images, cut.rows + cut.halo, images.shape[3])
    scratch = np.empty((ceil_divide(count, step), size), images.dtype, like=images)
    return Blocks(pool.task(count, step), as_array, corners, scratch)


def write_filled(code: Code, x: Pointer, start: Index, stop: Index, value: float = 0.0) -> None:
    """`x[start:stop] = value`."""
    for index, count in code.vectors(start, stop):
        x.store(index, value, count)


def _write_copy(code: Code, target: Pointer, source: Pointer, length: Expr) -> None:
    for index, count in code.vectors(0, length):
        target.store(index, source.load(index, count), count)


def each_block(
    code: Code,
    chunk: Chunk,
    cut_array: Pointer,
    scratch: Pointer,
    images: Pointer,
    spreads: Index = 0,
    margin: float = 0.0,
) -> Iterator[Block]:
    """A loop over the chunk's blocks.

    If the pass spreads, the pixels start as zeros, and go to `images` after the loop's body.
    """
    cut = _Cut(*[cut_array[field] for field in range(len(_Cut._fields))])
    batch, height, width, depth = images.shape
    copy, line, spreads = scratch.row(chunk.number), cut.padded_width * depth, code.as_expr(spreads)
    for number in code.range(chunk.start, chunk.stop):
        image, own = number // cut.bands * cut.images, number % cut.bands * cut.rows
        count = minimum(cut.images, batch - image)
        start = apply("maximum", own - cut.halo, 0)
        stop = minimum(own + cut.rows, cut.result_height)
        # These count rows of the padded image.
        top, bottom = start * cut.stride, (stop - 1) * cut.stride + cut.span
        own_bottom = where(stop == cut.result_height, cut.padded_height, stop * cut.stride)
        pixels = code.choose_pointer(cut.is_copied, [images.row(image) + top * line, copy])
        with code.when(spreads):
            lines = (count - 1) * cut.padded_height + apply("maximum", bottom, own_bottom) - top
            write_filled(code, pixels, 0, lines * line)
        with code.when((spreads == 0) & (cut.is_copied != 0)):
            for i in code.range(0, count):
                for row in code.range(top, bottom):
                    target = copy + (i * cut.padded_height + row - top) * line
                    length = where((row >= cut.top) & (row < cut.top + height), width * depth, 0)
                    source = images.row(image + i).row(row - cut.top)
                    write_filled(code, target, 0, cut.left * depth, margin)
                    _write_copy(code, target + cut.left * depth, source, length)
                    write_filled(code, target, cut.left * depth + length, line, margin)

        first = (image * cut.result_height + start) * cut.result_width
        windows = ((count - 1) * cut.result_height + stop - start) * cut.result_width
        yield Block(pixels, line, first, windows, number == chunk.start)

        with code.when((spreads != 0) & (cut.is_copied != 0)):
            own_top = apply("maximum", own * cut.stride, cut.top)
            for i in code.range(0, count):
                for row in code.range(own_top, minimum(own_bottom, cut.top + height)):
                    source = copy + ((i * cut.padded_height + row - top) * line + cut.left * depth)
                    target = images.row(image + i).row(row - cut.top)
                    _write_copy(code, target, source, width * depth)


def with_fallback(portable: Kernel) -> Callable[[Kernel], Kernel]:
    """The decorated kernel gets contiguous floats that are not empty, and `portable` the rest."""

    def decorate(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def either(*args: Array) -> object:
            *arrays, window = args
            has_pixels = all(window.image) and all(window.positions)
            if arrays[0].dtype in FLOATS and has_pixels and all(x.size for x in arrays):
                return kernel(*map(contiguous, arrays), window)
            return portable(*args)

        return either

    return decorate


def sums_over_taps(kernel: Kernel) -> Kernel:
    """The decorated kernel adds its taps one by one, so for a very large window it gets float64."""

    @functools.wraps(kernel)
    def accurate(x: np.ndarray, other: np.ndarray, window: Window) -> np.ndarray:
        if window.size[0] * window.size[1] > BLOCK and x.dtype == np.float32:
            return in_float64(kernel, x, other, window)
        return kernel(x, other, window)

    return accurate


def empty_images(like: np.ndarray, sizes: tuple[int, int], depth: int) -> np.ndarray:
    """An uninitialised batch of as many images as `like` has, and of its dtype."""
    return np.empty((len(like), *sizes, depth), like.dtype, like=like)
