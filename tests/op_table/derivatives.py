"""Checks derivatives against central differences, along random directions."""

import numpy as np

import eagerflow as tf
from tests.helpers import assert_close, wide

STEP, TOLERANCE = 1e-6, 2e-6


def outputs_of(function, tensors):
    return [tf.convert_to_tensor(each) for each in tf.nest.flatten(function(*tensors))]


def direction(like, rng):
    values = rng.normal(size=like.shape)
    return values + 1j * rng.normal(size=like.shape) if np.iscomplexobj(like) else values


def inner(first, second):
    """TensorFlow's complex gradients are those for the real and imaginary parts, side by side."""
    return sum(np.vdot(wide(a), wide(b)).real for a, b in zip(first, second, strict=True))


def reverse(function, count):
    """The function from `count` inputs and the outputs' weights to the inputs' gradients."""

    def derivative(*tensors):
        inputs = list(tensors[:count])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = outputs_of(function, inputs)
        return tape.gradient(outputs, inputs, list(tensors[count:]), "zero")

    return derivative


def forward(function, count):
    """The function from `count` inputs and their tangents to the outputs' tangents."""

    def derivative(*tensors):
        inputs = list(tensors[:count])
        with tf.autodiff.ForwardAccumulator(inputs, list(tensors[count:])) as accumulator:
            outputs = outputs_of(function, inputs)
        return accumulator.jvp(outputs, "zero")

    return derivative


def check(function, arrays, order, rng):
    """Checks both modes for each input, and then both modes of each of those, up to `order`."""

    def evaluate(f, values):
        return [wide(each) for each in outputs_of(f, [tf.constant(each) for each in values])]

    weights = [direction(output, rng) for output in evaluate(function, arrays)]
    tangents = [direction(array, rng) for array in arrays]
    pull_back, push_forward = reverse(function, len(arrays)), forward(function, len(arrays))
    gradients = evaluate(pull_back, [*arrays, *weights])
    total = [np.zeros_like(weight) for weight in weights]
    for position, (array, along) in enumerate(zip(arrays, tangents, strict=True)):
        ahead, behind = (
            evaluate(function, [*arrays[:position], array + h * along, *arrays[position + 1 :]])
            for h in (STEP, -STEP)
        )
        slopes = [(a - b) / (2 * STEP) for a, b in zip(ahead, behind, strict=True)]
        assert gradients[position].shape == array.shape
        assert_close(inner([gradients[position]], [along]), inner(weights, slopes), TOLERANCE)
        total = [earlier + slope for earlier, slope in zip(total, slopes, strict=True)]
    for actual, expected in zip(evaluate(push_forward, [*arrays, *tangents]), total, strict=True):
        assert_close(actual, expected, TOLERANCE)
    if order > 1:
        check(pull_back, [*arrays, *weights], order - 1, rng)
        check(push_forward, [*arrays, *tangents], order - 1, rng)
