"""How convolutions and pools run on a batch of batches."""

from __future__ import annotations

import math
from collections.abc import Callable

from eagerflow.array.shaping import reshape
from eagerflow.autodiff.batcher import Batcher, Rule, in_ops
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor
from eagerflow.kernels.windows import Window
from eagerflow.math.products import matmul
from eagerflow.math.reductions import reduce_sum
from eagerflow.nn import pooling
from eagerflow.nn.convolutions import (
    CONV,
    CONV_FOR_FILTERS,
    CONV_FOR_INPUT,
    DEPTHWISE,
    DEPTHWISE_FOR_FILTERS,
    DEPTHWISE_FOR_INPUT,
)
from eagerflow.nn.patches import from_patches, patches_of


def _folded(batcher: Batcher, op: AnyOp, images: Inputs, attrs: Attrs, *filters: Tensor) -> Output:
    """Runs the op once, with the examples' axis folded into the images' own batch axis."""
    count = len(images[0])
    flat = [reshape(batcher.whole(x), (batcher.size * count, *x.shape[1:])) for x in images]
    output = op.run((*flat, *filters), attrs)
    parts = [reshape(y, (batcher.size, count, *y.shape[1:])) for y in outputs_of(output)]
    return tuple(parts) if isinstance(output, tuple) else parts[0]


def _with_filters(for_own_filters: Callable[..., Tensor]) -> Rule:
    """The rule for a convolution. If each example has its own filters, it runs that function."""

    def rule(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if batcher.owns(inputs[1]):
            return in_ops(for_own_filters)(batcher, op, inputs, attrs)
        return _folded(batcher, op, inputs[:1], attrs, inputs[1])

    return rule


def _as_matrix(x: Tensor) -> Tensor:
    """The first three axes number the rows: pixels, or the weights of a filter."""
    return reshape(x, (math.prod(x.shape[:3]), math.prod(x.shape[3:])))


def _convolve(x: Tensor, filters: Tensor, window: Window) -> Tensor:
    y = _as_matrix(patches_of(x, window)) @ _as_matrix(filters)
    return reshape(y, (len(x), *window.positions, filters.shape[3]))


def _for_input(g: Tensor, filters: Tensor, window: Window) -> Tensor:
    patches = matmul(_as_matrix(g), _as_matrix(filters), transpose_b=True)
    shape = (*g.shape[:3], math.prod(window.size), filters.shape[2])
    return from_patches(reshape(patches, shape), window)


def _for_filters(x: Tensor, g: Tensor, window: Window) -> Tensor:
    matrix = matmul(_as_matrix(patches_of(x, window)), _as_matrix(g), transpose_a=True)
    return reshape(matrix, (*window.size, x.shape[3], g.shape[3]))


def _by_place(filters: Tensor) -> Tensor:
    """Depthwise filters as `[place in the window, channel]`."""
    return reshape(filters, (math.prod(filters.shape[:2]), filters.shape[2]))


def _depthwise(x: Tensor, filters: Tensor, window: Window) -> Tensor:
    return reduce_sum(patches_of(x, window) * _by_place(filters), 3)


def _depthwise_for_input(g: Tensor, filters: Tensor, window: Window) -> Tensor:
    return from_patches(g[..., None, :] * _by_place(filters), window)


def _depthwise_for_filters(x: Tensor, g: Tensor, window: Window) -> Tensor:
    sums = reduce_sum(patches_of(x, window) * g[..., None, :], (0, 1, 2))
    return reshape(sums, (*window.size, x.shape[3]))


RULES: dict[AnyOp, Rule] = {
    CONV: _with_filters(_convolve),
    CONV_FOR_INPUT: _with_filters(_for_input),
    CONV_FOR_FILTERS: in_ops(_for_filters),
    DEPTHWISE: _with_filters(_depthwise),
    DEPTHWISE_FOR_INPUT: _with_filters(_depthwise_for_input),
    DEPTHWISE_FOR_FILTERS: in_ops(_depthwise_for_filters),
    **dict.fromkeys((pooling.MAX_POOL, pooling.UNPOOL, pooling.PICK), _folded),
}
