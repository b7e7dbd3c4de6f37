"""Turns the name of an activation, an initializer or the like into the thing itself."""

from __future__ import annotations

from typing import Any


def by_name(identifier: Any, namespace: dict[str, Any], kind: str, builds: bool = True) -> Any:
    """Anything callable stands for itself, and a class for a new instance. Case does not matter."""
    found = identifier
    if isinstance(identifier, str):
        public = [name for name in namespace["__all__"] if name != "get"]
        alike = [
            n for n in public if n.replace("_", "").lower() == identifier.replace("_", "").lower()
        ]
        found = namespace[identifier if identifier in public else alike[0]] if alike else None
    if identifier is not None and not callable(found):
        raise ValueError(f"Unknown {kind} {identifier!r:.80}. Give a name or something to call.")
    return found() if builds and isinstance(found, type) else found
