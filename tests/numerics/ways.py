"""The ways in which one computation can run: NumPy or compiled kernels, eagerly or replayed."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.kernels import SMALL
from tests.helpers import wide

in_every_way = pytest.mark.parametrize("way", ["small", "large", "small replay", "large replay"])


def run(way, function, *arrays):
    """The results of a function that treats the rows of its arguments apart, as float64 arrays.

    For a large way, the rows are repeated.
    """
    copies = SMALL // min(x.size for x in arrays) + 1 if "large" in way else 1
    tensors = [tf.constant(np.concatenate([x] * copies)) for x in arrays]
    if "replay" in way:
        function = tf.function(function)
        for _ in range(2):  # it records on harmless values, so no branch on them can go unseen
            function(*[tf.ones_like(x) for x in tensors])
    return [wide(y)[: len(arrays[0])] for y in function(*tensors)]


def with_derivatives(function, order):
    """A function for the value, and the first `order` derivatives for the first argument."""
    if order == 0:
        return lambda *args: [function(*args)]
    lower = with_derivatives(function, order - 1)

    def results(x, *others):
        with tf.GradientTape() as tape:
            tape.watch(x)
            found = lower(x, *others)
        return [*found, tape.gradient(found[-1], x, unconnected_gradients="zero")]

    return results


def assert_relative(actual, expected, tolerance):
    np.testing.assert_allclose(wide(actual), expected, rtol=tolerance, atol=0, equal_nan=False)
