"""Convolution and pooling, in a few launches whatever the window. See `kernels.windows`.

A convolution is one product with the images' patches, which a kernel lays out as rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import cupy
import numpy as np

from eagerflow.kernels import Array, Shape
from eagerflow.kernels.cuda import groups, launch, loops, memory, products
from eagerflow.kernels.cuda.group_source import Group
from eagerflow.kernels.cuda.launch import contiguous
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import Expr
from eagerflow.kernels.windows import Window

_MOST_PATCH_BYTES = 1 << 30  # beyond that, a batch is taken in parts

# Both define `channel`, and for each tap its number `tap`, and `pixel`: the number of the one in
# the images that it meets, or of the one in the results that it adds to.
_TAPS_OF_A_RESULT = """
const index channel = i % depth, column = i / depth % positions[1];
const index row = i / depth / positions[1] % positions[0];
const index example = i / depth / positions[1] / positions[0];
{before}
for (index down = 0; down < window[0]; down++) {{
    const index top = row * strides[0] + down * dilations[0] - margins[0];
    if (top < 0 || top >= image[0]) continue;
    for (index across = 0; across < window[1]; across++) {{
        const index left = column * strides[1] + across * dilations[1] - margins[1];
        if (left < 0 || left >= image[1]) continue;
        const index tap = down * window[1] + across;
        const index pixel = (example * image[0] + top) * image[1] + left;
        {each}
    }}
}}
{after}
"""
_TAPS_ON_A_PIXEL = """
const index channel = i % depth, left = i / depth % image[1];
const index top = i / depth / image[1] % image[0], example = i / depth / image[1] / image[0];
auto total = zero;
for (index down = 0; down < window[0]; down++) {{
    const index above = top + margins[0] - down * dilations[0], row = above / strides[0];
    if (above < 0 || above % strides[0] || row >= positions[0]) continue;
    for (index across = 0; across < window[1]; across++) {{
        const index beside = left + margins[1] - across * dilations[1];
        const index column = beside / strides[1];
        if (beside < 0 || beside % strides[1] || column >= positions[1]) continue;
        const index tap = down * window[1] + across;
        const index pixel = (example * positions[0] + row) * positions[1] + column;
        {each}
    }}
}}
out[i] = total;
"""
_UNFOLD = """
const index channel = i % depth, tap = i / depth % taps, patch = i / depth / taps;
const index column = patch % positions[1], row = patch / positions[1] % positions[0];
const index top = row * strides[0] + tap / window[1] * dilations[0] - margins[0];
const index left = column * strides[1] + tap % window[1] * dilations[1] - margins[1];
const index pixel = (patch / positions[1] / positions[0] * image[0] + top) * image[1] + left;
if (top < 0 || top >= image[0] || left < 0 || left >= image[1]) out[i] = zero;
else out[i] = x[pixel * depth + channel];
"""
_FOLD = _TAPS_ON_A_PIXEL.format(each="total += patches[(pixel * taps + tap) * depth + channel];")
_DEPTHWISE = _TAPS_OF_A_RESULT.format(
    before="auto total = zero, block = zero;",  # in blocks, since a window may be a whole image
    each="""block += x[pixel * depth + channel] * filters[tap * depth + channel];
        if (tap % 512 == 511) total += block, block = 0;""",
    after="out[i] = total + block;",
)
_DEPTHWISE_FOR_INPUT = _TAPS_ON_A_PIXEL.format(
    each="total += g[pixel * depth + channel] * filters[tap * depth + channel];"
)
_MAX_POOL = _TAPS_OF_A_RESULT.format(
    before="auto best = zero - INFINITE; int winner = 0;",
    each="""const auto value = zero + x[pixel * depth + channel];
        if (value > best || value != value) best = x[pixel * depth + channel], winner = tap;""",
    after="out[i] = best; winners[i] = winner;",
)
_UNPOOL = _TAPS_ON_A_PIXEL.format(
    each="if (winners[pixel * depth + channel] == tap) total += g[pixel * depth + channel];"
)
_PICK = _TAPS_OF_A_RESULT.format(
    before="out[i] = zero;",
    each="if (winners[i] == tap) out[i] = x[pixel * depth + channel];",
    after="",
)


def _run(statements: str, window: Window, out: Array, **arrays: Array) -> Array:
    """Fills `out`, whose last axis has the channels."""
    launch.for_each(
        statements,
        out.size,
        out=out,
        depth=out.shape[-1],
        zero=precision_of([out.dtype]).type(0),
        taps=math.prod(window.size),
        image=window.image,
        positions=window.positions,
        window=window.size,
        strides=window.strides,
        dilations=window.dilations,
        margins=(window.margins[0][0], window.margins[1][0]),
        **{name: contiguous(array) for name, array in arrays.items()},
    )
    return out


def _images(like: Array, sizes: Shape, depth: int) -> Array:
    return memory.empty((len(like), *sizes, depth), like.dtype)


def _as_rows(x: Array, leading_axes: int = 3) -> Array:
    return x.reshape(math.prod(x.shape[:leading_axes]), math.prod(x.shape[leading_axes:]))


def unfold(x: Array, window: Window) -> Array:
    """The pixels under each window, as `[batch, rows, columns, taps, depth]`."""
    if window.is_pointwise:
        return x[:, :, :, None]
    out = _images(x, (*window.positions, math.prod(window.size)), x.shape[3])
    return _run(_UNFOLD, window, out, x=x)


def fold(patches: Array, window: Window) -> Array:
    return _run(_FOLD, window, _images(patches, window.image, patches.shape[4]), patches=patches)


def _parts(batch: int, window: Window, depth: int, dtype: np.dtype) -> Iterator[slice]:
    """Slices of the batch whose patches fit into `_MOST_PATCH_BYTES`. There is at least one."""
    each = math.prod((*window.positions, *window.size, depth)) * max(dtype.itemsize, 4)
    step = max(_MOST_PATCH_BYTES // max(each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(batch, 1), step))


def convolve(x: Array, filters: Array, window: Window) -> Array:
    y, weights = _images(x, window.positions, filters.shape[3]), _as_rows(filters)
    for part in _parts(len(x), window, x.shape[3], x.dtype):
        products.multiply(_as_rows(unfold(x[part], window)), weights, _as_rows(y[part]))
    return y


def convolve_for_input(g: Array, filters: Array, window: Window) -> Array:
    dx, weights = _images(g, window.image, filters.shape[2]), _as_rows(filters).T
    if window.is_pointwise:
        products.multiply(_as_rows(g), weights, _as_rows(dx))
        return dx
    for part in _parts(len(g), window, filters.shape[2], g.dtype):
        rows = _as_rows(g[part])
        patches = memory.empty((len(rows), weights.shape[1]), precision_of([g.dtype]))
        _run(_FOLD, window, dx[part], patches=products.multiply(rows, weights, patches))
    return dx


def convolve_for_filters(x: Array, g: Array, window: Window) -> Array:
    parts = list(_parts(len(x), window, x.shape[3], x.dtype))
    dtype = x.dtype if len(parts) == 1 else precision_of([x.dtype])
    total = memory.empty((*window.size, x.shape[3], g.shape[3]), dtype)
    for part in parts:
        patches = _as_rows(unfold(x[part], window))
        products.multiply(patches.T, _as_rows(g[part]), _as_rows(total), adds=part.start > 0)
    return total if dtype == x.dtype else loops.converted(total, x.dtype)


def depthwise(x: Array, filters: Array, window: Window) -> Array:
    return _run(_DEPTHWISE, window, _images(x, window.positions, x.shape[3]), x=x, filters=filters)


def depthwise_for_input(g: Array, filters: Array, window: Window) -> Array:
    dx = _images(g, window.image, g.shape[3])
    return _run(_DEPTHWISE_FOR_INPUT, window, dx, g=g, filters=filters)


def _sum_of_products(group: Group, x: Expr, g: Expr) -> list[Expr]:
    return group.sum(x * g)


def depthwise_for_filters(x: Array, g: Array, window: Window) -> Array:
    """A reduction over a view of the patches, so that they take no memory."""
    if window.padded != window.image:
        (top, _), (left, _) = window.margins
        padded = memory.zeros((len(x), *window.padded, x.shape[3]), x.dtype)
        padded[:, top : top + window.image[0], left : left + window.image[1]] = x
        x = padded
    example, down, across, channel = x.strides
    steps = [example, down * window.strides[0], across * window.strides[1]]
    steps += [down * window.dilations[0], across * window.dilations[1], channel]
    shape = (len(x), *window.positions, *window.size, x.shape[3])
    patches = cupy.lib.stride_tricks.as_strided(x, shape, steps)
    (total,) = groups.run(_sum_of_products, [patches, g[:, :, :, None, None]], (0, 1, 2), [x.dtype])
    return total.reshape(shape[3:])


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    best = _images(x, window.positions, x.shape[3])
    winners = memory.empty(best.shape, np.int32)
    return _run(_MAX_POOL, window, best, x=x, winners=winners), winners


def unpool(g: Array, winners: Array, window: Window) -> Array:
    return _run(_UNPOOL, window, _images(g, window.image, g.shape[3]), g=g, winners=winners)


def pick(x: Array, winners: Array, window: Window) -> Array:
    return _run(_PICK, window, _images(x, window.positions, x.shape[3]), x=x, winners=winners)
