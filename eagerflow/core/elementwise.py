"""Ops that apply one scalar formula to each element, and their public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from eagerflow import dtypes
from eagerflow.core.conversion import as_tensor, as_tensors
from eagerflow.core.derivatives import Derivative, Keeps, keep_nothing
from eagerflow.core.op import Location, Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.kernels.scalar import ScalarFormula


def elementwise(
    name: str,
    formula: ScalarFormula,
    accepts: dtypes.Family,
    derivatives: Sequence[Derivative | None] = (),
    keeps: Keeps = keep_nothing,
    location: Location = Location.INPUTS,
) -> Op[Tensor]:
    """Declares an op whose kernel is a formula over scalars: see `eagerflow.kernels.scalar`.

    Each derivative multiplies its first argument by a partial derivative, so it serves reverse
    and forward mode alike.
    """
    return Op(
        name,
        formula,
        [accepts],
        derivatives,
        keeps,
        location=location,
        elementwise=True,
        holomorphic=True,
        broadcasts=True,
    )


class Unary(Protocol):
    def __call__(self, x: TensorLike, name: str | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor: ...


def operands(
    op_name: str, values: Sequence[TensorLike], mismatch: type[Exception] = TypeError
) -> tuple[Tensor, ...]:
    """`as_tensors`, with an error that names the op and every operand."""
    try:
        return as_tensors(values)
    except TypeError as error:
        described = [
            value._as_tensor()._describe() if isinstance(value, Convertible) else f"{value!r:.40}"
            for value in values[:8]
        ]
        raise mismatch(f"{op_name}({', '.join(described)}): {error}") from None


def unary(
    op_name: str,
    formula: ScalarFormula,
    accepts: dtypes.Family,
    derivative: Derivative | None = None,
    keeps: Keeps = keep_nothing,
    *,
    doc: str,
) -> Unary:
    """Declares an elementwise op of one input, and returns its public function."""
    run = elementwise(op_name, formula, accepts, [derivative] if derivative else (), keeps).run

    def function(x: TensorLike, name: str | None = None) -> Tensor:
        return run((x if type(x) is Tensor else as_tensor(x),))

    function.__doc__ = doc
    function.__name__ = function.__qualname__ = op_name
    return function


def binary(
    op_name: str,
    formula: ScalarFormula,
    accepts: dtypes.Family,
    derivatives: Sequence[Derivative | None] = (),
    keeps: Keeps = keep_nothing,
    *,
    doc: str,
    mismatch: type[Exception] = TypeError,
) -> Binary:
    """Declares an elementwise op of two inputs, and returns its public function."""
    return binary_function(
        elementwise(op_name, formula, accepts, derivatives, keeps), doc, mismatch
    )


def binary_function(op: Op[Tensor], doc: str, mismatch: type[Exception] = TypeError) -> Binary:
    """The public function of an op with two inputs.

    `mismatch` is raised for a Python number that does not fit the other operand's dtype.
    """
    run, op_name = op.run, op.name

    def function(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
        if type(x) is Tensor:
            if type(y) is Tensor:
                return run((x, y))
            if type(y) is float and x._kind.dtype.is_floating:
                return run((x, as_tensor(y, x._kind.dtype)))
            if isinstance(y, Convertible):
                return run((x, y._as_tensor()))
            if type(y) is int and x._kind.dtype.is_numeric:
                return run((x, as_tensor(y, x._kind.dtype)))
        elif type(x) is float and type(y) is Tensor and y._kind.dtype.is_floating:
            return run((as_tensor(x, y._kind.dtype), y))
        return run(operands(op_name, (x, y), mismatch))

    function.__doc__ = doc
    function.__name__ = function.__qualname__ = op_name
    return function
