"""The state of a pipeline and of a pass, as arrays. docs/data.md describes this lasting format."""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from eagerflow import errors
from eagerflow.core.tensor import from_host
from eagerflow.data.ordering import EMPTYING, FILLING, Cache, Shuffle
from eagerflow.data.sources import Generated
from eagerflow.data.stage import Cursor, Items, Stage, boxed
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
    return state


def restorer(state: PipelineState, root: Stage, fresh: Cursor | None = None) -> Callable[[], None]:
    """Checks `state` and loads it into a cursor not yet in use. The result sets the stages."""
    reader = _StateReader(state)
    if (found := reader.text("pipeline")) != str(root):
        raise ValueError(f"The state is of the pipeline {found:.2000}, but this one is {root}.")
    changes: list[tuple[Stage, dict[str, object]]] = []
    for number, stage in enumerate(root.walk()):
        if isinstance(stage, Shuffle):
            key, passes = reader.integers(f"{number}/shuffle", 2).tolist()
            changes.append((stage, {"key": key, "passes": passes}))
        elif isinstance(stage, Cache):
            changes.append((stage, {"items": reader.items(f"{number}/cache", stage)}))
    full_caches = {name.partition("/")[0] for name in state if "/cache/" in name}
    for number, cursor in enumerate(fresh.walk() if fresh else ()):
        fields = reader.integers(f"{number}/cursor", 4).tolist()
        cursor.ended, cursor.position, cursor.phase, cursor.seed = fields
        if (held := reader.items(f"{number}/held", cursor.stage)) is not None:
            cursor.held = [held]
        if not _is_possible(cursor, str(number) in full_caches):
            raise ValueError(f"The saved position in {cursor.stage} is impossible.")
    if reader.unread:
        raise ValueError(f"The state has entries that do not belong: {sorted(reader.unread)[:8]}.")

    def commit() -> None:
        for stage, attributes in changes:
            vars(stage).update(attributes)

    return commit


def _is_possible(cursor: Cursor, is_cached: bool) -> bool:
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
            if kind == "dict":
                return dict(zip(names, values, strict=True))
            if kind == "tuple":
                return _named_tuple(*names)(*values) if names else tuple(values)
            raise ValueError(f"{kind!r:.40} is not a part of an element.")

        yield from map(built, json.loads(self.text(f"{prefix}/layout")))
        if any(size != len(self.state[f"{prefix}/{dtype}"]) for dtype, size in used.items()):
            raise ValueError("the number of values does not match the shapes.")


@functools.cache
def _named_tuple(name: str, *fields: str) -> Callable[..., tuple[object, ...]]:
    """A new class. To import the one that a file names would run code of the file's choice."""
    return collections.namedtuple(name, fields, rename=True)
