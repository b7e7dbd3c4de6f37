"""Names the state that an object holds, by the path of attributes that leads to each part."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

from eagerflow.variables.variable import Variable

_PLAIN = (int, float, str, bytes, type(None))


def is_pipeline(value: Any) -> bool:
    """Whether it is a dataset or an iterator, whose state is arrays that it makes and takes."""
    return hasattr(type(value), "_saved_state")


def holds_state(value: Any) -> bool:
    """Whether a checkpoint can look into it."""
    is_known = isinstance(value, Variable | list | tuple | Mapping) or is_pipeline(value)
    return is_known or hasattr(type(value), "_saved_children")


def joined(path: str, name: Any) -> str:
    """The path of a child. No name can pass for two."""
    part = str(name).replace("%", "%25").replace("/", "%2F").replace("#", "%23")
    part = part.replace("__metadata__", "%5F_metadata__") or "%"  # safetensors reserves it
    return f"{path}/{part}" if path else part


def _children(value: Any) -> list[tuple[Any, Any]]:
    if hasattr(type(value), "_saved_children"):
        return sorted(value._saved_children().items())
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def walk(
    roots: list[tuple[str, Any]],
    aliases: dict[str, str],
    weights_only: bool = False,
    skipped: Container[int] = (),
) -> Iterator[tuple[str, Any]]:
    """Each object below the roots once, with its shortest path.

    A path that `aliases` knows is replaced. Further paths to one object are added to it.
    """
    queue = deque(roots)
    seen: dict[Any, tuple[str, Any]] = {}
    while queue:
        path, value = queue.popleft()
        if id(value) in skipped or (weights_only and not _may_hold_weights(value)):
            continue
        path = aliases.get(path, path)
        key = value._handle._id if isinstance(value, Variable) else (id(value),)
        if key in seen:
            if seen[key][0] != path and not (isinstance(value, tuple) and _is_plain(value)):
                aliases[path] = seen[key][0]
            continue
        seen[key] = path, value  # the value too, so that its id is not used again
        yield path, value
        children = [pair for pair in _children(value) if not isinstance(pair[1], _PLAIN)]
        names = [joined(path, name) for name, child in children if holds_state(child)]
        if len(set(names)) < len(names):
            raise ValueError(f"The keys of {path!r} must differ as text, to be saved.")
        queue += zip(names, [child for _, child in children if holds_state(child)], strict=True)


def _may_hold_weights(value: Any) -> bool:
    is_plain = isinstance(value, Variable | list | tuple | Mapping)
    return is_plain or getattr(value, "_holds_weights", False)


def root_of(value: Any) -> list[Any]:
    """The root of a checkpoint, if it has one. Its parts have the checkpoint's own path."""
    return [value._root] if hasattr(value, "save_counter") and value._root is not None else []


def _is_plain(values: tuple[Any, ...]) -> bool:
    return all(isinstance(each, _PLAIN) for each in values)


def slots_of(path: str, optimizer: Any, paths: Mapping[int, str]) -> Iterator[tuple[str, Variable]]:
    """An optimizer's slots, under the paths of their variables, or else their positions."""
    slots = getattr(optimizer, "_slots", None) if hasattr(type(optimizer), "get_slot") else None
    for position, variable in enumerate(slots.trained if slots else ()):
        owner = paths.get(variable._handle._id, f"#{position}")
        for name, slot in slots.of(variable).items():  # type: ignore[union-attr]
            yield joined(f"{joined(path, 'slots')}/{owner}", name), slot
