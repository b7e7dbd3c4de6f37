"""The C library's functions for whole vectors, in float32 and float64, without branches.

Each reduces its argument to a small range, evaluates a polynomial there, and undoes the reduction.
`functions.FUNCTIONS` names them, and docs/scalar-functions.md has their error bounds.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from eagerflow.kernels import coefficients
from eagerflow.kernels.expr import Expr, Number, apply, minimum, multiply_add, where

# A number of twice the precision, as the sum of a large and a small part.
_Pair: TypeAlias = tuple[Expr, Expr]
_LOG_2 = Fraction("0.69314718055994530941723212145817656807550013436026")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
# Up to these, by the size of a float, three parts of pi / 2 are enough to reduce an angle.
_LARGEST_ANGLE = {4: 1e5, 8: 1e9}


def parts(number: Fraction, like: Expr, count: int = 2) -> list[float]:
    """Floats of the precision of `like` that add up to `number`, the largest first."""
    found: list[float] = []
    for _ in range(count):
        found.append(float(like.dtype.type(float(number - sum(map(Fraction, found))))))
    return found


def polynomial(x: Expr, by_size: Mapping[int, Sequence[float]]) -> Expr:
    """Horner's rule, for the odd and the even powers apart, so that the two chains overlap."""

    def horner(terms: Sequence[float], at: Expr) -> Number:
        result: Number = terms[0]
        for term in terms[1:]:
            result = multiply_add(result, at, term)
        return result

    *higher, last = by_size[x.dtype.itemsize]
    if len(higher) < 6:
        return multiply_add(horner(higher, x), x, last)
    even, odd = [horner(higher[::-1][start::2][::-1], x * x) for start in (0, 1)]
    return multiply_add(multiply_add(odd, x, even), x, last)


def _fma(x: Number, y: Number, z: Number) -> Expr:
    """`x * y + z` with one rounding, on any processor."""
    return apply("fma", x, y, z)


def _exact_product(x: Expr, y: Number) -> _Pair:
    product = x * y
    return product, _fma(x, y, -product)


def _exact_sum(large: Expr, small: Expr) -> _Pair:
    """The rounded sum and its error (Fast2Sum). `large` must be the larger in size, or zero."""
    total = large + small
    return total, small - (total - large)


def _bits(x: Expr) -> Expr:
    return x.view(f"i{x.dtype.itemsize}")


def _power_of_two(n: Expr, like: Expr) -> Expr:
    """`2 ** n` for integers `n`, where that is a normal number."""
    limits = np.finfo(like.dtype)
    exponent = (n + (limits.maxexp - 1)).astype(f"i{like.dtype.itemsize}")
    return (exponent << limits.nmant).view(like.dtype)


def _exp_reduced(x: Expr, correction: Expr | None = None) -> tuple[Expr, Expr]:
    """The integer `n` and `expm1(r)`, for `x + correction = n * log(2) + r`."""
    n = apply("rint", x * (1 / math.log(2)))
    # The first part has few enough bits that its product with `n` is exact.
    high = Fraction(
        round(_LOG_2 * 2 ** (4 * x.dtype.itemsize - 1)), 2 ** (4 * x.dtype.itemsize - 1)
    )
    r = multiply_add(n, float(high - _LOG_2), multiply_add(n, float(-high), x))
    if correction is not None:
        r = r + correction
    return n.astype(np.int32), multiply_add(r * r, polynomial(r, coefficients.EXP), r)


def _exp_range(x: Expr) -> tuple[float, float]:
    """Outside these, `exp` is 0 or infinite, and so is half of it."""
    return (-104.0, 90.0) if x.dtype.itemsize == 4 else (-746.0, 711.0)


def exp(x: Expr, correction: Expr | None = None, factor: Expr | None = None) -> Expr:
    """`exp(x + correction) * factor`, where the correction is tiny and the factor moderate."""
    lowest, highest = _exp_range(x)
    # What underflows is computed as `exp(0)`: arithmetic that ends in a subnormal number is slow.
    n, rest = _exp_reduced(where(x > lowest, where(x < highest, x, highest), 0.0), correction)
    result = rest + 1.0 if factor is None else multiply_add(rest, factor, factor)
    half = n >> 1  # two factors reach infinity and the subnormal numbers
    result = result * _power_of_two(half, x) * _power_of_two(n - half, x)
    return where(x > lowest, result, where(x == x, 0.0, x))


def expm1(x: Expr) -> Expr:
    highest = _exp_range(x)[1] - 1
    n, rest = _exp_reduced(where(x > -40.0, where(x < highest, x, highest), -40.0))
    half_scale = _power_of_two(n - 1, x)  # the whole might overflow where the result does not
    result = 2.0 * multiply_add(rest, half_scale, half_scale - 0.5)
    return where(abs(x) > 1e-20, result, x)


def tanh(x: Expr) -> Expr:
    n, rest = _exp_reduced(where(abs(x) < 20.0, abs(x), 20.0) * 2.0)
    scale = _power_of_two(n, x)
    grown = multiply_add(rest, scale, scale - 1.0)
    return where(x == x, apply("copysign", grown / (grown + 2.0), x), x)


def _log_reduced(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `f` for a positive `x = 2**n * (1 + f)`, with `1 + f` within a factor √2 of 1."""
    limits = np.finfo(x.dtype)
    is_subnormal = x < float(limits.tiny)
    bits = _bits(where(is_subnormal, x * 2.0**limits.nmant, x))
    lowest = int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))
    n = (bits - lowest) >> limits.nmant
    f = (bits - (n << limits.nmant)).view(x.dtype) - 1.0
    exponent = n.astype(np.int32).astype(x.dtype)
    return where(is_subnormal, exponent - limits.nmant, exponent), f


def _with_log_edges(x: Expr, result: Expr) -> Expr:
    """The logarithm of `x`: `result` where `x` is positive and finite."""
    edge = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, edge)


def log(x: Expr) -> Expr:
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f.
    n, f = _log_reduced(x)
    s = f / (2.0 + f)
    rest = s * multiply_add(s * s, polynomial(s * s, coefficients.LOG), -f)
    high, low = parts(_LOG_2, x)
    return _with_log_edges(x, multiply_add(n, high, f + multiply_add(n, low, rest)))


def log1p(x: Expr) -> Expr:
    total = 1.0 + x
    rounded_away = x - (total - 1.0)
    correction = where(abs(rounded_away) < 1.0, rounded_away, 0.0) / where(x > -1.0, total, 1.0)
    return where(x == 0.0, x, log(total) + correction)


def _precise_log(x: Expr) -> _Pair:
    """`log(x)` with a dozen more bits than a float has, since `power` magnifies its error."""
    n, f = _log_reduced(x)
    divisor, divisor_low = _exact_sum(f * 0.0 + 2.0, f)
    inverse = 1.0 / divisor
    s = f * inverse
    s_low = (_fma(-s, divisor, f) - s * divisor_low) * inverse
    # 2 s + 2/3 s³ + s⁵ P(s²). The first two terms need both of their parts.
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    cube_low = multiply_add(square_low, s, multiply_add(3.0 * square, s_low, cube_low))
    two_thirds, two_thirds_low = parts(Fraction(2, 3), x)
    term, term_low = _exact_product(cube, two_thirds)
    term_low = multiply_add(cube_low, two_thirds, multiply_add(cube, two_thirds_low, term_low))
    tail = multiply_add(cube * square, polynomial(square, coefficients.LOG_TAIL), term_low)
    series, series_low = _exact_sum(2.0 * s, term)
    log_2, log_2_low = parts(_LOG_2, x)
    whole, whole_low = _exact_product(n, log_2)
    total, low = _exact_sum(whole, series)
    low = (
        low + multiply_add(n, log_2_low, whole_low) + (series_low + multiply_add(2.0, s_low, tail))
    )
    return _exact_sum(total, low)


def power(x: Expr, y: Expr) -> Expr:
    logarithm, low = _precise_log(abs(x))
    exponent, exponent_low = _exact_product(_with_log_edges(abs(x), logarithm), y)
    correction = where(abs(exponent) < 1000.0, multiply_add(low, y, exponent_low), 0.0)
    size = exp(exponent, correction)
    is_whole = apply("rint", y) == y
    is_odd = is_whole & (apply("rint", 0.5 * y) != 0.5 * y)
    result = where(is_odd, apply("copysign", size, x), size)
    result = where((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where((y == 0.0) | (x == 1.0) | ((x == -1.0) & (abs(y) == math.inf)), 1.0, result)


def is_moderate_angle(x: Expr) -> Expr:
    """Whether the vector forms can reduce this angle. Huge ones need hundreds of digits of pi."""
    return abs(x) <= _LARGEST_ANGLE[x.dtype.itemsize]


def _quarter_turns(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The integer `n`, and the sine and the cosine of `r`, for `x = n * pi / 2 + r`."""
    r = where(is_moderate_angle(x), x, 0.0)
    n = apply("rint", r * (2 / math.pi))
    for part in parts(_HALF_PI, x, 3):
        r = _fma(n, -part, r)
    sine = multiply_add(r * r * r, polynomial(r * r, coefficients.SIN), r)
    return n.astype(np.int32), sine, multiply_add(r * r, polynomial(r * r, coefficients.COS), 1.0)


def _turned(n: Expr, sine: Expr, cosine: Expr) -> Expr:
    """The sine of an angle that is `n` quarter turns further on."""
    size = where((n & 1) == 0, sine, cosine)
    return where((n & 2) == 0, size, -size)


def sin(x: Expr) -> Expr:
    return where(x == 0.0, x, _turned(*_quarter_turns(x)))


def cos(x: Expr) -> Expr:
    n, sine, cosine = _quarter_turns(x)
    return _turned(n + 1, sine, cosine)


def tan(x: Expr) -> Expr:
    n, sine, cosine = _quarter_turns(x)
    is_even = (n & 1) == 0
    return where(x == 0.0, x, where(is_even, sine, -cosine) / where(is_even, cosine, sine))


def arctan2(y: Expr, x: Expr) -> Expr:
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    t = where(small == large, where(large == 0.0, small, 1.0), small / large)
    angle = multiply_add(t * t * t, polynomial(t * t, coefficients.ATAN), t)
    high, low = parts(_HALF_PI, x)
    angle = where(is_steep, high - (angle - low), angle)
    angle = where(_bits(x) < 0, 2 * high - (angle - 2 * low), angle)
    return apply("copysign", angle, y)


def has_small_quotient(x: Expr, y: Expr) -> Expr:
    """Whether `y` is finite, and a float holds each integer up to `x / y`."""
    return (abs(x) / abs(y) < 2.0 ** np.finfo(x.dtype).nmant) & (abs(y) < math.inf)


def fmod(x: Expr, y: Expr) -> Expr:
    """Exact if `has_small_quotient`: the remainder is a float, so `_fma` has nothing to round."""
    rest = _fma(-apply("floor", abs(x) / abs(y)), abs(y), abs(x))
    # The division may have rounded up to an integer.
    return apply("copysign", where(rest < 0.0, rest + abs(y), rest), x)


def _erfc_of_size(x: Expr) -> Expr:
    """`erfc(abs(x))`."""
    size = minimum(abs(x), 10.2 if x.dtype.itemsize == 4 else 27.4)  # from there on, it is 0
    inverse = 1.0 / (size + 2.0)
    scaled = polynomial((size - 2.0) * inverse, coefficients.ERFC) * inverse
    square, square_low = _exact_product(size, size)
    return exp(-square, -square_low, scaled)


def erfc(x: Expr) -> Expr:
    tail = _erfc_of_size(x)
    return where(x < 0.0, 2.0 - tail, where(x == 0.0, 1.0, tail))


def erf(x: Expr) -> Expr:
    near_zero = multiply_add(x, polynomial(x * x, coefficients.ERF), x)
    return apply("copysign", where(abs(x) < 1.0, near_zero, 1.0 - _erfc_of_size(x)), x)
