"""Gradients at the points where the usual formula of an op gives a wrong one, or NaN."""

import numpy as np
import pytest
from keras import ops

import eagerflow as tf
from tests.helpers import assert_close


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (ops.logaddexp, ([0.0, 1.5, -2.0], [0.0, 1.5, 3.0])),
        (ops.logaddexp2, ([0.0, 1.5, -2.0], [0.0, 1.5, 3.0])),
        (ops.sinc, ([0.0, 1e-9, 0.07, 0.09, 1.0],)),
    ],
)
def test_a_smooth_function_has_no_kink(function, point):
    assert tf.test.check_gradients(function, tuple(map(np.array, point)), order=2)


def test_sinc_near_zero():
    x = np.array([0.0, 1e-5, 1e-3, 0.079, 0.08, 3.5])
    np.testing.assert_allclose(ops.sinc(x), np.sinc(x), rtol=1e-14)
    slopes = tf.autodiff.grad(lambda x: ops.sum(ops.sinc(x)))(tf.constant(x[:3], tf.float32))
    np.testing.assert_allclose(slopes, -(np.pi**2) * x[:3] / 3, rtol=1e-5)


@pytest.mark.parametrize("order", [None, 1, 2, 3])
def test_a_norm_neither_overflows_nor_has_a_nan_gradient(order):
    x = np.float32([3e20, 4e20])
    np.testing.assert_allclose(ops.norm(x, order), np.linalg.norm(np.float64(x), order), rtol=1e-5)
    assert_close(tf.autodiff.grad(lambda x: ops.norm(x, order))(tf.zeros([2])), [0, 0])


def test_the_distances_within_one_set_of_points_have_a_gradient():
    points = tf.constant([[0.0, 0.0], [3.0, 4.0]])
    gradient = tf.autodiff.grad(lambda x: ops.sum(ops.cdist(x, x)))(points)
    assert_close(gradient, [[-1.2, -1.6], [1.2, 1.6]])
