"""Products with a sparse matrix. See `kernels.sparse` for what each function is.

One thread adds up each row, in the order of its entries, so the threads make no difference.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from eagerflow.interrupts import imported
from eagerflow.kernels import SMALL, Shape, sparse
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Faults, Indices, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import FLOAT64, FLOATS, Expr, minimum, multiply_add
from eagerflow.kernels.precision import BLOCK

_AHEAD = 8  # how many entries ahead to prefetch the dense rows, which are scattered over memory
_LINE = 64  # bytes that the cache fetches at once
_MOST_VECTORS = 4  # of sums that stay in registers
_ENTRY = 4  # finding an entry takes about as long as this many elements of its row


def _span_for(width: int) -> int:
    """How many columns are computed at once. There is a kernel for each such number."""
    if width <= 16:
        return 1 if width == 1 else 4 if width <= 4 else 8 if width <= 8 else 16
    return 16 if width < 32 else 32 if width < 64 else 64


def _lines(row: Pointer, length: int) -> Iterator[int]:
    """An index into each line of the cache that so many elements may touch."""
    yield from range(0, length, _LINE // row.dtype.itemsize)
    yield length - 1


@vector_kernel
def _product(code: Code, chunk: Chunk, *arrays: Pointer, span: int) -> None:
    values, dense, bounds, columns, places, out = arrays
    code.lanes = min(code.lanes, span)
    width, tile = out.shape[1], min(span, _MOST_VECTORS * code.lanes)
    last = columns.shape[0] - 1

    def write_sums(row: Expr, first_column: Expr, offsets: range, count: Count) -> None:
        """Long rows stay accurate, because the sums of their blocks add up in float64."""
        source, stop = dense + first_column, bounds[row + 1].astype(np.int64)
        totals = [code.local(code.vector(code.constant(0, FLOAT64))) for _ in offsets]
        for first in code.range(bounds[row], stop, BLOCK):
            sums = [code.local(code.vector(0.0)) for _ in offsets]
            for k in code.range(first, minimum(first + BLOCK, stop)):
                if span >= 16:
                    later = source.row(columns[minimum(k + _AHEAD, last)])
                    for index in _lines(later, offsets.stop):
                        later.prefetch(index)
                value, terms = values[places[k]], source.row(columns[k])
                for offset, each in zip(offsets, sums, strict=True):
                    each.value = multiply_add(value, terms.load(offset, count), each.value)
            for total, each in zip(totals, sums, strict=True):
                total.value += each.value
        for offset, total in zip(offsets, totals, strict=True):
            out.row(row).store(first_column + offset, total.value, count)

    in_tiles = width // tile * tile if tile > code.lanes else code.as_expr(0)
    for row in code.range(chunk.start, chunk.stop):
        if span == 1:  # no loop over columns, which would double the cost of a short row
            write_sums(row, code.as_expr(0), range(1), None)
        else:
            if tile > code.lanes:
                for column in code.range(0, in_tiles, tile):
                    write_sums(row, column, range(0, tile, code.lanes), None)
            for column, count in code.vectors(in_tiles, width):
                write_sums(row, column, range(0, code.lanes, code.lanes), count)


@vector_kernel
def _sampled_product(
    code: Code, chunk: Chunk, indices: Indices, *arrays: Pointer, span: int
) -> Faults:
    left, right, out = arrays
    code.lanes, faults = min(code.lanes, span), code.local(0)
    width = 1 if span == 1 else left.shape[1]
    for k in code.range(chunk.start, chunk.stop):
        if span >= 16:
            later = indices.row(minimum(k + _AHEAD, chunk.stop - 1))
            for row in left.row(later[0]), right.row(later[1]):
                for index in _lines(row, span):
                    row.prefetch(index)
        i, j = indices.row(k)[0], indices.row(k)[1]
        is_inside = (i >= 0) & (i < left.shape[0]) & (j >= 0) & (j < right.shape[0])
        faults.value += ~is_inside
        with code.when(is_inside):
            total = code.local(code.vector(0.0))
            for c, count in code.vectors(0, width):
                factors = left.row(i).load(c, count), right.row(j).load(c, count)
                total.value = multiply_add(*factors, total.value)
            out[k] = code.across(lambda a, b: a + b, total.value)
    return faults.value


def product(
    values: np.ndarray,
    dense: np.ndarray,
    indices: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    shape: Shape,
    axis: int,
) -> np.ndarray:
    """See `kernels.sparse.product`. `bounds`, `columns` and `places` are a `RowOrder`."""
    height, width = shape[axis], dense.shape[1]
    if len(values) * width < SMALL and type(values) is np.ndarray:
        return sparse.product(values, dense, indices, shape, axis)
    if values.dtype not in FLOATS:
        parts = values[places], columns, bounds
        return imported("scipy.sparse").csr_array(parts, (height, len(dense))) @ dense
    out = np.empty((height, width), dense.dtype, like=dense)
    task = pool.split(height, (len(values) + height) * (width + _ENTRY))
    operands = map(contiguous, (values, dense, bounds, columns, places))
    _product(task, *operands, out, span=_span_for(width))
    return out


def sampled_product(left: np.ndarray, right: np.ndarray, indices: np.ndarray) -> np.ndarray:
    count, width = len(indices), left.shape[1]
    is_small = count * width < SMALL and type(left) is np.ndarray
    if is_small or left.dtype not in FLOATS:
        return sparse.sampled_product(left, right, indices)
    out = np.empty(count, left.dtype, like=left)
    task, operands = pool.split(count, count * (width + _ENTRY)), (indices, left, right)
    if _sampled_product(task, *map(contiguous, operands), out, span=_span_for(width)):
        sparse.check_matrix_indices(indices, (len(left), len(right)))
    return out
