"""Convolutions, pooling and patches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import convert_to_tensor
from keras_eagerflow.src.ops.numpy.shapes import moveaxis

Sizes: TypeAlias = int | Sequence[int]
_Function: TypeAlias = Callable[..., Tensor]


def with_channels_last(function: _Function, x: Tensor, data_format: str | None) -> Tensor:
    """Applies a function of images that have their channels last."""
    if private.standardize_data_format(data_format) == "channels_last":
        return function(x)
    return moveaxis(function(moveaxis(x, 1, -1)), -1, 1)


def _on_images(function: _Function, inputs: TensorLike, data_format: str | None) -> Tensor:
    """Integers go through float64, and come back."""
    x = convert_to_tensor(inputs)
    if x.dtype.is_floating:
        return with_channels_last(function, x, data_format)
    return tf.cast(with_channels_last(function, tf.cast(x, tf.float64), data_format), x.dtype)


def _per_axis(sizes: Sizes, count: int) -> list[int]:
    return np.broadcast_to(sizes, count).tolist()


def _pool(function: _Function) -> _Function:
    def pooled(
        inputs: TensorLike,
        pool_size: Sizes,
        strides: Sizes | None = None,
        padding: str = "valid",
        data_format: str | None = None,
    ) -> Tensor:
        x = convert_to_tensor(inputs)
        size, steps = [_per_axis(each, x.ndim - 2) for each in (pool_size, strides or pool_size)]
        return _on_images(lambda x: function(x, size, steps, padding.upper()), x, data_format)

    return pooled


max_pool, average_pool = _pool(tf.nn.max_pool), _pool(tf.nn.avg_pool)


def _adaptive_pool(reduce: _Function) -> _Function:
    def pooled(x: Tensor, output_size: Sizes) -> Tensor:
        for axis, count in enumerate(_per_axis(output_size, x.ndim - 2), 1):
            length, lead = x.shape[axis], [slice(None)] * axis
            ends = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            x = tf.stack([reduce(x[*lead, start:stop], axis) for start, stop in ends], axis)
        return x

    def adaptive(inputs: TensorLike, output_size: Sizes, data_format: str | None = None) -> Tensor:
        return _on_images(lambda x: pooled(x, output_size), inputs, data_format)

    return adaptive


adaptive_max_pool, adaptive_average_pool = map(_adaptive_pool, (tf.reduce_max, tf.reduce_mean))


def conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    def convolved(x: Tensor) -> Tensor:
        filters, rank = convert_to_tensor(kernel, x.dtype), x.ndim - 2
        if x.shape[-1] % filters.shape[-2]:
            raise ValueError(
                f"The input's {x.shape[-1]} channels do not fit a kernel of {filters.shape}."
            )
        y = tf.nn.convolution(
            x,
            filters,
            _per_axis(strides, rank),
            padding.upper(),
            None,
            _per_axis(dilation_rate, rank),
        )
        if 0 in y.shape[1:-1] and 0 not in x.shape:
            raise ValueError(f"A kernel of {filters.shape} is too large for an input of {x.shape}.")
        return y

    return _on_images(convolved, inputs, data_format)


def depthwise_conv(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    filters = convert_to_tensor(kernel)
    one_for_each = tf.reshape(filters, [*filters.shape[:-2], 1, -1])
    return conv(inputs, one_for_each, strides, padding, data_format, dilation_rate)


def separable_conv(
    inputs: TensorLike,
    depthwise_kernel: TensorLike,
    pointwise_kernel: TensorLike,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    spatial = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(spatial, pointwise_kernel, data_format=data_format)


def conv_transpose(
    inputs: TensorLike,
    kernel: TensorLike,
    strides: Sizes = 1,
    padding: str = "valid",
    output_padding: Sizes | None = None,
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    def spread(x: Tensor) -> Tensor:
        filters = convert_to_tensor(kernel, x.dtype)
        steps, gaps = _per_axis(strides, x.ndim - 2), _per_axis(dilation_rate, x.ndim - 2)
        shape = private.compute_conv_transpose_output_shape(
            x.shape,
            filters.shape[:-2],
            filters.shape[-2],
            steps,
            padding,
            output_padding,
            "channels_last",
            gaps,
        )
        return tf.nn.conv_transpose(x, filters, shape, steps, padding.upper(), None, gaps)

    return _on_images(spread, inputs, data_format)


def _patch_pixels(
    image: Sequence[int], size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> np.ndarray:
    """`[taps, patches]`: the numbers of the pixels. One past the last stands for the padding."""
    size, dilation, padding, stride = [_per_axis(x, 2) for x in (size, dilation, padding, stride)]
    numbers = np.arange(np.prod(image)).reshape(image)
    numbers = np.pad(numbers, [(each, each) for each in padding], constant_values=numbers.size)
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    patches = np.lib.stride_tricks.sliding_window_view(numbers, spans)
    taken = patches[:: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return taken.reshape(-1, size[0] * size[1]).T


def unfold(
    x: TensorLike, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    x = convert_to_tensor(x)
    pixels = _patch_pixels(list(x.shape[2:]), kernel_size, dilation, padding, stride)
    flat = tf.pad(tf.reshape(x, [*x.shape[:2], -1]), [[0, 0], [0, 0], [0, 1]])
    return tf.reshape(tf.gather(flat, pixels, axis=2), [len(x), -1, pixels.shape[1]])


def fold(
    x: TensorLike,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    x, image = convert_to_tensor(x), _per_axis(output_size, 2)
    pixels = _patch_pixels(image, kernel_size, dilation, padding, stride)
    terms = tf.transpose(tf.reshape(x, [len(x), -1, *pixels.shape]), [2, 3, 0, 1])
    sums = tf.math.unsorted_segment_sum(terms, pixels, image[0] * image[1] + 1)[:-1]
    return tf.reshape(tf.transpose(sums, [1, 2, 0]), [len(x), -1, *image])


def _rearranged(x: Tensor, sizes: Sequence[int], shape: Sequence[int]) -> Tensor:
    return tf.reshape(tf.transpose(tf.reshape(x, sizes), [0, 1, 3, 2, 4, 5]), shape)


def depth_to_space(x: TensorLike, block_size: int, data_format: str = "channels_last") -> Tensor:
    def spread(x: Tensor) -> Tensor:
        batch, height, width, depth = x.shape
        sizes = [batch, height, width, block_size, block_size, depth // block_size**2]
        return _rearranged(x, sizes, [batch, height * block_size, width * block_size, sizes[-1]])

    return with_channels_last(spread, convert_to_tensor(x), data_format)


def space_to_depth(x: TensorLike, block_size: int, data_format: str = "channels_last") -> Tensor:
    def gathered(x: Tensor) -> Tensor:
        batch, height, width, depth = x.shape
        rows, columns = height // block_size, width // block_size
        sizes = [batch, rows, block_size, columns, block_size, depth]
        return _rearranged(x, sizes, [batch, rows, columns, depth * block_size**2])

    return with_channels_last(gathered, convert_to_tensor(x), data_format)
