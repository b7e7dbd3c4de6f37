"""Makes a user's function safe to run as a kernel: it cannot change a tensor, or hide an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from eagerflow import dtypes
from eagerflow.core.interpreters import Interpreter, only
from eagerflow.core.op import AnyOp, Attrs, Inputs
from eagerflow.core.tensor import Convertible, Tensor
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.scalar import Scalar, ScalarFormula, ScalarProgram, evaluate, trace


class _NoTensors(Interpreter):
    """Refuses tensors inside a user's kernel: one that is not an input would get no gradient."""

    def __init__(self, name: str) -> None:
        self._name = name

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> NoReturn:
        self._refuse()

    def escaped(self, tensor: Tensor) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"The function of the op {self._name} uses tensors or variables, but must work on its "
            "NumPy arrays alone. Pass them as inputs. A function that is made of ops needs no "
            "define_op: to give it a gradient of its own, use custom_gradient."
        )


def call_on_copies(name: str, call: Callable[..., object], arrays: Sequence[np.ndarray]) -> object:
    """Calls a user's function on copies of the arrays, and raises if it wrote to one.

    Read-only views would be cheaper, but some compiled code refuses them, and some ignores the
    flag.
    """
    copies = [array.copy() for array in arrays]
    with only([_NoTensors(name)]):
        result = call(*copies)
    for position, (copy, array) in enumerate(zip(copies, arrays, strict=True)):
        # Comparing bytes is slower, and needed only where there are NaNs.
        if not np.array_equal(copy, array) and copy.tobytes() != array.tobytes():
            raise ValueError(
                f"the function wrote to its input {position}, but tensors are immutable. Work on "
                "a copy, and write `x = x + y` in place of `x += y`."
            )
    return result


def in_precision(is_complex: bool, precision: dtypes.DType) -> dtypes.DType:
    """The real dtype `precision`, or the complex one that goes with it."""
    if not is_complex:
        return precision
    return dtypes.complex128 if precision is dtypes.float64 else dtypes.complex64


def as_result(name: str, value: object, precision: dtypes.DType | None, copy: bool) -> np.ndarray:
    """What a function returned, as an array whose floats have the inputs' precision."""
    if not isinstance(value, np.ndarray | np.generic | int | float | complex) or isinstance(
        value, np.ma.MaskedArray
    ):
        hint = ""
        if isinstance(value, tuple):
            hint = " For several outputs, define it with num_outputs."
        elif isinstance(value, Convertible):
            hint = " To give a function of tensors its own gradient, use custom_gradient."
        raise TypeError(
            f"The function of the op {name} must return a NumPy array or a number, not "
            f"{'None' if value is None else type(value).__name__}.{hint}"
        )
    array = np.asarray(value)
    # A Python integer counts as a float, as among the inputs: think of `max(x, 0)`.
    if precision is not None and (array.dtype.kind in "fc" or type(value) is int):
        dtype = in_precision(array.dtype.kind == "c", precision)
    else:
        try:
            dtype = dtypes.as_dtype(array.dtype)
        except TypeError:
            raise TypeError(
                f"The function of the op {name} returned an array of {array.dtype}, which a tensor "
                "cannot hold."
            ) from None
    return array.astype(dtypes.numpy_dtype(dtype), order="C", copy=copy)


def as_formula(name: str, call: Callable[..., object], num_inputs: int) -> ScalarFormula:
    """Calls the function once, on symbols, and returns a formula that repeats its steps."""

    def one_result(*scalars: Scalar) -> Scalar:
        with only([_NoTensors(name)]):
            result = call(*scalars)
        if not isinstance(result, Scalar):
            raise TypeError(f"It must return one value, computed from its inputs: {result!r:.60}.")
        return result

    try:
        program = trace(one_result, num_inputs)
        _check_formula(program)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"The function of the op {name} is not an elementwise formula. {error} Without "
            "elementwise=True it may use any code."
        ) from error

    return lambda *inputs: evaluate(program, inputs)


def _check_formula(program: ScalarProgram) -> None:
    """Refuses what NumPy and a compiled loop would compute differently."""
    truth_values: set[str | float] = set()
    for step in program.steps:
        if FUNCTIONS[step.function].is_predicate:
            truth_values.add(step.name)
        elif truth_values.issuperset(step.args):
            raise TypeError(
                f"It applies np.{step.function} to truth values. Use & and |, or np.where(c, 1, 0)."
            )
    used = {arg for step in program.steps for arg in step.args}
    for position in range(program.num_elements):
        if f"x{position}" not in used:
            raise TypeError(f"It computes nothing from its input {position}.")
    if program.gives_truth_value():
        raise TypeError("It must return floats. Use np.where(c, 1, 0).")
