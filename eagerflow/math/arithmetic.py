"""Arithmetic, element by element."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array import casting
from eagerflow.array.casting import cast, imag, real
from eagerflow.array.creation import zeros_like
from eagerflow.array.selecting import drop_where, keep_where
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Joint, keep_all, keep_inputs, keep_output, passthrough
from eagerflow.core.elementwise import Binary, binary, binary_function, elementwise, operands, unary
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import COMPLEX, FLOAT, INEXACT, NUMERIC, REAL, SIGNED
from eagerflow.kernels import Array, cuda, usually
from eagerflow.kernels.cpu.copies import LARGE
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.expr import FLOATS
from eagerflow.kernels.formulas import X
from eagerflow.kernels.precision import accurate_sum
from eagerflow.kernels.scalar import Scalar, holds_integers


def _nonzero(divisor: X) -> X:
    if holds_integers(divisor) and not usually(divisor):
        raise ValueError("integer division by zero")
    return divisor


add = binary(
    "AddV2",
    np.add,
    NUMERIC,
    [passthrough, passthrough],
    doc="`x + y`.",
    mismatch=errors.InvalidArgumentError,
)
subtract = binary("Sub", np.subtract, NUMERIC, [passthrough, lambda g: -g], doc="`x - y`.")
MUL: Op[Tensor] = elementwise(
    "Mul",
    np.multiply,
    NUMERIC,
    [lambda g, x, y: MUL.run((g, y)), lambda g, x, y: MUL.run((g, x))],
    keep_inputs,
)
multiply = binary_function(MUL, doc="`x * y`.")
product_or_zero: Binary = binary(
    "ProductOrZero",
    lambda x, y: np.where((x == 0) | (y == 0), 0, x * y),
    INEXACT,
    [lambda g, x, y: product_or_zero(g, y), lambda g, x, y: product_or_zero(g, x)],
    keep_inputs,
    doc="`x * y`, and 0 where either is 0, whatever the other is. Its slopes are the product's.",
)
REAL_DIV = elementwise(
    "RealDiv",
    np.divide,
    INEXACT,
    [lambda g, y, quotient: g / y, lambda g, y, quotient: -g * (quotient / y)],
    lambda inputs, output: (inputs[1], output),
)
divide_no_nan: Binary = binary(
    "DivNoNan",
    lambda x, y: np.where(y == 0, 0, x / y),
    INEXACT,
    [
        lambda g, x, y, quotient: divide_no_nan(g, y),
        lambda g, x, y, quotient: -g * divide_no_nan(quotient, y),
    ],
    keep_all,
    doc="`x / y`, or zero where `y` is zero.",
)
floordiv = binary(
    "FloorDiv",
    lambda x, y: np.floor_divide(x, _nonzero(y)) if holds_integers(x) else np.floor(x / y),
    REAL,
    doc="`x / y`, rounded down.",
)
floormod = binary(
    "FloorMod",
    lambda x, y: np.remainder(x, _nonzero(y)),
    REAL,
    [lambda g, x, y: g, lambda g, x, y: -g * floordiv(x, y)],
    keep_inputs,
    doc="The remainder of `floordiv`, which has the sign of `y`.",
)
negative = unary("Neg", np.negative, SIGNED, lambda g: -g, doc="`-x`.")
square = unary("Square", np.square, NUMERIC, lambda g, x: g * (x + x), keep_inputs, doc="`x * x`.")
reciprocal = unary(
    "Reciprocal",
    np.reciprocal,
    INEXACT,
    lambda g, y: product_or_zero(product_or_zero(-g, y), y),
    keep_output,
    doc="`1 / x`.",
)
squared_difference = binary(
    "SquaredDifference",
    lambda x, y: np.square(x - y),
    REAL,
    [lambda g, x, y: 2.0 * g * (x - y), lambda g, x, y: 2.0 * g * (y - x)],
    keep_inputs,
    doc="`(x - y) ** 2`.",
)
maximum = binary(
    "Maximum",
    np.maximum,
    REAL,
    [lambda g, x, y: keep_where(x >= y, g), lambda g, x, y: drop_where(x >= y, g)],
    keep_inputs,
    doc="The greater of `x` and `y`. In a tie, the gradient goes to `x`.",
)
minimum = binary(
    "Minimum",
    np.minimum,
    REAL,
    [lambda g, x, y: keep_where(x <= y, g), lambda g, x, y: drop_where(x <= y, g)],
    keep_inputs,
    doc="The lesser of `x` and `y`. In a tie, the gradient goes to `x`.",
)
floor = unary("Floor", np.floor, FLOAT, doc="`x` rounded down. It has no gradient.")
ceil = unary("Ceil", np.ceil, FLOAT, doc="`x` rounded up. It has no gradient.")
round = unary(
    "Round",
    lambda x: x if holds_integers(x) else np.rint(x),
    REAL,
    doc="`x` rounded to the nearest integer, and in a tie to the even one. It has no gradient.",
)
ABS = elementwise("Abs", np.absolute, REAL, [lambda g, x: g * sign(x)], keep_inputs)
SIGN = elementwise("Sign", np.sign, REAL, [lambda g: zeros_like(g)])


def _direction(x: Tensor, length: Tensor) -> Tensor:
    """`x / length`, part by part: a complex division takes `1 / length`, which may overflow."""
    return casting.complex(divide_no_nan(real(x), length), divide_no_nan(imag(x), length))


COMPLEX_ABS: Op[Tensor] = Op(
    "ComplexAbs",
    np.absolute,
    [COMPLEX],
    [lambda g, x, length: cast(g, x.dtype) * _direction(x, length)],
    keep_all,
    pointwise=True,
)


def _add_n(first: Array, *others: Array) -> Array:
    shape = first.shape
    for other in others:
        if other.shape != shape:
            raise ValueError("the operands must have the same shape")
    if len(others) == 1:
        return first + others[0]
    if len(others) < 4:
        return sum(others, first)
    if first.size <= 1024 and type(first) is np.ndarray:  # two calls, however many there are
        return accurate_sum(np.array((first, *others)), (0,), False)
    middle = len(others) // 2  # pairwise, so that rounding errors do not pile up
    return _add_n(first, *others[:middle]) + _add_n(*others[middle:])


def _in_pairs(*terms: Scalar) -> Scalar:
    half = len(terms) // 2
    return _in_pairs(*terms[:half]) + _in_pairs(*terms[half:]) if half else terms[0]


def _add_n_on_cpu(*terms: np.ndarray) -> np.ndarray:
    first = terms[0]
    is_ours = first.size >= LARGE and first.dtype in FLOATS and 2 <= len(terms) <= 4
    if is_ours and all(term.shape == first.shape for term in terms):
        return run_fused(_in_pairs, terms, first.dtype)
    return _add_n(*terms)


ADD_N: Op[Tensor] = Op(
    "AddN",
    _add_n,
    [NUMERIC],
    Joint(lambda g, wanted: [g] * len(wanted)),
    linear=True,
    widens=True,
    formula=_in_pairs,
    fast=Kernels(cpu=_add_n_on_cpu, cpu_small=_add_n, cuda=cuda.kernel("loops.add_n", _add_n)),
)


def add_n(inputs: Sequence[TensorLike], name: str | None = None) -> Tensor:
    """The sum of tensors of one shape."""
    if isinstance(inputs, Convertible) or not (terms := list(inputs)):
        raise ValueError("AddN needs a list of at least one tensor.")
    return ADD_N.run(operands("AddN", terms))


def truediv(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x / y`. Integers become floats first."""
    if type(x) is not Tensor or type(y) is not Tensor:
        x, y = operands("RealDiv", (x, y))
    dtype = x._kind.dtype
    if dtype is not y._kind.dtype:
        raise TypeError(
            f"RealDiv({x._describe()}, {y._describe()}): the operands must have the same dtype."
        )
    if dtype.is_integer:
        wide = dtypes.float32 if dtype.size <= 2 else dtypes.float64
        x, y = cast(x, wide), cast(y, wide)
    return REAL_DIV.run((x, y))


def scalar_mul(scalar: TensorLike, x: TensorLike, name: str | None = None) -> Usually[Tensor]:
    """`scalar * x`. An `IndexedSlices` stays sparse."""
    values, scalar = operands("Mul", (x.values if isinstance(x, IndexedSlices) else x, scalar))
    if scalar._array.ndim:
        raise ValueError(f"scalar_mul needs a scalar, got {scalar._describe()}.")
    product = scalar * values
    return x._with_values(product) if isinstance(x, IndexedSlices) else product


def abs(x: TensorLike, name: str | None = None) -> Tensor:
    """The absolute value, which is real for complex numbers too. Its gradient at 0 is 0."""
    x = as_tensor(x)
    return (COMPLEX_ABS if x.dtype.is_complex else ABS).run((x,))


def sign(x: TensorLike, name: str | None = None) -> Tensor:
    """`x / abs(x)`, and 0 at 0."""
    x = as_tensor(x)
    return _direction(x, abs(x)) if x.dtype.is_complex else SIGN.run((x,))
