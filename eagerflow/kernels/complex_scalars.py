"""Runs a formula on complex symbols, to get one over their real and imaginary parts.

Only what an update rule can mean for complex weights is allowed: arithmetic, `abs`, `np.sign` and
`np.where`. Orderings, roots and the like need real numbers, such as a squared magnitude.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from eagerflow.kernels.scalar import Scalar, ScalarFormula

_Item = TypeVar("_Item")
Real: TypeAlias = Scalar | float
Number: TypeAlias = "ComplexScalar | Real"
_real_where: ScalarFormula = np.where  # its annotations know only arrays
_PART_DTYPES = {np.dtype("complex64"): np.dtype("float32"), np.dtype("complex128"): np.dtype(float)}


class ComplexScalar(Scalar):
    """A pair of real symbols. As a subclass it gets NumPy's calls before its real operands do."""

    def __init__(self, real: Real, imag: Real) -> None:
        self.real, self.imag = real, imag

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **options: object
    ) -> Scalar:
        if ufunc is np.power and isinstance(args[1], int | float) and args[1] == 2:
            return self * self
        if ufunc not in _FUNCTIONS or method != "__call__" or options:
            raise _needs_real_numbers(ufunc.__name__)
        return _FUNCTIONS[ufunc](*args)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        options: dict[str, object],
    ) -> object:
        if function is not np.where or len(args) != 3 or isinstance(args[0], ComplexScalar):
            raise _needs_real_numbers(function.__name__)
        return _FUNCTIONS[function](*args)


def _needs_real_numbers(function: str) -> TypeError:
    return TypeError(
        f"This update rule cannot train a complex variable: it gives np.{function} a complex "
        "number. For a second moment, write abs(grad) ** 2 in place of grad ** 2."
    )


def _parts(x: Number) -> tuple[Real, Real]:
    return (x.real, x.imag) if isinstance(x, ComplexScalar) else (x, 0.0)


def _add(x: Number, y: Number) -> ComplexScalar:
    (a, b), (c, d) = _parts(x), _parts(y)
    return ComplexScalar(a + c, b + d)


def _subtract(x: Number, y: Number) -> ComplexScalar:
    (a, b), (c, d) = _parts(x), _parts(y)
    return ComplexScalar(a - c, b - d)


def _multiply(x: Number, y: Number) -> ComplexScalar:
    (a, b), (c, d) = _parts(x), _parts(y)
    if not isinstance(y, ComplexScalar):
        return ComplexScalar(a * y, b * y)
    if not isinstance(x, ComplexScalar):
        return ComplexScalar(x * c, x * d)
    return ComplexScalar(a * c - b * d, a * d + b * c)


def _divide(x: Number, y: Number) -> ComplexScalar:
    if isinstance(y, ComplexScalar):
        return _divide(_multiply(x, ComplexScalar(y.real, -y.imag)), squared_magnitude(y))
    real, imag = _parts(x)
    return ComplexScalar(real / y, imag / y)


def _where(condition: Real, x: Number, y: Number) -> ComplexScalar:
    return ComplexScalar(*map(_real_where, [condition] * 2, _parts(x), _parts(y)))


def _polar(x: ComplexScalar) -> tuple[Scalar, ComplexScalar]:
    """The magnitude and the sign. The parts are scaled first, so that no square vanishes."""
    largest = np.maximum(abs(x.real), abs(x.imag))
    is_zero = largest == 0
    scaled = _divide(x, _real_where(is_zero, 1, largest))
    length: Scalar = np.sqrt(_real_where(is_zero, 1, squared_magnitude(scaled)))
    return largest * length, _divide(scaled, length)


_FUNCTIONS: dict[object, Callable[..., Scalar]] = {
    np.where: _where,
    np.add: _add,
    np.subtract: _subtract,
    np.multiply: _multiply,
    np.divide: _divide,
    np.positive: lambda x: x,
    np.negative: lambda x: ComplexScalar(-x.real, -x.imag),
    np.square: lambda x: _multiply(x, x),
    np.absolute: lambda x: _polar(x)[0],
    np.sign: lambda x: _polar(x)[1],
}


def squared_magnitude(x: Number) -> Real:
    """`abs(x) ** 2`, without a root."""
    return x.real**2 + x.imag**2 if isinstance(x, ComplexScalar) else x**2


def part_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of each part of a complex number, or a real dtype itself."""
    return _PART_DTYPES.get(dtype, dtype)


def grouped(parts: Iterable[_Item], are_complex: Iterable[bool]) -> list[list[_Item]]:
    """Takes two parts for each complex number, and one for each real number."""
    remaining = iter(parts)
    return [list(itertools.islice(remaining, 1 + is_complex)) for is_complex in are_complex]


def in_parts(
    formula: ScalarFormula, num_states: int, num_scalars: int
) -> tuple[ScalarFormula, tuple[bool, ...]]:
    """An update rule for a complex variable, over real parts; and which of its arrays have two.

    The arrays are the states and then the gradient. A slot is real unless the rule stores a complex
    number in it, which may make another slot complex in the next step.
    """
    are_complex = (True, *[False] * (num_states - 1), True)

    def new_states(*args: Scalar) -> Sequence[Number]:
        numbers = [ComplexScalar(*x) if len(x) == 2 else x[0] for x in grouped(args, are_complex)]
        return formula(*numbers, *args[len(args) - num_scalars :])

    def new_parts(*args: Scalar) -> list[Real]:
        pairs = zip(new_states(*args), are_complex[:-1], strict=True)
        return [part for x, is_complex in pairs for part in _parts(x)[: 1 + is_complex]]

    for _ in range(num_states - 1):  # each turn finds another complex slot, or none is left
        count = len(are_complex) + sum(are_complex) + num_scalars
        _, *slots = new_states(*[Scalar("x", "", (), False) for _ in range(count)])
        are_complex = (True, *[isinstance(x, ComplexScalar) for x in slots], True)
    return new_parts, are_complex
