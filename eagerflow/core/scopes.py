"""`name_scope`: what the names of new variables start with."""

from __future__ import annotations

from eagerflow.core.interpreters import threads
from eagerflow.interrupts import Block


class name_scope(Block):
    """Inside a `with` block, the names of this thread's new variables start with `name/`."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"The name of a scope must be a string, not {name!r:.80}.")
        self.name = name
        self._outer: list[str] = []

    def __enter__(self) -> str:
        thread = threads.state
        self._outer.append(thread.name_scope)
        is_whole = not self.name or self.name.endswith("/")
        thread.name_scope = self.name if is_whole else f"{thread.name_scope}{self.name}/"
        return thread.name_scope

    def _is_open(self) -> bool:
        return bool(self._outer)

    def _close(self, error: BaseException | None) -> None:
        threads.state.name_scope = self._outer[-1]
        del self._outer[-1]
