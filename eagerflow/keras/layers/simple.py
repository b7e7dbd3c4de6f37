"""Layers without weights, of one or two ops."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Unpack

from eagerflow.array.shaping import move_axis, reshape
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras import activations
from eagerflow.keras.activations import ActivationLike
from eagerflow.keras.layers.arguments import is_channels_first
from eagerflow.keras.layers.base import Layer, LayerOptions
from eagerflow.keras.layers.context import Training
from eagerflow.keras.symbols import InputShape
from eagerflow.nest import Structure
from eagerflow.nn.dropouts import dropped_out
from eagerflow.random import Generator, split
from eagerflow.random.streams import seed_for_weights


class Dropout(Layer):
    """In training, zeroes each value with probability `rate`, and scales up the rest."""

    def __init__(
        self,
        rate: float,
        noise_shape: InputShape | None = None,
        seed: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"A dropout rate must be in [0, 1), not {rate}.")
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed
        if seed is None:
            key = split(seed_for_weights(), 1)[0]
            self.seed_generator = Generator(state=key * [1, 0])  # its counter starts at 0
        else:
            self.seed_generator = Generator(state=Generator.from_seed(seed).state)

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        if not (self.rate and training):
            return inputs
        return dropped_out(inputs, self.rate, self.noise_shape, self.seed_generator.uniform)


class Flatten(Layer):
    """Joins all axes after the batch. With channels first, they move to the end before that."""

    def __init__(self, data_format: str | None = None, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        self._channels_first = is_channels_first(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        x = move_axis(inputs, 1, -1) if self._channels_first and inputs.ndim > 1 else inputs
        return reshape(x, (len(x), math.prod(x._array.shape[1:])))


class Reshape(Layer):
    """Gives the axes after the batch another shape, in which one size may be -1."""

    def __init__(self, target_shape: TensorLike, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        self.target_shape = as_ints(target_shape)

    def call(self, inputs: Tensor) -> Tensor:
        return reshape(inputs, (len(inputs), *self.target_shape))


class _Activating(Layer):
    def __init__(self, activation: ActivationLike, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        self.activation = activations.get(activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)


class Activation(_Activating):
    """Applies an activation function, or the one of this name."""


class ReLU(_Activating):
    """`x` above the threshold, up to `max_value`, and `negative_slope * (x - threshold)` below."""

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        if min(max_value or 0, negative_slope, threshold) < 0:
            raise ValueError("max_value, negative_slope and threshold must not be negative.")
        relu = functools.partial(
            activations.relu,
            max_value=max_value,
            negative_slope=negative_slope,
            threshold=threshold,
        )
        super().__init__(relu, **kwargs)


class LeakyReLU(_Activating):
    """`x` where positive, and `negative_slope * x` elsewhere. Keras 2 calls the slope `alpha`."""

    def __init__(
        self,
        negative_slope: float = 0.3,
        *,
        alpha: float | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        slope = negative_slope if alpha is None else alpha
        super().__init__(functools.partial(activations.leaky_relu, negative_slope=slope), **kwargs)


class Softmax(_Activating):
    """`exp(x)`, scaled to sum to 1 over an axis, or over several."""

    def __init__(
        self, axis: int | list[int] | tuple[int, ...] = -1, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(functools.partial(activations.softmax, axis=axis), **kwargs)


class Lambda(Layer):
    """Calls `function(inputs, **arguments)`. `output_shape` stands in for shape inference."""

    def __init__(
        self,
        function: Callable[..., Structure],
        output_shape: InputShape | Callable[[Structure], Structure] | None = None,
        *,
        arguments: Mapping[str, object] | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.function = functools.partial(function, **(arguments or {}))
        self._output_shape = output_shape
        self._takes_training = "training" in inspect.signature(function).parameters

    def _declared_shape(self) -> Callable[[Structure], Structure] | None:
        shape = self._output_shape
        if shape is None or callable(shape):
            return shape
        return lambda _: (None, *shape)

    def call(self, inputs: Structure, training: Training = False) -> Structure:
        if self._takes_training:
            return self.function(inputs, training=training)
        return self.function(inputs)
