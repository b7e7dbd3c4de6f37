"""Layers that are one or two ops."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from eagerflow import dtypes, errors, nn
from eagerflow.array.casting import cast
from eagerflow.array.joining import concat
from eagerflow.array.shaping import move_axis, reshape
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Tensor, Value
from eagerflow.keras import activations, backend, initializers
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.symbols import Call, KerasTensor
from eagerflow.math.products import matmul
from eagerflow.nn.normalization import thinned
from eagerflow.random import Generator, split
from eagerflow.random.streams import seed_for_weights


def require_positive(**sizes: Any) -> None:
    """Checks the sizes that a layer was given."""
    for name, size in sizes.items():
        if not all(
            hasattr(n, "__index__") and n > 0
            for n in (size if isinstance(size, Sequence) else [size])
        ):
            raise ValueError(f"{name} must be a positive integer, not {size!r:.80}.")


def is_channels_first(data_format: str | None) -> bool:
    """Reads Keras's `data_format`."""
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(
            f"data_format must be channels_last or channels_first: {data_format!r:.80}."
        )
    return data_format == "channels_first"


class InputLayer(Layer):
    """Declares a model's input. `shape` leaves out the batch, and may hold None."""

    def __init__(
        self,
        shape: Any = None,
        batch_size: int | None = None,
        dtype: Any = None,
        *,
        batch_shape: Any = None,
        input_shape: Any = None,
        batch_input_shape: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        shape = input_shape if shape is None else shape
        batch_shape = batch_shape or batch_input_shape
        if (shape is None) == (batch_shape is None):
            raise ValueError("An input takes either shape or batch_shape.")
        sizes = batch_shape or (batch_size, *([shape] if isinstance(shape, int) else shape))
        symbol = KerasTensor(sizes, backend.floatx() if dtype is None else dtype, self.name)
        symbol._call = Call(self, ((), {}), [symbol])
        self._symbols, self._output_shapes, self.built = (symbol, symbol), TensorShape(sizes), True

    def call(self, inputs: Value) -> Value:
        return inputs


def Input(
    shape: Any = None,
    batch_size: int | None = None,
    dtype: Any = None,
    *,
    batch_shape: Any = None,
    name: str | None = None,
) -> KerasTensor:
    """A symbol for a model's input. Call layers on it, and give both ends to `Model`."""
    return InputLayer(shape, batch_size, dtype, batch_shape=batch_shape, name=name).output


class Affine(Layer):
    """A layer with a kernel, a bias and an activation."""

    def __init__(
        self,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.activation, self.use_bias = activations.get(activation), use_bias
        self._kernel_options = weight_options(
            kernel_initializer, kernel_regularizer, kernel_constraint
        )
        self._bias_options = weight_options(bias_initializer, bias_regularizer, bias_constraint)

    def _add_weights(self, kernel_shape: Sequence[Any], bias_shape: Sequence[int]) -> None:
        if "kernel" in vars(self):
            raise ValueError(f"{self.name!r} is built already.")
        if None in kernel_shape:
            raise ValueError(f"{self.name!r} needs to know the depth of its input.")
        self.kernel = self._kernel_options(self, "kernel", kernel_shape)
        self.bias = self._bias_options(self, "bias", bias_shape) if self.use_bias else None


def weight_options(
    initializer: Any, regularizer: Any = None, constraint: Any = None, **more: Any
) -> Any:
    """A function from a layer, a name and a shape to a new weight with these options."""
    options = {"initializer": initializers.get(initializer), "regularizer": regularizer}
    return functools.partial(Layer.add_weight, constraint=constraint, **options, **more)


class Dense(Affine):
    """`activation(inputs @ kernel + bias)`, over the last axis."""

    def __init__(self, units: int, *options: Any, **named_options: Any) -> None:
        require_positive(units=units)
        super().__init__(*options, **named_options)
        self.units = units

    def build(self, input_shape: Any) -> None:
        if input_shape is None or len(input_shape) < 2:
            raise ValueError(f"{self.name!r} needs a tensor with a batch axis, not {input_shape}.")
        self._add_weights((input_shape[-1], self.units), (self.units,))

    def call(self, inputs: Tensor) -> Tensor:
        if not inputs._kind.differentiable:
            inputs = cast(inputs, self._compute_dtype)
        y = matmul(inputs, self.kernel)
        return self.activation(y if self.bias is None else y + self.bias)


class Embedding(Layer):
    """A row of `output_dim` values for each integer below `input_dim`. Gradients are sparse."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        weights: Any = None,
        *,
        input_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(input_dim=input_dim, output_dim=output_dim)
        if mask_zero:
            raise errors.UnimplementedError(
                "Masks do not travel with tensors here. Leave out mask_zero, and pass `ids != 0` "
                "as `mask` to the recurrent layer, or as `attention_mask`."
            )
        declared = {} if input_length is None else {"input_shape": (input_length,)}
        super().__init__(**{"autocast": False, **declared, **kwargs})
        self.input_dim, self.output_dim = input_dim, output_dim
        if weights is not None:
            embeddings_initializer = initializers.Constant(
                weights[0] if isinstance(weights, list) else weights
            )
        # Rows are cast after the lookup, which keeps their gradient sparse.
        self._options = weight_options(
            embeddings_initializer, embeddings_regularizer, embeddings_constraint, autocast=False
        )

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            self.embeddings = self._options(self, "embeddings", (self.input_dim, self.output_dim))

    def call(self, inputs: Value) -> Tensor:
        ids = as_tensor(inputs)
        ids = ids if ids.dtype in dtypes.INDEX else cast(ids, dtypes.int32)
        return cast(nn.embedding_lookup(self.embeddings, ids), self._compute_dtype)


class Dropout(Layer):
    """In training, zeroes each value with probability `rate`, and scales up the rest."""

    def __init__(
        self, rate: float, noise_shape: Any = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"A dropout rate must be in [0, 1), not {rate}.")
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed
        start = Generator.from_seed(seed).state if seed is not None else None
        self.seed_generator = Generator(
            state=split(seed_for_weights(), 1)[0] * [1, 0] if start is None else start
        )

    def call(self, inputs: Tensor, training: Any = False) -> Tensor:
        if not (self.rate and training):
            return inputs
        return thinned(inputs, self.rate, self.noise_shape, self.seed_generator.uniform)


class Flatten(Layer):
    """Joins all axes after the batch. With channels first, they move to the end before that."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._channels_first = is_channels_first(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        x = move_axis(inputs, 1, -1) if self._channels_first and inputs.ndim > 1 else inputs
        return reshape(x, (len(x), math.prod(x._array.shape[1:])))


class Reshape(Layer):
    """Gives the axes after the batch another shape, in which one size may be -1."""

    def __init__(self, target_shape: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_shape = as_ints(target_shape)

    def call(self, inputs: Tensor) -> Tensor:
        return reshape(inputs, (len(inputs), *self.target_shape))


class Activation(Layer):
    """Applies an activation function, or the one of this name."""

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activations.get(activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)


class ReLU(Activation):
    """See `activations.relu`."""

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if min(max_value or 0, negative_slope, threshold) < 0:
            raise ValueError("max_value, negative_slope and threshold must not be negative.")
        options = {"max_value": max_value, "negative_slope": negative_slope, "threshold": threshold}
        super().__init__(functools.partial(activations.relu, **options), **kwargs)  # type: ignore[arg-type]


class LeakyReLU(Activation):
    """See `activations.leaky_relu`. Keras 2 calls the slope `alpha`."""

    def __init__(
        self, negative_slope: float = 0.3, *, alpha: float | None = None, **kwargs: Any
    ) -> None:
        slope = negative_slope if alpha is None else alpha
        super().__init__(functools.partial(activations.leaky_relu, negative_slope=slope), **kwargs)


class Softmax(Activation):
    """See `activations.softmax`."""

    def __init__(self, axis: Any = -1, **kwargs: Any) -> None:
        super().__init__(functools.partial(activations.softmax, axis=axis), **kwargs)


class Lambda(Layer):
    """Calls `function(inputs, **arguments)`. `output_shape` is needed if a trial run fails."""

    def __init__(
        self,
        function: Callable[..., Any],
        output_shape: Any = None,
        *,
        arguments: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.function = functools.partial(function, **(arguments or {}))
        self._output_shape = output_shape
        self._takes_training = "training" in inspect.signature(function).parameters

    def _declared_shape(self) -> Any:
        shape = self._output_shape
        return shape if shape is None or callable(shape) else lambda _: (None, *shape)

    def call(self, inputs: Any, training: Any = False) -> Any:
        return self.function(inputs, **({"training": training} if self._takes_training else {}))


def _listed(layer: Layer, inputs: Any) -> Sequence[Tensor]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError(f"{layer.name!r} takes a list of tensors, not {inputs!r:.80}.")
    return inputs


class Add(Layer):
    """The sum of a list of tensors. One of lower rank gets new axes after its batch."""

    _combine: Any = operator.add

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        rank = max(x.ndim for x in _listed(self, inputs))
        terms = [
            x if x.ndim in (0, rank) else reshape(x, (len(x), *[1] * (rank - x.ndim), *x.shape[1:]))
            for x in inputs
        ]
        return functools.reduce(self._combine, terms)


class Multiply(Add):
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
