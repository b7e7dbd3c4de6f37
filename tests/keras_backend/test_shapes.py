"""The output shapes of layers that do not state them."""

import keras
import pytest
from keras import ops

import eagerflow as tf

ANY = None


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: ops.max_pool(x, 32, 32), (ANY, ANY, 1), (ANY, ANY, ANY, 1)),
        (lambda x: ops.max_pool(x, 4), (ANY, ANY, ANY, 1), (ANY, ANY, ANY, ANY, 1)),
        (lambda x: x[:, ::32], (ANY, 3), (ANY, ANY, 3)),
        (lambda x: x[:, :50], (ANY, 3), (ANY, ANY, 3)),
        (lambda x: x + tf.ones([10, 3])[: x.shape[1]], (ANY, 3), (ANY, ANY, 3)),
        (lambda x: tf.reshape(x, (len(x), -1, 4)), (ANY,), (ANY, ANY, 4)),
        (lambda x: ops.split(x, 2)[0], (3,), (ANY, 3)),
        (lambda x: ops.top_k(x, 100)[0], (ANY,), (ANY, 100)),
        (lambda x: tf.where(x > 5), (3,), (ANY, 2)),
        (lambda x: tf.sequence_mask(tf.cast(x, tf.int32)), (), (ANY, ANY)),
        (lambda x: tf.matmul(x, x), (ANY, ANY), (ANY, ANY, ANY)),
        (tf.linalg.inv, (3, 3), (ANY, 3, 3)),
        (tf.function(lambda x: 2 * x), (3,), (ANY, 3)),
        (tf.custom_gradient(lambda x: (x, tf.negative)), (3,), (ANY, 3)),
    ],
)
def test_inferred_shape(function, shape, expected):
    class Custom(keras.Layer):
        def call(self, x):
            return function(x)

    assert Custom()(keras.Input(shape)).shape == expected


def test_lambda_takes_decorated_functions():
    reverse = keras.layers.Lambda(tf.custom_gradient(lambda x: (x, tf.negative)))
    double = keras.layers.Lambda(tf.function(lambda x: 2 * x))
    assert tf.autodiff.grad(lambda x: double(reverse(x)))(tf.constant(1.0)) == -2


def test_inference_changes_no_variable_and_says_when_it_fails():
    count = tf.Variable(0.0)

    class Counting(keras.Layer):
        def call(self, x):
            return x * count.assign_add(1.0) @ tf.ones([3, 1])

    Counting()(keras.Input((3,)))
    with pytest.raises(ValueError, match="made-up sizes"):
        Counting()(keras.Input((4,)))
    assert count == 0
