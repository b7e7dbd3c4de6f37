"""The unused branch of `where` gives no NaN. The oracle is each element's own branch, run alone."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad, jvp
from eagerflow.core.program import ProgramRecorder

POINTS = np.array([-2.0, -1.0, 0.0, 0.5, 1.0, 3.0, 800.0])


def python_where(condition, x, y):
    return x() if condition else y()


def tensor_where(condition, x, y):
    return tf.where(condition, x(), y())


def shared_between_two(where, x):
    h = tf.math.log(x)
    return where(x > 2, lambda: h * h, lambda: x) + where((x > 0) & (x < 2), lambda: h, lambda: x)


def both_sides_of_one(where, x):
    h, is_large = tf.sqrt(x), x > 2
    return where(x > 0, lambda: where(is_large, lambda: h**3, lambda: tf.sin(h)), lambda: x * x)


def through_a_cast(where, x):
    wide = tf.cast(x, tf.complex128)
    return where(x != 0, lambda: tf.cast(abs(1 / wide), x.dtype), lambda: x)


def newton(where, x):
    y = x
    for _ in range(3):
        y = where(abs(y) > 0.7, lambda y=y: 0.5 * (y + 1 / y), lambda y=y: y)
    return y


FUNCTIONS = {
    "log": lambda where, x: where(x > 0, lambda: tf.math.log(x), lambda: 0 * x),
    "else": lambda where, x: where(x <= 0, lambda: x * x, lambda: x * tf.math.log(x)),
    "sinc": lambda where, x: where(x == 0, lambda: 1 - x * x / 6, lambda: tf.sin(x) / x),
    "overflow": lambda where, x: where(x > 20, lambda: x, lambda: tf.math.log1p(tf.exp(x))),
    "one-pass op": lambda where, x: where(x > 0, lambda: tf.nn.gelu(x**-0.5), lambda: x),
    "both bad": lambda where, x: where(x > 0.2, lambda: tf.math.log(x), lambda: tf.sqrt(0.3 - x)),
    "add_n": lambda where, x: where(x > 0, lambda: tf.add_n([1 / x, x**0.5, x]), lambda: x),
    **{f.__name__: f for f in (shared_between_two, both_sides_of_one, through_a_cast, newton)},
}


def derivative(f, mode):
    def reverse(x):
        return grad(lambda x: tf.reduce_sum(f(x)))(x)

    return reverse if mode == "r" else lambda x: jvp(f, (x,), (tf.ones_like(x),))[1]


@pytest.mark.parametrize("modes", ["r", "rr", "rf", "fr", "rrr"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_element_gets_the_derivatives_of_its_own_branch(name, modes):
    ours, alone = [lambda x, w=w: FUNCTIONS[name](w, x) for w in (tensor_where, python_where)]
    for mode in modes:
        ours, alone = derivative(ours, mode), derivative(alone, mode)
    expected = np.array([alone(tf.constant(x)) for x in POINTS])
    assert np.isfinite(expected).all()
    replayed = tf.function(ours)
    for copies in (1, 1500) if len(modes) < 3 else (1,):
        x = tf.constant(np.tile(POINTS, copies))
        for found in (ours(x), replayed(x), replayed(x)):
            np.testing.assert_allclose(found, np.tile(expected, copies), 1e-9, 1e-12)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.complex64])
def test_other_dtypes(dtype):
    x = tf.Variable(tf.cast([0.0, 4.0], dtype))
    with tf.GradientTape() as tape:
        y = tf.where([False, True], tf.math.log(x), x)
    assert tape.gradient(y, x).numpy().tolist() == [1, 0.25]


def test_a_nan_in_the_branch_that_was_taken_stays():
    slopes = derivative(lambda x: tf.where(x < 5, tf.sqrt(x), 0.0), "r")(tf.constant([-1.0, 4, 9]))
    np.testing.assert_array_equal(slopes, [np.nan, 0.25, 0])


def test_a_nan_that_is_also_used_outside_the_branch_stays():
    def f(x):
        h = tf.sqrt(x)
        return tf.where(x > 0, h, 0.0) + h

    np.testing.assert_array_equal(derivative(f, "r")(tf.constant([-1.0, 4])), [np.nan, 0.5])


def test_missing_labels_leave_the_weights_alone():
    w, labels = tf.Variable([[2.0]]), tf.constant([[1.0], [np.nan]])
    with tf.GradientTape() as tape:
        errors = tf.where(tf.math.is_nan(labels), 0.0, ([[1.0], [5.0]] @ w - labels) ** 2)
    assert tape.gradient(errors, w) == 2


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_mask_passes_a_broadcast_operand(is_whole):
    def f(n):
        is_used = (n > 0) & tf.constant([True, not is_whole, True]) if is_whole else n > 0
        return tf.where(~is_used[None], 0.0, tf.constant([1.0, 2.0, 3.0]) * (1 / n))

    n, weight = tf.constant([[0.0], [2.0]]), 4 if is_whole else 6
    assert derivative(f, "r")(n).numpy().tolist() == [[0], [-weight / 4]]
    assert derivative(derivative(f, "r"), "r")(n).numpy().tolist() == [[0], [weight / 4]]


def test_a_source_inside_the_branch_gets_zeros():
    x = tf.Variable([0.0, 2.0])
    with tf.GradientTape() as tape:
        h = 1 / x
        y = tf.where(x > 0, h * h, 0.0)
    assert np.array_equal(tape.gradient(y, [h, x]), [[0, 1], [0, -0.25]])


def test_the_gradient_of_a_users_op_sees_the_zeros():
    seen = []

    def gradient(g, y, x):
        seen.append(g.numpy().tolist())
        return g / x

    log = tf.define_op(np.log, gradient, elementwise=True)
    slopes = derivative(lambda x: tf.where(x > 0, log(x), 0.0), "r")(tf.constant([0.0, 2.0]))
    assert slopes.numpy().tolist() == [0, 0.5] and seen == [[0, 1]]


@pytest.mark.parametrize("branch", [tf.math.log, lambda x: x * tf.sin(1 / x), lambda x: x + x])
def test_it_costs_one_select(branch):
    x = tf.Variable([0.0, 2.0])
    with tf.GradientTape() as tape:
        y = tf.where(x > 0, branch(x.read_value()), 0.0)
    with ProgramRecorder() as recorder:
        tape.gradient(y, x)
    assert [each.op.name for each in recorder.instructions].count("SelectV2") == 1


def test_random_nests_of_branches():
    rng = np.random.default_rng(0)
    unary = [tf.math.log, tf.sqrt, tf.math.reciprocal, tf.sin, tf.square, tf.negative]
    points = rng.normal(size=12)
    for _ in range(60):
        steps = [(rng.integers(9), *rng.integers(0, i + 1, 2), rng.normal()) for i in range(9)]

        def f(where, x, steps=steps):
            values = [x]
            for kind, i, j, level in steps:
                a, b = values[i], values[j]
                if kind < len(unary):
                    values.append(unary[kind](a) * b)
                else:
                    values.append(where(x > level, lambda a=a: a, lambda b=b: b))
            return values[-1]

        ours, alone = [lambda x, w=w: f(w, x) for w in (tensor_where, python_where)]
        for _ in range(2):
            ours, alone = derivative(ours, "r"), derivative(alone, "r")
            expected = np.array([alone(tf.constant(x)) for x in points])
            is_finite = np.isfinite(expected)
            found = ours(tf.constant(points)).numpy()
            np.testing.assert_allclose(found[is_finite], expected[is_finite], 1e-7, 1e-9)
