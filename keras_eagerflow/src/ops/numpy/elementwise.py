"""Arithmetic, functions and comparisons."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import (
    as_float,
    as_floats,
    as_number,
    convert_to_tensor,
    on_floats,
    promoted,
)

_Function: TypeAlias = Callable[..., Tensor]


def _on_pairs(function: _Function, for_bools: _Function | None = None) -> _Function:
    """Promotes two operands to one dtype. Bools go to `for_bools`, or else count as int32."""

    def promoting(x1: TensorLike, x2: TensorLike) -> Tensor:
        x, y = promoted(x1, x2)
        if x.dtype.is_bool:
            return for_bools(x, y) if for_bools else function(as_number(x), as_number(y))
        return function(x, y)

    return promoting


def _on_bools(function: _Function) -> _Function:
    return lambda *values: function(*[convert_to_tensor(x, tf.bool) for x in values])


def _test_of_floats(function: _Function, otherwise: bool) -> _Function:
    def test(x: TensorLike) -> Tensor:
        x = convert_to_tensor(x)
        if x.dtype.is_complex:
            both = tf.logical_and if otherwise else tf.logical_or
            return both(function(tf.math.real(x)), function(tf.math.imag(x)))
        return function(x) if x.dtype.is_floating else tf.fill(x.shape, otherwise)

    return test


sin, cos, tan, sinh, cosh, tanh = map(
    on_floats, (tf.sin, tf.cos, tf.tan, tf.sinh, tf.cosh, tf.tanh)
)
arcsin, arccos, arctan = map(on_floats, (tf.asin, tf.acos, tf.atan))
arcsinh, arccosh, arctanh = map(on_floats, (tf.asinh, tf.acosh, tf.atanh))
exp, expm1, log, log1p = map(on_floats, (tf.exp, tf.math.expm1, tf.math.log, tf.math.log1p))
sqrt, reciprocal, floor, ceil = map(
    on_floats, (tf.sqrt, tf.math.reciprocal, tf.floor, tf.math.ceil)
)
log2 = on_floats(lambda x: tf.math.log(x) / math.log(2))
log10 = on_floats(lambda x: tf.math.log(x) / math.log(10))
i0 = on_floats(lambda x: tf.math.bessel_i0e(x) * tf.exp(tf.abs(x)))

add, multiply = _on_pairs(tf.add, tf.logical_or), _on_pairs(tf.multiply, tf.logical_and)
maximum, minimum = _on_pairs(tf.maximum, tf.logical_or), _on_pairs(tf.minimum, tf.logical_and)
subtract, power = _on_pairs(tf.subtract), _on_pairs(tf.pow)
mod, floor_divide = _on_pairs(tf.math.floormod), _on_pairs(tf.math.floordiv)
equal, not_equal = _on_pairs(tf.equal), _on_pairs(tf.not_equal)
less, less_equal = _on_pairs(tf.less), _on_pairs(tf.less_equal)
greater, greater_equal = _on_pairs(tf.greater), _on_pairs(tf.greater_equal)
logical_and, logical_or = _on_bools(tf.logical_and), _on_bools(tf.logical_or)
logical_xor, logical_not = _on_bools(tf.math.logical_xor), _on_bools(tf.logical_not)
bitwise_and = _on_pairs(Tensor.__and__, tf.logical_and)
bitwise_or = _on_pairs(Tensor.__or__, tf.logical_or)
bitwise_xor = _on_pairs(Tensor.__xor__, tf.math.logical_xor)
isnan, isinf = _test_of_floats(tf.math.is_nan, False), _test_of_floats(tf.math.is_inf, False)
isfinite = _test_of_floats(tf.math.is_finite, True)
isposinf = _test_of_floats(lambda x: x == math.inf, False)
isneginf = _test_of_floats(lambda x: x == -math.inf, False)


def _power_of_two(exponent: Tensor) -> Tensor:
    """`2 ** exponent` in the exponent's integer dtype, in which it wraps around."""
    return tf.pow(tf.cast(2, exponent.dtype), exponent)


def _shifted_right(x: Tensor, places: Tensor) -> Tensor:
    """Divides in two steps, since `2 ** places` may not fit the dtype."""
    places = tf.minimum(places, 8 * x.dtype.size - (not x.dtype.is_unsigned))
    return x // _power_of_two(places // 2) // _power_of_two(places - places // 2)


left_shift = bitwise_left_shift = _on_pairs(lambda x, places: x * _power_of_two(places))
right_shift = bitwise_right_shift = _on_pairs(_shifted_right)


def bitwise_invert(x: TensorLike) -> Tensor:
    return ~convert_to_tensor(x)


bitwise_not = bitwise_invert


def divide(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = as_floats(x1, x2)
    return x / y


true_divide = divide


def divide_no_nan(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = as_floats(x1, x2)
    return tf.math.divide_no_nan(x, y)


def arctan2(x1: TensorLike, x2: TensorLike) -> Tensor:
    y, x = as_floats(x1, x2)
    return tf.atan2(y, x)


def absolute(x: TensorLike) -> Tensor:
    x = convert_to_tensor(x)
    return x if x.dtype.is_bool or x.dtype.is_unsigned else tf.abs(x)


abs = absolute


def negative(x: TensorLike) -> Tensor:
    return -convert_to_tensor(x)


def sign(x: TensorLike) -> Tensor:
    return tf.sign(convert_to_tensor(x))


def signbit(x: TensorLike) -> Tensor:
    x = as_number(x)
    return (tf.bitcast(x, f"int{8 * x.dtype.size}") if x.dtype.is_floating else x) < 0


def square(x: TensorLike) -> Tensor:
    return tf.square(as_number(x))


def copy(x: TensorLike) -> Tensor:
    return tf.identity(convert_to_tensor(x))


def real(x: TensorLike) -> Tensor:
    return tf.math.real(convert_to_tensor(x))


def imag(x: TensorLike) -> Tensor:
    return tf.math.imag(convert_to_tensor(x))


def conjugate(x: TensorLike) -> Tensor:
    return tf.math.conj(convert_to_tensor(x))


conj = conjugate


def isreal(x: TensorLike) -> Tensor:
    return as_number(imag(x)) == 0


def trunc(x: TensorLike) -> Tensor:
    x = convert_to_tensor(x)
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x)) if x.dtype.is_floating else x


def round(x: TensorLike, decimals: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    if not decimals or (decimals > 0 and not x.dtype.is_floating):
        return tf.round(x) if x.dtype.is_floating else x
    factor = 10.0 ** math.fabs(decimals)
    wide = tf.cast(x, tf.float64 if x.dtype.is_integer else x.dtype)
    rounded = tf.round(wide * factor) / factor if decimals > 0 else tf.round(wide / factor) * factor
    return tf.cast(rounded, x.dtype)


def clip(x: TensorLike, x_min: TensorLike, x_max: TensorLike) -> Tensor:
    x = as_number(x)
    return tf.clip_by_value(x, convert_to_tensor(x_min, x.dtype), convert_to_tensor(x_max, x.dtype))


def where(
    condition: TensorLike, x1: TensorLike | None = None, x2: TensorLike | None = None
) -> Tensor | tuple[Tensor, ...]:
    return nonzero(condition) if x1 is None or x2 is None else chosen(condition, x1, x2)


def chosen(condition: TensorLike, x1: TensorLike, x2: TensorLike) -> Tensor:
    """`where` with both branches, which it promotes to one dtype."""
    x, y = promoted(x1, x2)
    return tf.where(convert_to_tensor(condition, tf.bool), x, y)


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    return tuple(tf.unstack(tf.cast(tf.where(convert_to_tensor(x, tf.bool)), tf.int32), axis=1))


def select(
    condlist: Sequence[TensorLike], choicelist: Sequence[TensorLike], default: TensorLike = 0
) -> Tensor:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = chosen(condition, choice, result)
    return result


def sinc(x: TensorLike) -> Tensor:
    """Near 0 it is the Taylor series, because the derivative of the quotient cancels there."""
    angle = as_float(x) * math.pi
    is_small = tf.abs(angle) < 0.25
    squared, series = tf.square(tf.where(is_small, angle, 0)), tf.ones_like(angle)
    for n in range(12, 0, -2):
        series = 1 - series * squared / (n * (n + 1))
    return tf.where(is_small, series, tf.sin(angle) / angle)


def heaviside(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, at_zero = as_floats(x1, x2)
    return tf.where(x == 0, at_zero, tf.stop_gradient(tf.maximum(tf.sign(x), 0)))


def logaddexp(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = as_floats(x1, x2)
    # With `maximum` and `abs`, two equal inputs would get the slopes 1 and 0, and not a half each.
    larger, smaller = tf.where(x >= y, x, y), tf.where(x >= y, y, x)
    gap = smaller - larger  # NaN for two equal infinities
    return tf.where(tf.math.is_nan(gap), x + y, larger + tf.math.log1p(tf.exp(gap)))


def logaddexp2(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = as_floats(x1, x2)
    return logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


def ldexp(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, exponent = convert_to_tensor(x1), convert_to_tensor(x2)
    if not exponent.dtype.is_integer:
        raise TypeError(f"The exponent of ldexp must be of integers, not {exponent.dtype.name}.")
    x, wide = as_float(promoted(x, exponent)[0]), tf.cast(exponent, tf.float64)
    half = tf.floor(wide / 2)  # the whole power may overflow where the result does not
    return tf.cast(
        tf.cast(x, tf.float64) * tf.pow(np.float64(2), half) * tf.pow(np.float64(2), wide - half),
        x.dtype,
    )


def nextafter(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, goal = as_floats(x1, x2)
    integer = f"int{8 * x.dtype.size}"
    size, grows = tf.bitcast(tf.abs(x), integer), (x == 0) | ((goal > x) == (x > 0))
    moved = tf.bitcast(size + tf.cast(tf.where(grows, 1, -1), integer), x.dtype)
    moved = tf.where((x < 0) | ((x == 0) & (goal < 0)), -moved, moved)
    found = tf.where(
        x == goal,
        goal,
        tf.where(tf.math.is_nan(x + goal * 0) & ~tf.math.is_inf(goal), x + goal, moved),
    )
    found = tf.stop_gradient(tf.where(tf.math.is_nan(x), x, found))
    return tf.where(tf.math.is_finite(x), found + (x - tf.stop_gradient(x)), found)


def nan_to_num(
    x: TensorLike, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    x = convert_to_tensor(x)
    if not x.dtype.is_floating:
        return x
    highest = float(x.dtype.max) if posinf is None else posinf
    lowest = float(x.dtype.min) if neginf is None else neginf
    finite = chosen(x == math.inf, highest, chosen(x == -math.inf, lowest, x))
    return chosen(tf.math.is_nan(x), nan, finite)


def isclose(
    x1: TensorLike, x2: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    x, y = promoted(x1, x2)
    if not (x.dtype.is_floating or x.dtype.is_complex):
        return x == y
    is_close = (x == y) | (isfinite(y) & (tf.abs(x - y) <= atol + rtol * tf.abs(y)))
    return is_close | (isnan(x) & isnan(y)) if equal_nan else is_close


def gcd(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = map(absolute, promoted(x1, x2))
    if not x.dtype.is_integer:
        raise TypeError(f"gcd and lcm need integers, not {x.dtype.name}.")

    def reduced(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return tf.where(y == 0, x, y), x % tf.maximum(y, 1)

    both = x + tf.zeros_like(y), y + tf.zeros_like(x)
    return tf.while_loop(lambda x, y: tf.reduce_any(y != 0), reduced, both)[0]


def lcm(x1: TensorLike, x2: TensorLike) -> Tensor:
    x, y = map(absolute, promoted(x1, x2))
    return x // tf.maximum(gcd(x, y), 1) * y


def vectorize(
    pyfunc: _Function, *, excluded: set[int] | None = None, signature: str | None = None
) -> _Function:
    def vmap(function: _Function, in_axes: tuple[int | None, ...] = (0,)) -> _Function:
        return tf.autodiff.vmap(function, in_axes)

    return private.vectorize_impl(pyfunc, vmap, excluded=excluded, signature=signature)
