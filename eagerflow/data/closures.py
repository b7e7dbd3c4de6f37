"""Reads the variables that a user's function takes from its closure and its globals.

TensorFlow traces the function of a `map` at once, which freezes their values. Here it runs later,
so `frozen` takes a snapshot of them.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _names(code: types.CodeType, *kinds: str) -> Iterator[tuple[str, str]]:
    """The names in the code's instructions of these kinds, each with its kind."""
    for each in dis.get_instructions(code):
        if each.opname in kinds:
            yield each.opname, each.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant, *kinds)


def values_used_by(function: Callable[..., object], cls: type[_Result]) -> list[_Result]:
    """The objects of a class that a function names, also in a list, tuple or dict of such."""
    values: list[object] = []
    if isinstance(function, functools.partial):
        values, function = [*function.args, *function.keywords.values()], function.func
    if isinstance(function, types.FunctionType):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it has no value yet
                values.append(cell.cell_contents)
        names = sorted({name for _, name in _names(function.__code__, "LOAD_GLOBAL")})
        values += [*map(function.__globals__.get, names), *(function.__defaults__ or ())]
    found: list[_Result] = []
    for value in values:
        listed = value if isinstance(value, list | tuple) else [value]
        members = value.values() if isinstance(value, dict) else listed
        if isinstance(next(iter(members), None), cls):  # any other list may be very long
            found += [each for each in members if isinstance(each, cls)]
    return found


def frozen(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A copy that keeps the present values of its free names, such as a loop's variable."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__
    rebound = set(_names(code, "STORE_DEREF", "STORE_GLOBAL"))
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
