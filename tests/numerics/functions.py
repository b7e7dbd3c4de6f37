"""Each elementwise function, with its value and two derivatives in mpmath."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp

import eagerflow as tf

INF = float("inf")


class Entry(NamedTuple):
    function: Callable  # of one tensor
    exact: tuple  # the value and the two derivatives, as functions of an mpmath number
    domain: tuple  # the ends are in it, as limits from inside
    skipped: Callable  # true for arguments at a kink, or without a limit
    is_piecewise_linear: bool  # as in TensorFlow, its slope at NaN may be that of a piece


ENTRIES = {}


def entry(name, function, *exact, domain=(-INF, INF), skipped=lambda x: False, pieces=False):
    ENTRIES[name] = Entry(function, exact, domain, skipped, pieces)


def at_zero(x):
    return x == 0


def zero(x):
    return 0


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def sigmoid_1(x):
    return sigmoid(x) * sigmoid(-x)


def sigmoid_2(x):
    return -sigmoid_1(x) * mp.tanh(x / 2)


def softplus(x):
    return mp.log1p(mp.exp(x))


def constant(value, like):
    return tf.constant(value, like.dtype)


POSITIVE, UNIT = (0, INF), (-1, 1)

entry("negative", tf.negative, lambda x: -x, lambda x: -1, zero, pieces=True)
entry("square", tf.square, lambda x: x * x, lambda x: 2 * x, lambda x: 2, pieces=True)
entry("abs", tf.abs, abs, mp.sign, zero, skipped=at_zero, pieces=True)
entry("sign", tf.sign, mp.sign, zero, zero, skipped=at_zero, pieces=True)
entry("exp", tf.exp, mp.exp, mp.exp, mp.exp)
entry("expm1", tf.math.expm1, mp.expm1, mp.exp, mp.exp)
entry("log", tf.math.log, mp.log, lambda x: 1 / x, lambda x: -1 / x**2, domain=POSITIVE)
LOG1P = mp.log1p, lambda x: 1 / (1 + x), lambda x: -1 / (1 + x) ** 2
entry("log1p", tf.math.log1p, *LOG1P, domain=(-1, INF))


def power(name, function, p, **options):
    exact = lambda x: x**p, lambda x: p * x ** (p - 1), lambda x: p * (p - 1) * x ** (p - 2)
    entry(name, function, *exact, **options)


power("sqrt", tf.sqrt, 0.5, domain=POSITIVE)
power("rsqrt", tf.math.rsqrt, -0.5, domain=POSITIVE)
power("reciprocal", tf.math.reciprocal, -1, skipped=at_zero)
power("divide", lambda x: 1.0 / x, -1, skipped=at_zero)
power("divide_no_nan", lambda x: tf.math.divide_no_nan(1.0, x), -1, skipped=at_zero)
power("xdivy", lambda x: tf.math.xdivy(constant(1, x), x), -1, skipped=at_zero)
power("cube", lambda x: x**3, 3)
power("pow of the base", lambda x: x**1.5, 1.5, domain=POSITIVE)
power("squared_difference", lambda x: tf.math.squared_difference(x, 0.0), 2, pieces=True)
entry("pow of the exponent", lambda x: 2.0**x, *[lambda x, n=n: 2**x * mp.ln2**n for n in range(3)])
entry("xlog1py", lambda x: tf.math.xlog1py(constant(1, x), x), *LOG1P, domain=(-1, INF))
entry("xlogy", lambda x: tf.math.xlogy(constant(1, x), x), *ENTRIES["log"].exact, domain=POSITIVE)

NO_LIMIT = {"skipped": lambda x: abs(x) == INF}
entry("sin", tf.sin, mp.sin, mp.cos, lambda x: -mp.sin(x), **NO_LIMIT)
entry("cos", tf.cos, mp.cos, lambda x: -mp.sin(x), lambda x: -mp.cos(x), **NO_LIMIT)
entry(
    "tan",
    tf.tan,
    mp.tan,
    lambda x: mp.sec(x) ** 2,
    lambda x: 2 * mp.tan(x) * mp.sec(x) ** 2,
    **NO_LIMIT,
)
entry("sinh", tf.sinh, mp.sinh, mp.cosh, mp.sinh)
entry("cosh", tf.cosh, mp.cosh, mp.sinh, mp.cosh)
entry("tanh", tf.tanh, mp.tanh, lambda x: 4 * sigmoid_1(2 * x), lambda x: 8 * sigmoid_2(2 * x))


def inverse(name, sign, square, p, **options):
    """Its slope is `sign * (one + square * x ** 2) ** p`, where `one` is -1 for acosh, or 1."""

    def base(x):
        return (-1 if name == "acosh" else 1) + square * x * x

    slopes = lambda x: sign * base(x) ** p, lambda x: sign * p * base(x) ** (p - 1) * 2 * square * x
    entry(name, getattr(tf, name), getattr(mp, name), *slopes, **options)


inverse("asin", 1, -1, -0.5, domain=UNIT)
inverse("acos", -1, -1, -0.5, domain=UNIT)
inverse("atanh", 1, -1, -1, domain=UNIT)
inverse("atan", 1, 1, -1)
inverse("asinh", 1, 1, -0.5)
inverse("acosh", 1, 1, -0.5, domain=(1, INF))
entry("atan2 of y", lambda y: tf.atan2(y, constant(1, y)), *ENTRIES["atan"].exact)
entry(
    "atan2 of x",
    lambda x: tf.atan2(constant(1, x), x),
    lambda x: mp.atan2(1, x),
    *[lambda x, slope=slope: -slope(x) for slope in ENTRIES["atan"].exact[1:]],
)


def bell(x):
    return 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)


def erfc(x):
    return mp.erfc(x) if abs(x) < 1e4 else 1 - mp.sign(x)  # mpmath fails on huge arguments


def inverse_of_erf(name, value, factor, **options):
    """Its value is `factor * erfinv(u)`, where `u` is linear in `x`, with this slope."""
    stretch, slope = factor

    def first(x):
        return stretch * slope / bell(value(x) / stretch)

    def second(x):
        return 2 * value(x) * (first(x) / stretch) ** 2

    entry(name, getattr(tf.math, name), value, first, second, **options)


def erfcinv(x):
    if 1e-3 < x < 1.999:
        return mp.erfinv(1 - x)
    if x > 1:
        return -erfcinv(2 - x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / x), mp.sqrt(-mp.log(x)))


def erfinv(x):
    return mp.erfinv(x) if abs(x) < 0.9 else mp.sign(x) * erfcinv(1 - abs(x))


entry("erf", tf.math.erf, lambda x: mp.erf(max(min(x, 99), -99)), bell, lambda x: -2 * x * bell(x))
entry("erfc", tf.math.erfc, erfc, lambda x: -bell(x), lambda x: 2 * x * bell(x))
ROOT_2 = 2**0.5
inverse_of_erf("erfinv", erfinv, (1, 1), domain=UNIT)
inverse_of_erf("erfcinv", erfcinv, (1, -1), domain=(0, 2))
inverse_of_erf("ndtri", lambda x: -ROOT_2 * erfcinv(2 * x), (ROOT_2, 2), domain=(0, 1))


def polygammas(*orders):
    """A reflection saves mpmath from stepping up from a negative argument."""

    def polygamma(order, x):
        if x > -1:
            return mp.psi(order, x)
        cotangent = mp.diff(lambda t: mp.pi * mp.cot(mp.pi * t), x, order)
        return (-1) ** order * mp.psi(order, 1 - x) - cotangent

    return [lambda x, order=order: polygamma(order, x) for order in orders]


POLES = {"skipped": lambda x: x <= 0 and (x == -INF or x == round(x))}
entry("lgamma", tf.math.lgamma, lambda x: mp.loggamma(x).real, *polygammas(0, 1), **POLES)
entry("digamma", tf.math.digamma, *polygammas(0, 1, 2), **POLES)
entry("polygamma", lambda x: tf.math.polygamma(1.0, x), *polygammas(1, 2, 3), domain=POSITIVE)
entry("zeta", lambda q: tf.math.zeta(2.0, q), *polygammas(1, 2, 3), domain=POSITIVE)


def gamma_density(x):
    return x**1.5 * mp.exp(-x) / mp.gamma(2.5)


def gamma_density_1(x):
    return gamma_density(x) * (1.5 / x - 1)


entry(
    "igamma",
    lambda x: tf.math.igamma(2.5, x),
    lambda x: mp.gammainc(2.5, 0, min(x, 1e4), regularized=True),
    gamma_density,
    gamma_density_1,
    domain=POSITIVE,
)
entry(
    "igammac",
    lambda x: tf.math.igammac(2.5, x),
    lambda x: mp.gammainc(2.5, min(x, 1e4), regularized=True),
    lambda x: -gamma_density(x),
    lambda x: -gamma_density_1(x),
    domain=POSITIVE,
)
entry(
    "betainc",
    lambda x: tf.math.betainc(2.0, 3.0, x),
    lambda x: x * x * (6 - 8 * x + 3 * x * x),
    lambda x: 12 * x * (1 - x) ** 2,
    lambda x: 12 * (1 - x) * (1 - 3 * x),
    domain=(0, 1),
)


@functools.cache
def scaled_bessel(order, x):
    """With many digits, for the terms of a derivative cancel."""
    with mp.workprec(400):
        return mp.besseli(order, x) * mp.exp(-abs(x))


def bessel(order, derivative, x):
    """By Leibniz's rule."""
    if abs(x) > 2**80:  # only the first term of the expansion at infinity is left
        factor = [1, -0.5, 0.75][derivative] / mp.sqrt(2 * mp.pi)
        return factor * abs(x) ** (-0.5 - derivative) * mp.sign(x) ** (order + derivative)
    with mp.workprec(400):
        below_2, below, own, above, above_2 = [
            scaled_bessel(abs(order + step), x) for step in range(-2, 3)
        ]
        first, second = (below + above) / 2, (below_2 + 2 * own + above_2) / 4
        return [own, first - mp.sign(x) * own, second - 2 * mp.sign(x) * first + own][derivative]


for order, function in enumerate([tf.math.bessel_i0e, tf.math.bessel_i1e]):
    exact = [lambda x, order=order, n=n: bessel(order, n, x) for n in range(3)]
    entry(f"bessel_i{order}e", function, *exact, skipped=at_zero)

entry("sigmoid", tf.sigmoid, sigmoid, sigmoid_1, sigmoid_2)
entry("softplus", tf.math.softplus, softplus, sigmoid, sigmoid_1)
LOG_SIGMOID = lambda x: -softplus(-x), lambda x: sigmoid(-x), lambda x: -sigmoid_1(x)
entry("log_sigmoid", tf.math.log_sigmoid, *LOG_SIGMOID)
entry(
    "softsign",
    tf.nn.softsign,
    lambda x: x / (1 + abs(x)),
    lambda x: (1 + abs(x)) ** -2,
    lambda x: -2 * mp.sign(x) * (1 + abs(x)) ** -3,
)


def exponential_unit(name, function, above, below):
    entry(
        name,
        function,
        lambda x: above * x if x > 0 else below * mp.expm1(x),
        lambda x: above if x > 0 else below * mp.exp(x),
        lambda x: 0 if x > 0 else below * mp.exp(x),
        skipped=at_zero,
    )


exponential_unit("elu", tf.nn.elu, 1, 1)
exponential_unit("selu", tf.nn.selu, 1.0507009873554805, 1.0507009873554805 * 1.6732632423543772)


def piecewise_linear(name, function, value, slope, kinks):
    entry(name, function, value, slope, zero, skipped=lambda x: x in kinks, pieces=True)


def ramp(name, function, low, high):
    value, slope = lambda x: max(low, min(x, high)), lambda x: int(low < x < high)
    piecewise_linear(name, function, value, slope, (low, high))


def leaky(name, function, alpha):
    value, slope = lambda x: max(x, alpha * x), lambda x: 1 if x > 0 else alpha
    piecewise_linear(name, function, value, slope, (0,))


leaky("relu", tf.nn.relu, 0)
leaky("maximum", lambda x: tf.maximum(x, 0.0), 0)
leaky("minimum", lambda x: -tf.minimum(-x, 0.0), 0)
leaky("leaky_relu", lambda x: tf.nn.leaky_relu(x, 0.25), 0.25)
leaky("leaky_relu without a leak", lambda x: tf.nn.leaky_relu(x, 0.0), 0)
ramp("relu6", tf.nn.relu6, 0, 6)
ramp("clip_by_value", lambda x: tf.clip_by_value(x, -2.0, 6.0), -2, 6)


def gated(name, function, gate, inner, inner_1, inner_2):
    """`x * gate(inner(x))`, where `gate` comes with its two derivatives."""

    def first(x):
        return gate[1](inner(x)) * inner_1(x)

    def second(x):
        return gate[2](inner(x)) * inner_1(x) ** 2 + gate[1](inner(x)) * inner_2(x)

    entry(
        name,
        function,
        lambda x: x * gate[0](inner(x)),
        lambda x: gate[0](inner(x)) + x * first(x),
        lambda x: 2 * first(x) + x * second(x),
    )


def scaled(factor):
    return lambda x: factor * x, lambda x: factor, zero


SIGMOID, GELU = ENTRIES["sigmoid"].exact, (8 / mp.pi) ** 0.5
HALF_ERFC = [lambda x, f=f: f(x) / 2 for f in ENTRIES["erfc"].exact]
gated("silu", tf.nn.silu, SIGMOID, *scaled(1))
gated("swish", lambda x: tf.nn.silu(x, 0.5), SIGMOID, *scaled(0.5))
gated("gelu", tf.nn.gelu, HALF_ERFC, *scaled(-1 / ROOT_2))
gated(
    "approximate gelu",
    lambda x: tf.nn.gelu(x, approximate=True),
    SIGMOID,
    lambda x: GELU * (x + 0.044715 * x**3),
    lambda x: GELU * (1 + 3 * 0.044715 * x**2),
    lambda x: GELU * 6 * 0.044715 * x,
)
gated("mish", tf.keras.activations.mish, ENTRIES["tanh"].exact, softplus, sigmoid, sigmoid_1)

MINUS_LOG_SIGMOID = [lambda x, f=f: -f(x) for f in LOG_SIGMOID]
for label, exact in enumerate([ENTRIES["softplus"].exact, MINUS_LOG_SIGMOID]):
    entry(
        f"sigmoid cross-entropy for {label}",
        lambda x, z=label: tf.nn.sigmoid_cross_entropy_with_logits(tf.zeros_like(x) + z, x),
        *exact,
    )
    entry(
        f"weighted cross-entropy for {label}",
        lambda x, z=label: tf.nn.weighted_cross_entropy_with_logits(tf.zeros_like(x) + z, x, 1.0),
        *exact,
    )
entry("Poisson loss", lambda x: tf.nn.log_poisson_loss(tf.zeros_like(x), x), mp.exp, mp.exp, mp.exp)
entry(
    "hard_sigmoid",
    tf.keras.activations.hard_sigmoid,
    lambda x: min(max(x / 6 + 0.5, 0), 1),
    lambda x: mp.mpf(abs(x) < 3) / 6,
    zero,
    skipped=lambda x: abs(x) == 3,
    pieces=True,
)
