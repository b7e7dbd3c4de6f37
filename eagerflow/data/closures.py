"""Fixes what a function's free names mean, as TensorFlow does by tracing it at once."""

from __future__ import annotations

import contextlib
import dis
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _rebound(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """The names that the code itself assigns to, each with its kind of instruction."""
    for each in dis.get_instructions(code):
        if each.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            yield each.opname, each.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _rebound(constant)


def frozen(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A copy that keeps the present values of its free names, such as a loop's variable."""
    if not isinstance(function, types.FunctionType):
        return function
    code, rebound = function.__code__, set(_rebound(function.__code__))
    cells = list(function.__closure__ or ())
    for position, name in enumerate(code.co_freevars):
        with contextlib.suppress(ValueError):  # it has no value yet
            if ("STORE_DEREF", name) not in rebound:
                cells[position] = types.CellType(cells[position].cell_contents)
    writes_globals = any(kind == "STORE_GLOBAL" for kind, _ in rebound)
    names = function.__globals__ if writes_globals else dict(function.__globals__)
    copy = types.FunctionType(code, names, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
