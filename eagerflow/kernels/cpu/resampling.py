"""Resizes and blurs, one row of the result at a time. See `kernels.resampling`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from eagerflow.kernels import SMALL, ceil_divide, is_planned, resampling
from eagerflow.kernels.cpu import copies, pool
from eagerflow.kernels.cpu.compiler import Chunk, Doubles, Indices, vector_kernel
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import Expr, multiply_add
from eagerflow.kernels.resampling import Taps

# Each call writes a loop over the terms of a sum: where their elements are, and their weights.
_Terms: TypeAlias = Callable[[], Iterator[tuple[Pointer, Expr]]]
_MOST_SCALAR_CHANNELS = 4
_VECTORS_AT_ONCE = 4  # they share the work of reading a tap


def _write_scalar_sums(code: Code, terms: _Terms, out: Pointer, width: int) -> None:
    totals = [code.local(0.0) for _ in range(width)]
    for source, weight in terms():
        for c, total in enumerate(totals):
            total.value = multiply_add(source[c].astype(code.real), weight, total.value)
    for c, total in enumerate(totals):
        out[c] = total.value


def _write_vector_sums(code: Code, terms: _Terms, out: Pointer, width: Expr) -> None:
    def write(places: list[Expr], count: Expr | None) -> None:
        totals = [code.local(code.vector(0.0)) for _ in places]
        for source, weight in terms():
            for c, total in zip(places, totals, strict=True):
                values = source.load(c, count).astype(code.real)
                total.value = multiply_add(values, weight, total.value)
        for c, total in zip(places, totals, strict=True):
            out.store(c, total.value, count)

    step = _VECTORS_AT_ONCE * code.lanes
    whole = width // step * step
    for start in code.range(0, whole, step):
        write([start + offset for offset in range(0, step, code.lanes)], None)
    for c, count in code.vectors(whole, width):
        write([c], count)


@vector_kernel
def _resample(
    code: Code,
    chunk: Chunk,
    x: Pointer,
    row_bounds: Indices,
    row_sources: Indices,
    row_weights: Doubles,
    column_bounds: Indices,
    column_sources: Indices,
    column_weights: Doubles,
    scratch: Pointer,
    out: Pointer,
    *,
    scalar_channels: int,
    skips_columns: bool,
) -> None:
    """From `[batch, height, width * channels]` to `[batch, new height, new width, channels]`.

    The rows that a new row needs are blended into the chunk's row of `scratch`, and then the
    columns of that. If most columns are skipped, each pixel reads its own taps instead.
    """
    channels, blended = out.shape[3], scratch.row(chunk.number)

    def write_row(image: Pointer, i: Expr, row: Pointer) -> None:
        def rows() -> Iterator[tuple[Pointer, Expr]]:
            for k in code.range(row_bounds[i], row_bounds[i + 1]):
                yield image.row(row_sources[k]), row_weights[k].astype(code.real)

        def pixels(j: Expr) -> Iterator[tuple[Pointer, Expr]]:
            for source, factor in rows() if skips_columns else [(blended, 1.0)]:
                for k in code.range(column_bounds[j], column_bounds[j + 1]):
                    weight = column_weights[k].astype(code.real) * factor
                    yield source + column_sources[k] * (scalar_channels or channels), weight

        def write_pixel(j: Expr) -> None:
            if scalar_channels:
                _write_scalar_sums(code, lambda: pixels(j), row.row(j), scalar_channels)
            else:
                _write_vector_sums(code, lambda: pixels(j), row.row(j), channels)

        if not skips_columns:
            _write_vector_sums(code, rows, blended, x.shape[2])
        for j in code.range(0, out.shape[2]):
            write_pixel(j)

    for b, i in code.grid(chunk.start, chunk.stop, out.shape[1]):
        row, has_taps = out.row(b).row(i), row_bounds[i] < row_bounds[i + 1]
        with code.when(has_taps):
            write_row(x.row(b), i, row)
        with code.when(~has_taps):
            for c, count in code.vectors(0, out.shape[2] * channels):
                row.store(c, 0.0, count)


def resample(x: np.ndarray, rows: Taps, columns: Taps) -> np.ndarray:
    """See `kernels.resampling.resample`."""
    *batch, height, width, channels = x.shape
    new_shape = rows.new_length, columns.new_length, channels
    count = x.size // max(height * width * channels, 1)
    products = count * channels * len(rows.weights) * max(width, len(columns.weights))
    if not products or (products < SMALL and not is_planned(x)):
        return resampling.resample(x, rows, columns)
    images = copies.with_adjacent_rows(copies.reshape(x, (count, height, width * channels)))
    out = np.empty((count, *new_shape), resampling.result_dtype(x.dtype), like=x)
    skips_columns = 4 * len(columns.weights) <= width
    length = count * rows.new_length
    step = pool.chunk_length(length, max(out.size, products // 4))
    room = ceil_divide(length, step), 1 if skips_columns else width * channels
    _resample(
        pool.task(length, step),
        images,
        *(rows.bounds, rows.sources, rows.weights),
        *(columns.bounds, columns.sources, columns.weights),
        np.empty(room, out.dtype, like=x),
        out,
        scalar_channels=channels if channels <= _MOST_SCALAR_CHANNELS else 0,
        skips_columns=skips_columns,
    )
    return out.reshape(*batch, *new_shape)
