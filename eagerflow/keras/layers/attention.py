"""`MultiHeadAttention`, on sequences of `[batch, time, depth]`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import initializers
from eagerflow.keras.layers.arguments import Sizes, require_positive
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.layers.context import Training
from eagerflow.keras.layers.dense import Affine, AffineOptions
from eagerflow.keras.layers.simple import Dropout
from eagerflow.keras.symbols import InputShape
from eagerflow.math.products import matmul
from eagerflow.nn.affine import affine
from eagerflow.nn.attention import attention, attention_weights, for_scores, mixed


def _as_matrix(
    make: Callable[..., TensorLike], rank: int, shape: tuple[int, ...], dtype: DTypeLike
) -> Tensor:
    return reshape(make((math.prod(shape[:rank]), math.prod(shape[rank:])), dtype), shape)


class _Projection(Affine):
    """A dense layer from the last `rank` axes to several."""

    def __init__(self, rank: int, sizes: tuple[int, ...], **options: Unpack[AffineOptions]) -> None:
        make = initializers.get(options.get("kernel_initializer", "glorot_uniform"))
        # VarianceScaling would count the inputs and outputs as if this were a convolution's kernel.
        if isinstance(make, initializers.VarianceScaling):
            make = functools.partial(_as_matrix, make, rank)
        options["kernel_initializer"] = make
        super().__init__(**options)
        self._rank, self._sizes = rank, sizes

    def build(self, input_shape: InputShape) -> None:
        self._add_weights((*input_shape[-self._rank :], *self._sizes), self._sizes)

    def call(self, x: Tensor) -> Tensor:
        leading, depth = x._array.shape[: -self._rank], math.prod(x._array.shape[-self._rank :])
        kernel = reshape(self.kernel, (-1, math.prod(self._sizes)))
        x = reshape(x, (math.prod(leading), depth))
        y = matmul(x, kernel) if self.bias is None else affine(x, kernel, reshape(self.bias, -1))
        return reshape(y, leading + self._sizes)


class MultiHeadAttention(Layer):
    """Scaled dot-product attention with `num_heads` heads. It also takes the options of `Dense`.

    `attention_mask` is true where a query may see a key: `[batch, queries, keys]`, or broadcast.
    """

    query: Layer
    key: Layer
    value: Layer
    attention_output: Layer

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: Sizes | None = None,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(num_heads=num_heads, key_dim=key_dim, value_dim=value_dim or key_dim)
        shared = [name for name in kwargs if name.startswith(("kernel_", "bias_"))]
        options = {name: kwargs.pop(name) for name in shared}
        super().__init__(**kwargs)
        options |= {"use_bias": use_bias, "dtype": self.dtype_policy, "trainable": self.trainable}
        self._projection: Callable[..., Layer] = functools.partial(_Projection, **options)
        self.num_heads, self.key_dim, self.value_dim = num_heads, key_dim, value_dim or key_dim
        self._output_sizes = None if output_shape is None else as_ints(output_shape)
        self.dropout = Dropout(dropout, seed=seed, dtype=self.dtype_policy)

    def build(
        self, query_shape: InputShape, value_shape: InputShape, key_shape: InputShape | None = None
    ) -> None:
        if len(query_shape) != 3 or len(value_shape) != 3:
            raise errors.UnimplementedError(
                f"{self.name!r} takes [batch, time, depth], not {query_shape} and {value_shape}."
            )
        keys, values = (self.num_heads, self.key_dim), (self.num_heads, self.value_dim)
        for name, rank, sizes, shape in [
            ("query", 1, keys, query_shape),
            ("key", 1, keys, value_shape if key_shape is None else key_shape),
            ("value", 1, values, value_shape),
            ("attention_output", 2, self._output_sizes or (query_shape[-1],), values),
        ]:
            projection = self._projection(rank, sizes, name=f"{self.name}/{name}")
            projection.trainable = self.trainable
            projection.build(tuple(shape))
            setattr(self, name, projection)

    def call(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        *,
        attention_mask: TensorLike | None = None,
        return_attention_scores: bool = False,
        training: Training = None,
        use_causal_mask: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        q, k, v = self.query(query), self.key(value if key is None else key), self.value(value)
        allowed = None if attention_mask is None else cast(attention_mask, dtypes.bool)
        if allowed is not None and allowed.ndim == 3:
            allowed = allowed[:, None]  # the same for all heads
        if allowed is not None and allowed.ndim == 4 and len(q) == 1 < len(allowed):
            q = broadcast_to(q, (len(allowed), *q.shape[1:]))
        absent, mask = as_tensor(0, q.dtype), for_scores(allowed, dtypes.bool, q, k)
        options = self.key_dim**-0.5, bool(use_causal_mask)
        if return_attention_scores:
            weights = attention_weights(q, k, absent, mask, *options)
            dropped = self.dropout(weights, training=training)
            return self.attention_output(mixed(dropped, v)), weights
        factors = absent
        if self.dropout.rate:
            ones = broadcast_to(
                as_tensor(1, q.dtype), (max(len(q), len(k)), self.num_heads, q.shape[1], k.shape[1])
            )
            if (dropped := self.dropout(ones, training=training)) is not ones:
                factors = dropped
        return self.attention_output(attention(q, k, v, absent, mask, factors, *options))
