"""The special functions on large arrays: against mpmath, and their derivatives."""

import math
import re

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import eagerflow as tf
from eagerflow.kernels import SMALL
from eagerflow.kernels.functions import SPECIAL
from tests.helpers import listening
from tests.kernels.test_vector_math import PAGE, computed

BOUNDS = {
    name: {"float32": 0.51, "float64": float(bound)}
    for names, bound in re.findall(r"^\| (`.*`) \| ([\d.]+) ulp \|", PAGE.read_text(), re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}


def inverse_erfc(q):
    start = -special.ndtri_exp(float(mp.log(q / 2))) / math.sqrt(2)
    return mp.findroot(lambda y: mp.log(mp.erfc(y) / q), start)


def scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def trigamma(x):
    """mpmath would take one step for each integer from a negative argument up to 0."""
    return mp.psi(1, x) if x > 0 else (mp.pi / mp.sinpi(x)) ** 2 - mp.psi(1, 1 - x)


EXACT = {
    "gammaln": lambda x: mp.loggamma(x).real,
    "psi": lambda x: mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cot(mp.pi * x),
    "trigamma": trigamma,
    "erfinv": mp.erfinv,
    "ndtri": lambda p: -mp.sqrt(2) * inverse_erfc(2 * p),
    **{f"i{order}e": scaled_bessel(order) for order in range(3)},
}


def samples(name, dtype, count, seed):
    """All magnitudes, the usual range, and near the zeros, poles and ends of the pieces."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    tiny = 2.0 ** -rng.uniform(1, limits.nmant, count)
    has_limits = name in ("erfinv", "ndtri")
    highest = 0 if has_limits else limits.maxexp - 0.01
    anywhere = 2.0 ** rng.uniform(limits.minexp - limits.nmant, highest, count)
    if has_limits:
        x = np.concatenate([anywhere, rng.random(count), 1 - tiny, tiny, 0.5 + signs * tiny / 2])
        x = (x if name == "ndtri" else x * rng.choice([-1, 1], len(x))).astype(dtype)
        return x[(x != 0) & (x != 0.5) & (abs(x) != 1)]
    places = rng.choice([-3, -1, -0.5, 0.5, 1, 1.4616321449683623, 1.5, 2, 2.5, 8], count)
    parts = [anywhere * signs, places + signs * tiny, rng.uniform(0, 3, count)]
    x = np.concatenate([*parts, rng.uniform(-12, 12, count), rng.uniform(-200, 200, count)])
    x = x.astype(dtype)
    return x[(x > 0) | (x != np.rint(x))]


def error_scale(name, x, true):
    """The number in whose last place the error counts. On the left, reflection may cancel."""
    if x < 0 and name in ("gammaln", "psi"):
        return max(abs(true), abs(EXACT[name](1 - x)), 1)
    return abs(true)


def worst_error(name, dtype, count, seed=0):
    arguments, limits, worst = samples(name, dtype, count, seed), np.finfo(dtype), 0.0
    with mp.workprec(120):
        for x, result in zip(arguments.tolist(), computed(name, arguments).tolist(), strict=True):
            true = EXACT[name](mp.mpf(x))
            if abs(true) > float(limits.max):
                assert result == math.copysign(math.inf, mp.sign(true)), x
                continue
            scale = error_scale(name, mp.mpf(x), true) if dtype == "float64" else abs(true)
            exponent = math.frexp(max(float(scale), float(limits.tiny)))[1]
            error = float(abs(result - true) / mp.ldexp(1, exponent - 1 - limits.nmant))
            assert math.isfinite(error), x
            worst = max(worst, error)
    return worst


def test_the_docs_state_a_bound_for_each():
    assert set(BOUNDS) == set(SPECIAL)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", SPECIAL)
def test_error_bounds(name, dtype):
    assert worst_error(name, dtype, 40) <= BOUNDS[name][dtype]


def derivatives(function, x):
    """The value and the first two derivatives."""
    x = tf.constant(x)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
        slope = inner.gradient(y, x)
    return y, slope, outer.gradient(slope, x)


ON_BOTH_SIDES = [-20.3, -2.6, -0.4, 1e-3, 0.7, 1.5, 7.9, 8.1, 300.0]
OPS = {
    "lgamma": ("gammaln", ON_BOTH_SIDES),
    "digamma": ("psi", ON_BOTH_SIDES),
    "erfinv": ("erfinv", [-0.9999, -0.5, 0.0, 0.1, 0.95]),
    "ndtri": ("ndtri", [1e-14, 1e-4, 0.2, 0.6, 0.999]),
    "bessel_i0e": ("i0e", ON_BOTH_SIDES),
    "bessel_i1e": ("i1e", ON_BOTH_SIDES),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("op", OPS)
def test_two_orders_of_derivatives_on_large_arrays(op, dtype, tolerance):
    name, points = OPS[op][0], np.array(OPS[op][1], dtype)
    results = derivatives(getattr(tf.math, op), np.resize(points, SMALL + 3))
    for order, actual in enumerate(results):
        with mp.workprec(120):
            expected = [float(mp.diff(EXACT[name], x, order, h=1e-24)) for x in points.tolist()]
        expected = np.resize(expected, SMALL + 3)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 100)


@pytest.mark.parametrize("size", [3, SMALL])
def test_the_slope_of_i1e_at_zero_and_far_out(size):
    x = tf.constant(np.resize([0.0, 1e-200, 1e12], size))
    slope = tf.autodiff.grad(lambda x: tf.reduce_sum(tf.math.bessel_i1e(x)))(x)
    np.testing.assert_allclose(slope[:3], [0.5, 0.5, -0.5e-18 / math.sqrt(2 * math.pi)], 1e-2)


@pytest.mark.parametrize("op", OPS)
def test_the_backward_pass_is_one_op(op):
    x = tf.fill([SMALL], 0.3)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = getattr(tf.math, op)(x)
    with listening() as heard:
        tape.gradient(y, x, x)
    assert len(heard.names) == 1


def test_the_slope_of_digamma_far_to_the_left_on_a_small_array():
    slope = tf.autodiff.grad(tf.math.digamma)(np.float64(-1e12 - 0.5))
    assert np.isclose(slope, np.pi**2 - 1e-12, 1e-14, 0)
