"""Convolution and pooling as vector loops along the depth. See `kernels.windows` for what each is.

The batch is cut into pieces, which threads share. In a piece, a pixel of a window is at the offset
of the window's corner plus that of the tap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow.kernels import windows
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.products import gathered_product
from eagerflow.kernels.cpu.vectorised import FLOATS, compiled
from eagerflow.kernels.windows import Window

_PIECE = 1 << 24  # multiply-adds; an element of a pass over memory counts as `_ELEMENT`
_ELEMENT = 64
_MOST_PARTIAL_SUMS = 16  # of a filter's gradient, each of its size
_PIXELS_IN_CACHE = 128


@functools.lru_cache(maxsize=256)
def _corners(window: Window, count: int, depth: int) -> np.ndarray:
    """The offset of each window in `count` images."""
    (height, width), (down, across) = window.image, window.strides
    images, rows, columns = np.ogrid[:count, : window.positions[0], : window.positions[1]]
    return (((images * height + rows * down) * width + columns * across) * depth).ravel()


@functools.lru_cache(maxsize=256)
def _taps(window: Window, depth: int, each: int) -> np.ndarray:
    """The offset in a window of the first `each` values of each tap."""
    rows, columns, values = np.ogrid[: window.size[0], : window.size[1], :each]
    down, across = window.dilations
    return ((rows * down * window.image[1] + columns * across) * depth + values).ravel()


@functools.lru_cache(maxsize=256)
def _steps(count: int, step: int) -> np.ndarray:
    return np.arange(count) * step


def _in_pieces(
    work: Callable[..., Any], window: Window, cost: int, *arrays: np.ndarray, most: int = 1 << 30
) -> list[Any]:
    """Calls `work(corners, *flat parts)`. The first array has the shape of the images."""
    batch, depth = len(arrays[0]), arrays[0].shape[3]
    size = max(-(-batch // min(max(cost // _PIECE, 1), most, batch)), 1)
    results: list[Any] = [None] * -(-batch // size)

    def piece(index: int) -> None:
        parts = [array[index * size : (index + 1) * size] for array in arrays]
        corners = _corners(window, len(parts[0]), depth)
        results[index] = work(corners, *[part.reshape(-1) for part in parts])

    pool.run_pieces([functools.partial(piece, index) for index in range(len(results))])
    return results


def _vectorised(portable: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        def either(*args: Any) -> Any:
            *arrays, window = args
            if arrays[0].dtype in FLOATS and all(x.size for x in arrays) and all(window.positions):
                return kernel(*map(np.ascontiguousarray, arrays), window)
            return portable(*args)

        return either

    return decorate


def _empty(like: np.ndarray, sizes: tuple[int, int], depth: int) -> np.ndarray:
    return np.empty((len(like), *sizes, depth), like.dtype)


@_vectorised(windows.convolve)
def convolve(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    y, taps = _empty(x, window.positions, count), _taps(window, depth, depth)
    kernel, matrix = gathered_product(x.dtype, count), filters.reshape(-1, count)

    def work(corners: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        kernel(x, corners, taps, matrix, y, _steps(len(corners), count), len(taps), 0)

    _in_pieces(work, window, y.size * (len(taps) + _ELEMENT), x, y)
    return y


@_vectorised(windows.convolve_for_input)
def convolve_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    depth, count = filters.shape[2:]
    dx = _empty(g, window.image, depth)
    run = window.size[1] if window.dilations[1] == 1 else 1  # taps that are adjacent in memory
    matrices = np.ascontiguousarray(filters.reshape(-1, run * depth, count).swapaxes(1, 2))
    kernel, starts = gathered_product(g.dtype, run * depth), _taps(window, depth, 1)[::run].tolist()

    def work(corners: np.ndarray, dx: np.ndarray, g: np.ndarray) -> None:
        dx.fill(0)
        rows, columns = _steps(len(corners), count), _steps(count, 1)
        for start, matrix in zip(starts, matrices, strict=True):
            kernel(g, rows, columns, matrix, dx[start:], corners, count, 1)

    _in_pieces(work, window, g.size * filters.size // count, dx, g)
    return dx


@_vectorised(windows.convolve_for_filters)
def convolve_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    depth, count = x.shape[3], g.shape[3]
    kernel, taps = gathered_product(x.dtype, count), _taps(window, depth, depth)

    def work(corners: np.ndarray, x: np.ndarray, g: np.ndarray) -> np.ndarray:
        total, out_rows = np.empty(len(taps) * count, x.dtype), _steps(len(taps), count)
        kernel(x, taps, corners, g.reshape(-1, count), total, out_rows, _PIXELS_IN_CACHE, 0)
        return total

    cost = g.size * (len(taps) + _ELEMENT)
    totals = _in_pieces(work, window, cost, x, g, most=_MOST_PARTIAL_SUMS)
    return functools.reduce(np.ndarray.__iadd__, totals).reshape(*window.size, depth, count)


def write_depthwise(
    code: Any, result: str, corners: Any, x: Any, y: Any, taps: Any, filters: Any, depth: Any
) -> None:
    """`y = sum(x * filters)` over each window, or the gradient for "x" or for "filters"."""
    for pixel in code.range(0, corners.shape[0]):
        for c, count in code.vectors(depth):
            total = code.cell(0.0 if result == "y" else y.load(pixel * depth + c, count))
            for tap in code.range(0, taps.shape[0]):
                under, weight = x + corners[pixel] + taps[tap], filters + tap * depth
                seen, weights = under.load(c, count), weight.load(c, count)
                if result == "y":
                    total.value = code.multiply_add(seen, weights, total.value)
                elif result == "x":
                    under.store(c, code.multiply_add(total.value, weights, seen), count)
                else:
                    weight.store(c, code.multiply_add(total.value, seen, weights), count)
            if result == "y":
                y.store(pixel * depth + c, total.value, count)


def _depthwise(
    result: str, x: np.ndarray, y: np.ndarray, filters: Any, window: Window
) -> list[Any]:
    parameters = "int64:1 real:1 real:1 int64:1 real:1 int"
    kernel, depth = compiled(write_depthwise, x.dtype.name, parameters, result), x.shape[3]
    taps = _taps(window, depth, 1)

    def work(corners: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(taps) * depth, x.dtype) if filters is None else filters.reshape(-1)
        kernel(corners, x, y, taps, weights, depth)
        return weights

    return _in_pieces(work, window, y.size * (4 * len(taps) + _ELEMENT), x, y)


@_vectorised(windows.depthwise)
def depthwise(x: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    y = _empty(x, window.positions, x.shape[3])
    _depthwise("y", x, y, filters, window)
    return y


@_vectorised(windows.depthwise_for_input)
def depthwise_for_input(g: np.ndarray, filters: np.ndarray, window: Window) -> np.ndarray:
    dx = np.zeros((len(g), *window.image, g.shape[3]), g.dtype)
    _depthwise("x", dx, g, filters, window)
    return dx


@_vectorised(windows.depthwise_for_filters)
def depthwise_for_filters(x: np.ndarray, g: np.ndarray, window: Window) -> np.ndarray:
    return np.sum(_depthwise("filters", x, g, None, window), 0).reshape(*window.size, x.shape[3])


def write_max_pool(
    code: Any, corners: Any, x: Any, y: Any, winners: Any, taps: Any, depth: Any
) -> None:
    for pixel in code.range(0, corners.shape[0]):
        corner = x + corners[pixel]
        for c, count in code.vectors(depth):
            best, winner = code.cell(corner.load(c, count)), code.cell(0.0)
            for tap in code.range(1, taps.shape[0]):
                seen = (corner + taps[tap]).load(c, count)
                wins = (seen > best.value) | (seen != seen)
                best.value = np.where(wins, seen, best.value)
                winner.value = np.where(wins, tap, winner.value)
            y.store(pixel * depth + c, best.value, count)
            winners.store(pixel * depth + c, winner.value, count)


def write_unpool(
    code: Any, corners: Any, dx: Any, g: Any, winners: Any, taps: Any, depth: Any
) -> None:
    for pixel in code.range(0, corners.shape[0]):
        for c, count in code.vectors(depth):
            slope, winner = (each.load(pixel * depth + c, count) for each in (g, winners))
            for tap in code.range(0, taps.shape[0]):
                under = dx + corners[pixel] + taps[tap]
                under.store(c, under.load(c, count) + np.where(winner == tap, slope, 0.0), count)


_POOLING = "int64:1 real:1 real:1 int32:1 int64:1 int"


@_vectorised(windows.max_pool)
def max_pool(x: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    y, depth = _empty(x, window.positions, x.shape[3]), x.shape[3]
    winners, taps = np.empty(y.shape, np.int32), _taps(window, depth, 1)
    kernel = compiled(write_max_pool, x.dtype.name, _POOLING)
    _in_pieces(lambda *parts: kernel(*parts, taps, depth), window, x.size * _ELEMENT, x, y, winners)
    return y, winners


@_vectorised(windows.unpool)
def unpool(g: np.ndarray, winners: np.ndarray, window: Window) -> np.ndarray:
    dx, depth = _empty(g, window.image, g.shape[3]), g.shape[3]
    kernel, taps = compiled(write_unpool, g.dtype.name, _POOLING), _taps(window, depth, 1)

    def work(corners: np.ndarray, dx: np.ndarray, *parts: np.ndarray) -> None:
        dx.fill(0)
        kernel(corners, dx, *parts, taps, depth)

    _in_pieces(work, window, dx.size * _ELEMENT, dx, g, winners)
    return dx
