"""Binds Python's operators, and the conversions that run ops, to the classes of `core`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array import gathering, joining, subscripts
from eagerflow.array.casting import cast
from eagerflow.core import conversion
from eagerflow.core.elementwise import operands
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Operand, Tensor, TensorLike
from eagerflow.math import arithmetic, comparisons, exponentials, products
from eagerflow.variables.variable import Variable

_Operator = Callable[..., Tensor]


def _reflected(function: _Operator) -> _Operator:
    return lambda y, x: function(x, y)


def _on_a_variable(function: _Operator) -> _Operator:
    """The operator for a variable. It reads first, so that `function` takes its fast path."""

    def operator(variable: Variable, other: TensorLike) -> Tensor:
        result = function(variable._as_tensor(), other)
        result._origin = variable._origin
        return result

    return operator


def _logical_or_bitwise(logical: _Operator, bitwise: _Operator) -> _Operator:
    def operator(*values: TensorLike) -> Tensor:
        tensors = conversion.as_tensors(values)
        return (logical if tensors[0].dtype.is_bool else bitwise)(*tensors)

    return operator


def _equality(compare: _Operator, when_different: bool) -> Callable[..., Tensor | bool]:
    def operator(x: Operand, y: TensorLike | None) -> Tensor | bool:
        if y is None:
            return when_different
        tensors = operands(compare.__name__, (x, y))
        try:
            return compare(*tensors)
        except errors.InvalidArgumentError:
            try:
                np.broadcast_shapes(*[tensor._array.shape for tensor in tensors])
            except ValueError:
                return conversion.as_tensor(when_different)
            raise

    return operator


def _round(x: Operand, ndigits: int | None = None) -> Tensor:
    if not ndigits:
        return arithmetic.round(x)
    tensor = x._as_tensor()
    if tensor.dtype.is_integer and ndigits > 0:
        return tensor
    scale = 10.0**ndigits
    return cast(arithmetic.round(cast(tensor, dtypes.float64) * scale) / scale, tensor.dtype)


def _iterate(x: Operand) -> Iterator[Tensor]:
    if x.shape.rank == 0:
        raise TypeError("Cannot iterate over a scalar tensor.")
    return iter(joining.unstack(x))


_WITH_REFLECTION: dict[str, _Operator] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.truediv,
    "floordiv": arithmetic.floordiv,
    "mod": arithmetic.floormod,
    "pow": exponentials.pow,
    "matmul": products.matmul,
    "and": _logical_or_bitwise(comparisons.logical_and, comparisons.bitwise_and),
    "or": _logical_or_bitwise(comparisons.logical_or, comparisons.bitwise_or),
    "xor": _logical_or_bitwise(comparisons.logical_xor, comparisons.bitwise_xor),
}
_OPERATORS: dict[str, Callable[..., object]] = {
    **_WITH_REFLECTION,
    **{f"r{name}": _reflected(function) for name, function in _WITH_REFLECTION.items()},
    "neg": arithmetic.negative,
    "abs": arithmetic.abs,
    "invert": _logical_or_bitwise(comparisons.logical_not, comparisons.invert),
    "lt": comparisons.less,
    "le": comparisons.less_equal,
    "gt": comparisons.greater,
    "ge": comparisons.greater_equal,
    "eq": _equality(comparisons.equal, False),
    "ne": _equality(comparisons.not_equal, True),
    "getitem": subscripts.getitem,
    "iter": _iterate,
    "round": _round,
}
for _name, _function in _OPERATORS.items():
    setattr(Operand, f"__{_name}__", _function)
for _name in ("add", "sub", "mul", "truediv"):
    setattr(Variable, f"__{_name}__", _on_a_variable(_WITH_REFLECTION[_name]))
    setattr(Variable, f"__r{_name}__", _on_a_variable(_reflected(_WITH_REFLECTION[_name])))

IndexedSlices._as_tensor = gathering.densify  # type: ignore[method-assign, assignment]
conversion.stack = joining.stack
