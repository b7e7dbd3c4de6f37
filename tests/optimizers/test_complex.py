"""Optimizers on complex variables.

Where a weight and its gradients share one phase, each takes the steps of the real optimizer, turned
by that phase. A rule with a second moment for each part, or with complex squares, would not.
"""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import grad
from tests.helpers import assert_close, wide
from tests.optimizers import reference, table
from tests.optimizers.table import BEYOND_KERAS, OPTIMIZERS, OPTIONS

Invalid = tf.errors.InvalidArgumentError
PHASES = [np.exp(1j * angles) for angles in table.normal(99)]


def noise(seed, *shape):
    real, imag = table.normal(seed, [shape, shape])
    return np.asarray(real + 1j * imag)


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "plain") for name in (*OPTIMIZERS, *BEYOND_KERAS)]
    + [("Adam", option) for option in ("clipnorm", "clipvalue", "together")],
)
def test_along_one_phase_it_is_the_real_optimizer(name, option):
    def turned(values):
        return [tf.constant(x * phase) for x, phase in zip(values, PHASES, strict=True)]

    variables = list(map(tf.Variable, turned(table.normal(0))))
    optimizer = table.make(tf, name, OPTIONS[option])
    for step in range(1, table.STEPS + 1):
        optimizer.apply(turned(table.normal(step)), variables)
    for actual, expected in zip(
        variables, turned(reference.train(name, OPTIONS[option])), strict=True
    ):
        assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize("shape", [(), (7,), (13,), (3, 11_001)])
def test_adam_follows_its_formula(shape):
    """The sizes end in either half of a vector, and the last is split between threads."""
    expected, m, v = noise(0, *shape), 0, 0
    variable, optimizer = tf.Variable(expected, dtype=tf.complex64), tf.optimizers.Adam(0.125)
    for t in (1, 2, 3):
        g = noise(t, *shape)
        optimizer.apply([g], [variable])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * abs(g) ** 2
        expected = expected - 0.125 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v**0.5 + 1e-7)
    assert_close(variable, expected, 1e-5)
    assert [optimizer.get_slot(variable, x).dtype for x in "mv"] == [tf.complex64, tf.float32]


def test_the_sign_of_a_tiny_gradient_is_its_phase():
    variable = tf.Variable(tf.zeros([3], tf.complex64))
    tf.optimizers.Lion(1.0).apply([[3e-30 + 4e-30j, 3e30 - 4e30j, 0]], [variable])
    assert_close(variable, [-0.6 - 0.8j, -0.6 + 0.8j, 0])


@pytest.mark.parametrize(
    ("name", "options", "width"),
    [("Adam", {"clipnorm": 1.0}, 3), ("Adagrad", {}, 21), ("Adam", {"lazy": True}, 5)],
)
def test_sparse_equals_dense(name, options, width):
    results = []
    for form in (lambda g: g, wide):
        variable, optimizer = tf.Variable(noise(0, 6, width)), table.make(tf, name, options)
        for step, rows in enumerate([[4, 1, 4, 0], [0, 4, 1]], 1):
            slices = tf.IndexedSlices(noise(step, len(rows), width), rows, [6, width])
            optimizer.apply([form(slices)], [variable])
        results.append(variable)
    assert_close(*results, 1e-12)
    assert_close(results[0][5], noise(0, 6, width)[5], 0)


def model(dtype=tf.complex128):
    """A complex and a real variable, and a loss of them."""
    variables = [tf.Variable(noise(0, 5), dtype=dtype), tf.Variable(2.0, dtype=dtype.real_dtype)]
    return variables, lambda z, x: tf.reduce_sum(tf.abs(z * tf.cast(x, dtype) - 1j) ** 2)


@pytest.mark.parametrize("dtype", [tf.complex64, tf.complex128])
def test_a_replay_takes_the_same_steps(dtype):
    def train(wrap):
        (variables, loss), optimizer = model(dtype), tf.optimizers.Adam(0.1)
        step = wrap(lambda: optimizer.minimize(lambda: loss(*variables), variables))
        for _ in range(150):
            step()
        assert loss(*variables) < 1e-3
        return variables[0]

    assert_close(train(tf.function), train(lambda step: step), 1e-5)


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_a_stateless_step_is_the_same_and_has_gradients(name):
    (variables, loss), optimizer = model(), table.make(tf, name, {"clipnorm": 1.0})
    optimizer.minimize(lambda: loss(*variables), variables)

    def stepped(z):
        values = [z, tf.identity(variables[1])]
        grads = grad(lambda each: loss(*each))(values)
        return optimizer.stateless_apply(optimizer.variables, grads, values)[0][0]

    assert tf.test.check_gradients(stepped, (noise(1, 5),))
    expected = stepped(tf.identity(variables[0]))
    optimizer.minimize(lambda: loss(*variables), variables)
    assert_close(variables[0], expected, 1e-12)


def test_a_checkpoint_resumes_the_run(tmp_path):
    def start():
        (variables, loss), optimizer = model(), tf.optimizers.Adam(0.1, use_ema=True)
        checkpoint = tf.train.Checkpoint(variables=variables, optimizer=optimizer)
        return checkpoint, lambda: optimizer.minimize(lambda: loss(*variables), variables)

    (first, first_step), (second, second_step) = start(), start()
    first_step()
    status = second.restore(first.save(tmp_path / "run"))
    first_step(), second_step()
    status.assert_consumed()
    for checkpoint in (first, second):
        checkpoint.optimizer.finalize_variable_values(checkpoint.variables)
    assert_close(second.variables[0], first.variables[0], 0)


def test_a_variable_without_a_gradient_keeps_its_average():
    (variables, _), optimizer = model(), tf.optimizers.SGD(use_ema=True)
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.apply([None, 1.0], variables)
    assert_close(optimizer.get_slot(variables[0], "moving average"), noise(0, 5), 0)


def test_loss_scaling_sees_an_infinite_imaginary_part():
    variable = tf.Variable(tf.zeros([3], tf.complex64))
    optimizer = tf.keras.mixed_precision.LossScaleOptimizer(tf.optimizers.SGD(1.0), 4.0)
    optimizer.apply([[1, complex(2, np.inf), 3]], [variable])
    optimizer.apply([[2, 4j, 6]], [variable])
    assert_close(variable, [-1, -2j, -3], 0)


def test_a_rule_of_your_own():
    class Own(tf.optimizers.Optimizer):
        @staticmethod
        def update_rule(var, older, last, size, grad, learning_rate):
            step = np.where(abs(grad) > 1, -np.square(grad) / var, +older) + grad**2 * last
            return var - learning_rate * step, last, grad, size + abs(grad) ** 2

    variable, optimizer = tf.Variable(noise(0, 9)), Own(0.125)
    states = noise(0, 9), 0j, 0j, 0.0
    for step in (1, 2, 3):
        optimizer.apply([noise(step, 9)], [variable])
        states = Own.update_rule(*states, noise(step, 9), 0.125)
    for actual, expected in zip([variable, *optimizer.variables[2:]], states, strict=True):
        assert actual.dtype.name == expected.dtype.name
        assert_close(actual, expected, 1e-12)


def test_a_rule_that_needs_real_numbers_says_so():
    class Plain(tf.optimizers.Optimizer):
        @staticmethod
        def update_rule(var, total, grad, learning_rate):
            return var - learning_rate * grad / np.sqrt(total + grad**2), total + grad**2

    optimizer = Plain()
    with pytest.raises(TypeError, match=r"complex variable.*np\.sqrt.*abs\(grad\)"):
        optimizer.build(model()[0])
    assert not optimizer.built


def test_a_gradient_of_the_other_kind_changes_nothing():
    (variables, _), optimizer = model(), tf.optimizers.Adam()
    z, x = map(tf.identity, variables)
    with pytest.raises(Invalid, match=r"gradient float64.*must be complex, complex, real, complex"):
        optimizer.apply([tf.math.real(z), x], variables)
    with pytest.raises(Invalid, match=r"gradient complex128.*must be real"):
        optimizer.apply([z, z[0]], variables)
    assert_close(variables[0], z, 0)
    assert optimizer.iterations == 0
