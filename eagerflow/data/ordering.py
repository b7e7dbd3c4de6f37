"""The stages that select, repeat and reorder items without looking at them."""

from __future__ import annotations

import functools
from collections.abc import Generator

import numpy as np

from eagerflow.data.stage import INFINITE_CARDINALITY, Cursor, Items, Reading, Request, Stage

# The phases of a cursor in `Shuffle` and `Cache`.
FRESH, FILLING, EMPTYING = range(3)


def discard(source: Cursor, count: int) -> Generator[Request, Items, None]:
    """Reads past `count` items, without holding many at once."""
    most = 65536 if source.stage.tables else 1
    while count > 0 and not source.ended:
        count -= len((yield source, min(count, most)))


class Take(Stage):
    name = "take"

    def __init__(self, source: Stage, limit: int) -> None:
        super().__init__([source], limit)
        self.limit, known = limit, source.cardinality
        self.cardinality = limit if known == INFINITE_CARDINALITY else min(known, limit)

    def read(self, cursor: Cursor, count: int) -> Reading:
        items = yield cursor.inputs[0], max(0, min(count, self.limit - cursor.position))
        cursor.position += len(items)
        return items


class Skip(Stage):
    name = "skip"

    def __init__(self, source: Stage, skipped: int) -> None:
        super().__init__([source], skipped)
        self.skipped = skipped
        if self.cardinality > 0:
            self.cardinality = 0 if skipped < 0 else max(0, self.cardinality - skipped)

    def read(self, cursor: Cursor, count: int) -> Reading:
        if self.skipped < 0:
            return self.nothing()
        yield from discard(cursor.inputs[0], self.skipped - cursor.position)
        cursor.position = self.skipped
        return (yield cursor.inputs[0], count)


class Shard(Stage):
    name = "shard"

    def __init__(self, source: Stage, shards: int, index: int) -> None:
        super().__init__([source], shards, index)
        self.shards, self.index = shards, index
        if self.cardinality > 0:
            self.cardinality = len(range(index, self.cardinality, shards))

    def read(self, cursor: Cursor, count: int) -> Reading:
        first = (self.index - cursor.position) % self.shards
        items = yield cursor.inputs[0], min(first + (count - 1) * self.shards + 1, 2**63 - 1)
        cursor.position += len(items)
        return items[first :: self.shards]


class Repeat(Stage):
    name = "repeat"

    def __init__(self, source: Stage, times: int) -> None:
        super().__init__([source], times)
        self.times, known = times, source.cardinality
        if times == 0 or known == 0:
            self.cardinality = 0
        elif times < 0:
            self.cardinality = INFINITE_CARDINALITY
        elif known > 0:
            self.cardinality = known * times

    def read(self, cursor: Cursor, count: int) -> Reading:
        pieces = [self.nothing()]
        while count and (self.times < 0 or cursor.phase < self.times):
            pieces.append((yield cursor.inputs[0], count))
            count -= len(pieces[-1])
            cursor.position += len(pieces[-1])
            if count:
                if self.times < 0 and not cursor.position:
                    break  # an empty input would keep us here for ever
                cursor.inputs, cursor.position = (Cursor.start(self.inputs[0], cursor.log),), 0
                cursor.phase += 1  # counts the passes
        return np.concatenate(pieces)


def _random(seed: int, start: int, count: int) -> np.ndarray:
    """Outputs of SplitMix64, less their last bit, from any place in its sequence.

    So an order depends neither on how many items are read at a time, nor on NumPy's version.
    Checkpoints rely on these very numbers.
    """
    x = np.arange(start + 1, start + count + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15 + seed
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return ((x ^ (x >> 31)) >> 1).astype(np.int64)


def nth_random(seed: int, index: int) -> int:
    """The number at `index` in the random sequence of `seed`."""
    return int(_random(seed, index, 1)[0])


def _exchange(buffer: Items, slots: np.ndarray, incoming: Items) -> Items:
    """Puts each incoming item into its slot, in turn, and returns the items that they displace."""
    order = slots.argsort(kind="stable")
    ordered = slots[order]
    again = ordered[1:] == ordered[:-1]
    displaced = buffer[slots]
    # Where a slot is drawn again, it holds the item that came in at the draw before.
    displaced[order[1:][again]] = incoming[order[:-1][again]]
    is_last = np.ones(len(slots), bool)
    is_last[:-1] = ~again
    buffer[ordered[is_last]] = incoming[order[is_last]]
    return displaced


class Shuffle(Stage):
    """Yields a random item of a buffer, and fills the gap from the input."""

    name = "shuffle"

    def __init__(self, source: Stage, size: int, key: int, reshuffles: bool) -> None:
        super().__init__([source], size, int(reshuffles))
        self.size, self.key, self.reshuffles = size, key, reshuffles
        self.passes = 0

    def read(self, cursor: Cursor, count: int) -> Reading:
        source, items = cursor.inputs[0], self.nothing()
        if cursor.phase == FRESH:
            cursor.held = [(yield source, self.size).copy()]  # a cache may own what we are given
            cursor.log.repairs.append(functools.partial(setattr, self, "passes", self.passes))
            cursor.seed = nth_random(self.key, self.passes if self.reshuffles else 0)
            cursor.phase, self.passes = FILLING, self.passes + 1
        buffer = cursor.held[0]
        if cursor.phase == FILLING:
            incoming = yield source, count
            slots = _random(cursor.seed, cursor.position, len(incoming)) % self.size
            cursor.log.before_overwriting(cursor, slots)
            buffer = cursor.held[0]
            items = _exchange(buffer, slots, incoming)
            cursor.position += len(items)
            if len(items) == count:
                return items
            keys = _random(cursor.seed, cursor.position, len(buffer))
            buffer = buffer[keys.argsort(kind="stable")]
            cursor.phase = EMPTYING
        count -= len(items)
        cursor.held = [buffer[count:]]
        return np.concatenate([items, buffer[:count]])


class Cache(Stage):
    """Replays the first pass that reached the end."""

    name = "cache"
    needs_every_item = True

    def __init__(self, source: Stage) -> None:
        super().__init__([source])
        self.items: Items | None = None

    def read(self, cursor: Cursor, count: int) -> Reading:
        if cursor.phase == FRESH:
            cursor.phase = FILLING if self.items is None else EMPTYING
        if cursor.phase == EMPTYING and self.items is not None:
            items = self.items[cursor.position : cursor.position + count]
        else:
            items = yield cursor.inputs[0], count
            cursor.held.append(items)
        cursor.position += len(items)
        # A reader that knows the length, such as `take`, never asks for what comes after the end.
        is_at_end = len(items) < count or cursor.position == self.cardinality
        if cursor.phase == FILLING and is_at_end:
            if self.items is None:
                self.items = np.concatenate(cursor.held)
            cursor.held, cursor.phase, cursor.position = [self.nothing()], EMPTYING, len(self.items)
        return items
