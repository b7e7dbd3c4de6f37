"""One formula, every device.

A formula is a Python function over scalars, written with operators and NumPy's functions. Called on
arrays it simply computes. Called on `Scalar`s it yields a `ScalarProgram`, from which an emitter
writes the body of a loop.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from eagerflow import dtypes
from eagerflow.interrupts import imported
from eagerflow.kernels.functions import FUNCTIONS, IN_FORMULAS, SPECIAL, unsupported

# It takes and returns numbers, arrays or `Scalar`s, whichever it is given.
ScalarFormula: TypeAlias = Callable[..., Any]
_SPECIAL = ("erf", "erfc", *SPECIAL)  # of the table's functions, SciPy computes these on arrays
ON_BOOLS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


class Scalar(NDArrayOperatorsMixin):
    """A symbolic number: an input, or a NumPy function of other scalars and constants.

    A uniform scalar is the same for every element, as a learning rate is.
    """

    def __init__(
        self, name: str, function: str, args: tuple[Scalar | float, ...], uniform: bool
    ) -> None:
        self.name = name
        self.function = function
        self.args = args
        self.uniform = uniform

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **options: object
    ) -> Scalar:
        name = ufunc.__name__
        home = sys.modules.get("scipy.special") if name in _SPECIAL else np
        if ufunc is not getattr(home, name, None):  # SciPy and Numba have ufuncs with NumPy's names
            raise unsupported(f"The ufunc {name}, which is not NumPy's,")
        if method != "__call__" or options:
            raise TypeError(f"A formula can only call np.{name} plainly: without out= or the like.")
        if name == "power" and isinstance(args[1], int | float) and args[1] == 2:
            return _call("multiply", args[0], args[0])
        if name == "power" and _is_uniform(args[1]) and not _is_uniform(args[0]):
            return _call("uniform_power", *args)
        return _call(ON_BOOLS.get(name, name), *args)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        options: dict[str, object],
    ) -> object:
        if function is np.where and len(args) == 3:
            return _call("where", *args)
        if function is np.clip and len(args) == 3 and not options:
            raised = args[0] if args[1] is None else _call("maximum", args[0], args[1])
            return raised if args[2] is None else _call("minimum", raised, args[2])
        raise TypeError(f"np.{function.__name__} cannot be used in a formula over scalars.")

    def _rebind(self, other: object) -> Scalar:
        return NotImplemented  # so `x += y` means `x = x + y`

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imod__ = _rebind
    __iand__ = __ior__ = __ixor__ = _rebind

    def __array__(self, *args: object, **options: object) -> np.ndarray:
        raise TypeError("A formula sees one element at a time, so it cannot make an array.")

    def __bool__(self) -> bool:
        raise TypeError(
            "A formula cannot branch on a value. Use np.where, np.maximum or np.minimum in place "
            "of if, max or min, and & and | in place of and and or."
        )

    def __float__(self) -> float:
        raise TypeError("A formula must use NumPy's functions: np.sqrt, not math.sqrt.")


def _is_uniform(value: object) -> bool:
    return not isinstance(value, Scalar) or value.uniform


def _call(function: str, *args: object) -> Scalar:
    if function not in IN_FORMULAS:
        raise unsupported(f"np.{function}")
    return Scalar("", function, tuple(map(_operand, args)), all(map(_is_uniform, args)))


def _operand(value: object) -> Scalar | float:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    raise TypeError(f"A formula works on its arguments and on numbers, not on {value!r:.60}.")


def _trigamma(x: np.ndarray) -> np.ndarray:
    special = imported("scipy.special")
    # For a negative x, `zeta` would add up -x terms. So it is reflected.
    is_left = (x < 0) & np.isfinite(x)
    right = special.zeta(x.dtype.type(2), np.where(is_left, 1 - x, x))
    wave = np.sin(np.pi * (x - np.rint(x)).astype(np.float64))
    return np.where(is_left, ((np.pi / wave) ** 2 - right).astype(x.dtype), right)


def _i2e(x: np.ndarray) -> np.ndarray:
    special = imported("scipy.special")
    # `ive` is NaN for huge arguments, and the recurrence cancels for small ones.
    recurred = special.i0e(x) - 2 * special.i1e(x) / x
    return np.where(abs(x) < 8, special.ive(x.dtype.type(2), x), recurred)


_WITHOUT_A_UFUNC = {"trigamma": _trigamma, "i2e": _i2e}


def function_named(name: str) -> ScalarFormula:
    """A function of the table, for arrays and scalars. SciPy loads only if an array needs it."""
    if name not in _SPECIAL:
        return getattr(np, name.removeprefix("uniform_"))

    def special(x: Scalar | np.ndarray) -> Scalar | np.ndarray:
        if isinstance(x, Scalar):
            return _call(name, x)
        if name in _WITHOUT_A_UFUNC:
            return _WITHOUT_A_UFUNC[name](np.asarray(x))
        return getattr(imported("scipy.special"), name)(x)

    return special


def rounded(value: object, half: dtypes.DType) -> Scalar:
    """The value, rounded to a 16-bit float type. Only CUDA's emitter can compile this."""
    return Scalar("", f"round_to_{half.name}", (_operand(value),), _is_uniform(value))


def holds_integers(value: Scalar | float | np.ndarray) -> bool:
    """Lets a formula treat integer arrays apart. A `Scalar` is always a float."""
    return not isinstance(value, Scalar | float) and value.dtype.kind in "iu"


class Statement(NamedTuple):
    """`name = function(*args)`, where an argument is an earlier name or a constant."""

    name: str
    function: str
    args: tuple[str | float, ...]
    uniform: bool


class ScalarProgram(NamedTuple):
    """A formula as straight-line code over elements `x0, x1, ...` and uniforms `u0, u1, ...`."""

    num_elements: int
    num_uniforms: int
    steps: tuple[Statement, ...]
    results: tuple[str | float, ...]

    def __eq__(self, other: object) -> bool:
        """Programs are compared as text, so that the constants 0.0 and -0.0 differ."""
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(repr(self))

    def gives_truth_value(self) -> bool:
        """Whether the result is a bool. The program must have steps, and just one result."""
        return FUNCTIONS[self.steps[-1].function].is_predicate


def trace(formula: ScalarFormula, num_elements: int, num_uniforms: int = 0) -> ScalarProgram:
    """Runs `formula(*elements, *uniforms)` on symbols. Equal subexpressions become one step."""
    elements = [Scalar(f"x{i}", "", (), False) for i in range(num_elements)]
    uniforms = [Scalar(f"u{i}", "", (), True) for i in range(num_uniforms)]
    returned = formula(*elements, *uniforms)
    results = [*map(_operand, returned if isinstance(returned, Sequence) else [returned])]
    steps: dict[str, Statement] = {}
    # A stack in place of recursion: a formula may chain thousands of steps.
    pending = _unnamed(results)
    while pending:
        value = pending[-1]
        if waiting := _unnamed(value.args):
            pending += waiting
            continue
        args = _names(value.args)
        step = Statement(f"t{len(steps)}", value.function, args, value.uniform)
        pending.pop().name = steps.setdefault(f"{value.function}{args}", step).name
    return ScalarProgram(num_elements, num_uniforms, tuple(steps.values()), _names(results))


def _unnamed(values: Sequence[Scalar | float]) -> list[Scalar]:
    """The scalars that have no step yet, reversed so that the first is on top of the stack."""
    return [value for value in reversed(values) if isinstance(value, Scalar) and not value.name]


def _names(values: Sequence[Scalar | float]) -> tuple[str | float, ...]:
    return tuple([value.name if isinstance(value, Scalar) else value for value in values])


def evaluate(program: ScalarProgram, elements: Sequence[Scalar | np.ndarray]) -> object:
    """Repeats the steps of a program with one result, on arrays or on other scalars."""
    values = {f"x{position}": x for position, x in enumerate(elements)}
    # Beside a scalar, the other elements may be Python numbers.
    last = next((x for x in elements if isinstance(x, Scalar)), elements[-1])
    for step in program.steps:
        value = function_named(step.function)(*[values.get(str(arg), arg) for arg in step.args])
        if not isinstance(last, Scalar) and value.dtype.kind == "f":
            value = value.astype(last.dtype, copy=False)  # `np.where(c, 1.0, 0.0)` is float64
        values[step.name] = value
    return values[str(program.results[0])]


@lru_cache(maxsize=1024)
def program_of(formula: ScalarFormula, count: int) -> ScalarProgram | None:
    """The program of an elementwise formula, or None if it only works on arrays."""
    try:
        return trace(formula, count)
    except TypeError:
        return None


def float_program(formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> ScalarProgram | None:
    """The program of a formula that maps floats of one dtype, and perhaps bools, to floats."""
    is_uniform = set(operands) <= {operands[-1], np.dtype(bool)}
    if not is_uniform or not dtypes.as_dtype(operands[-1]).is_floating:
        return None
    if (program := program_of(formula, len(operands))) is None or not program.steps:
        return None
    return None if program.gives_truth_value() else program
