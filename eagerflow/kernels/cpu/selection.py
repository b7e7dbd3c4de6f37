"""The order of the elements of rows. See `kernels.ordering` for what each function is."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import ordering
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Int, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous
from eagerflow.kernels.cpu.reductions import is_large
from eagerflow.kernels.cpu.vector_code import Code, Pointer, lanes_for
from eagerflow.kernels.expr import FLOAT32, Expr, minimum, where

_MOST_INSERTED = 32  # more places are quicker to sort than to keep in order one by one


def _rank(x: Expr, descending: Expr) -> Expr:
    """An integer that is lower the earlier `x` comes. NaN is the greatest, and -0 equals 0."""
    bits = (x + 0.0).view(f"i{x.dtype.itemsize}")
    most = np.iinfo(bits.dtype).max
    rising = where(x == x, where(bits < 0, bits ^ most, bits), most)
    return where(descending != 0, ~rising, rising)


@vector_kernel
def _insert(code: Code, chunk: Chunk, descending: Int, x: Pointer, places: Pointer) -> None:
    """Keeps the first few of each row in order. Most vectors have nothing that belongs there."""
    length, wanted = x.shape[1], places.shape[1]
    integers = np.dtype(f"i{code.real.itemsize}")
    ranks = Pointer(code, code.scratch(_MOST_INSERTED).address, integers)

    def write_insertion(line: Pointer, found: Pointer, index: Expr) -> None:
        rank, at = _rank(line[index], descending), code.local(minimum(index, wanted - 1))
        with code.when((index < wanted) | (rank < ranks[wanted - 1])):
            with code.repeat_while(lambda: (at.value > 0) & (rank < ranks[abs(at.value - 1)])):
                ranks[at.value], found[at.value] = ranks[at.value - 1], found[at.value - 1]
                at.value -= 1
            ranks[at.value], found[at.value] = rank, index

    for slot in range(_MOST_INSERTED):
        ranks[slot] = 0
    for row in code.range(chunk.start, chunk.stop):
        line, found = x.row(row), places.row(row)
        for first in code.range(0, length, code.lanes):
            is_needed = code.local((first < wanted) | (first + code.lanes > length))
            with code.when(~is_needed.value):
                is_needed.value = code.any(_rank(line.load(first), descending) < ranks[wanted - 1])
            with code.when(is_needed.value):
                for index in code.range(first, minimum(first + code.lanes, length)):
                    write_insertion(line, found, index)


@vector_kernel
def _sort_keys(
    code: Code, chunk: Chunk, descending: Int, x: Pointer, keys: Pointer, *, most_lanes: int
) -> None:
    """The rank of a float32 and then its place, in one int64. No two are equal."""
    code.lanes = min(code.lanes, most_lanes)
    for row in code.range(chunk.start, chunk.stop):
        for c, count in code.vectors(0, x.shape[1]):
            rank = _rank(x.row(row).load(c, count), descending).astype(np.int64)
            keys.row(row).store(c, (rank << 32) | (c + code.lane_numbers()), count)


def first_places(x: np.ndarray, count: int, descending: bool) -> np.ndarray:
    if not is_large(x) or not count or (count > _MOST_INSERTED and x.dtype != FLOAT32):
        return ordering.first_places(x, count, descending)
    rows = contiguous(x).reshape(-1, x.shape[-1])
    task, length = pool.split(len(rows), 4 * x.size), x.shape[-1]
    if count <= _MOST_INSERTED and (x.dtype != FLOAT32 or length <= 8 or length >= 32 * count):
        places = np.empty((len(rows), count), np.int32)
        _insert(task, int(descending), rows, places)
    else:
        keys = np.empty(rows.shape, np.int64)
        _sort_keys(task, int(descending), rows, keys, most_lanes=lanes_for(length))
        if length > 256 and count < length // 2:
            keys.partition(count - 1)
            keys = keys[:, :count]
        keys.sort()  # NumPy's sort of plain integers uses vectors, where its stable sort does not
        places = keys[:, :count].astype(np.int32)
    return places.reshape(*x.shape[:-1], count)
