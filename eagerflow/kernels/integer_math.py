"""NumPy's ufuncs on integers, for compiled loops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from eagerflow.kernels.expr import Expr, apply, where


def _divided(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`. A processor traps on a divisor of 0, and may on one of -1."""
    negates = (y == -1) & (y < 0)
    divisor = where((y == 0) | negates, 1, y)
    quotient, rest = x // divisor, x % divisor
    rounded_up = (rest != 0) & ((rest < 0) ^ (y < 0))
    quotient = where(negates, -x, where(rounded_up, quotient - 1, quotient))
    return where(y == 0, 0, quotient), where(rounded_up, rest + y, rest)


_AS_IN_THE_TABLE = """add subtract multiply square maximum minimum where bitwise_and bitwise_or
    bitwise_xor equal not_equal less less_equal greater greater_equal"""
ON_INTEGERS: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(apply, name) for name in _AS_IN_THE_TABLE.split()},
    "negative": operator.neg,
    "absolute": operator.abs,
    "invert": operator.invert,
    "floor_divide": lambda x, y: _divided(x, y)[0],
    "remainder": lambda x, y: _divided(x, y)[1],
}
