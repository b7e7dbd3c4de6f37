"""Under `vmap`, nothing that an example would not run alone may reach its results."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import vmap
from tests.helpers import assert_close, assert_equal

X = tf.constant([4.0, -1.0, 0.0, 9.0])


def test_a_finished_example_stays_finished():
    """The condition holds again for a state that only a finished example would reach."""

    def count(start):
        return tf.while_loop(lambda i: i % 4 != 0, lambda i: i + 1, [start])[0]

    assert_equal(vmap(count)(tf.constant([0, 1, 3, 4])), np.int32([0, 4, 4, 4]))


def test_an_untaken_branch_makes_no_nan_in_a_shared_gradient():
    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = vmap(lambda x: tf.cond(x > 0, lambda: tf.sqrt(w * x) * w, lambda: w * x))(X)
    assert_close(y, [2, -1, 0, 3], 1e-6)
    assert_close(tape.gradient(y, w), 1.5 * (2 + 3) - 1, 1e-6)


def test_a_finished_example_makes_no_nan_in_a_shared_gradient():
    w = tf.Variable(np.float64(1.0))

    def logs(x):
        return tf.while_loop(lambda x: x > 0, lambda x: w * tf.math.log(x), [x])[0]

    starts, results = tf.constant(np.array([-3.0, 0.5, 20.0])), []
    for f in (vmap(logs), lambda xs: tf.stack([logs(x) for x in xs])):
        with tf.GradientTape() as tape:
            y = f(starts)
        results.append([y, tape.gradient(y, w)])
    assert np.isfinite(results[1][1])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_guarded_index_does_not_raise():
    def safe(i):
        return tf.cond(i < 4, lambda: tf.gather(X, i), lambda: -7.0)

    assert_equal(vmap(safe)(tf.constant([3, 100, 0])), np.float32([9, -7, 4]))


def test_a_layer_may_be_built_in_a_branch():
    layer = tf.keras.layers.Dense(1)
    y = vmap(lambda x: tf.cond(x > 0, lambda: layer(x[None, None])[0, 0], lambda: x))(X)
    assert_close(y, np.where(X > 0, X * layer.kernel[0, 0], X), 1e-6)


def test_each_example_has_its_own_maximum_iterations():
    def doubled(limit):
        return tf.while_loop(lambda x: True, lambda x: 2 * x, [1.0], maximum_iterations=limit)[0]

    assert_equal(vmap(doubled)(tf.constant([0, 3, 1])), np.float32([1, 8, 2]))


def test_each_example_writes_its_own_part_of_a_tensor_array():
    def counted(n):
        def turn(i, array):
            return i + 1, array.write(i, tf.cast(i + 1, tf.float32))

        start = tf.TensorArray(tf.float32, 3).unstack(tf.zeros([3]))
        return tf.while_loop(lambda i, _: i < n, turn, (0, start))[1].stack()

    assert_equal(
        vmap(counted)(tf.constant([2, 0, 3])), np.float32([[1, 2, 0], [0, 0, 0], [1, 2, 3]])
    )


@pytest.mark.parametrize("flag", [True, False])
def test_a_variable_is_a_predicate(flag):
    pred = tf.Variable(flag)
    assert_equal(vmap(lambda x: tf.cond(pred, lambda: x, lambda: -x))(X), X if flag else -X)


def test_branches_may_return_numbers_of_different_types():
    y = vmap(lambda x: tf.cond(x > 0, lambda: 1, lambda: 0.5))(X)
    assert_equal(y, np.float32([1, 0.5, 0.5, 1]))
