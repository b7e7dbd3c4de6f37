"""The ONNX rules for reductions, products, and the ops of neural networks."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from eagerflow.dtypes import DType
from eagerflow.export.arrays import one_hot
from eagerflow.export.graphs import INT64, Builder, Rule, Value
from eagerflow.kernels import Axes, Shape
from eagerflow.kernels.windows import Window
from eagerflow.nest import Structure


def _reduced(op_type: str, g: Builder, x: Value, axes: Axes, keepdims: bool) -> Value:
    return g.op(op_type, x, axes, keepdims=int(keepdims)) if axes else x


_sum = functools.partial(_reduced, "ReduceSum")


def _mean(g: Builder, x: Value, axes: Axes, keepdims: bool) -> Value:
    if x.dtype.kind == "f":
        return _reduced("ReduceMean", g, x, axes, keepdims)
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    return (_sum(g, x.cast(INT64), axes, keepdims) / count).cast(x.dtype)


def _any(g: Builder, x: Value, axes: Axes, keepdims: bool) -> Value:
    return _sum(g, x.cast(INT64), axes, keepdims) > 0


def _spread(g: Builder, x: Value, shape: Shape, axes: Axes, keepdims: bool, as_mean: bool) -> Value:
    if axes and x.rank and not keepdims:
        x = g.op("Unsqueeze", x, axes)
    return g.op("Expand", x / math.prod(shape[axis] for axis in axes) if as_mean else x, shape)


def _arg_extreme(op_type: str, worst: float) -> Rule:
    def rule(g: Builder, x: Value, axis: int, dtype: DType) -> Value:
        if x.dtype.kind == "f":  # NaN never wins
            x = g.op("IsNaN", x).where(worst, x)
        return g.op(op_type, x, dtype=INT64, axis=axis, keepdims=0).cast(g.results[0].dtype)

    return rule


def _euclidean_norm(g: Builder, x: Value, axes: Axes, scale: float) -> Value:
    """The squares are of numbers up to 1, so they neither overflow nor all vanish."""
    limits = np.finfo(x.dtype)
    largest = _reduced("ReduceMax", g, abs(x), axes, True)
    unit = g.op("Clip", largest, float(limits.tiny), float(limits.max))
    ratios = x / unit
    return g.op("Sqrt", _sum(g, ratios * ratios, axes, True)) * scale * unit


def _global_norm(g: Builder, *args: Structure) -> Value:
    *parts, scale = args
    joined = g.op("Concat", *[g.op("Reshape", x, [-1]) for x in parts], axis=0)
    return g.reshape(_euclidean_norm(g, joined, (0,), scale), ())


def _matmul(g: Builder, a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Value:
    def flipped(x: Value) -> Value:
        return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])

    return g.op("MatMul", flipped(a) if transpose_a else a, flipped(b) if transpose_b else b)


def _normalize(
    g: Builder, x: Value, scale: Value, offset: Value, axes: Axes, epsilon: float
) -> list[Value]:
    """The result, mean and variance, in a form that runtimes recognise as layer normalisation."""
    mean = _mean(g, x, axes, True)
    centred = x - mean
    variance = _mean(g, g.op("Pow", centred, 2), axes, True)
    return [centred / g.op("Sqrt", variance + epsilon) * scale + offset, mean, variance]


def _cross_entropy(g: Builder, logits: Value, labels: Value) -> list[Value]:
    """The loss, and its gradient for the logits."""
    last = (logits.rank - 1,)
    if labels.dtype.kind != "f":
        labels = one_hot(g, labels, logits.shape[-1], labels.rank, logits.dtype)
    terms = labels.equals(0).where(0, labels * g.op("LogSoftmax", logits))  # `0 * -inf` is NaN
    gradient = g.op("Softmax", logits) * _sum(g, labels, last, True) - labels
    return [-_sum(g, terms, last, False), gradient]


def _sliding(g: Builder, op_type: str, window: Window, *inputs: Value, **attrs: object) -> Value:
    """A node that slides a window over its first input. ONNX has the channels first."""
    rank = len(window.size)
    images = g.transpose(inputs[0], [0, rank + 1, *range(1, rank + 1)])
    attrs |= {"kernel_shape": list(window.size), "strides": list(window.strides)}
    attrs |= {"dilations": list(window.dilations)}
    pads = [margin[side] for side in (0, 1) for margin in window.margins]
    y = g.op(op_type, images, *inputs[1:], dtype=None, pads=pads, **attrs)
    if op_type != "ConvTranspose" and _has_same_padding(window):
        assert y.node is not None  # with strides, these margins change with the size of the image
        y.node.other_attrs = attrs | {"auto_pad": "SAME_UPPER"}
    return g.transpose(y, [0, *range(2, rank + 2), 1])


def _has_same_padding(window: Window) -> bool:
    """Whether onnxruntime's `auto_pad="SAME_UPPER"` gives exactly this window's margins."""
    if max(window.dilations) > 1 or any(map(operator.lt, window.size, window.strides)):
        return False
    axes = zip(window.image, window.size, window.strides, strict=True)
    totals = [(math.ceil(length / step) - 1) * step + size - length for length, size, step in axes]
    return list(window.margins) == [(total // 2, total - total // 2) for total in totals]


def _filters(g: Builder, filters: Value, rank: int, is_depthwise: bool) -> tuple[Value, int]:
    """The filters in ONNX's layout, and the number of groups."""
    if is_depthwise:
        moved = g.transpose(filters, [rank, *range(rank)])
        return g.op("Unsqueeze", moved, [1]), filters.shape[-1]
    return g.transpose(filters, [rank + 1, rank, *range(rank)]), 1


def _convolve(g: Builder, x: Value, filters: Value, window: Window, is_depthwise: bool) -> Value:
    filters, groups = _filters(g, filters, len(window.size), is_depthwise)
    return _sliding(g, "Conv", window, x, filters, group=groups)


def _convolve_transposed(
    g: Builder, x: Value, filters: Value, window: Window, is_depthwise: bool
) -> Value:
    filters, groups = _filters(g, filters, len(window.size), is_depthwise)
    axes = zip(window.padded, window.positions, window.strides, window.spans, strict=True)
    unreached = [length - (count - 1) * step - span for length, count, step, span in axes]
    return _sliding(g, "ConvTranspose", window, x, filters, group=groups, output_padding=unreached)


_CONVOLUTIONS = {"Conv2D": False, "DepthwiseConv2dNative": True}

RULES: dict[str, Rule] = {
    "Sum": _sum,
    "Mean": _mean,
    **{name: functools.partial(_reduced, f"Reduce{name}") for name in ("Max", "Min", "Prod")},
    "Any": _any,
    "All": lambda g, x, axes, keepdims: ~_any(g, ~x, axes, keepdims),
    "ReductionGrad": _spread,
    "ArgMax": _arg_extreme("ArgMax", -math.inf),
    "ArgMin": _arg_extreme("ArgMin", math.inf),
    "Cumsum": lambda g, x, axis: g.op("CumSum", x, g.constant(axis, INT64)),
    "EuclideanNorm": _euclidean_norm,
    "GlobalNorm": _global_norm,
    "L2Loss": lambda g, x: g.op("ReduceSum", x * x, keepdims=0) * 0.5,
    "MatMul": _matmul,
    "BatchMatMulV2": _matmul,
    "MatMulBiasAdd": lambda g, x, w, b: g.op("MatMul", x, w) + b,
    "MatMulBiasAddRelu": lambda g, x, w, b: g.op("Relu", g.op("MatMul", x, w) + b),
    "Softmax": lambda g, x: g.op("Softmax", x),
    "LogSoftmax": lambda g, x: g.op("LogSoftmax", x),
    "Normalize": _normalize,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "MaxPoolWithArgmax": lambda g, x, window: _sliding(g, "MaxPool", window, x),
    **{
        name + suffix: functools.partial(rule, is_depthwise=is_depthwise)
        for name, is_depthwise in _CONVOLUTIONS.items()
        for suffix, rule in [("", _convolve), ("BackpropInput", _convolve_transposed)]
    },
}
