"""Layers that make one tensor of several."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Unpack

from eagerflow.array.joining import concat
from eagerflow.array.shaping import reshape
from eagerflow.core.tensor import Tensor
from eagerflow.keras.layers.base import Layer, LayerOptions
from eagerflow.nest import Structure


def _listed(layer: Layer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError(f"{layer.name!r} takes a list of tensors, not {inputs!r:.80}.")
    return inputs


class _Combining(Layer):
    _combine: Callable[..., Tensor]

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        rank = max(x.ndim for x in _listed(self, inputs))
        terms = []
        for x in inputs:
            if x.ndim not in (0, rank):
                new_axes = (1,) * (rank - x.ndim)
                x = reshape(x, (len(x), *new_axes, *x.shape[1:]))
            terms.append(x)
        return functools.reduce(self._combine, terms)


class Add(_Combining):
    """The sum of a list of tensors. One of lower rank gets new axes after its batch."""

    _combine = operator.add


class Multiply(_Combining):
    """The product of a list of tensors, element by element."""

    _combine = operator.mul


class Concatenate(Layer):
    """Joins a list of tensors along an axis."""

    def __init__(self, axis: int = -1, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return concat(_listed(self, inputs), self.axis)


def add(inputs: Structure, **kwargs: Unpack[LayerOptions]) -> Structure:
    """`Add()(inputs)`."""
    return Add(**kwargs)(inputs)


def multiply(inputs: Structure, **kwargs: Unpack[LayerOptions]) -> Structure:
    """`Multiply()(inputs)`."""
    return Multiply(**kwargs)(inputs)


def concatenate(inputs: Structure, axis: int = -1, **kwargs: Unpack[LayerOptions]) -> Structure:
    """`Concatenate(axis)(inputs)`."""
    return Concatenate(axis, **kwargs)(inputs)
