"""A loss that runs as one op against its chain of ops, on kinks and at the edges of clipping."""

import functools

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.interpreters import Interpreter
from eagerflow.kernels import SMALL

EDGES = np.array([-1, 0, 1e-8, 1e-7, 0.25, 0.5, 1 - 1e-7, 1, 2], "float32")
NAMES = "mse mae mape msle huber hinge kld binary_crossentropy categorical_crossentropy".split()


class AsChains(Interpreter):
    def process(self, op, inputs, attrs):
        if op.elementwise and op.composite and op.is_builtin:
            with self:
                return op.composite(*inputs)
        return op.run(inputs, attrs)


def value_and_gradients(loss, *arrays):
    tensors = [tf.constant(x) for x in arrays]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = loss(*tensors)
    return [value, *tape.gradient(value, tensors)]


@pytest.mark.parametrize("rows", [len(EDGES), SMALL], ids=["small", "large"])
@pytest.mark.parametrize("name", NAMES)
def test_one_op_agrees_with_the_chain(name, rows):
    loss = getattr(tf.keras.losses, name)
    arrays = [np.resize(grid, (rows, len(EDGES))) for grid in np.meshgrid(EDGES, EDGES)[::-1]]
    few = [x[: len(EDGES)] for x in arrays]
    with AsChains():
        chained = value_and_gradients(loss, *few)
    for actual, expected in zip(value_and_gradients(loss, *arrays), chained, strict=True):
        np.testing.assert_allclose(actual[: len(EDGES)], expected, rtol=1e-5, atol=1e-6)


def test_hinge_reads_labels_of_zero_as_minus_one():
    value, for_labels, for_scores = value_and_gradients(tf.keras.losses.hinge, [0.0, 1], [0.5, 3])
    assert value == 0.75
    assert for_labels.numpy().tolist() == [-0.5, 0]
    assert for_scores.numpy().tolist() == [0.5, 0]


def test_the_delta_of_huber_has_a_gradient():
    value, *_, for_delta = value_and_gradients(tf.keras.losses.huber, [0.0, 0], [1.0, 5], 2.0)
    assert value == 4.25 and for_delta == 1.5


@pytest.mark.parametrize(
    "function", [tf.keras.losses.MeanSquaredError(), functools.partial(tf.keras.losses.mse)]
)
def test_a_metric_wraps_a_callable_that_has_no_name(function):
    assert tf.keras.metrics.MeanMetricWrapper(function)([[1.0, 2.0]], [[2.0, 5.0]]) == 5
