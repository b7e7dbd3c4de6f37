"""`Expr`: a typed number in a kernel that is being written."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "float32", "float64"))
FLOATS = FLOAT32, FLOAT64
Number: TypeAlias = "Expr | float"
Index: TypeAlias = "Expr | int"


class Emitting(Protocol):
    """What an `Expr` needs of its emitter: see `emitter.Emitter`."""

    def apply(self, function: str, *args: Number) -> Expr: ...
    def cast(self, x: Number, dtype: np.dtype) -> Expr: ...
    def reinterpret(self, x: Expr, dtype: np.dtype) -> Expr: ...


def _operator(function: str) -> Callable[[Expr, Number], Expr]:
    return lambda x, y: x.owner.apply(function, x, y)


def _reflected(function: str) -> Callable[[Expr, Number], Expr]:
    return lambda x, y: x.owner.apply(function, y, x)


class Expr:
    """A scalar, or a vector of `lanes` numbers. Operators and `apply` on it emit code.

    A scalar beside a vector is repeated in each lane. `name` is how the emitted code spells it.
    """

    __slots__ = ("dtype", "lanes", "name", "owner")
    __array_ufunc__ = None  # so that `np.float32(2) * x` comes to `__rmul__`

    def __init__(self, owner: Emitting, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.owner, self.name, self.dtype, self.lanes = owner, name, dtype, lanes

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __pow__, __rpow__ = _operator("power"), _reflected("power")
    # These two are for indices: they agree with Python's only where neither operand is negative.
    __floordiv__, __rfloordiv__ = _operator("quotient"), _reflected("quotient")
    __mod__, __rmod__ = _operator("fmod"), _reflected("fmod")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Expr:
        return apply("negative", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Expr:
        return apply("absolute", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == BOOL else -1)

    def __bool__(self) -> NoReturn:
        raise TypeError("A kernel cannot branch with `if` on a value. Use where() or code.when().")

    def astype(self, dtype: DTypeLike) -> Expr:
        """Converts as C does. A float must be in the range of an integer type to become one."""
        return self.owner.cast(self, np.dtype(dtype))

    def view(self, dtype: DTypeLike) -> Expr:
        """The same bits as another type of the same size."""
        return self.owner.reinterpret(self, np.dtype(dtype))


def apply(function: str, *args: Number) -> Expr:
    """A function of `functions.FUNCTIONS`. At least one argument must be an `Expr`."""
    return next(arg for arg in args if isinstance(arg, Expr)).owner.apply(function, *args)


def where(condition: Expr, x: Number, y: Number) -> Expr:
    return apply("where", condition, x, y)


def minimum(x: Number, y: Number) -> Expr:
    return apply("minimum", x, y)


def multiply_add(x: Number, y: Number, z: Number) -> Expr:
    """`x * y + z`, in one instruction and with one rounding where the processor can."""
    return apply("multiply_add", x, y, z)
