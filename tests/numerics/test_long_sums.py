"""Sums of very many float32 tenths. Added one by one, a million come out 1% off."""

import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import gradient
from tests.numerics.ways import assert_relative

SIDE = 1024
N = SIDE * SIDE
TENTH = float(np.float32(0.1))


def tenths(*shape):
    return tf.fill(shape, 0.1)


def ones(*shape):
    return tf.ones(shape)


def first_row():
    return tf.zeros([N], tf.int32)


def summed_gradient(function, *shape):
    """That for ones of this shape, if each result has the gradient 0.1."""
    return gradient(lambda x: function(x) * 0.1, ones(*shape))


def depthwise(images, filters):
    return tf.nn.depthwise_conv2d(images, filters, [1] * 4, "VALID")


def convolve(images, filters):
    return tf.nn.conv2d(images, filters, 1, "VALID")


def scattered_into_a_variable():
    variable = tf.Variable([0.0])
    variable.scatter_add(tf.IndexedSlices(tenths(N), first_row()))
    return variable


def attend(queries, values):
    return tf.nn.dot_product_attention(ones(1, queries, 1, 2), tf.ones_like(values), values)


# Each has the number of tenths in its results.
SUMS = {
    "columns": (lambda: tf.reduce_sum(tenths(N, 2), 0), N),
    "cumsum": (lambda: tf.cumsum(tenths(N, 2))[-1], N),
    "thin matmul": (lambda: tenths(2, N) @ ones(N, 2), N),
    "matmul": (lambda: tf.matmul(tenths(N, 4), ones(N, 4), transpose_a=True), N),
    "batch of thin matmuls": (lambda: tenths(2, 2, N) @ ones(2, N, 2), N),
    "batch of matmuls": (lambda: tenths(2, 4, N) @ ones(2, N, 4), N),
    "einsum": (lambda: tf.einsum("i,i->", tenths(N), ones(N)), N),
    "tensordot": (lambda: tf.tensordot(tenths(N), ones(N), 1), N),
    "segments": (lambda: tf.math.segment_sum(tenths(N, 2), first_row()), N),
    "bincount": (lambda: tf.math.bincount(first_row(), tenths(N)), N),
    "scatter_nd": (lambda: tf.scatter_nd(first_row()[:, None], tenths(N), [1]), N),
    "scatter_add": (scattered_into_a_variable, N),
    "gather": (lambda: summed_gradient(lambda x: tf.gather(x, first_row()), 1, 2), N),
    "loss": (lambda: tf.keras.losses.MeanAbsoluteError()(0 * ones(N, 2), tenths(N, 2)), 1),
    "pooling": (lambda: tf.nn.avg_pool2d(tenths(1, 512, 512, 2), 512, 512, "VALID"), 1),
    "convolution": (lambda: convolve(tenths(1, 512, 512, 2), ones(512, 512, 2, 2)), N / 2),
    "filters": (
        lambda: summed_gradient(lambda w: convolve(ones(1, SIDE + 1, SIDE + 1, 2), w), 2, 2, 2, 2),
        N,
    ),
    "depthwise filters": (
        lambda: summed_gradient(lambda w: depthwise(ones(1, SIDE + 1, SIDE + 1, 2), w), 2, 2, 2, 1),
        N,
    ),
    "attention over keys": (lambda: attend(2, tenths(1, 200_000, 1, 2)), 1),
    "attention over queries": (
        lambda: summed_gradient(lambda v: attend(200_000, v), 1, 2, 1, 2),
        100_000,
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_keeps_its_digits(name):
    function, count = SUMS[name]
    assert_relative(function(), count * TENTH, 3e-5)
