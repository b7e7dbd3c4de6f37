"""Takes back a `next` that Ctrl-C cut short, so that the pass loses nothing and stays in step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol, Self

import numpy as np

from eagerflow.nest import Structure


class Position(Protocol):
    """The part of a `Cursor` that reading changes."""

    ended: int
    position: int
    phase: int
    seed: int
    generator: Iterator[Structure] | None
    held: list[np.ndarray]
    inputs: tuple[Self, ...]

    @property
    def needs_every_item(self) -> bool: ...


class Bookmark:
    """Where a cursor was before the present `next`."""

    __slots__ = ("cursor", "fields", "held", "inputs", "overwritten", "pieces", "room")

    def __init__(self, cursor: Position) -> None:
        self.cursor, self.inputs = cursor, cursor.inputs
        self.fields = cursor.ended, cursor.position, cursor.phase, cursor.seed, cursor.generator
        self.held, self.pieces = cursor.held, len(cursor.held)
        self.overwritten: list[tuple[np.ndarray, np.ndarray]] = []  # slots, and what they held
        self.room = len(cursor.held[0])  # to note more items than that would cost more than a copy

    def go_back(self) -> None:
        cursor = self.cursor
        cursor.ended, cursor.position, cursor.phase, cursor.seed, cursor.generator = self.fields
        cursor.inputs, cursor.held = self.inputs, self.held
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

    def undo(self) -> None:
        """Puts everything back, except for a running generator, which cannot be rewound."""
        bookmarks = self.bookmarks
        for repair in reversed(self.repairs):
            repair()
        for bookmark in bookmarks.values():
            bookmark.go_back()
        if any(cursor.generator is not None for cursor in bookmarks):
            self.is_broken = any(cursor.needs_every_item for cursor in bookmarks)
