"""Partial cuts. In each faulty function, the line to blame ends with `# here`."""

import inspect
import math
import pickle
import types

import numpy as np
import pytest
from scipy import special

import eagerflow as tf

FAULTY, SOUND = {}, []
SCALE = np.float64(0.5)


def faulty(cause):
    return lambda f: FAULTY.setdefault(f, cause)


def sound(f):
    SOUND.append(f)


def as_number(x):
    return float(tf.reduce_sum(x))  # here


@faulty("numpy")
def in_one_expression(x):
    return np.sin(x) * x  # here


@faulty("numpy")
def through_names(x):
    total = x.numpy().sum()  # here
    factor = math.sin(total)
    return x * factor


@faulty("numpy")
def through_a_library(x):
    y = tf.constant(special.logsumexp(x))  # here
    return x * y


@faulty("numpy")
def through_a_helper(x):
    return x / (as_number(x) + 1)


@faulty("numpy")
def into_a_helper(x):
    def scaled(y, factor):
        half = factor / 2
        return y * half

    return scaled(x, float(x[0]))  # here


@faulty("numpy")
def through_an_attribute_and_a_list(x):
    state = types.SimpleNamespace(seen=[])
    state.seen.append(x.numpy().max())  # here
    return sum([x * each for each in state.seen])


@faulty("numpy")
def through_a_file(x):
    files = {}
    files.__setitem__("x", pickle.dumps(x.numpy()))  # here
    return x * pickle.loads(files["x"])


@faulty("numpy")
def into_an_array(x):
    squares = np.empty(3)
    for i in range(3):
        squares[i] = x[i] * x[i]  # here
    return tf.constant(squares) + x


@faulty("numpy")
def into_an_output(x):
    sines = np.empty(3)
    np.sin(x, out=sines)  # here
    return x * sines


@faulty("numpy")
def inside_a_recomputation(x):
    return tf.recompute_grad(lambda y: np.sin(y) * y)(x)  # here


@faulty("assign")
def across_an_assign(x):
    v = tf.Variable(tf.zeros_like(x))
    v.assign_add(x * x)  # here
    return v * x


@faulty("assign")
def across_a_step(x):
    w = tf.Variable(tf.ones_like(x))
    with tf.GradientTape() as inner:
        loss = (w - x) ** 2
    tf.optimizers.SGD(0.1).apply_gradients([(inner.gradient(loss, w), w)])  # here
    return w * x


@faulty("assign")
def through_a_learning_rate(x):
    w = tf.Variable(tf.ones_like(x))
    tf.optimizers.SGD(lambda: x[0]).apply_gradients([(tf.ones_like(x), w)])  # here
    return w * x


def first_derivative(f, x):
    with tf.GradientTape() as inner:
        inner.watch(x)
        y = f(x) * x
    return inner.gradient(y, x)


@faulty("numpy")
def second_derivative_through_scipy(x):
    @tf.custom_gradient
    def bessel(x):
        values = x.numpy()  # here
        return special.j0(values), lambda g: -g * special.j1(values)

    return first_derivative(bessel, x)


@faulty("numpy")
def second_derivative_through_an_array(x):
    @tf.custom_gradient
    def bessel(x):
        values = x.numpy()  # here

        def gradient(g):
            return -g.numpy() * special.j1(values)

        return special.j0(values), gradient

    return first_derivative(bessel, x)


@faulty("custom gradient")
def closed_over(x):
    times_x = tf.custom_gradient(lambda y: (y * x, lambda g: g * x))
    return times_x(tf.ones_like(x)) + x  # here


@faulty("repeated values")
def square_root_of_the_identity(x):
    values, vectors = tf.linalg.eigh(tf.eye(3, dtype=x.dtype) + (x - tf.stop_gradient(x)))  # here
    return vectors * tf.sqrt(values) @ tf.transpose(vectors)


@faulty("repeated values")
def second_derivative_of_singular_values(x):
    def norm(x):
        matrix = tf.eye(3, dtype=x.dtype) + (x - tf.stop_gradient(x))
        return tf.linalg.svd(matrix, compute_uv=False) ** 3  # here

    return first_derivative(norm, x)


@faulty("repeated values")
def vectors_of_a_wide_matrix_without_full_rank(x):
    return tf.linalg.svd(tf.stack([x, 0 * x]))[2]  # here


@sound
def logged(x):
    y, history = x * x, []
    print(y, y.numpy(), f"{y[0]:.2f}", float(y[1]))
    history.append(y.numpy())
    return y * 2.0 * SCALE * np.array([1.0, 2.0, 3.0]) / len(history)


@sound
def logged_by_a_helper(x):
    def with_mean(y):
        mean = float(tf.reduce_mean(y))
        return y * SCALE, mean

    y, mean = with_mean(x)
    return y * SCALE + with_mean(y)[0].shape[0] if mean > 0 else y


@sound
def stopped(x):
    return np.sin(tf.stop_gradient(x)) * x + tf.stop_gradient(np.cos(x)) * 2.0


@sound
def compared(x):
    values = x.numpy()
    return x * (values > 0.5).astype(float) + np.zeros_like(values) + np.argmax(values)


@sound
def as_indices(x):
    places = np.nonzero(x.numpy())[0]
    return tf.gather(x, places) * SCALE + x * x.numpy().astype(int).astype(float)


@sound
def beside_what_is_logged(x):
    results, logs, settings = [], types.SimpleNamespace(), types.SimpleNamespace(rate=0.1)
    for _ in range(2):
        y, logs.rate = (lambda y: (y, float(y[0])))(x * x)
        results.append(y)
    both = {"y": sum(results) / 2, "shown": float(y[1])}
    return both["y"] * 0.3 + settings.rate * x


@sound
def recomputed(x):
    return tf.recompute_grad(lambda y: tf.sin(y) * x)(x)


@sound
def staircases(x):
    return x * tf.round(x) + tf.cast(tf.cast(x, tf.int32), x.dtype)


@sound
def statistics_that_are_not_read(x):
    metric, layer = tf.keras.metrics.Mean(), tf.keras.layers.BatchNormalization(dtype="float64")
    metric.update_state(x)
    return layer(layer(x[:, None], training=True), training=True)


@sound
def overwritten_before_the_read(x):
    v = tf.Variable(x * x)
    v.assign(tf.stop_gradient(x))
    return v * x


@sound
def first_derivative_through_scipy(x):
    @tf.custom_gradient
    def bessel(x):
        values = x.numpy()
        return special.j0(values), lambda g: -g * special.j1(values)

    return bessel(x) * x


@sound
def repeated_values_without_vectors(x):
    return tf.linalg.eigvalsh(tf.linalg.diag(x - tf.stop_gradient(x) + 1))


@sound
def distinct_values(x):
    return tf.linalg.svd(tf.linalg.diag(x) + 0.1)[1] ** 2


def run(f, **options):
    x = tf.constant([0.3, 1.0, 1.7], tf.float64)
    with tf.GradientTape(**options) as tape:
        tape.watch(x)
        y = f(x)
    return tape, y, x


@pytest.mark.parametrize("f", FAULTY, ids=lambda f: f.__name__)
def test_a_lost_part_is_reported_with_its_line(f):
    lines, first = inspect.getsourcelines(as_number if "as_number" in f.__code__.co_names else f)
    (number,) = [first + i for i, line in enumerate(lines) if line.endswith("# here\n")]
    tape, y, x = run(f, strict=True)
    with pytest.raises(ValueError, match=rf"(?s)loses a part.*test_strict.py:{number}\)"):
        tape.gradient(y, x)
    tape, y, x = run(f, debug=True)
    before = tape.explain(y, x)
    assert tape.gradient(y, x) is not None
    for explanation in (before, tape.explain(y, x)):
        assert explanation.causes == {FAULTY[f]} and f"test_strict.py:{number})" in str(explanation)


@pytest.mark.parametrize("f", SOUND, ids=lambda f: f.__name__)
def test_no_false_alarm(f):
    (tape, y, x), (plain, *others) = run(f, strict=True), run(f)
    assert np.array_equal(tape.gradient(y, x), plain.gradient(*others))
    assert tape.explain(y, x).causes == set()


def test_only_the_sources_that_lose_something_count():
    a, b = tf.Variable(1.0, name="a"), tf.Variable(2.0, name="b")
    with tf.GradientTape(persistent=True, strict=True) as tape:
        y = np.sin(a) * a * b
    assert np.isclose(tape.gradient(y, b), np.sin(1))
    for method in (tape.gradient, tape.jacobian):
        with pytest.raises(ValueError, match="Source 1, variable 'a"):
            method(y, [b, a])


def test_a_source_with_two_values():
    w = tf.Variable(2.0)
    with tf.GradientTape(strict=True) as tape:
        before = w * w
        w.assign(5.0)
        y = before + w
    with pytest.raises(ValueError, match="before and after"):
        tape.gradient(y, w)


def test_a_source_that_was_used_before_it_was_watched():
    x = tf.constant(2.0)
    with tf.GradientTape(strict=True) as tape:
        square = x * x
        tape.watch(x)
        y = square * x
    with pytest.raises(ValueError, match="before it was watched"):
        tape.gradient(y, x)


def test_a_distinct_vector_beside_repeated_ones_is_no_fault():
    a = tf.Variable(np.diag([1.0, 1.0, 3.0]))
    with tf.GradientTape(strict=True) as tape:
        y = tf.linalg.eigh(a)[1][0, 2] * tf.linalg.eigh(a)[1][2, 2]
    assert np.isclose(tape.gradient(y, a)[2, 0], 0.5)


def test_function_checks_each_call():
    @tf.function
    def slope(a):
        with tf.GradientTape(strict=True) as tape:
            tape.watch(a)
            y = tf.linalg.eigh(a)[1] ** 3
        return tape.gradient(y, a)

    with pytest.warns(UserWarning, match="runs eagerly, because it has a strict tape"):
        for _ in range(3):
            slope(tf.linalg.diag([1.0, 2.0]))
    with pytest.raises(ValueError, match="repeated values"):
        slope(tf.eye(2))


def test_code_without_source():
    tape, y, x = run(eval("lambda x: np.sin(x) * x"), strict=True)
    with pytest.raises(ValueError, match="<string>:1"):
        tape.gradient(y, x)
