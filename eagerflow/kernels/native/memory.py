"""Where a plan's arrays are, and how its temporary ones share one arena."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Shape, ceil_divide

# A slot holds an address, which each run sets. The slots from `FIRST_ARRAY` on are for its arrays.
NOWHERE, ARENA, FIRST_ARRAY = range(3)
_CACHE_LINE = 64


@dataclass(eq=False, slots=True)
class Block:
    """Memory at `offset` from the address in a slot, in use from one command to another."""

    size: int
    first_use: int
    last_use: int
    slot: int = ARENA
    offset: int = 0
    parent: Block | None = None  # of a view whose start is known only when the plan runs
    constant: np.ndarray | None = None

    @property
    def root(self) -> Block:
        """The block whose memory this is."""
        return self if self.parent is None else self.parent.root


class Place(NamedTuple):
    """An array in a block. `offset` and `strides` count bytes."""

    block: Block
    offset: int
    dtype: np.dtype
    shape: Shape
    strides: tuple[int, ...]

    def fills(self, block: Block) -> bool:
        """Whether it is all of that block, in C order."""
        step = self.dtype.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return self.block is block and step == block.size


def lay_out(blocks: Iterable[Block], start: int) -> int:
    """Gives each block, in the order of first use, the first gap that fits. Returns the end."""
    end = ceil_divide(start, _CACHE_LINE) * _CACHE_LINE
    gaps: list[tuple[int, int]] = []  # the start and the stop of each, in order
    in_use: list[tuple[int, int, int]] = []  # a heap, by last use
    for block in blocks:
        while in_use and in_use[0][0] < block.first_use:
            _give_back(gaps, *heapq.heappop(in_use)[1:])
        # An odd number of lines keeps arrays from being a power of two apart, which caches dislike.
        size = (ceil_divide(block.size, _CACHE_LINE) | 1) * _CACHE_LINE
        fitting = (i for i, (low, high) in enumerate(gaps) if high - low >= size or high == end)
        index = next(fitting, len(gaps))
        block.offset, stop = gaps.pop(index) if index < len(gaps) else (end, end)
        if block.offset + size < stop:
            gaps.insert(index, (block.offset + size, stop))
        end = max(end, block.offset + size)
        heapq.heappush(in_use, (block.last_use, block.offset, block.offset + size))
    return end


def _give_back(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    index = bisect.bisect(gaps, (start, stop))
    if index < len(gaps) and gaps[index][0] == stop:
        stop = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, stop))


class Arenas:
    """Memory that several plans use in turn. Runs that overlap each get their own."""

    def __init__(self) -> None:
        self.spare: list[np.ndarray] = []

    def take(self, size: int) -> np.ndarray:
        """At least that many bytes, from the start of a cache line. They go back to `spare`."""
        try:
            if len(arena := self.spare.pop()) >= size:
                return arena
        except IndexError:
            pass
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE :]
