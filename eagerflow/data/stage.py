"""A pipeline is a tree of stages, and a pass through it is a tree of cursors.

Stages hand each other items, many at a time, in a NumPy array. As long as the elements are rows of
arrays, an item is just their row numbers, one for each source, and no data moves until `gather`.
Otherwise the array holds the elements, as objects. A stage that only selects or reorders need not
know which it has.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from eagerflow.nest import Structure

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

Items: TypeAlias = np.ndarray


def boxed(elements: Iterable[Structure]) -> Items:
    """Elements as items. `np.array` would look inside them."""
    return np.fromiter(list(elements), object)


class Stage:
    """One step of a pipeline. By default its items and their number are those of its input."""

    name: str  # with `settings`, part of the checkpoint format
    runs_user_code = False  # then `spec` has to run that code too

    def __init__(self, inputs: list[Stage], *settings: int | str) -> None:
        self.inputs = inputs
        self.settings = settings
        self.cardinality: int = inputs[0].cardinality if inputs else UNKNOWN_CARDINALITY
        # The number of rows of each source that an item points into; none if items are elements.
        self.tables: tuple[int, ...] = inputs[0].tables if inputs else ()

    def read(self, cursor: Cursor, count: int) -> Items:
        """The next `count` items. If there are fewer, the pass is over."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray) -> Structure:
        """The element for one item of row numbers, or the batch for an array of them."""
        return self.inputs[0].gather(rows)

    def spec(self) -> Structure:
        """The `TensorSpec`s of an element."""
        return self.inputs[0].spec()

    def elements(self, items: Items) -> list[Structure]:
        """The elements that items stand for."""
        return [self.gather(rows) for rows in items] if self.tables else items.tolist()

    def nothing(self) -> Items:
        """An empty array of items."""
        return np.empty((0, len(self.tables)), np.int64) if self.tables else boxed(())

    def walk(self) -> Iterator[Stage]:
        """This stage, then those that feed it, depth first."""
        yield self
        for source in self.inputs:
            yield from source.walk()

    def has_static_spec(self) -> bool:
        """Whether `spec` is known without running anything."""
        return not any(stage.runs_user_code for stage in self.walk())

    def __str__(self) -> str:
        return f"{self.name}({','.join(map(str, [*self.settings, *self.inputs]))})"


class Cursor:
    """The position of one pass in a stage. Making one has no effect on the pipeline."""

    __slots__ = ("ended", "generator", "held", "inputs", "phase", "position", "seed", "stage")

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.inputs = [Cursor(source) for source in stage.inputs]
        # Each stage uses what it needs of these: docs/data.md has the table.
        self.ended = self.position = self.phase = self.seed = 0
        self.held = [stage.nothing()]  # in pieces, so that adding to it is cheap
        self.generator: Iterator[Structure] | None = None

    def read(self, count: int) -> Items:
        """The next `count` items, or all that are left."""
        if self.ended or not count:
            return self.stage.nothing()
        items = self.stage.read(self, count)
        self.ended = int(len(items) < count)
        return items

    def elements(self, count: int) -> list[Structure]:
        """The next `count` elements, or all that are left."""
        return self.stage.elements(self.read(count))

    def walk(self) -> Iterator[Cursor]:
        """The cursors, in the order of `Stage.walk`."""
        yield self
        for source in self.inputs:
            yield from source.walk()
