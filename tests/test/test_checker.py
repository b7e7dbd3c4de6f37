import inspect
import time

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.test import assert_gradients, check_gradients, compute_gradient
from tests.helpers import assert_close, assert_equal

X = np.array([0.3, 1.2, -0.7], np.float32)


def sine(factor, through_numpy=False):
    @tf.custom_gradient
    def my_sine(x):
        if through_numpy:
            slope = np.cos(x.numpy()).astype(through_numpy)
            value = np.sin(x.numpy()).astype(through_numpy)
            return tf.constant(value, x.dtype), lambda g: g * factor * slope
        return tf.sin(x), lambda g: g * factor * tf.cos(x)

    return my_sine


def test_the_culprit_has_the_line_of_its_use():
    faulty = sine(1.001)

    def f(x):
        y = tf.tanh(sine(1.0)(x))
        return tf.exp(faulty(y * 2.0)) * x

    report = check_gradients(f, [X])
    assert (report.verdict, bool(report)) == ("wrong", False)
    assert report.culprit == ("my_sine", __file__, inspect.getsourcelines(f)[1] + 2)
    with pytest.raises(AssertionError, match=r"Culprit: my_sine\n.*faulty\(y \* 2.0\)"):
        assert_gradients(f, [X])


@pytest.mark.parametrize("size", [1, 3, 500])
def test_kinks_and_jumps_are_not_wrong(size):
    x = np.linspace(0, 0.9, size, dtype=np.float32)
    kink = check_gradients(tf.nn.leaky_relu, [x])
    assert kink.verdict == "kink"
    assert_close(kink.slopes, [0.2, 1])
    jump = check_gradients(tf.floor, [x + 4])
    assert (jump.verdict, jump.culprit.name, jump.slopes) == ("discontinuous", "Floor", None)
    assert assert_gradients(tf.nn.leaky_relu, [x], allow=["kink"]).verdict == "kink"
    with pytest.raises(AssertionError, match="kink"):
        assert_gradients(tf.nn.leaky_relu, [x])


def test_a_kink_does_not_hide_a_fault():
    report = check_gradients(lambda x: tf.nn.relu(x) + sine(1.01)(x), [0.0])
    assert (report.verdict, report.culprit.name) == ("wrong", "my_sine")


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (tf.nn.relu, 1e-9),
        (lambda x: tf.nn.relu(x - 1.0), 1 + 1e-8),
        (tf.floor, 4 - 1e-7),
        (tf.math.log, 1e-20),
        (lambda x: tf.sin(x + 1.0), 1e-20),
        (tf.sin, 1e6),
        (tf.exp, 80.0),
        (lambda x: 1e-25 * tf.sin(x), 1.0),
        (lambda x: tf.sin(1e4 * x), 0.3),
        (lambda x: x**3, 0.0),
        (lambda x: x * tf.abs(x), 0.0),
        (tf.nn.elu, 0.0),
        (lambda x: (x + 1e6) - 1e6, 0.3),
        (lambda x: tf.reduce_sum(tf.nn.softmax(x)) - 1.0, [0.1, 0.5, 2.0]),
        (lambda x: tf.cast(tf.cast(x, tf.bfloat16) ** 2, tf.float32), 0.3),
    ],
)
def test_hard_points(f, x):
    x = np.array(x, np.float64)
    assert_gradients(f, [x])


@pytest.mark.parametrize("x", [1e-20, 1e-3, 1.0, 1e5])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_fault_is_found_at_any_scale(x, scale):
    assert check_gradients(lambda x: scale * sine(1.01)(x + 1.0), [x]).verdict == "wrong"


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_custom_gradients_through_numpy(precision):
    def f(factor):
        return lambda x: x / (2.0 + sine(factor, precision)(x))

    assert_gradients(f(1.0), [X])
    report = check_gradients(f(1.05), [X])
    assert (report.verdict, report.culprit.name) == ("wrong", "my_sine")


def with_slope(f, slope):
    return tf.custom_gradient(lambda x: (f(x), lambda g: g * slope(x)))


def test_a_forgotten_upstream_gradient():
    hasty = tf.custom_gradient(lambda x: (tf.reduce_sum(x * x), lambda g: 2 * x))
    assert "not proportional to the upstream" in str(check_gradients(hasty, [X]))


def test_stop_gradient_inside_a_custom_gradient_is_not_held():
    def stopped(x):
        return tf.stop_gradient(tf.sin(x))

    assert_gradients(with_slope(stopped, tf.cos), [X])
    assert check_gradients(with_slope(stopped, tf.zeros_like), [X]).verdict == "wrong"
    assert check_gradients(with_slope(tf.cos, lambda x: -stopped(x)), [X], 2).verdict == "wrong"


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_large_outputs_hide_nothing(mode):
    faulty = with_slope(tf.exp, lambda x: tf.where(x < 0, 0.0, tf.exp(x)))
    assert check_gradients(faulty, [tf.linspace(-3.0, 15.0, 24)], 1, mode).verdict == "wrong"
    assert check_gradients(lambda x: [1e8 * x, sine(1.01)(x)], [0.3], 1, mode).verdict == "wrong"


@pytest.mark.parametrize(
    ("f", "x", "verdicts"),
    [
        (lambda x: 1e17 + sine(-1.0)(x), 0.3, "wrong"),
        (lambda x: 1e17 + tf.sin(x), 0.3, "inconclusive"),
        (lambda x: 1 - tf.tanh(x), 15.0, "correct inconclusive"),
        (lambda x: tf.math.log(1 + tf.exp(x)), -40.0, "correct inconclusive"),
        (lambda x: (x + 1e12) - 1e12, 0.3, "correct inconclusive"),
        (lambda x: tf.sin(2 * np.pi * x), 4096.0, "correct"),
        (tf.sin, 1.7e9, "correct inconclusive"),
        (lambda x: tf.round(1e6 * x), 0.3123412, "correct"),
        (lambda x: tf.nn.relu(x) - tf.nn.relu(-x), 0.0, "kink"),
    ],
)
def test_limits_of_finite_differences(f, x, verdicts):
    assert check_gradients(f, [np.float64(x)]).verdict in verdicts.split()


def test_saturated_logits():
    for seed in range(20):
        logits = np.random.default_rng(seed).normal(0, 20, (4, 4))
        assert_gradients(tf.nn.sparse_softmax_cross_entropy_with_logits, [tf.range(4), logits])


def test_a_first_draw_is_not_used_up_and_python_floats_adapt():
    tf.random.set_seed(1)
    expected = tf.random.normal([])
    tf.random.set_seed(1)
    assert_gradients(lambda x, r: x * r * tf.random.normal([], dtype=x.dtype), [np.ones(2), 0.5])
    assert tf.random.normal([]) == expected


def test_second_order():
    @tf.custom_gradient
    def cube(x):
        slope = 3 * x.numpy() ** 2
        return x**3, lambda g: g * slope

    assert_gradients(cube, [X])
    assert check_gradients(cube, [X], order=2).verdict == "wrong"
    assert_gradients(lambda x: tf.tanh(x) * tf.reduce_prod(x), [X], order=3)


def test_state_is_left_alone_and_draws_repeat():
    table, calls = tf.Variable(np.arange(8, dtype=np.float32).reshape(4, 2) / 7), tf.Variable(0)
    average = tf.Variable([0.0, 0.0], trainable=False)
    tf.random.set_seed(0)
    expected = tf.random.normal([2]), tf.random.normal([2])
    tf.random.set_seed(0)
    tf.random.normal([2])
    kept = []

    def f(batch):
        rows = tf.nn.dropout(tf.gather(table, batch["ids"]), 0.3) * batch["scales"][1]
        calls.assign_add(1)
        average.assign(tf.reduce_mean(rows, 0))
        kept.append(rows)
        return {"loss": tf.reduce_sum(tf.sin(rows + tf.random.normal([2]))), "count": 3}

    report = assert_gradients(f, [{"ids": [0, 3, 3], "scales": (0.5, X[:2])}])
    assert "11 values in 3 inputs" in str(report)
    assert (int(calls), average.numpy().tolist(), table.dtype) == (0, [0, 0], tf.float32)
    assert_equal(table, np.arange(8, dtype=np.float32).reshape(4, 2) / 7)
    assert_equal(tf.random.normal([2]), expected[1])
    assert {each.numpy().dtype.name for each in kept} == {"float32"}


def test_variables_made_by_the_first_call_are_checked():
    made = []

    def f():
        if not made:
            made.append(tf.Variable(X))
        return sine(-1.0)(made[0])

    assert check_gradients(f).verdict == "wrong"
    assert_equal(made[0], X)


def test_stop_gradient_is_held_unless_asked():
    def f(x):
        return x * tf.stop_gradient(x)

    assert "held constant" in str(assert_gradients(f, [X], order=2))
    assert check_gradients(f, [X], hold_stop_gradients=False).culprit.name == "StopGradient"


def test_faults_that_no_derivative_has():
    store = tf.Variable(X, trainable=False)

    def closing(x):
        return tf.custom_gradient(lambda y: (y * x, lambda g: g * x))(x + 1)

    for name, f in {
        "NumPy": lambda x: x * np.sin(x.numpy()),
        "AssignVariableOp": lambda x: store.assign(x) * x,
        "Log": lambda x: tf.math.log(abs(x) + x)[:2],
        "<lambda>": closing,
    }.items():
        report = check_gradients(f, [X])
        assert (report.verdict, report.culprit.name) == ("wrong", name)


def test_what_cannot_be_told():
    rng = np.random.default_rng(0)
    assert "different results" in str(check_gradients(lambda x: x * rng.random(), [X]))
    assert check_gradients(tf.sqrt, [0.0]).verdict == "inconclusive"
    assert "not implemented" in str(report := check_gradients(lambda x: tf.unique(x)[0], [X]))
    assert report.verdict == "inconclusive"


def test_a_million_weights():
    tf.random.set_seed(0)
    weights = [tf.Variable(tf.random.normal(s, stddev=0.04)) for s in [(784, 1024), (1024, 256)]]
    x, calls = tf.random.normal([8, 784]), []

    def loss(activation):
        calls.append(time.monotonic())
        return tf.reduce_mean(activation(tf.nn.relu(x @ weights[0]) @ weights[1]) ** 2)

    assert_gradients(lambda: loss(tf.nn.relu))
    assert len(calls) < 150
    assert check_gradients(lambda: loss(sine(1.01))).culprit.name == "my_sine"


def test_bad_arguments():
    w, optimizer = tf.Variable(1.0), tf.optimizers.SGD()
    for error, words, arguments in [
        (TypeError, "tuple", (tf.sin, tf.constant(X))),
        (ValueError, "modes", (tf.sin, [X], 1, ["backward"])),
        (ValueError, "order", (tf.sin, [X], 0)),
        (ValueError, "no float argument", (tf.abs, [tf.constant(1)])),
        (ValueError, "returns no", (tf.argmax, [X])),
        (ValueError, "training step", (lambda: optimizer.minimize(lambda: w * w, [w]),)),
    ]:
        with pytest.raises(error, match=words):
            check_gradients(*arguments)
    assert w == 1


def test_compute_gradient():
    (by_x, by_y), numerical = compute_gradient(lambda x, y: x[:2] * y, [X, np.float32(2)])
    assert_equal(by_x, [[2, 0, 0], [0, 2, 0]])
    assert_equal(by_y, X[:2, None])
    assert_close(numerical[0], by_x, 1e-3)
    theoretical, numerical = compute_gradient(tf.square, [np.array([1 + 2j])], delta=1e-6)
    assert_close(theoretical[0], [[2, -4], [4, 2]])
    assert_close(numerical[0], theoretical[0])
