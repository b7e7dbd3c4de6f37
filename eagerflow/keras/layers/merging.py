"""Layers that make one tensor of several."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from eagerflow.array.joining import concat
from eagerflow.array.shaping import reshape
from eagerflow.core.tensor import Tensor
from eagerflow.keras.layers.base import Layer


def _listed(layer: Layer, inputs: Any) -> Sequence[Tensor]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError(f"{layer.name!r} takes a list of tensors, not {inputs!r:.80}.")
    return inputs


class _Combining(Layer):
    _combine: Any

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        rank = max(x.ndim for x in _listed(self, inputs))
        terms = [
            x if x.ndim in (0, rank) else reshape(x, (len(x), *[1] * (rank - x.ndim), *x.shape[1:]))
            for x in inputs
        ]
        return functools.reduce(self._combine, terms)


class Add(_Combining):
    """The sum of a list of tensors. One of lower rank gets new axes after its batch."""

    _combine = operator.add


class Multiply(_Combining):
    """The product of a list of tensors, element by element."""

    _combine = operator.mul


class Concatenate(Layer):
    """Joins a list of tensors along an axis."""

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return concat(_listed(self, inputs), self.axis)


def add(inputs: Any, **kwargs: Any) -> Any:
    """`Add()(inputs)`."""
    return Add(**kwargs)(inputs)


def multiply(inputs: Any, **kwargs: Any) -> Any:
    """`Multiply()(inputs)`."""
    return Multiply(**kwargs)(inputs)


def concatenate(inputs: Any, axis: int = -1, **kwargs: Any) -> Any:
    """`Concatenate(axis)(inputs)`."""
    return Concatenate(axis, **kwargs)(inputs)
