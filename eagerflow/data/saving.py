"""The state of a pipeline and of a pass, as arrays. docs/data.md describes this lasting format."""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from eagerflow import errors
from eagerflow.core.tensor import from_host
from eagerflow.data.ordering import EMPTYING, FILLING, Cache, Shuffle
from eagerflow.data.sources import Generated
from eagerflow.data.stage import Cursor, Items, Stage, boxed

State: TypeAlias = dict[str, np.ndarray]


def saved(root: Stage, cursor: Cursor | None = None) -> State:
    """What outlasts a pass, and with a cursor, where that pass stands. Nothing is shared."""
    state = {"pipeline": _text(str(root))}
    for number, stage in enumerate(root.walk()):
        if isinstance(stage, Shuffle):
            state[f"{number}/shuffle"] = np.array([stage.key, stage.passes], np.int64)
        elif isinstance(stage, Cache) and stage.items is not None:
            state |= _stored(f"{number}/cache", stage.items)
    for number, at in enumerate(cursor.walk() if cursor else ()):
        if isinstance(at.stage, Generated):
            raise errors.FailedPreconditionError(
                "The position in a dataset from from_generator cannot be saved. Save the dataset "
                "between passes instead of its iterator, or use Dataset.range(n).map(load)."
            )
        state[f"{number}/cursor"] = np.array([at.ended, at.position, at.phase, at.seed], np.int64)
        if len(held := np.concatenate(at.held)):
            state |= _stored(f"{number}/held", held)
    return state


def restorer(state: State, root: Stage, fresh: Cursor | None = None) -> Callable[[], None]:
    """Checks `state` and loads it into a cursor not yet in use. The result sets the stages."""
    reader = _Reader(state)
    if (found := reader.text("pipeline")) != str(root):
        raise ValueError(f"The state is of the pipeline {found:.2000}, but this one is {root}.")
    changes: list[tuple[Stage, dict[str, Any]]] = []
    for number, stage in enumerate(root.walk()):
        if isinstance(stage, Shuffle):
            key, passes = reader.integers(f"{number}/shuffle", 2).tolist()
            changes.append((stage, {"key": key, "passes": passes}))
        elif isinstance(stage, Cache):
            changes.append((stage, {"items": reader.items(f"{number}/cache", stage)}))
    for number, at in enumerate(fresh.walk() if fresh else ()):
        at.ended, at.position, at.phase, at.seed = reader.integers(f"{number}/cursor", 4).tolist()
        if (held := reader.items(f"{number}/held", at.stage)) is not None:
            at.held = [held]
        if not _is_possible(at, any(name.startswith(f"{number}/cache/") for name in state)):
            raise ValueError(f"The saved position in {at.stage} is impossible.")
    if reader.unread:
        raise ValueError(f"The state has entries that do not belong: {sorted(reader.unread)[:8]}.")

    def commit() -> None:
        for stage, attributes in changes:
            vars(stage).update(attributes)

    return commit


def _is_possible(at: Cursor, is_cached: bool) -> bool:
    stage, held = at.stage, len(at.held[0])
    if isinstance(stage, Shuffle):
        is_whole = at.phase != FILLING or held == stage.size
        return at.phase <= EMPTYING and held <= stage.size and is_whole
    if isinstance(stage, Cache):
        return is_cached if at.phase == EMPTYING else at.phase < EMPTYING and held == at.position
    return not isinstance(stage, Generated) and bool(at.inputs or at.position <= stage.tables[0])


def _text(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8).copy()


def _stored(prefix: str, items: Items) -> State:
    if items.dtype != object:
        return {f"{prefix}/rows": items.copy()}
    values: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def layout(part: Any) -> Any:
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


class _Reader:
    """Takes checked copies out of a state, and knows what is left."""

    def __init__(self, state: State) -> None:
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

    def _elements(self, prefix: str) -> Iterator[Any]:
        used: dict[str, int] = collections.defaultdict(int)

        def built(layout: Any) -> Any:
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
def _named_tuple(name: str, *fields: str) -> Any:
    """A look-alike: importing the class that a file names would run code of its choice."""
    return collections.namedtuple(name, fields, rename=True)
