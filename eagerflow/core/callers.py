"""Finds the line of the user's code that ran an op. Only diagnostics use this."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXPECTING_INFINITY: set[CodeType] = set()
_Function = TypeVar("_Function", bound=Callable[..., object])


class Line(NamedTuple):
    """A place in the user's code. `code` and `offset` tell which expression it is."""

    file: str
    number: int
    code: CodeType
    offset: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quoted(self) -> str:
        """The place, and the source there if Python has it."""
        source = linecache.getline(self.file, self.number).strip()
        return f"{self}: {source}" if source else str(self)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_lines() -> Iterator[Line]:
    """The calls that are under way outside this package, the innermost first."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code, frame.f_lasti)


def user_line() -> Line | None:
    """The innermost of `user_lines`."""
    return next(user_lines(), None)


def is_being_shown() -> bool:
    """Whether a value is being turned into text."""
    return any(frame.f_code.co_name in ("__repr__", "__str__", "__format__") for frame in _frames())


def expects_infinity(function: _Function) -> _Function:
    """Marks a function whose ops may make NaN or infinity that never reaches a result."""
    _EXPECTING_INFINITY.add(function.__code__)
    return function


def is_infinity_expected() -> bool:
    """Whether such a function is running."""
    return any(frame.f_code in _EXPECTING_INFINITY for frame in _frames())
