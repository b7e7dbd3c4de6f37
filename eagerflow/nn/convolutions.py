"""Convolutions.

A convolution and its two gradients are the derivatives of `sum(g * conv(x, filters))` for `g`, `x`
and `filters`. So each is linear in both its inputs, and its derivatives are the other two.
"""

from __future__ import annotations

from eagerflow.array.joining import concat, split
from eagerflow.array.shaping import reshape
from eagerflow.array.tiling import repeat
from eagerflow.core.conversion import as_ints
from eagerflow.core.derivatives import Derivative, keep_inputs
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import FLOAT
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Kernel, Shape, windows
from eagerflow.kernels.cpu import convolutions as cpu_convolutions
from eagerflow.kernels.cpu import depthwise as cpu_depthwise
from eagerflow.kernels.windows import Window
from eagerflow.math.products import product_rule
from eagerflow.nn.windows import Layout, Padding

# A portable kernel, and the CPU's own.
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
            fast=Kernels(cpu=on_cpu),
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


def _window(
    layout: Layout, image: Shape, filters: Tensor, strides: TensorLike, dilations: TensorLike | None
) -> Window:
    if filters.ndim != layout.rank + 2:
        raise InvalidArgumentError(
            f"{layout.op_name}: the filters need rank {layout.rank + 2}, not {filters._describe()}."
        )
    height, width = (1, *filters._array.shape)[-4:-2]  # a sequence is an image of height 1
    steps = layout.pair(strides, "strides"), layout.pair(dilations, "dilations")
    return Window((image[0], image[1]), (height, width), *steps)


def _convolve(
    layout: Layout,
    input: TensorLike,
    filters: TensorLike,
    strides: TensorLike,
    padding: Padding,
    dilations: TensorLike | None,
) -> Tensor:
    x, w = operands(layout.op_name, (input, filters))
    images = layout.images(x)
    window = _window(layout, images._array.shape[1:3], w, strides, dilations)
    attrs = (layout.with_padding(window, padding),)
    depth, (per_group, count) = images._array.shape[3], w._array.shape[-2:]
    if layout.op_name == DEPTHWISE.name:
        if per_group != depth:
            raise _misfit(layout, x, w, "the depths differ")
        per_group, count = 1, depth * count
    elif depth == per_group:
        whole = w if layout.rank == 2 else reshape(w, (1, *w._array.shape))
        return layout.restored(CONV.run((images, whole), attrs), x)
    if not (depth and per_group) or depth % per_group or count % (depth // per_group):
        raise _misfit(layout, x, w, "the depths do not make whole groups")
    if per_group == 1:
        images = images if count == depth else repeat(images, count // depth, 3)
        return layout.restored(DEPTHWISE.run((images, reshape(w, (*window.size, count))), attrs), x)
    groups, w = depth // per_group, reshape(w, (*window.size, per_group, count))
    pairs = zip(split(images, groups, 3), split(w, groups, 3), strict=True)
    return layout.restored(concat([CONV.run(pair, attrs) for pair in pairs], 3), x)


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
    g, w = operands(layout.op_name, (input, filters))
    shape = as_ints(output_shape)
    if g.ndim != 4 or len(shape) != 4 or min(shape) < 0:
        raise _misfit(layout, g, w, f"it needs images, and 4 sizes as output_shape, not {shape}")
    images, depth = layout.images(g), shape[1 if layout.channels_first else 3]
    window = _window(layout, layout.spatial(shape), w, strides, dilations)
    window = layout.with_padding(window, padding)
    if images._array.shape != (shape[0], *window.positions, w.shape[3]) or w.shape[2] != depth:
        raise _misfit(layout, g, w, f"a convolution of {list(shape)} does not give that input")
    return layout.restored(CONV_FOR_INPUT.run((images, w), (window,)), g)
