"""One formula, every device.

A formula is a Python function over scalars, written with operators and NumPy's functions. Called on
arrays it simply computes. Called on `Scalar`s it yields a `ScalarProgram`, from which a back end
writes the source of a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from eagerflow import dtypes

PREDICATES = frozenset(
    "equal not_equal less less_equal greater greater_equal isnan isinf isfinite "
    "logical_and logical_or logical_xor logical_not".split()
)
_ON_BOOLS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


class Scalar(NDArrayOperatorsMixin):
    """A symbolic number: an input, or a NumPy function of other scalars and constants.

    A uniform scalar is the same for every element, as a learning rate is.
    """

    def __init__(self, name: str, function: str, args: tuple[Any, ...], uniform: bool) -> None:
        self.name = name
        self.function = function
        self.args = args
        self.uniform = uniform

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options:
            raise TypeError(f"A formula can only call np.{name} plainly: without out= or the like.")
        if name == "power" and isinstance(args[1], int | float) and args[1] == 2:
            return _call("multiply", args[0], args[0])
        return _call(_ON_BOOLS.get(name, name), *args)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return _call("where", *args)
        if function is np.clip and len(args) == 3 and not options:
            raised = args[0] if args[1] is None else _call("maximum", args[0], args[1])
            return raised if args[2] is None else _call("minimum", raised, args[2])
        raise TypeError(f"np.{function.__name__} cannot be used in a formula over scalars.")

    def _rebind(self, other: Any) -> Any:
        return NotImplemented  # so `x += y` means `x = x + y`

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imod__ = _rebind
    __iand__ = __ior__ = __ixor__ = _rebind

    def __bool__(self) -> bool:
        raise TypeError(
            "A formula cannot branch on a value. Use np.where, np.maximum or np.minimum in place "
            "of if, max or min, and & and | in place of and and or."
        )

    def __float__(self) -> float:
        raise TypeError("A formula must use NumPy's functions: np.sqrt, not math.sqrt.")


def _call(function: str, *args: Any) -> Scalar:
    operands = tuple(map(_operand, args))
    uniform = all(arg.uniform for arg in operands if isinstance(arg, Scalar))
    return Scalar("", function, operands, uniform)


def _operand(value: Any) -> Scalar | float:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    raise TypeError(f"A formula works on its arguments and on numbers, not on {value!r:.60}.")


def holds_integers(value: Any) -> bool:
    """Lets a formula treat integer arrays apart. A `Scalar` is always a float."""
    return not isinstance(value, Scalar) and value.dtype.kind in "iu"


class Statement(NamedTuple):
    """`name = function(*args)`, where an argument is an earlier name or a constant."""

    name: str
    function: str
    args: tuple[str | float, ...]
    uniform: bool

    def template(self, templates: Mapping[str, str]) -> str:
        """How a back end writes this step's function."""
        if self.function not in templates:
            raise TypeError(
                f"np.{self.function} cannot be used in a compiled formula. These can: "
                f"{', '.join(sorted(templates))}."
            )
        return templates[self.function]


class ScalarProgram(NamedTuple):
    """A formula as straight-line code over elements `x0, x1, ...` and uniforms `u0, u1, ...`."""

    num_elements: int
    num_uniforms: int
    steps: tuple[Statement, ...]
    results: tuple[str | float, ...]

    def with_powers_as_roots(self) -> tuple[list[str | float], ScalarProgram]:
        """The uniform exponents of elements, and the program for when all of them are 1/2."""
        varying = {f"x{i}" for i in range(self.num_elements)}
        varying.update(step.name for step in self.steps if not step.uniform)
        exponents, steps = [], []
        for step in self.steps:
            if step.function == "power" and not step.uniform and step.args[1] not in varying:
                exponents.append(step.args[1])
                step = step._replace(function="sqrt", args=step.args[:1])
            steps.append(step)
        return exponents, self._replace(steps=tuple(steps))


def trace(formula: Callable[..., Any], num_elements: int, num_uniforms: int = 0) -> ScalarProgram:
    """Runs `formula(*elements, *uniforms)` on symbols. Equal subexpressions become one step."""
    elements = [Scalar(f"x{i}", "", (), False) for i in range(num_elements)]
    uniforms = [Scalar(f"u{i}", "", (), True) for i in range(num_uniforms)]
    returned = formula(*elements, *uniforms)
    steps: dict[str, Statement] = {}

    def name_of(value: Scalar | float) -> str | float:
        if not isinstance(value, Scalar):
            return value
        if not value.name:
            args = tuple(map(name_of, value.args))
            step = Statement(f"t{len(steps)}", value.function, args, value.uniform)
            value.name = steps.setdefault(f"{value.function}{args}", step).name
        return value.name

    values = returned if isinstance(returned, Sequence) else [returned]
    results = tuple([name_of(_operand(value)) for value in values])
    return ScalarProgram(num_elements, num_uniforms, tuple(steps.values()), results)


@lru_cache(maxsize=1024)
def program_of(formula: Callable[..., Any], count: int) -> ScalarProgram | None:
    """That of an elementwise formula, unless it uses something that only arrays have."""
    try:
        return trace(formula, count)
    except TypeError:
        return None


def float_program(
    formula: Callable[..., Any], operands: tuple[np.dtype, ...], supported: Container[str]
) -> ScalarProgram | None:
    """The program of a formula that maps floats of one dtype to floats, in supported steps."""
    if len(set(operands)) > 1 or not dtypes.as_dtype(operands[0]).is_floating:
        return None
    if (program := program_of(formula, len(operands))) is None:
        return None
    functions = [step.function for step in program.steps]
    if not functions or functions[-1] in PREDICATES:
        return None
    return program if all(function in supported for function in functions) else None
