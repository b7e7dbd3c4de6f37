"""Takes back a `next` that Ctrl-C cut short, so that the pass loses nothing and stays in step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from eagerflow.nest import Structure

if TYPE_CHECKING:
    from eagerflow.data.interleaving import Inner


class Bucket(NamedTuple):
    """The elements so far of a group that is complete at `size`."""

    size: int
    elements: list[Structure]


class Position(Protocol):
    """The part of a `Cursor` that reading changes."""

    ended: int
    position: int
    phase: int
    seed: int
    generator: Iterator[Structure] | None
    held: list[np.ndarray]
    inputs: tuple[Self, ...]
    inners: dict[int, Inner]
    buckets: dict[int, Bucket]

    @property
    def needs_every_item(self) -> bool: ...


class Bookmark:
    """Where a cursor was before the present `next`."""

    __slots__ = (
        "buckets", "changed_buckets", "cursor", "fields", "held", "inners", "inputs",
        "overwritten", "pieces", "room",
    )  # fmt: skip

    def __init__(self, cursor: Position) -> None:
        self.cursor, self.inputs = cursor, cursor.inputs
        self.fields = cursor.ended, cursor.position, cursor.phase, cursor.seed, cursor.generator
        self.inners, self.buckets = cursor.inners, cursor.buckets
        self.changed_buckets: dict[int, tuple[Bucket | None, int]] = {}  # each with its length
        self.held, self.pieces = cursor.held, len(cursor.held)
        self.overwritten: list[tuple[np.ndarray, np.ndarray]] = []  # slots, and what they held
        # How many more items `overwritten` may take, before a copy of the buffer is cheaper.
        self.room = len(cursor.held[0])

    def go_back(self) -> None:
        cursor = self.cursor
        cursor.ended, cursor.position, cursor.phase, cursor.seed, cursor.generator = self.fields
        cursor.inputs, cursor.held = self.inputs, self.held
        cursor.inners, cursor.buckets = self.inners, self.buckets
        for key, (bucket, length) in self.changed_buckets.items():
            self.buckets.pop(key, None)
            if bucket is not None:
                del bucket.elements[length:]
                self.buckets[key] = bucket
        del self.held[self.pieces :]
        for slots, items in reversed(self.overwritten):
            self.held[0][slots] = items


class UndoLog:
    """What the present `next` has changed. All cursors of a pass share one."""

    def __init__(self) -> None:
        self.turn = 0  # counts the calls of `next`
        self.bookmarks: dict[Position, Bookmark] = {}
        self.repairs: list[Callable[[], None]] = []  # for changes to the stages themselves
        self.is_broken = False  # whether items were lost that the pass cannot do without

    def before_overwriting(self, cursor: Position, slots: np.ndarray) -> None:
        """Call it before a write to these slots of `cursor.held[0]`, which it may replace."""
        bookmark = self.bookmarks.get(cursor)
        if bookmark is None or bookmark.held is not cursor.held:
            return  # the buffer was made in this turn
        bookmark.room -= len(slots)
        if bookmark.room < 0:
            cursor.held = [cursor.held[0].copy()]
        else:
            bookmark.overwritten.append((slots, cursor.held[0][slots]))

    def before_changing_bucket(self, cursor: Position, key: int) -> None:
        """Call it before this bucket of the cursor is made, added to or removed."""
        bookmark = self.bookmarks.get(cursor)
        if bookmark is not None and key not in bookmark.changed_buckets:
            bucket = cursor.buckets.get(key)
            bookmark.changed_buckets[key] = bucket, 0 if bucket is None else len(bucket.elements)

    def undo(self) -> None:
        """Puts everything back, except for a running generator, which cannot be rewound."""
        bookmarks = self.bookmarks
        for repair in reversed(self.repairs):
            repair()
        for bookmark in bookmarks.values():
            bookmark.go_back()
        if any(cursor.generator is not None for cursor in bookmarks):
            self.is_broken = any(cursor.needs_every_item for cursor in bookmarks)
