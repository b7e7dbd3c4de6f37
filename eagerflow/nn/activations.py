"""Activation functions."""

from __future__ import annotations

import numpy as np

from eagerflow.array.creation import zeros_like
from eagerflow.array.shaping import move_axis
from eagerflow.core.conversion import as_axis, as_tensor
from eagerflow.core.elementwise import elementwise
from eagerflow.core.op import Op, keep_output
from eagerflow.core.tensor import Tensor, Value
from eagerflow.dtypes import FLOAT, REAL
from eagerflow.kernels import softmax as kernels
from eagerflow.math.exponentials import exp
from eagerflow.math.reductions import reduce_sum

RELU_GRAD: Op = elementwise(
    "ReluGrad",
    lambda dy, y: dy * (y > 0),
    FLOAT,
    [lambda g, y: RELU_GRAD.run((g, y)), lambda g, y: zeros_like(g)],
    lambda inputs, output: inputs[1:],
)
RELU = elementwise(
    "Relu", lambda x: np.maximum(x, 0), REAL, [lambda g, y: RELU_GRAD.run((g, y))], keep_output
)


def relu(features: Value, name: str | None = None) -> Tensor:
    """`max(features, 0)`. Its gradient at 0 is 0."""
    return RELU.run((features if type(features) is Tensor else as_tensor(features),))


def softmax_gradient(g: Tensor, probabilities: Tensor) -> Tensor:
    """The gradient for the logits, from that for their softmax."""
    return (g - reduce_sum(g * probabilities, -1, keepdims=True)) * probabilities


SOFTMAX = Op("Softmax", kernels.softmax, [FLOAT], [softmax_gradient], keep_output, widens=True)
LOG_SOFTMAX = Op(
    "LogSoftmax",
    kernels.log_softmax,
    [FLOAT],
    [lambda g, y: g - exp(y) * reduce_sum(g, -1, keepdims=True)],
    keep_output,
    widens=True,
)


def _along(op: Op, logits: Value, axis: Value) -> Tensor:
    x = as_tensor(logits)
    if axis is None:
        return op.run((x,))
    axis = as_axis(axis, x._array.ndim, op.name)
    return move_axis(op.run((move_axis(x, axis, -1),)), -1, axis)


def softmax(logits: Value, axis: Value = None, name: str | None = None) -> Tensor:
    """`exp(logits)`, scaled to sum to 1 along `axis`, which is the last by default."""
    return _along(SOFTMAX, logits, axis)


def log_softmax(logits: Value, axis: Value = None, name: str | None = None) -> Tensor:
    """The logarithm of `softmax`, accurate for large logits."""
    return _along(LOG_SOFTMAX, logits, axis)
