"""Depthwise convolution, in vectors along the depth. See `kernels.windows` for each function."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import windows
from eagerflow.kernels.cpu.compiler import Chunk, Doubles, Indices, vector_kernel
from eagerflow.kernels.cpu.image_blocks import (
    ELEMENT_COST,
    MOST_PARTIAL_SUMS,
    Block,
    each_block,
    empty_images,
    in_blocks,
    sums_over_taps,
    tap_offsets,
    with_fallback,
)
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, minimum, multiply_add
from eagerflow.kernels.windows import Window

_MOST_AT_ONCE = 9  # taps whose weights stay in registers
_RUN, _RUN_OF_SUMS = 16, 64  # for how many windows the weights, or their gradients, stay there
_FORWARD, _FOR_INPUT, _FOR_FILTERS = range(3)  # the passes


@vector_kernel
def _depthwise(
    code: Code,
    chunk: Chunk,
    cut: Indices,
    corners: Indices,
    scratch: Pointer,
    taps: Indices,
    sums: Doubles,
    *arrays: Pointer,
    which: int,
    at_once: int,
) -> None:
    """`results = sum(images * filters)` over each window, or the gradient for one of the two.

    The filters' gradient adds up over all windows, so it goes to the chunk's row of `sums`.
    """
    images, results, filters = arrays
    depth, run = images.shape[3], _RUN_OF_SUMS if which == _FOR_FILTERS else _RUN

    def write_run(block: Block, start: Expr, tap: Expr, c: Expr, count: Count) -> None:
        offsets = [taps[tap + i] for i in range(at_once)]
        places = [(tap + i) * depth + c for i in range(at_once)]
        weights = [
            code.local(code.vector(0.0) if which == _FOR_FILTERS else filters.load(at, count))
            for at in places
        ]
        for number in code.range(start, minimum(start + run, block.windows)):
            corner = block.pixels + (corners[number] + c)
            result = results + ((block.first + number) * depth + c)
            total = code.local(code.vector(0.0))
            with code.when((tap > 0) | (which != _FORWARD)):
                total.value = result.load(0, count)
            for at, weight in zip(offsets, weights, strict=True):
                seen = corner.load(at, count)
                if which == _FORWARD:
                    total.value = multiply_add(seen, weight.value, total.value)
                elif which == _FOR_INPUT:
                    corner.store(at, multiply_add(total.value, weight.value, seen), count)
                else:
                    weight.value = multiply_add(total.value, seen, weight.value)
            if which == _FORWARD:
                result.store(0, total.value, count)
        if which == _FOR_FILTERS:
            own = sums.row(chunk.number)
            for at, weight in zip(places, weights, strict=True):
                own.store(at, own.load(at, count) + weight.value, count)

    for block in each_block(code, chunk, cut, scratch, images, spreads=which == _FOR_INPUT):
        for start in code.range(0, block.windows, run):
            for tap in code.range(0, taps.shape[0], at_once):
                for c, count in code.vectors(0, depth):
                    write_run(block, start, tap, c, count)


def _run_pass(
    which: int, x: np.ndarray, y: np.ndarray, filters: np.ndarray | None, window: Window
) -> np.ndarray:
    """Runs one of the three passes. For the filters' gradient, it returns the partial sums."""
    taps, most = tap_offsets(window, x.shape[3], 1), MOST_PARTIAL_SUMS if filters is None else None
    cost = y.size * 4 * len(taps) + x.size * ELEMENT_COST
    blocks = in_blocks(x, window, cost, which == _FOR_INPUT, most)
    sums = np.zeros((blocks.chunks if filters is None else 0, *window.size, x.shape[3]), like=x)
    filters = np.empty((0, 0, 0), x.dtype) if filters is None else filters
    at_once = next(n for n in range(_MOST_AT_ONCE, 0, -1) if len(taps) % n == 0)
    _depthwise(*blocks, taps, sums, x, y, filters, which=which, at_once=at_once)
    return sums


@with_fallback(windows.depthwise)
@sums_over_taps
def depthwise(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    y = empty_images(x, window.positions, x.shape[3])
    _run_pass(_FORWARD, x, y, filters, window)
    return y


@with_fallback(windows.depthwise_for_input)
@sums_over_taps
def depthwise_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    if back := window.backwards():
        return depthwise(g, filters[::-1, ::-1], back)
    dx = empty_images(g, window.image, g.shape[3])
    _run_pass(_FOR_INPUT, dx, g, filters, window)
    return dx


@with_fallback(windows.depthwise_for_filters)
def depthwise_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    return _run_pass(_FOR_FILTERS, x, g, None, window).sum(0).astype(x.dtype)
