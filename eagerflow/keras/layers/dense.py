"""Layers around one matrix of weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from eagerflow import dtypes, errors, nn
from eagerflow.array.casting import cast
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import activations, initializers
from eagerflow.keras.activations import ActivationLike
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.layers.arguments import require_positive, weight_options
from eagerflow.keras.layers.base import Layer, LayerOptions
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.keras.symbols import InputShape
from eagerflow.math.products import matmul
from eagerflow.nn.affine import affine
from eagerflow.variables.variable import Constraint


class AffineOptions(LayerOptions, total=False):
    """The keyword arguments of a layer with a kernel and a bias."""

    kernel_initializer: InitializerLike
    bias_initializer: InitializerLike
    kernel_regularizer: RegularizerLike
    bias_regularizer: RegularizerLike
    kernel_constraint: Constraint | None
    bias_constraint: Constraint | None
    activation: ActivationLike
    use_bias: bool
    input_dim: int | None


class Affine(Layer):
    """A layer with a kernel, a bias and an activation."""

    def __init__(
        self,
        activation: ActivationLike = None,
        use_bias: bool = True,
        kernel_initializer: InitializerLike = "glorot_uniform",
        bias_initializer: InitializerLike = "zeros",
        kernel_regularizer: RegularizerLike = None,
        bias_regularizer: RegularizerLike = None,
        activity_regularizer: RegularizerLike = None,
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.activation, self.use_bias = activations.get(activation), use_bias
        self._kernel_options = weight_options(
            kernel_initializer, kernel_regularizer, kernel_constraint
        )
        self._bias_options = weight_options(bias_initializer, bias_regularizer, bias_constraint)

    def _add_weights(self, kernel_shape: Sequence[int | None], bias_shape: Sequence[int]) -> None:
        if "kernel" in vars(self):
            raise ValueError(f"{self.name!r} is built already.")
        if None in kernel_shape:
            raise ValueError(f"{self.name!r} needs to know the depth of its input.")
        self.kernel = self._kernel_options(self, "kernel", kernel_shape)
        self.bias = self._bias_options(self, "bias", bias_shape) if self.use_bias else None


class Dense(Affine):
    """`activation(inputs @ kernel + bias)`, over the last axis."""

    def __init__(self, units: int, *options: Any, **named_options: Unpack[AffineOptions]) -> None:
        require_positive(units=units)
        super().__init__(*options, **named_options)
        self.units = units

    def build(self, input_shape: InputShape) -> None:
        if input_shape is None or len(input_shape) < 2:
            raise ValueError(f"{self.name!r} needs a tensor with a batch axis, not {input_shape}.")
        self._add_weights((input_shape[-1], self.units), (self.units,))

    def call(self, inputs: Tensor) -> Tensor:
        if not inputs._kind.differentiable:
            inputs = cast(inputs, self._compute_dtype)
        bias = self.bias
        rectifies = bias is not None and self.activation in (activations.relu, nn.relu)
        try:
            if bias is None:
                y = matmul(inputs, self.kernel)
            else:
                y = affine(inputs, self.kernel, bias, rectifies)
        except (errors.InvalidArgumentError, ValueError):
            if inputs.ndim > 1 and inputs.shape[-1] == self.kernel.shape[0]:
                raise
            raise ValueError(
                f"{self.name!r} needs [batch, ..., {self.kernel.shape[0]}], not {inputs.shape}."
            ) from None
        return y if rectifies else self.activation(y)


class Embedding(Layer):
    """A row of `output_dim` values for each integer below `input_dim`. Gradients are sparse."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: InitializerLike = "uniform",
        embeddings_regularizer: RegularizerLike = None,
        embeddings_constraint: Constraint | None = None,
        mask_zero: bool = False,
        weights: TensorLike | None = None,
        *,
        input_length: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        require_positive(input_dim=input_dim, output_dim=output_dim)
        if mask_zero:
            raise errors.UnimplementedError(
                "Masks do not travel with tensors here. Leave out mask_zero, and pass `ids != 0` "
                "as `mask` to the recurrent layer, or as `attention_mask`."
            )
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.input_dim, self.output_dim, self.input_length = input_dim, output_dim, input_length
        if weights is not None:
            table = weights[0] if isinstance(weights, list) else weights
            embeddings_initializer = initializers.Constant(table)
        # Rows are cast after the lookup, which keeps their gradient sparse.
        self._options = weight_options(
            embeddings_initializer, embeddings_regularizer, embeddings_constraint, autocast=False
        )

    def _dtype_for_symbols(self) -> DTypeLike:
        return dtypes.int64  # a float would round large ids, and train the wrong rows

    def build(self, input_shape: InputShape | None = None) -> None:
        if not self.built:
            self.embeddings = self._options(self, "embeddings", (self.input_dim, self.output_dim))

    def call(self, inputs: TensorLike) -> Tensor:
        ids = as_tensor(inputs)
        ids = ids if ids.dtype in dtypes.INDEX else cast(ids, dtypes.int32)
        return cast(nn.embedding_lookup(self.embeddings, ids), self._compute_dtype)
