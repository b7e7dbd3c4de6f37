"""Where a zero meets an infinity, and the right answer is not NaN."""

import numpy as np
import pytest
from scipy import special

import eagerflow as tf
from eagerflow.autodiff import grad, hessian
from tests.helpers import assert_close, listening
from tests.numerics.ways import assert_relative, in_every_way, run, with_derivatives

INF = np.inf
POLES = {
    "sqrt": (tf.sqrt, 0),
    "rsqrt": (tf.math.rsqrt, 0),
    "reciprocal": (tf.math.reciprocal, 0),
    "pow": (lambda x: x**0.5, 0),
    "asin": (tf.asin, 1),
    "acos": (tf.acos, -1),
    "acosh": (tf.acosh, 1),
    "atanh": (tf.atanh, 1),
    "atan2": (lambda x: tf.atan2(x, x), 0),
}


def pulled_back(function, x, upstream):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x, upstream)


@pytest.mark.parametrize("way", ["small", "large", "small replay"])
@pytest.mark.parametrize("name", POLES)
def test_a_gradient_of_zero_stays_zero_at_a_pole(name, way):
    function, pole = POLES[name]
    x, upstream = np.float32([pole, pole]), np.float32([0, 1])
    [found] = run(way, lambda *args: [pulled_back(function, *args)], x, upstream)
    assert found[0] == 0 and not np.isfinite(found[1])


@pytest.mark.parametrize(
    ("name", "slopes"), [("sqrt", [INF, 1 / 4]), ("rsqrt", [-INF, -1 / 16]), ("pow", [INF, 1 / 4])]
)
def test_the_derivative_for_a_gradient_of_zero_is_the_slope(name, slopes):
    x = tf.constant([0.0, 4.0])
    found = grad(lambda g: tf.reduce_sum(pulled_back(POLES[name][0], x, g)))(tf.zeros([2]))
    assert_close(found, slopes)


def test_distances_without_the_diagonal():
    def total(points):
        squares = tf.reduce_sum(tf.square(points[:, None] - points), -1)
        return tf.reduce_sum(tf.sqrt(squares) * (1 - tf.eye(2)))

    points = tf.constant([[0.0, 0], [3, 4]])
    assert_close(grad(total)(points), [[-1.2, -1.6], [1.2, 1.6]])
    across = 2 / 5 * (np.eye(2) - np.outer([0.6, 0.8], [0.6, 0.8]))
    assert_close(tf.reshape(hessian(total)(points), [4, 4]), np.kron([[1, -1], [-1, 1]], across))


def test_lgamma_is_infinite_at_both_ends():
    for size in (1, 10_000):
        assert (tf.math.lgamma([-INF, INF] * size).numpy() == INF).all()


def test_a_thresholded_relu_is_zero_at_minus_infinity():
    assert_close(tf.keras.activations.relu([-INF, 0.5, INF], threshold=1.0), [0, 0, INF])


@in_every_way
@pytest.mark.parametrize(
    "loss",
    [
        tf.nn.softmax_cross_entropy_with_logits,
        lambda z, x: tf.keras.losses.categorical_crossentropy(z, x, from_logits=True),
        lambda z, x: tf.keras.losses.categorical_crossentropy(z, tf.keras.activations.softmax(x)),
    ],
)
def test_cross_entropy_leaves_out_a_class_without_label_or_probability(loss, way):
    logits = np.float32([[-INF, 0, 0], [-3e38, 3e38, 0], [-INF] * 3, [-INF, 0, 0], [np.nan, 0, 0]])
    labels = np.float32([[0, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 0], [0, 1, 0]])
    losses, slopes = run(way, with_derivatives(lambda x, z: loss(z, x), 1), logits, labels)
    assert_close(losses, [np.log(2), 0, 0, INF, np.nan])
    assert_close(slopes, [[0, -0.5, 0.5], [0] * 3, [0] * 3, [-1, 0.5, 0.5], [np.nan] * 3])


def test_the_curvature_of_that_cross_entropy():
    found = hessian(lambda x: tf.nn.softmax_cross_entropy_with_logits([0, 1, 0], x))([-INF, 0, 0])
    assert_close(found, [[0, 0, 0], [0, 0.25, -0.25], [0, -0.25, 0.25]])


@in_every_way
def test_nested_logsumexp_with_impossible_paths(way):
    def total(x, penalty):
        inner = tf.reduce_logsumexp(tf.stack([x - INF, x + penalty], 1), 1)
        return tf.reduce_logsumexp(tf.stack([inner, 2 * x], 1), 1)

    found = run(way, with_derivatives(total, 2), np.float32([1, 1]), np.float32([-INF, 0]))
    share = special.expit(1)
    assert_close(found, [[2, np.logaddexp(1, 2)], [2, 1 + share], [0, share * (1 - share)]])


@pytest.mark.parametrize(("function", "name"), [(tf.tanh, "TanhGrad"), (tf.sigmoid, "SigmoidGrad")])
def test_float32_takes_a_slope_from_the_output_in_one_op(function, name):
    x = tf.ones([16])
    with listening() as heard:
        pulled_back(function, x, x)
    assert heard.names[1:] == [name]


def test_third_derivatives_keep_the_tails():
    x = tf.constant(38.0, tf.float64)
    assert_relative(with_derivatives(tf.sigmoid, 3)(x)[3], np.exp(-38), 1e-12)
    assert_relative(with_derivatives(tf.tanh, 3)(x)[3], 16 * np.exp(-76), 1e-12)
