"""A pipeline is a tree of stages, and a pass through it is a tree of cursors.

Stages hand each other items, many at a time, in a NumPy array. As long as the elements are rows of
arrays, an item is just their row numbers, one for each source, and no data moves until `gather`.
Otherwise the array holds the elements, as objects. A stage that only selects or reorders need not
know which it has.

A chain of stages may be thousands long, so nothing here recurses. A stage does not call its inputs:
it yields a request, as in `items = yield cursor.inputs[0], count`, and `Cursor.read` answers.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from eagerflow.data.elements import map_leaves
from eagerflow.data.undo import Bookmark, Bucket, UndoLog
from eagerflow.nest import Structure

if TYPE_CHECKING:
    from eagerflow.data.interleaving import Inner

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

Items: TypeAlias = np.ndarray
Request: TypeAlias = tuple["Cursor", int]  # for that many items from that cursor
Reading: TypeAlias = Generator[Request, Items, Items]


def boxed(elements: Iterable[Structure]) -> Items:
    """The elements in a vector of objects. `np.array` would unpack tuples and tensors."""
    return np.fromiter(list(elements), object)


class Stage:
    """One step of a pipeline. By default its items and their number are those of its input."""

    name: str  # with `settings`, part of the checkpoint format
    runs_user_code = False  # then `spec` has to run that code too
    # Whether it goes wrong if Ctrl-C loses an input, as a zip does, whose pairs would then shift.
    needs_every_item = False
    captured: Sequence[Stage] = ()  # the datasets that its function names, and may read from

    def __init__(self, inputs: list[Stage], *settings: int | str) -> None:
        self.inputs = inputs
        self.settings = settings
        self.cardinality: int = inputs[0].cardinality if inputs else UNKNOWN_CARDINALITY
        # The number of rows of each source that an item points into; none if items are elements.
        self.tables: tuple[int, ...] = inputs[0].tables if inputs else ()
        self.has_static_spec: bool = not self.runs_user_code and all(
            source.has_static_spec for source in inputs
        )
        # Whether its elements are known to hold datasets, such as windows.
        self.has_datasets: bool = not self.runs_user_code and any(
            source.has_datasets for source in inputs
        )
        self._spec: Structure = None
        # The nearest stage that has a `gather` of its own, unless this is one.
        self._gatherer: Stage | None = (inputs[0]._gatherer or inputs[0]) if inputs else None

    def read(self, cursor: Cursor, count: int) -> Reading:
        """The next `count` items. If there are fewer, the pass is over."""
        raise NotImplementedError

    def produce(self, cursor: Cursor, count: int) -> Items:
        """Takes the place of `read` in a stage without inputs, which has no requests to yield."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray) -> Structure:
        """The element for one item of row numbers, or the batch for an array of them."""
        assert self._gatherer is not None
        return self._gatherer.gather(rows)

    def spec(self) -> Structure:
        """The `TensorSpec`s of an element."""
        unknown, stack = [], [self]
        while stack:
            if (stage := stack.pop())._spec is None:
                unknown.append(stage)
                stack += stage.inputs
        for stage in reversed(unknown):
            stage._spec = stage.infer_spec()
        return map_leaves(lambda spec: spec, self._spec)  # the caller may change a dict

    def infer_spec(self) -> Structure:
        """Works `spec` out, once those of the inputs are known."""
        return self.inputs[0].spec()

    def elements(self, items: Items) -> list[Structure]:
        """The elements that items stand for."""
        return [self.gather(rows) for rows in items] if self.tables else items.tolist()

    def nothing(self) -> Items:
        """An empty array of items."""
        return np.empty((0, len(self.tables)), np.int64) if self.tables else boxed(())

    def walk(self) -> Iterator[Stage]:
        """This stage, then those that feed it, depth first."""
        stack = [self]
        while stack:
            yield (stage := stack.pop())
            stack += reversed(stage.inputs)

    def __str__(self) -> str:
        """`name(settings,inputs)`, with each input in the same form."""
        pieces: list[str] = []
        stack: list[Stage | int | str] = [self]
        while stack:
            if not isinstance(top := stack.pop(), Stage):
                pieces.append(str(top))
                continue
            pieces.append(f"{top.name}(")
            stack.append(")")
            for position, argument in enumerate(reversed((*top.settings, *top.inputs))):
                stack += [",", argument] if position else [argument]
        return "".join(pieces)


class Cursor:
    """The position of one pass in a stage. `start` makes them, with no effect on the pipeline."""

    __slots__ = (
        "buckets", "ended", "generator", "held", "inners", "inputs", "log", "parts", "phase",
        "position", "seed", "stage", "turn",
    )  # fmt: skip

    def __init__(self, stage: Stage, log: UndoLog) -> None:
        self.stage, self.log = stage, log
        self.turn = log.turn  # the latest call of `next` in which it was made or bookmarked
        self.inputs: tuple[Cursor, ...] = ()
        # Each stage uses what it needs of these: docs/checkpoint-format.md has the table.
        self.ended = self.position = self.phase = self.seed = 0
        self.held = [stage.nothing()]  # in pieces, so that adding to it is cheap
        self.generator: Iterator[Structure] | None = None
        self.parts: list[Cursor] = []  # of a concatenation
        self.inners: dict[int, Inner] = {}  # of an interleave, by slot; replaced, never changed
        self.buckets: dict[int, Bucket] = {}  # of groups, by key

    @staticmethod
    def start(stage: Stage, log: UndoLog) -> Cursor:
        """A cursor at the start of a stage, with those of its inputs."""
        root = Cursor(stage, log)
        for cursor in root.walk():
            cursor.inputs = tuple([Cursor(source, log) for source in cursor.stage.inputs])
        return root

    @property
    def needs_every_item(self) -> bool:
        """See `Stage.needs_every_item`."""
        return self.stage.needs_every_item

    def read(self, count: int) -> Items:
        """The next `count` items, or all that are left."""
        # The stack of suspended reads. Each waits for the items of the one after it.
        waiting: list[tuple[Cursor, int, Reading]] = []
        cursor, log = self, self.log
        while True:
            if cursor.ended or not count:
                items = cursor.stage.nothing()
            else:
                if cursor.turn != log.turn:
                    log.bookmarks[cursor], cursor.turn = Bookmark(cursor), log.turn
                if cursor.inputs:
                    waiting.append((cursor, count, cursor.stage.read(cursor, count)))
                    items = None  # a new generator must be sent None first
                else:
                    items = cursor.stage.produce(cursor, count)
                    cursor.ended = int(len(items) < count)
            while waiting:
                reader, wanted, reading = waiting[-1]
                try:
                    cursor, count = reading.send(items)  # type: ignore[arg-type]
                    break
                except StopIteration as finished:
                    items = finished.value
                    reader.ended = int(len(items) < wanted)
                    del waiting[-1]
            else:
                assert items is not None
                return items

    def elements(self, count: int) -> list[Structure]:
        """The next `count` elements, or all that are left."""
        return self.stage.elements(self.read(count))

    def walk(self) -> Iterator[Cursor]:
        """The cursors, in the order of `Stage.walk`."""
        stack = [self]
        while stack:
            yield (cursor := stack.pop())
            stack += reversed(cursor.inputs)
