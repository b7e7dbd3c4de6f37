"""Batch and layer normalisation. Both compute in at least float32."""

from __future__ import annotations

from typing import Any, Unpack

from eagerflow import dtypes
from eagerflow.array.casting import cast, stop_gradient, widened
from eagerflow.array.creation import ones, zeros
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_axis, as_ints
from eagerflow.core.tensor import Tensor
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.layers.arguments import Sizes, weight_options
from eagerflow.keras.layers.base import Layer, LayerOptions
from eagerflow.keras.layers.context import Training
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.keras.symbols import InputShape
from eagerflow.nn.normalization import batch_normalization, normalized
from eagerflow.variables.variable import Constraint, Variable


class _Normalization(Layer):
    """Gamma and beta, for the positions along `axis`."""

    def __init__(
        self,
        axis: Sizes = -1,
        epsilon: float = 0.001,
        center: bool = True,
        scale: bool = True,
        beta_initializer: InitializerLike = "zeros",
        gamma_initializer: InitializerLike = "ones",
        beta_regularizer: RegularizerLike = None,
        gamma_regularizer: RegularizerLike = None,
        beta_constraint: Constraint | None = None,
        gamma_constraint: Constraint | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self._beta = weight_options(
            beta_initializer, beta_regularizer, beta_constraint, autocast=False
        )
        self._gamma = weight_options(
            gamma_initializer, gamma_regularizer, gamma_constraint, autocast=False
        )

    def _axes(self, rank: int) -> list[int]:
        return sorted([as_axis(axis, rank, self.name) for axis in as_ints(self.axis)])

    def build(self, input_shape: InputShape) -> None:
        self._sizes = tuple([input_shape[axis] for axis in self._axes(len(input_shape))])
        self.gamma = self._gamma(self, "gamma", self._sizes) if self.scale else None
        self.beta = self._beta(self, "beta", self._sizes) if self.center else None

    def _checked_input(self, inputs: Tensor) -> tuple[Tensor, list[int]]:
        axes = self._axes(inputs.ndim)
        if tuple([inputs._array.shape[axis] for axis in axes]) != self._sizes:
            raise ValueError(
                f"{self.name!r} was built for the sizes {self._sizes}, not {inputs.shape}."
            )
        if inputs.dtype == self._compute_dtype and inputs._kind.is_half:
            return inputs, axes  # the kernels widen it as they read
        return widened(cast(inputs, self.dtype)), axes

    def _broadcastable(self, weight: Variable | Tensor, x: Tensor, axes: list[int]) -> Tensor:
        """A weight in the precision for `x`, and in a shape that broadcasts to it."""
        value = cast(weight, dtypes.float32 if x._kind.is_half else x.dtype)
        if axes[0] == x.ndim - len(axes):
            return value
        return reshape(value, [size if axis in axes else 1 for axis, size in enumerate(x.shape)])

    def _scale_and_offset(self, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
        scale = ones(self._sizes, x.dtype) if self.gamma is None else self.gamma
        offset = zeros(self._sizes, x.dtype) if self.beta is None else self.beta
        return self._broadcastable(scale, x, axes), self._broadcastable(offset, x, axes)


class LayerNormalization(_Normalization):
    """Gives each example mean 0 and variance 1 over `axis`, then scales by gamma and adds beta."""

    def call(self, inputs: Tensor) -> Tensor:
        x, axes = self._checked_input(inputs)
        y, *_ = normalized(x, *self._scale_and_offset(x, axes), axes, self.epsilon)
        return cast(y, self._compute_dtype)


class BatchNormalization(_Normalization):
    """Normalises each channel over all other axes.

    In training, unless frozen, it uses the batch's mean and variance, and moves its own towards
    them by `1 - momentum`. Otherwise it uses its own.
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 0.001,
        center: bool = True,
        scale: bool = True,
        beta_initializer: InitializerLike = "zeros",
        gamma_initializer: InitializerLike = "ones",
        moving_mean_initializer: InitializerLike = "zeros",
        moving_variance_initializer: InitializerLike = "ones",
        *options: Any,
        **named_options: Any,
    ) -> None:
        shared = axis, epsilon, center, scale, beta_initializer, gamma_initializer
        super().__init__(*shared, *options, **named_options)
        self.momentum = momentum
        self._mean = weight_options(moving_mean_initializer, trainable=False, autocast=False)
        self._variance = weight_options(
            moving_variance_initializer, trainable=False, autocast=False
        )

    def build(self, input_shape: InputShape) -> None:
        super().build(input_shape)
        self.moving_mean = self._mean(self, "moving_mean", self._sizes)
        self.moving_variance = self._variance(self, "moving_variance", self._sizes)

    def call(self, inputs: Tensor, training: Training = None) -> Tensor:
        x, axes = self._checked_input(inputs)
        averages = self.moving_mean, self.moving_variance
        scale, offset = self._scale_and_offset(x, axes)
        if not (self._trainable and training):
            mean, variance = (self._broadcastable(each, x, axes) for each in averages)
            y = batch_normalization(widened(x), mean, variance, offset, scale, self.epsilon)
            return cast(y, self._compute_dtype)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        y, *moments = normalized(x, scale, offset, others, self.epsilon)
        for average, moment in zip(averages, moments, strict=True):
            latest = cast(reshape(stop_gradient(moment), self._sizes), average.dtype)
            average.assign(average * self.momentum + latest * (1.0 - self.momentum))
        return cast(y, self._compute_dtype)
