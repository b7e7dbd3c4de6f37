"""Turns the name of an activation, an initializer or the like into the thing itself."""

from __future__ import annotations

from typing import Any


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def by_name(identifier: object, namespace: dict[str, Any], kind: str) -> Any:
    """Looks a name up in a module's `__all__`, whatever its case and underscores.

    A function or an instance is returned as it is. A class gives a new instance.
    """
    found = identifier
    if isinstance(identifier, str):
        public = [name for name in namespace["__all__"] if name != "get"]
        if matches := [name for name in public if _plain(name) == _plain(identifier)]:
            found = namespace[identifier if identifier in matches else matches[0]]
    if identifier is not None and not callable(found):
        raise ValueError(f"Unknown {kind} {identifier!r:.80}. Give a name or something to call.")
    return found() if isinstance(found, type) else found
