import itertools

import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import assert_close, assert_equal, gradient, peak_bytes

Accumulator = tf.autodiff.ForwardAccumulator


def by_forward(f):
    def derivative(x):
        with Accumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return derivative


def by_reverse(f):
    return lambda x: gradient(f, x)


@pytest.mark.parametrize("modes", list(itertools.product([by_forward, by_reverse], repeat=4)))
def test_modes_nest_in_any_order(modes):
    def f(x):
        return x * tf.exp(2 * x)

    for mode in modes:
        f = mode(f)
    assert_close(f(tf.constant(0.5, tf.float64)), (16 * 0.5 + 32) * np.e, 1e-12)


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.product([by_forward, by_reverse], repeat=2))
)
def test_perturbations_are_not_confused(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(tf.constant(1.0)))(tf.constant(1.0)) == 1


def test_a_tape_inside_an_accumulator_sees_its_work():
    x = tf.Variable(2.0)
    with Accumulator(x, 1.0) as accumulator, tf.GradientTape() as tape:
        y = x**3
    assert tape.gradient(accumulator.jvp(y), x) == 12


def test_variables_and_structures():
    table, other = tf.Variable([[1.0, 2.0], [3.0, 4.0]]), tf.constant(5.0)
    half = tf.MixedPrecisionVariable(table, tf.float16)
    with Accumulator({"table": table}, {"table": tf.eye(2)}) as accumulator:
        results = [tf.gather(table, [1]) * other, table[0] * 2, half * half, other + 1]
    tangents = accumulator.jvp(results)
    for actual, expected in zip(tangents, [[[0, 5]], [2, 0], [[2, 0], [0, 8]]], strict=False):
        assert_equal(actual, expected)
    assert tangents[3] is None and accumulator.jvp(results[3], "zero") == 0
    assert_equal(accumulator.jvp(table), np.eye(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Accumulator([x, x], [x, x]),
        lambda x: Accumulator(x, [1.0, 2.0, 3.0]),
        lambda x: Accumulator([x], [x, x]),
        lambda x: Accumulator(tf.constant(1), 1),
    ],
)
def test_bad_primals_and_tangents(make):
    with pytest.raises(ValueError):
        make(tf.ones([2]))


def test_a_missing_derivative_raises_when_its_tangent_is_asked_for():
    x = tf.constant(2.0)
    with Accumulator(x, 1.0) as accumulator:
        fine, missing = tf.math.igamma(1.0, x), tf.math.igamma(x, 1.0) * 2 + x
    assert_close(accumulator.jvp(fine), np.exp(-2))
    with pytest.raises(LookupError, match="Igamma"):
        accumulator.jvp(missing, "zero")


def test_memory_does_not_grow_with_depth():
    def deep(x):
        for _ in range(200):
            x = tf.sin(x)
        return x

    by_forward(tf.sin)(tf.ones([25_000]))  # this compiles the kernels
    assert peak_bytes(lambda: by_forward(deep)(tf.ones([25_000]))) < 12 * 100_000


def test_a_custom_gradient_may_log_the_upstream_one_but_not_compute_with_its_value():
    def tripled(grad_fn):
        return by_forward(tf.custom_gradient(lambda x: (3 * x, grad_fn)))

    x, seen = tf.constant([1.0, 2.0]), []
    assert_equal(tripled(lambda g: seen.append(g.numpy()) or 3 * g)(x), [3, 3])
    for grad_fn in (lambda g: g + 2 * g.numpy(), lambda g: np.diff(g.numpy()) * [1, 0]):
        with pytest.raises(LookupError, match="made of ops"):
            tripled(grad_fn)(x)
