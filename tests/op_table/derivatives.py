"""Checks derivatives against central differences, along random directions."""

import numpy as np

import eagerflow as tf
from tests.helpers import wide

STEP = 1e-6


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


def check(function, arrays, order, rng):
    """Checks the derivative for each input, and then the derivatives of that, up to `order`."""

    def evaluate(f, values):
        return [wide(each) for each in outputs_of(f, [tf.constant(each) for each in values])]

    weights = [direction(output, rng) for output in evaluate(function, arrays)]
    derivative = reverse(function, len(arrays))
    gradients = evaluate(derivative, [*arrays, *weights])
    for position, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        assert gradient.shape == array.shape
        along = direction(array, rng)
        ahead, behind = (
            evaluate(function, [*arrays[:position], array + h * along, *arrays[position + 1 :]])
            for h in (STEP, -STEP)
        )
        slopes = [(a - b) / (2 * STEP) for a, b in zip(ahead, behind, strict=True)]
        np.testing.assert_allclose(
            inner([gradient], [along]), inner(weights, slopes), rtol=2e-6, atol=2e-6
        )
    if order > 1:
        check(derivative, [*arrays, *weights], order - 1, rng)
