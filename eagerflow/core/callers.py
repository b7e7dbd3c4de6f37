"""Finds the line of the user's code that ran an op. Only diagnostics use this."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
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

    def nodes_around(self, tree: ast.AST) -> list[ast.expr | ast.stmt]:
        """The expressions and statements of its parsed file that hold it, the outermost first."""
        instruction = self.offset // 2  # each has two bytes
        first, last, start, end = next(islice(self.code.co_positions(), instruction, None))
        if None in (first, last, start, end):
            return []
        return [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.expr | ast.stmt)
            and (node.lineno, node.col_offset) <= (first, start)
            and (last, end) <= (node.end_lineno, node.end_col_offset)
        ]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.cache
def _libraries() -> tuple[str, ...]:
    """The folders of Python's own modules and of installed packages."""
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return "<frozen ", *[os.path.join(folder, "") for folder in folders]


def _is_in_library(file: str) -> bool:
    return file.startswith(_libraries()) or f"{os.sep}site-packages{os.sep}" in file


def line_of(frame: FrameType) -> Line:
    """Where a frame is now."""
    return Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code, frame.f_lasti)


def user_frames() -> Iterator[FrameType]:
    """The calls that are under way outside eagerflow and other libraries, the innermost first.

    If the whole program is an installed package, they are all those outside eagerflow.
    """
    in_libraries, is_found = [], False
    for frame in _frames():
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE):
            continue
        if _is_in_library(file):
            in_libraries.append(frame)
        else:
            is_found = True
            yield frame
    if not is_found:
        yield from in_libraries


def user_lines() -> Iterator[Line]:
    """The places of `user_frames`."""
    return map(line_of, user_frames())


def user_line() -> Line | None:
    """The innermost of `user_lines`."""
    return next(user_lines(), None)


def is_being_shown() -> bool:
    """Whether the caller runs inside a `__repr__`, `__str__` or `__format__`."""
    return any(frame.f_code.co_name in ("__repr__", "__str__", "__format__") for frame in _frames())


def expects_infinity(function: _Function) -> _Function:
    """Marks a function whose ops may make NaN or infinity that never reaches a result."""
    _EXPECTING_INFINITY.add(function.__code__)
    return function


def is_infinity_expected() -> bool:
    """Whether a function marked with `expects_infinity` is running."""
    return any(frame.f_code in _EXPECTING_INFINITY for frame in _frames())


def warn_user(message: str) -> None:
    """Warns at the user's line, however deep the call is. By default, once for that line."""
    frame = next(user_frames(), None) or sys._getframe(1)
    file, scope = frame.f_code.co_filename, frame.f_globals
    module, registry = scope.get("__name__", file), scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, file, frame.f_lineno, module, registry)
