"""Activation functions, under Keras's names and with its arguments."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from eagerflow import nn
from eagerflow.array.selecting import drop_where, where
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.interrupts import entry_ref
from eagerflow.keras.lookup import by_name
from eagerflow.math import exp as exponential
from eagerflow.math import minimum, reduce_logsumexp
from eagerflow.nn import gelu, log_softmax, relu6, selu, silu, softplus, softsign, swish, tanh
from eagerflow.nn.activations import gated

__all__ = [
    "elu",
    "exponential",
    "gelu",
    "get",
    "hard_sigmoid",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "swish",
    "tanh",
]

ActivationLike: TypeAlias = str | Callable[..., Tensor] | None
_Input = TypeVar("_Input")

# For each live result of `sigmoid` or `softmax`, by its id: how it was made, and from which logits.
_logits: dict[int, tuple[weakref.ref[Tensor], str | int, Tensor]] = {}


def _remembered(probabilities: Tensor, how: str | int, logits: Tensor) -> Tensor:
    key = probabilities._id
    _logits[key] = entry_ref(probabilities, _logits, key), how, logits
    return probabilities


def logits_of(probabilities: TensorLike, how: str | int) -> Tensor | None:
    """The logits, if known, for a more accurate loss. `how` is "sigmoid", or the softmax's axis."""
    if not isinstance(probabilities, Tensor) or probabilities._id not in _logits:
        return None
    _, made_by, logits = _logits[probabilities._id]
    return logits if made_by == how else None


def linear(x: _Input) -> _Input:
    """`x` itself."""
    return x


def relu(
    x: TensorLike,
    negative_slope: float = 0.0,
    max_value: float | None = None,
    threshold: float = 0.0,
) -> Tensor:
    """`x` above the threshold, up to `max_value`, and `negative_slope * (x - threshold)` below."""
    if negative_slope:
        x = as_tensor(x)
        y = where(x > threshold, x, negative_slope * (x - threshold))
    elif threshold:
        x = as_tensor(x)
        y = drop_where(x <= threshold, x)
    else:
        y = nn.relu(x)
    return y if max_value is None else minimum(max_value, y)


def leaky_relu(x: TensorLike, negative_slope: float = 0.2) -> Tensor:
    """`x` where positive, and `negative_slope * x` elsewhere."""
    return nn.leaky_relu(x, negative_slope)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where positive, and `alpha * (exp(x) - 1)` elsewhere."""
    y = nn.elu(x)
    return y if alpha == 1 else where(y > 0.0, y, alpha * y)


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    logits = as_tensor(x)
    return _remembered(nn.sigmoid(logits), "sigmoid", logits)


def softmax(x: TensorLike, axis: int | list[int] | tuple[int, ...] = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over an axis, or over several."""
    logits = as_tensor(x)
    if isinstance(axis, list | tuple):
        return exponential(logits - reduce_logsumexp(logits, axis, keepdims=True))
    return _remembered(nn.softmax(logits, axis), axis % logits.ndim, logits)


_hard_sigmoid = in_one_pass("HardSigmoid")(lambda x: relu6(x + 3.0) / 6.0)


def hard_sigmoid(x: TensorLike) -> Tensor:
    """`x / 6 + 1 / 2`, held between 0 and 1."""
    return _hard_sigmoid(as_tensor(x))


@in_one_pass("Mish")
def _mish(x: Tensor) -> Tensor:
    return gated(x, lambda near: tanh(softplus(near)))


def mish(x: TensorLike) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _mish(as_tensor(x))


def get(identifier: ActivationLike) -> Callable[..., Tensor]:
    """The activation of this name. None is `linear`."""
    return by_name("linear" if identifier is None else identifier, globals(), "activation")
