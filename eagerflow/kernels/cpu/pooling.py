"""Max pooling, in vectors along the depth. See `kernels.windows` for what each function is."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import windows
from eagerflow.kernels.cpu.compiler import Chunk, Indices, vector_kernel
from eagerflow.kernels.cpu.image_blocks import (
    ELEMENT_COST,
    each_block,
    empty_images,
    in_blocks,
    sums_over_taps,
    tap_offsets,
    with_fallback,
)
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, where
from eagerflow.kernels.windows import Window


@vector_kernel
def _max_pool(
    code: Code,
    chunk: Chunk,
    cut: Indices,
    corners: Indices,
    scratch: Pointer,
    taps: Indices,
    *arrays: Pointer,
    spreads: bool,
) -> None:
    """Each window's maximum and its tap. Or it spreads each of `results` to the tap that won."""
    images, results, winners = arrays
    depth = images.shape[3]

    def write_maximum(corner: Pointer, at: Expr, count: Count) -> None:
        best = code.local(corner.load(0, count))
        winner = code.local(code.vector(0).astype(np.int32))
        for tap in code.range(1, taps.shape[0]):
            seen = corner.load(taps[tap], count)
            wins = (seen > best.value) | (seen != seen)
            best.value = where(wins, seen, best.value)
            winner.value = where(wins, tap.astype(np.int32), winner.value)
        results.store(at, best.value, count)
        winners.store(at, winner.value, count)

    def write_spread(corner: Pointer, at: Expr, count: Count) -> None:
        slope, winner = results.load(at, count), winners.load(at, count)
        for tap in code.range(0, taps.shape[0]):
            under, share = corner + taps[tap], where(winner == tap.astype(np.int32), slope, 0.0)
            under.store(0, under.load(0, count) + share, count)

    write_vector = write_spread if spreads else write_maximum
    for block in each_block(code, chunk, cut, scratch, images, spreads, -math.inf):
        for number in code.range(0, block.windows):
            corner, start = block.pixels + corners[number], (block.first + number) * depth
            for c, count in code.vectors(0, depth):
                write_vector(corner + c, start + c, count)


@with_fallback(windows.max_pool)
def max_pool(x: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    y = empty_images(x, window.positions, x.shape[3])
    winners, taps = np.empty(y.shape, np.int32, like=y), tap_offsets(window, x.shape[3], 1)
    _max_pool(*in_blocks(x, window, x.size * ELEMENT_COST), taps, x, y, winners, spreads=False)
    return y, winners


@with_fallback(windows.unpool)
@sums_over_taps
def unpool(g: np.ndarray, winners: np.ndarray, window: Window) -> np.ndarray:
    dx, taps = empty_images(g, window.image, g.shape[3]), tap_offsets(window, g.shape[3], 1)
    blocks = in_blocks(dx, window, dx.size * ELEMENT_COST, spreads=True)
    _max_pool(*blocks, taps, dx, g, winners, spreads=True)
    return dx
