import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad, jvp
from tests.helpers import assert_close, assert_equal, gradient, peak_bytes


@tf.custom_gradient
def scaled(x, y, factor=1.0):
    return x * y, lambda g: (10 * factor * g * y, 100 * g * x)


def test_the_custom_gradient_replaces_the_real_one_in_both_modes():
    assert gradient(scaled, 2.0, 3.0) == [30, 200]
    assert jvp(scaled, (2.0, 3.0), (1.0, 0.5)) == (6, 130)
    assert grad(lambda y: grad(scaled)(2.0, y))(3.0) == 10


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x, y: scaled(y=y, x=x), [30, 200]),
        (lambda x, y: scaled(x, factor=2.0, y=y), [60, 200]),
        (lambda x, y: scaled(x, y, factor=tf.constant(2.0)), [60, 200]),
    ],
)
def test_calls_by_keyword(call, expected):
    assert gradient(call, 2.0, 3.0) == expected


class Layer:
    def __init__(self):
        self.w = tf.Variable(3.0, name="w")

    @tf.custom_gradient
    def __call__(self, x):
        return x * self.w, lambda g, variables: (-g * self.w, [7 * g * x for _ in variables])

    @tf.custom_gradient
    def forgetful(self, x):
        return x * self.w, lambda g: g


def test_a_method_with_variables():
    layer, x = Layer(), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        y = layer(x)
    assert tape.gradient(y, [x, layer.w]) == [-3, 14]
    with pytest.raises(TypeError, match="w:0"):
        layer.forgetful(x)


def test_a_gradient_function_with_a_gradient_of_its_own():
    @tf.custom_gradient
    def outer(x):
        @tf.custom_gradient
        def slope(x):
            return 2 * x, lambda g: 50 * g

        return x * x, lambda g: g * slope(x)

    assert grad(grad(outer))(3.0) == 50


def test_it_supplies_what_ops_or_numpy_lack():
    @tf.custom_gradient
    def through_numpy(x):
        return [np.sin(x.numpy()), tf.math.igamma(x, 1.0), 1], lambda g, h, _: g * tf.cos(x) + 2 * h

    assert gradient(lambda x: through_numpy(x)[0], 0.0) == 1
    assert jvp(lambda x: through_numpy(x)[1], (1.0,), (3.0,))[1] == 6

    @tf.custom_gradient
    def opaque(x):
        return x, lambda g: 2 * g.numpy()

    assert gradient(opaque, 1.0) == 2
    with pytest.raises(LookupError, match="made of ops"):
        jvp(opaque, (1.0,), (1.0,))


@pytest.mark.parametrize(
    ("returned", "message"), [(lambda g: (g, g), "must return 1"), (lambda g: g[None], "shape")]
)
def test_gradients_that_do_not_fit(returned, message):
    with pytest.raises(ValueError, match=message):
        gradient(tf.custom_gradient(lambda x: (x, returned)), 1.0)


def test_grad_pass_through():
    w = tf.Variable(1.0)
    assert gradient(lambda x: tf.grad_pass_through(tf.round)(x) * 3, 0.7) == 3
    assert gradient(lambda x: tf.grad_pass_through(w.assign)(x * x) * 3, 2.0) == 12 and w == 4


def deep_gradients(wrap, weights):
    def block(x, ws):
        for w in ws:
            x = tf.nn.dropout(tf.tanh(x @ w), 0.1)
        return x

    tf.random.set_seed(0)
    with tf.GradientTape() as tape:
        x = tf.ones([1000, 32])
        for first in range(0, len(weights), 8):
            x = wrap(block)(x, weights[first : first + 8])
    return tape.gradient(x, weights), tf.random.normal([])


def test_recomputing_saves_memory_and_keeps_the_gradients_under_dropout():
    weights = [tf.Variable(tf.random.normal([32, 32], stddev=0.2, seed=1)) for _ in range(64)]
    plain, recomputed = (deep_gradients(wrap, weights) for wrap in (lambda f: f, tf.recompute_grad))
    assert_equal(plain[0], recomputed[0])
    assert plain[1] == recomputed[1] and np.any(plain[0][0])
    peaks = [
        peak_bytes(lambda w=wrap: deep_gradients(w, weights))
        for wrap in (lambda f: f, tf.recompute_grad)
    ]
    assert peaks[0] > 3 * peaks[1]


def test_recomputing_uses_the_old_weights_and_writes_once():
    w, table, calls = tf.Variable(3.0), tf.Variable([1.0, 2.0]), tf.Variable(0)

    @tf.recompute_grad
    def f(x):
        calls.assign_add(1)
        return {"y": tf.recompute_grad(lambda x: x * w * w)(x) * tf.gather(table, 1) * closed_over}

    x = tf.Variable(5.0)
    with tf.GradientTape() as tape:
        closed_over = x * 2
        y = f(x)["y"]
    w.assign(100.0), table.assign([0.0, 0.0])
    for_x, for_w, for_table = tape.gradient(y, [x, w, table])
    assert (for_x, for_w, calls) == (360, 600, 1) and isinstance(for_table, tf.IndexedSlices)
    assert_equal(for_table, [0, 450])


def test_recomputing_a_function_with_a_tape_and_a_lazy_variable():
    made = []

    @tf.recompute_grad
    def slope(x):
        made[:] = made or [tf.Variable(2.0)]
        return gradient(lambda x: tf.sin(made[0] * x), x)

    with tf.GradientTape() as tape:
        y = slope(tf.constant(0.5))
    assert_close(tape.gradient(y, made[0]), np.cos(1) - np.sin(1))


@pytest.mark.parametrize("make", [tf.Variable, tf.constant])
def test_a_closure_that_changed_is_an_error_and_not_a_wrong_gradient(make):
    def chain(x):
        for w in (make(2.0), make(3.0)):
            x = tf.recompute_grad(lambda x: x * w)(x)  # noqa: B023
        return x

    with pytest.raises(RuntimeError, match="closes over"):
        gradient(chain, 1.0)


def test_recomputing_refuses_a_result_that_hides_its_tensors():
    with pytest.raises(ValueError, match="TensorArray"):
        gradient(tf.recompute_grad(lambda x: tf.TensorArray(x.dtype, 1).write(0, x)), 1.0)
