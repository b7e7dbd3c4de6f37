"""Convolution and pooling layers. Each moves the channels to the end, and back if need be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from eagerflow import nn
from eagerflow.array.casting import cast
from eagerflow.array.shaping import move_axis
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras.layers.arguments import Sizes, is_channels_first, require_positive
from eagerflow.keras.layers.base import Layer, LayerOptions, UnnamedOptions
from eagerflow.keras.layers.dense import Affine, AffineOptions
from eagerflow.keras.symbols import InputShape
from eagerflow.math import reduce_max, reduce_mean, reduce_sum
from eagerflow.math.arithmetic import divide_no_nan


class _Spatial(Layer):
    _rank = 2
    _paddings: tuple[str, ...] = ("valid", "same")
    _channels_first: bool

    def _sizes(self, name: str, given: Sizes) -> tuple[int, ...]:
        require_positive(**{name: given})
        sizes = as_ints(given) if isinstance(given, Sequence) else as_ints(given) * self._rank
        if len(sizes) != self._rank:
            raise ValueError(f"{name} must be an integer or {self._rank} of them, not {given}.")
        return sizes

    def _padding(self, padding: str) -> str:
        if not isinstance(padding, str) or padding.lower() not in self._paddings:
            raise ValueError(f"padding must be one of {self._paddings}, not {padding!r:.80}.")
        return padding.lower()

    def _check_rank(self, shape: InputShape) -> None:
        if len(shape) != self._rank + 2:
            raise ValueError(
                f"{self.name!r} needs a batch, {self._rank} spatial axes and channels, not {shape}."
            )

    def _to_channels_last(self, x: Tensor) -> Tensor:
        self._check_rank(x._array.shape)
        x = x if x._kind.differentiable else cast(x, self._compute_dtype)
        return move_axis(x, 1, -1) if self._channels_first else x

    def _to_data_format(self, y: Tensor) -> Tensor:
        return move_axis(y, -1, 1) if self._channels_first else y


class _Convolution(Affine, _Spatial):
    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        groups: int = 1,
        *options: Any,
        **named_options: Unpack[AffineOptions],
    ) -> None:
        require_positive(filters=filters, groups=groups)
        super().__init__(*options, **named_options)
        self.filters, self.groups = filters, groups
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        self.strides = self._sizes("strides", strides)
        self.dilation_rate = self._sizes("dilation_rate", dilation_rate)
        self.padding = self._padding(padding)
        self._channels_first = is_channels_first(data_format)

    def _depth(self, input_shape: InputShape) -> int | None:
        self._check_rank(input_shape)
        return input_shape[1 if self._channels_first else -1]

    def build(self, input_shape: InputShape) -> None:
        depth = self._depth(input_shape)
        if depth is not None and (depth % self.groups or self.filters % self.groups):
            raise ValueError(f"groups={self.groups} must divide {depth} and {self.filters}.")
        self._depth_in = depth
        per_group = None if depth is None else depth // self.groups
        self._add_weights((*self.kernel_size, per_group, self.filters), (self.filters,))

    def _convolve(self, x: Tensor) -> Tensor:
        return nn.conv2d(
            x, self.kernel, self.strides, self.padding.upper(), dilations=self.dilation_rate
        )

    def call(self, inputs: Tensor) -> Tensor:
        x = self._to_channels_last(inputs)
        if x._array.shape[-1] != self._depth_in:  # the op would take it for more groups
            raise ValueError(
                f"{self.name!r} was built for {self._depth_in} channels, not {inputs.shape}."
            )
        y = self._convolve(x)
        y = y if self.bias is None else y + self.bias
        return self.activation(self._to_data_format(y))


class Conv2D(_Convolution):
    """`activation(conv2d(inputs, kernel) + bias)`. After `groups` come the options of `Dense`."""


class Conv1D(_Convolution):
    """`Conv2D` for sequences. With `padding="causal"`, no output depends on a later input."""

    _rank, _paddings = 1, ("valid", "same", "causal")

    def _convolve(self, x: Tensor) -> Tensor:
        causal = [(0, 0), (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)]
        padding = causal if self.padding == "causal" else self.padding.upper()
        return nn.conv1d(x, self.kernel, self.strides, padding, dilations=self.dilation_rate)


class Conv2DTranspose(_Convolution):
    """The transpose of `Conv2D`, which makes images `strides` times as large."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        output_padding: Sizes | None = None,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        *options: Any,
        **named_options: Unpack[AffineOptions],
    ) -> None:
        geometry = strides, padding, data_format, dilation_rate, 1
        super().__init__(filters, kernel_size, *geometry, *options, **named_options)
        # One number stands for both axes.
        self.output_padding = None if output_padding is None else (as_ints(output_padding) * 2)[:2]

    def build(self, input_shape: InputShape) -> None:
        self._depth_in = self._depth(input_shape)
        self._add_weights((*self.kernel_size, self.filters, self._depth_in), (self.filters,))

    def _length(self, axis: int, length: int) -> int:
        stride = self.strides[axis]
        span = (self.kernel_size[axis] - 1) * self.dilation_rate[axis] + 1
        if self.output_padding is None:
            return length * stride + (max(span - stride, 0) if self.padding == "valid" else 0)
        trimmed = 2 * (span // 2) if self.padding == "same" else 0
        return (length - 1) * stride + span - trimmed + self.output_padding[axis]

    def _convolve(self, x: Tensor) -> Tensor:
        shape = len(x), *map(self._length, (0, 1), x._array.shape[1:3]), self.filters
        padding = self.padding.upper()
        return nn.conv2d_transpose(
            x, self.kernel, shape, self.strides, padding, dilations=self.dilation_rate
        )


class _Pooling(_Spatial):
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        name: str | None = None,
        **kwargs: Unpack[UnnamedOptions],
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.pool_size = self._sizes("pool_size", pool_size)
        self.strides = self.pool_size if strides is None else self._sizes("strides", strides)
        self.padding, self._channels_first = self._padding(padding), is_channels_first(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        x = self._to_channels_last(inputs)
        y = self._pool(x, self.pool_size, self.strides, self.padding.upper())
        return self._to_data_format(y)


class MaxPooling2D(_Pooling):
    """The maximum of each window. `strides` is `pool_size` by default."""

    _pool = staticmethod(nn.max_pool)


class MaxPooling1D(_Pooling):
    """`MaxPooling2D` for sequences."""

    _rank, _pool = 1, staticmethod(nn.max_pool)


class AveragePooling2D(_Pooling):
    """The mean of each window. `strides` is `pool_size` by default."""

    _pool = staticmethod(nn.avg_pool)


class AveragePooling1D(_Pooling):
    """`AveragePooling2D` for sequences."""

    _rank, _pool = 1, staticmethod(nn.avg_pool)


class _GlobalPooling(_Spatial):
    _reduce: Callable[..., Tensor]

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**kwargs)
        self._channels_first, self.keepdims = is_channels_first(data_format), keepdims

    def call(self, inputs: Tensor) -> Tensor:
        spatial_axes = tuple(range(1, self._rank + 1))
        y = self._reduce(self._to_channels_last(inputs), spatial_axes, self.keepdims)
        return self._to_data_format(y)


class GlobalMaxPooling2D(_GlobalPooling):
    """The maximum of each channel."""

    _reduce = staticmethod(reduce_max)


class GlobalMaxPooling1D(_GlobalPooling):
    """`GlobalMaxPooling2D` for sequences."""

    _rank, _reduce = 1, staticmethod(reduce_max)


class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel."""

    _reduce = staticmethod(reduce_mean)


class GlobalAveragePooling1D(_GlobalPooling):
    """`GlobalAveragePooling2D` for sequences. With a `mask`, only its true steps count."""

    _rank, _reduce = 1, staticmethod(reduce_mean)

    def call(self, inputs: Tensor, mask: TensorLike | None = None) -> Tensor:
        if mask is None:
            return super().call(inputs)
        x = self._to_channels_last(inputs)
        weights = cast(mask, x.dtype)[..., None]
        total, count = (reduce_sum(each, 1, self.keepdims) for each in (x * weights, weights))
        return self._to_data_format(divide_no_nan(total, count))
