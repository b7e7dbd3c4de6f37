"""The state of a pipeline and of a pass, as arrays. docs/checkpoint-format.md has the format."""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, from_host
from eagerflow.data.elements import DatasetBase, as_dataset
from eagerflow.data.grouping import Groups, Listed, Window
from eagerflow.data.interleaving import Interleave
from eagerflow.data.ordering import EMPTYING, FILLING, Cache, Shuffle
from eagerflow.data.sources import Generated
from eagerflow.data.stage import Cursor, Items, Stage, boxed
from eagerflow.data.transforms import Scan
from eagerflow.data.undo import Bucket
from eagerflow.nest import Structure

PipelineState: TypeAlias = dict[str, np.ndarray]


def saved(root: Stage, root_cursor: Cursor | None = None) -> PipelineState:
    """A copy of the state that outlasts a pass; with a cursor, also of that pass's position."""
    state = {"pipeline": _text(str(root))}
    for number, stage in enumerate(root.walk()):
        if isinstance(stage, Shuffle):
            state[f"{number}/shuffle"] = np.array([stage.key, stage.passes], np.int64)
        elif isinstance(stage, Cache) and stage.items is not None:
            state |= _stored(f"{number}/cache", stage.items)
        elif isinstance(stage, Interleave):
            fields = [stage.key, stage.passes, stage.cycle]
            state[f"{number}/interleave"] = np.array(fields, np.int64)
            for place, other in enumerate(stage.captured):
                state |= _under(f"{number}/captured/{place}", saved(other))
    for number, cursor in enumerate(root_cursor.walk() if root_cursor else ()):
        if isinstance(cursor.stage, Generated):
            raise errors.FailedPreconditionError(
                "The position in a dataset from from_generator cannot be saved. Save the dataset "
                "between passes instead of its iterator, or use Dataset.range(n).map(load)."
            )
        fields = [cursor.ended, cursor.position, cursor.phase, cursor.seed]
        state[f"{number}/cursor"] = np.array(fields, np.int64)
        if len(held := np.concatenate(cursor.held)):
            state |= _stored(f"{number}/held", held)
        if cursor.buckets:
            state |= _stored_buckets(f"{number}/buckets", cursor)
        if cursor.inners:
            state |= _stored_inners(str(number), cursor)
    return state


def _under(prefix: str, state: PipelineState) -> PipelineState:
    return {f"{prefix}/{name}": array for name, array in state.items()}


def _stored_buckets(prefix: str, cursor: Cursor) -> PipelineState:
    buckets = [
        (as_tensor([key, size], dtypes.int64), tuple(elements))
        for key, (size, elements) in sorted(cursor.buckets.items())
    ]
    return _stored(prefix, boxed(buckets))


def _stored_inners(prefix: str, cursor: Cursor) -> PipelineState:
    state: PipelineState = {}
    calls = []
    for slot, (number, element, results, inner) in sorted(cursor.inners.items()):
        calls.append((as_tensor([slot, number], dtypes.int64), element, results))
        state |= _under(f"{prefix}/inner/{slot}", saved(inner.stage, inner))
    return state | _stored(f"{prefix}/calls", boxed(calls))


def restorer(state: PipelineState, root: Stage, fresh: Cursor | None = None) -> Callable[[], None]:
    """Checks `state`, loads it into the unused cursor `fresh`, and returns a function to commit it.

    No stage changes until that function is called, so a state that does not fit does no harm.
    """
    reader = _StateReader(state)
    if (found := reader.text("pipeline")) != str(root):
        raise ValueError(f"The state is of the pipeline {found:.2000}, but this one is {root}.")
    changes: list[tuple[Stage, dict[str, object]]] = []
    nested_commits: list[Callable[[], None]] = []
    cycles: dict[int, int] = {}
    for number, stage in enumerate(root.walk()):
        if isinstance(stage, Shuffle):
            key, passes = reader.integers(f"{number}/shuffle", 2).tolist()
            changes.append((stage, {"key": key, "passes": passes}))
        elif isinstance(stage, Cache):
            changes.append((stage, {"items": reader.items(f"{number}/cache", stage)}))
        elif isinstance(stage, Interleave):
            key, passes, cycles[number] = reader.integers(f"{number}/interleave", 3).tolist()
            if not cycles[number]:
                raise ValueError(f"The saved cycle length of {stage} is 0.")
            changes.append((stage, {"key": key, "passes": passes, "cycle": cycles[number]}))
            for place, other in enumerate(stage.captured):
                nested_commits.append(restorer(reader.under(f"{number}/captured/{place}"), other))
    full_caches = {name.partition("/")[0] for name in state if "/cache/" in name}
    for number, cursor in enumerate(fresh.walk() if fresh else ()):
        fields = reader.integers(f"{number}/cursor", 4).tolist()
        cursor.ended, cursor.position, cursor.phase, cursor.seed = fields
        if (held := reader.items(f"{number}/held", cursor.stage)) is not None:
            cursor.held = [held]
        if isinstance(cursor.stage, Groups):
            _load_buckets(reader, f"{number}/buckets", cursor)
        elif isinstance(cursor.stage, Interleave):
            nested_commits += _load_inners(reader, str(number), cursor, cursor.stage)
        if not _is_possible(cursor, str(number) in full_caches, cycles.get(number, 0)):
            raise ValueError(f"The saved position in {cursor.stage} is impossible.")
    if reader.unread:
        raise ValueError(f"The state has entries that do not belong: {sorted(reader.unread)[:8]}.")

    def commit() -> None:
        for stage, attributes in changes:
            vars(stage).update(attributes)
        for each in nested_commits:
            each()

    return commit


def _load_buckets(reader: _StateReader, prefix: str, cursor: Cursor) -> None:
    for (key, size), elements in reader.records(prefix, cursor.stage, tuple):
        cursor.buckets[key] = Bucket(size, list(elements))


def _load_inners(
    reader: _StateReader, prefix: str, cursor: Cursor, stage: Interleave
) -> list[Callable[[], None]]:
    """Makes each open inner dataset again, and returns the functions that commit their states."""
    commits = []
    for (slot, number), element, results in reader.records(f"{prefix}/calls", stage, object, dict):
        inner = cursor.inners[slot] = stage.reopened(cursor, number, element, results)
        state = reader.under(f"{prefix}/inner/{slot}")
        try:
            commits.append(restorer(state, inner.cursor.stage, inner.cursor))
        except ValueError as error:
            raise ValueError(
                f"An inner dataset cannot be resumed. {error} The function given to flat_map or "
                "interleave must make the same dataset for the same element."
            ) from None
    return commits


def _is_possible(cursor: Cursor, is_cached: bool, cycle: int) -> bool:
    """Whether a real pass could have left the cursor so. Otherwise the file is damaged."""
    stage, held = cursor.stage, len(cursor.held[0])
    if isinstance(stage, Shuffle):
        is_whole = cursor.phase != FILLING or held == stage.size
        return cursor.phase <= EMPTYING and held <= stage.size and is_whole
    if isinstance(stage, Cache):
        if cursor.phase == EMPTYING:
            return is_cached
        return cursor.phase < EMPTYING and held == cursor.position
    if isinstance(stage, Generated):
        return False
    if isinstance(stage, Interleave):
        return max([cursor.phase // stage.block, *cursor.inners]) < cycle
    if isinstance(stage, Groups):
        return all(0 < len(elements) < size for size, elements in cursor.buckets.values())
    if isinstance(stage, Window):
        return held < stage.span and cursor.position < stage.shift
    if isinstance(stage, Scan):
        return held == min(cursor.position, 1)
    if isinstance(stage, Listed):
        return cursor.position <= stage.cardinality
    return bool(cursor.inputs) or cursor.position <= stage.tables[0]


def _text(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8).copy()


def _stored(prefix: str, items: Items) -> PipelineState:
    if items.dtype != object:
        return {f"{prefix}/rows": items.copy()}
    values: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def layout(part: Structure) -> list[object] | None:
        if isinstance(part, dict):
            if not all(isinstance(key, str | int) for key in part):
                raise TypeError(f"Only string and integer keys can be saved, not {list(part)}.")
            return ["dict", list(part), [layout(value) for value in part.values()]]
        if isinstance(part, tuple):
            names = [type(part).__name__, *part._fields] if hasattr(part, "_fields") else []
            return ["tuple", names, [layout(value) for value in part]]
        if part is None:
            return None
        if isinstance(part, DatasetBase):
            if not isinstance(part._stage, Listed):
                raise errors.FailedPreconditionError(
                    "Of the datasets that are elements, only windows can be saved, not "
                    f"{part!r:.200}. Make it in the function of flat_map or interleave, not of map."
                )
            return ["dataset", [], [layout(element) for element in part._stage.items]]
        values[part.dtype.name].append(np.asarray(part).ravel())
        return ["tensor", part.dtype.name, part.shape.as_list()]

    layouts = json.dumps([layout(element) for element in items], separators=(",", ":"))
    joined = {f"{prefix}/{dtype}": np.concatenate(flat) for dtype, flat in values.items()}
    return {f"{prefix}/layout": _text(layouts), **joined}


class _StateReader:
    """Takes checked copies out of a state, and knows what is left."""

    def __init__(self, state: PipelineState) -> None:
        self.state, self.unread = state, set(state)

    def array(self, name: str, dtype: str, *shape: int | None) -> np.ndarray:
        if name not in self.state:
            raise ValueError(f"The state lacks the entry {name!r}.")
        array = np.asarray(self.state[name])
        fits = all(size in (None, found) for size, found in zip(shape, array.shape, strict=False))
        if array.dtype.name != dtype or array.ndim != len(shape) or not fits:
            raise ValueError(
                f"The entry {name!r} is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}."
            )
        self.unread.discard(name)
        return array

    def text(self, name: str) -> str:
        return self.array(name, "uint8", None).tobytes().decode(errors="replace")

    def integers(self, name: str, *shape: int | None) -> np.ndarray:
        array = self.array(name, "int64", *shape)
        if (array < 0).any():
            raise ValueError(f"The entry {name!r} holds a negative number.")
        return array.copy()

    def under(self, prefix: str) -> PipelineState:
        """The state of another pipeline, which its own reader will check."""
        names = [name for name in self.state if name.startswith(f"{prefix}/")]
        self.unread.difference_update(names)
        return {name[len(prefix) + 1 :]: self.state[name] for name in names}

    def records(self, prefix: str, stage: Stage, *classes: type) -> Iterator[Structure]:
        """Saved tuples of a pair of integers and of values of these classes."""
        for record in () if (items := self.items(prefix, stage)) is None else items:
            match record:
                case (Tensor() as pair, *rest) if (
                    pair._describe() == "int64[2]"
                    and len(rest) == len(classes)
                    and all(map(isinstance, rest, classes))
                ):
                    yield pair.numpy().tolist(), *rest
                case _:
                    raise ValueError(f"The entries under {prefix!r} are damaged.")

    def items(self, prefix: str, stage: Stage) -> Items | None:
        if f"{prefix}/{'rows' if stage.tables else 'layout'}" not in self.state:
            return None
        if stage.tables:
            rows = self.integers(f"{prefix}/rows", None, len(stage.tables))
            if (rows >= stage.tables).any():
                raise ValueError(f"The entry '{prefix}/rows' names a row that the data lacks.")
            return rows
        try:
            return boxed(self._elements(prefix))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"The elements saved under {prefix!r} are damaged: {error}") from None

    def _elements(self, prefix: str) -> Iterator[Structure]:
        used: dict[str, int] = collections.defaultdict(int)

        def built(layout: Structure) -> Structure:
            if layout is None:
                return None
            kind, names, parts = layout
            if kind == "tensor":
                flat, start = self.array(f"{prefix}/{names}", names, None), used[names]
                used[names] += math.prod(map(abs, parts))
                return from_host(flat[start : used[names]].reshape(parts).copy())
            values = [built(part) for part in parts]
            if kind == "dataset" and values:
                return as_dataset(Listed(values))
            if kind == "dict":
                return dict(zip(names, values, strict=True))
            if kind == "tuple":
                return _named_tuple(*names)(*values) if names else tuple(values)
            raise ValueError(f"{kind!r:.40} is not a part of an element.")

        yield from map(built, json.loads(self.text(f"{prefix}/layout")))
        if any(size != len(self.state[f"{prefix}/{dtype}"]) for dtype, size in used.items()):
            raise ValueError("the number of values does not match the shapes.")


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, *fields: str) -> Callable[..., tuple[object, ...]]:
    """Makes the class anew, since importing the one that a file names could run any code."""
    return collections.namedtuple(name, fields, rename=True)
