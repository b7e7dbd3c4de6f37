"""Names the state that an object holds, by the path of attributes that leads to each part."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeGuard

import numpy as np

from eagerflow.variables.variable import Variable

Located: TypeAlias = tuple[str, object]  # an object, after its path

_PLAIN = (int, float, str, bytes, type(None))
_CONTAINERS = (list, tuple, Mapping)


class Trackable(Protocol):
    """A module, an optimizer, a generator or a checkpoint: it names the parts to save."""

    def _saved_children(self) -> Mapping[str, object]: ...


class Pipeline(Protocol):
    """A dataset or an iterator: it saves its state as arrays, and restores it from them."""

    def _saved_state(self) -> dict[str, np.ndarray]: ...
    def _restorer(self, state: dict[str, np.ndarray]) -> Callable[[], None]: ...


def is_trackable(value: object) -> TypeGuard[Trackable]:
    return hasattr(type(value), "_saved_children")


def is_pipeline(value: object) -> TypeGuard[Pipeline]:
    return hasattr(type(value), "_saved_state")


def holds_state(value: object) -> bool:
    """Whether a checkpoint can look into it."""
    return isinstance(value, (Variable, *_CONTAINERS)) or is_pipeline(value) or is_trackable(value)


def joined(path: str, name: object) -> str:
    """The path of a child. The name is escaped, so that it cannot be read as two."""
    part = str(name).replace("%", "%25").replace("/", "%2F").replace("#", "%23")
    part = part.replace("__metadata__", "%5F_metadata__") or "%"  # safetensors reserves it
    return f"{path}/{part}" if path else part


def _children(value: object) -> Sequence[tuple[object, object]]:
    if is_trackable(value):
        return sorted(value._saved_children().items())
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def walk(
    roots: list[Located],
    aliases: dict[str, str],
    weights_only: bool = False,
    skips: Callable[[object], bool] = lambda value: False,
) -> Iterator[Located]:
    """Each object below the roots once, with its shortest path.

    A path that `aliases` knows is replaced. Further paths to one object are added to it.
    """
    queue = deque(roots)
    seen: dict[Hashable, Located] = {}
    while queue:
        path, value = queue.popleft()
        if skips(value) or (weights_only and not _may_hold_weights(value)):
            continue
        path = aliases.get(path, path)
        key = value._handle._id if isinstance(value, Variable) else (id(value),)
        if key in seen:
            if seen[key][0] != path and not (isinstance(value, tuple) and _is_plain(value)):
                aliases[path] = seen[key][0]
            continue
        seen[key] = path, value  # the value too, so that its id is not used again
        yield path, value
        children = [
            (joined(path, name), child)
            for name, child in _children(value)
            if not isinstance(child, _PLAIN) and holds_state(child)
        ]
        if len(dict(children)) < len(children):
            raise ValueError(f"The keys of {path!r} must differ as text, to be saved.")
        queue += children


def _may_hold_weights(value: object) -> bool:
    return isinstance(value, (Variable, *_CONTAINERS)) or getattr(value, "_holds_weights", False)


def is_checkpoint(value: object) -> bool:
    return hasattr(type(value), "save_counter")


def is_save_counter(path: str) -> bool:
    """Whether it names the counter of a checkpoint, at any depth."""
    return path.rpartition("/")[2] == "save_counter"


def root_of(value: object) -> list[object]:
    """The root of a checkpoint, if it has one. Its parts have the checkpoint's own path."""
    root = getattr(value, "_root", None) if is_checkpoint(value) else None
    return [] if root is None else [root]


def _is_plain(values: tuple[object, ...]) -> bool:
    return all(isinstance(each, _PLAIN) for each in values)


def slots_of(
    path: str, optimizer: object, paths: Mapping[int, str]
) -> Iterator[tuple[str, Variable]]:
    """An optimizer's slots, under the paths of their variables, or else their positions."""
    slots = getattr(optimizer, "_slots", None) if hasattr(type(optimizer), "get_slot") else None
    if not slots:
        return
    for position, variable in enumerate(slots.trained):
        owner = paths.get(variable._handle._id, f"#{position}")
        for name, slot in slots.of(variable).items():
            yield joined(f"{joined(path, 'slots')}/{owner}", name), slot
