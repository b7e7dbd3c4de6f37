"""Convolutions.

A convolution and its two gradients are the derivatives of `sum(g * conv(x, filters))` for `g`, `x`
and `filters`. So each is linear in both its inputs, and its derivatives are the other two.
"""

from __future__ import annotations

import math

from eagerflow.array.joining import concat, split
from eagerflow.array.shaping import move_axis, reshape
from eagerflow.array.tiling import repeat
from eagerflow.core.conversion import as_ints
from eagerflow.core.derivatives import Derivative, keep_inputs
from eagerflow.core.devices import CPU
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Kernel, Shape, cuda, windows
from eagerflow.kernels.cpu import convolutions as cpu_convolutions
from eagerflow.kernels.cpu import depthwise as cpu_depthwise
from eagerflow.kernels.windows import Window
from eagerflow.math.products import product_rule
from eagerflow.nn import volumes
from eagerflow.nn.patches import patches_of
from eagerflow.nn.windows import Layout, Padding

# A portable kernel, and the CPU's own. The CUDA kernel is found by the portable one's name.
_KernelPair = tuple[Kernel, Kernel]


def _family(name: str, *kernels: _KernelPair) -> tuple[Op[Tensor, Window], ...]:
    """A convolution and its two gradients, each of which is a derivative of the others."""

    def declare(suffix: str, pair: _KernelPair, *derivatives: Derivative) -> Op[Tensor, Window]:
        portable, on_cpu = pair
        op: Op[Tensor, Window] = Op(
            name + suffix,
            portable,
            [FLOAT],
            derivatives,
            keep_inputs,
            attrs=("window",),
            fast=Kernels(cpu=on_cpu, cuda=cuda.kernel(f"windows.{portable.__name__}")),
            widens=True,
            allocates=True,
        )
        op.tangent = product_rule(op)
        return op

    forward: Op[Tensor, Window] = declare(
        "",
        kernels[0],
        lambda h, x, w, window: for_input.run((h, w), (window,)),
        lambda h, x, w, window: for_filters.run((x, h), (window,)),
    )
    for_input: Op[Tensor, Window] = declare(
        "BackpropInput",
        kernels[1],
        lambda h, g, w, window: forward.run((h, w), (window,)),
        lambda h, g, w, window: for_filters.run((h, g), (window,)),
    )
    for_filters: Op[Tensor, Window] = declare(
        "BackpropFilter",
        kernels[2],
        lambda h, x, g, window: for_input.run((g, h), (window,)),
        lambda h, x, g, window: forward.run((x, h), (window,)),
    )
    return forward, for_input, for_filters


CONV, CONV_FOR_INPUT, CONV_FOR_FILTERS = _family(
    "Conv2D",
    (windows.convolve, cpu_convolutions.convolve),
    (windows.convolve_for_input, cpu_convolutions.convolve_for_input),
    (windows.convolve_for_filters, cpu_convolutions.convolve_for_filters),
)
DEPTHWISE, DEPTHWISE_FOR_INPUT, DEPTHWISE_FOR_FILTERS = _family(
    "DepthwiseConv2dNative",
    (windows.depthwise, cpu_depthwise.depthwise),
    (windows.depthwise_for_input, cpu_depthwise.depthwise_for_input),
    (windows.depthwise_for_filters, cpu_depthwise.depthwise_for_filters),
)


def _misfit(layout: Layout, x: Tensor, filters: Tensor, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{layout.op_name}({x._describe()}, {filters._describe()}): {reason}."
    )


def _windows(
    layout: Layout,
    lengths: Shape,
    filters: Tensor,
    strides: TensorLike | None,
    padding: Padding,
    dilations: TensorLike | None,
) -> tuple[Window | None, Window]:
    """The window across the planes, if these are volumes, and that over each image or plane."""
    if filters.ndim != layout.rank + 2:
        raise InvalidArgumentError(
            f"{layout.op_name}: the filters need rank {layout.rank + 2}, not {filters._describe()}."
        )
    if layout.rank == 3:
        size = filters._array.shape[:3]
        return volumes.windows(layout, lengths, size, strides, padding, dilations)
    height, width = (1, *filters._array.shape)[-4:-2]  # a sequence is an image of height 1
    steps = layout.pair(strides, "strides"), layout.pair(dilations, "dilations")
    image = (1, lengths[-1]) if layout.rank == 1 else (lengths[0], lengths[1])
    return None, layout.with_padding(Window(image, (height, width), *steps), padding)


def _in_groups(images: Tensor, filters: Tensor, window: Window, groups: int) -> Tensor:
    """Convolves each group of channels with its own share of the filters."""
    per_group, count = images._array.shape[3] // groups, filters._array.shape[-1]
    if per_group == 1 and groups > 1:
        images = images if count == groups else repeat(images, count // groups, 3)
        return DEPTHWISE.run((images, reshape(filters, (*window.size, count))), (window,))
    if filters.ndim != 4:
        filters = reshape(filters, (*window.size, per_group, count))
    if groups == 1:
        return CONV.run((images, filters), (window,))
    if images._kind.device is not CPU:
        return _in_one_product(images, filters, window, groups)
    pairs = zip(split(images, groups, 3), split(filters, groups, 3), strict=True)
    return concat([CONV.run(pair, (window,)) for pair in pairs], 3)


def _in_one_product(images: Tensor, filters: Tensor, window: Window, groups: int) -> Tensor:
    """A grouped convolution as one batched product, which saves a GPU the launches per group."""
    height, width, per_group, count = filters._array.shape
    positions, taps = (len(images), *window.positions), height * width
    patches = reshape(patches_of(images, window), (math.prod(positions), taps, groups, per_group))
    rows = reshape(move_axis(patches, 2, 0), (groups, math.prod(positions), taps * per_group))
    weights = move_axis(reshape(filters, (taps * per_group, groups, count // groups)), 1, 0)
    return reshape(move_axis(rows @ weights, 0, 1), (*positions, count))


def _convolve(
    layout: Layout,
    input: TensorLike,
    filters: TensorLike,
    strides: TensorLike | None,
    padding: Padding,
    dilations: TensorLike | None,
) -> Tensor:
    x, w = operands(layout.op_name, (input, filters))
    images = layout.images(x)
    across, window = _windows(layout, images._array.shape[1:-1], w, strides, padding, dilations)
    depth, (per_group, count) = images._array.shape[-1], w._array.shape[-2:]
    if layout.op_name == DEPTHWISE.name:
        if per_group != depth:
            raise _misfit(layout, x, w, "the depths differ")
        if not depth:
            raise _misfit(layout, x, w, "there are no channels")
        images = images if count == 1 else repeat(images, count, 3)
        flat = reshape(w, (*window.size, depth * count))
        return layout.restored(DEPTHWISE.run((images, flat), (window,)), x)
    groups = 1 if depth == per_group else depth // per_group if per_group else 0
    if not groups or groups * per_group != depth or count % groups:
        raise _misfit(layout, x, w, "the depths do not make whole groups")
    if across is None:
        return layout.restored(_in_groups(images, w, window, groups), x)
    y = _in_groups(volumes.unfolded(images, across, groups), volumes.for_planes(w), window, groups)
    return layout.restored(reshape(y, (len(images), across.positions[0], *y._array.shape[1:])), x)


def _transposed(
    layout: Layout,
    input: TensorLike,
    filters: TensorLike,
    output_shape: TensorLike,
    strides: TensorLike,
    padding: Padding,
    dilations: TensorLike | None,
) -> Tensor:
    g, w = operands(layout.op_name, (input, filters))
    shape, rank = as_ints(output_shape), layout.rank + 2
    if g.ndim != rank or len(shape) != rank or min(shape) < 0:
        reason = f"it needs an input of rank {rank}, and {rank} sizes as output_shape, not {shape}"
        raise _misfit(layout, g, w, reason)
    images, depth = layout.images(g), shape[1 if layout.channels_first else -1]
    across, window = _windows(layout, layout.spatial(shape), w, strides, padding, dilations)
    planes = () if across is None else across.positions[:1]
    expected = (shape[0], *planes, *window.positions, w.shape[-1])
    if images._array.shape != expected or w.shape[-2] != depth:
        raise _misfit(layout, g, w, f"a convolution of {list(shape)} does not give that input")
    if across is None:
        w = w if layout.rank == 2 else reshape(w, (1, *w._array.shape))
        return layout.restored(CONV_FOR_INPUT.run((images, w), (window,)), g)
    y = CONV_FOR_INPUT.run((volumes.planes_of(images), volumes.for_planes(w)), (window,))
    return layout.restored(volumes.folded(y, across, shape[0]), g)


def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: TensorLike,
    padding: Padding,
    data_format: str = "NWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv2d` for sequences, with filters of `[width, depth, count]`."""
    layout = Layout.of("Conv1D", 1, data_format)
    return _convolve(layout, input, filters, stride, padding, dilations)


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str = "NHWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Slides filters of `[height, width, depth, count]` over images, and sums the products.

    `padding` is "SAME", "VALID", or a pair for each axis. Filters whose depth divides that of the
    images work on groups of channels.
    """
    layout = Layout.of("Conv2D", 2, data_format)
    return _convolve(layout, input, filters, strides, padding, dilations)


def conv3d(
    input: TensorLike,
    filters: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str = "NDHWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv2d` for volumes, with filters of `[planes, height, width, depth, count]`."""
    layout = Layout.of("Conv3D", 3, data_format)
    return _convolve(layout, input, filters, strides, padding, dilations)


def convolution(
    input: TensorLike,
    filters: TensorLike,
    strides: TensorLike | None = None,
    padding: Padding = "VALID",
    data_format: str | None = None,
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv1d`, `conv2d` or `conv3d`, by the rank of the filters."""
    x, w = operands("Convolution", (input, filters))
    layout = Layout.of("Convolution", w.ndim - 2, data_format)
    return _convolve(layout, x, w, strides, padding, dilations)


def depthwise_conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: TensorLike,
    padding: Padding,
    data_format: str | None = None,
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Convolves each channel with its own filters, of `[height, width, depth, multiplier]`."""
    layout = Layout.of(DEPTHWISE.name, 2, data_format)
    return _convolve(layout, input, filter, strides, padding, dilations)


def conv1d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: TensorLike,
    strides: TensorLike,
    padding: Padding = "SAME",
    data_format: str = "NWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv2d_transpose` for sequences."""
    layout = Layout.of("Conv1DTranspose", 1, data_format)
    return _transposed(layout, input, filters, output_shape, strides, padding, dilations)


def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: TensorLike,
    strides: TensorLike,
    padding: Padding = "SAME",
    data_format: str = "NHWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """The gradient of `conv2d` for an input of `output_shape`, given `input` for its result."""
    layout = Layout.of("Conv2DTranspose", 2, data_format)
    return _transposed(layout, input, filters, output_shape, strides, padding, dilations)


def conv3d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: TensorLike,
    strides: TensorLike,
    padding: Padding = "SAME",
    data_format: str = "NDHWC",
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`conv2d_transpose` for volumes."""
    layout = Layout.of("Conv3DTranspose", 3, data_format)
    return _transposed(layout, input, filters, output_shape, strides, padding, dilations)


def conv_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: TensorLike,
    strides: TensorLike,
    padding: Padding = "SAME",
    data_format: str | None = None,
    dilations: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """The gradient of `convolution` for an input of `output_shape`."""
    layout = Layout.of("ConvTranspose", len(as_ints(output_shape)) - 2, data_format)
    return _transposed(layout, input, filters, output_shape, strides, padding, dilations)
