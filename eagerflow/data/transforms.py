"""The stages that look at elements, or make new ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from eagerflow import dtypes, errors, nest
from eagerflow.array.joining import stack, unstack
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_tensor
from eagerflow.core.interpreters import unrecorded
from eagerflow.core.shapes import TensorShape, TensorSpec
from eagerflow.core.tensor import Tensor
from eagerflow.data.elements import (
    DatasetBase,
    as_element,
    call,
    leaves,
    map_leaves,
    next_state,
)
from eagerflow.data.specs import (
    NoElementsError,
    common_spec,
    first_inputs,
    spec_of,
    trial,
    unknown_sizes,
)
from eagerflow.data.stage import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Cursor,
    Items,
    Reading,
    Stage,
    boxed,
)
from eagerflow.nest import Structure


class Map(Stage):
    name = "map"
    runs_user_code = True

    def __init__(self, source: Stage, function: Callable[..., Structure]) -> None:
        super().__init__([source])
        self.function, self.tables = function, ()

    def read(self, cursor: Cursor, count: int) -> Reading:
        results: list[Structure] = []
        # One at a time: the inputs, such as whole images, may be far larger than the results.
        while len(results) < count and len(item := (yield cursor.inputs[0], 1)):
            results.append(self._apply(self.inputs[0].elements(item)[0]))
        return boxed(results)

    def _apply(self, element: Structure) -> Structure:
        result = call(self.function, element)
        if result is None:
            raise errors.InvalidArgumentError("The function given to map returned None.")
        return as_element(tuple(result) if isinstance(result, list) else result)

    def infer_spec(self) -> Structure:
        before, after = unrecorded(self._try_first)
        # A size that came from an unknown one, as a batch's does, is taken to be unknown too.
        unknown = unknown_sizes(self.inputs[0].spec(), before)

        def loose_spec_of(x: Tensor | DatasetBase) -> Structure:
            if isinstance(x, DatasetBase):
                return spec_of(x)
            sizes = [None if (axis, n) in unknown else n for axis, n in enumerate(x.shape)]
            return TensorSpec(sizes, x.dtype)

        return map_leaves(loose_spec_of, after)

    def _try_first(self) -> tuple[Structure, Structure]:
        """The first input and its result."""
        with trial(self):
            for element in first_inputs(self, 1):
                return element, self._apply(element)
        raise NoElementsError(
            f"The element_spec of a {self.name} is unknown when it has no elements."
        )


class Scan(Map):
    name = "scan"
    needs_every_item = True

    def __init__(self, source: Stage, state: Structure, function: Callable[..., Structure]) -> None:
        super().__init__(source, function)
        self.first_state = state

    def read(self, cursor: Cursor, count: int) -> Reading:
        results: list[Structure] = []
        while len(results) < count and len(item := (yield cursor.inputs[0], 1)):
            state = cursor.held[0][0] if cursor.position else self.first_state
            state, result = self._step(state, self.inputs[0].elements(item)[0])
            cursor.held, cursor.position = [boxed([state])], cursor.position + 1
            results.append(result)
        return boxed(results)

    def _step(self, state: Structure, element: Structure) -> tuple[Structure, Structure]:
        pair = call(self.function, (state, element))
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"scan_func must return a state and an element, not {pair!r:.80}.")
        result = tuple(pair[1]) if isinstance(pair[1], list) else pair[1]
        return as_element((next_state(state, pair[0]), result))

    def _apply(self, element: Structure) -> Structure:
        return self._step(self.first_state, element)[1]


class Filter(Stage):
    name = "filter"
    ends_at_false = False

    def __init__(self, source: Stage, predicate: Callable[..., Structure]) -> None:
        super().__init__([source])
        self.predicate, self.cardinality = predicate, UNKNOWN_CARDINALITY

    def read(self, cursor: Cursor, count: int) -> Reading:
        pieces = [self.nothing()]
        while len(pieces) <= count and len(item := (yield cursor.inputs[0], 1)):
            verdict = as_tensor(call(self.predicate, self.elements(item)[0]))
            if verdict.dtype is not dtypes.bool or verdict.ndim:
                raise ValueError(f"A predicate must return one bool, not {verdict._describe()}.")
            if verdict:
                pieces.append(item)
            elif self.ends_at_false:
                break
        return np.concatenate(pieces)


class TakeWhile(Filter):
    name = "take_while"
    ends_at_false = True


def require_tensors(source: Stage, method: str) -> None:
    """Raises if the elements are known to hold datasets."""
    if source.has_datasets:
        raise TypeError(
            f"{method} needs tensors, but these elements hold datasets. Turn windows into tensors "
            "with flat_map(lambda window: window.batch(size))."
        )


class Batch(Stage):
    name = "batch"

    def __init__(self, source: Stage, size: int, drops: bool) -> None:
        require_tensors(source, self.name)
        super().__init__([source], size, int(drops))
        self.size, self.drops, self.tables = size, drops, ()
        if self.cardinality > 0:
            full, remainder = divmod(self.cardinality, size)
            self.cardinality = full + 1 if remainder and not drops else full

    def read(self, cursor: Cursor, count: int) -> Reading:
        fewest = self.size if self.drops else 1
        batches: list[Structure] = []
        while len(batches) < count:
            items = yield cursor.inputs[0], self.size
            if len(items) < fewest:
                break
            batches.append(self._batch_of(items))
        return boxed(batches)

    def _batch_of(self, items: Items) -> Structure:
        if self.inputs[0].tables:
            return self.inputs[0].gather(items)
        return map_leaves(lambda *parts: stack(parts), *items)

    def infer_spec(self) -> Structure:
        first = TensorShape([self.size if self.drops else None])
        return map_leaves(
            lambda spec: TensorSpec(first + spec.shape, spec.dtype), self.inputs[0].spec()
        )


class Unbatch(Stage):
    name = "unbatch"

    def __init__(self, source: Stage) -> None:
        require_tensors(source, self.name)
        super().__init__([source])
        shapes = [spec.shape for spec in leaves(source.spec())] if source.has_static_spec else []
        if any(shape.rank == 0 for shape in shapes):
            raise ValueError("unbatch needs elements with at least one dimension.")
        self.tables, size = (), shapes[0][0] if shapes else None
        if self.cardinality > 0:
            self.cardinality = UNKNOWN_CARDINALITY if size is None else self.cardinality * size

    def read(self, cursor: Cursor, count: int) -> Reading:
        ready = len(cursor.held[0])
        while ready < count and len(item := (yield cursor.inputs[0], 1)):
            [batch] = self.inputs[0].elements(item)
            sizes: set[Usually[int]] = {x.shape[0] if x.ndim else None for x in leaves(batch)}
            if len(sizes) != 1 or None in sizes:
                raise errors.InvalidArgumentError(
                    f"unbatch needs tensors with the same first dimension, got {sizes}."
                )
            cursor.held.append(_rows(batch, sizes.pop()))
            ready += len(cursor.held[-1])
        items = np.concatenate(cursor.held) if len(cursor.held) > 1 else cursor.held[0]
        cursor.held = [items[count:]]
        return items[:count]

    def infer_spec(self) -> Structure:
        return map_leaves(
            lambda spec: TensorSpec(spec.shape[1:], spec.dtype), self.inputs[0].spec()
        )


def _rows(batch: Structure, size: int) -> Items:
    columns = map_leaves(lambda x: iter(unstack(x) if size else ()), batch)
    return boxed(map_leaves(next, columns) for _ in range(size))


class Zip(Stage):
    name = "zip"
    needs_every_item = True

    def __init__(self, structure: Structure) -> None:
        super().__init__(nest.flatten(structure))
        self.structure, self._gatherer = structure, None
        known = {source.cardinality for source in self.inputs} - {INFINITE_CARDINALITY}
        self.cardinality = min(known, default=INFINITE_CARDINALITY)
        tables = [source.tables for source in self.inputs]
        self.tables = sum(tables, ()) if all(tables) else ()

    def read(self, cursor: Cursor, count: int) -> Reading:
        columns = []
        for source in cursor.inputs:
            columns.append((yield source, count))
            count = len(columns[-1])
        if self.tables:
            return np.concatenate([items[:count] for items in columns], axis=1)
        pairs = zip(self.inputs, columns, strict=True)
        parts = [source.elements(items[:count]) for source, items in pairs]
        return boxed(nest.pack_sequence_as(self.structure, row) for row in zip(*parts, strict=True))

    def gather(self, rows: np.ndarray) -> Structure:
        parts = []
        for source in self.inputs:
            parts.append(source.gather(rows[..., : len(source.tables)]))
            rows = rows[..., len(source.tables) :]
        return nest.pack_sequence_as(self.structure, parts)

    def infer_spec(self) -> Structure:
        return nest.pack_sequence_as(self.structure, [source.spec() for source in self.inputs])


def _parts_of(concatenation: Cursor) -> list[Cursor]:
    """The inputs of nested concatenations in a flat list, so that a long chain reads quickly."""
    parts, stack = [], [concatenation]
    while stack:
        if isinstance((cursor := stack.pop()).stage, Concatenation):
            stack += reversed(cursor.inputs)
        else:
            parts.append(cursor)
    return parts


class Concatenation(Stage):
    name = "concatenate"

    def __init__(self, first: Stage, second: Stage) -> None:
        super().__init__([first, second])
        known = first.cardinality, second.cardinality
        self.tables = ()
        if INFINITE_CARDINALITY in known:
            self.cardinality = INFINITE_CARDINALITY
        else:
            self.cardinality = UNKNOWN_CARDINALITY if UNKNOWN_CARDINALITY in known else sum(known)
        if self.has_static_spec:
            self.spec()  # raises if the two do not match

    def read(self, cursor: Cursor, count: int) -> Reading:
        if not cursor.parts:
            cursor.parts = _parts_of(cursor)
        elements: list[Structure] = []
        for part in cursor.parts:
            if not part.ended:
                elements += part.stage.elements((yield part, count - len(elements)))
                if len(elements) == count:
                    break
        return boxed(elements)

    def infer_spec(self) -> Structure:
        return common_spec(*[source.spec() for source in self.inputs])
