"""Lets the ops for images convolve and pool volumes, of `[batch, planes, height, width, depth]`.

A window over volumes is two: one across the planes, whose width is 1, and one within each plane. A
convolution lays the planes under the first side by side, as channels. Pooling takes them in turn.
"""

from __future__ import annotations

from collections.abc import Callable

from eagerflow.array.shaping import move_axis, reshape
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Shape
from eagerflow.kernels.windows import Window
from eagerflow.nn.patches import from_patches, patches_of
from eagerflow.nn.windows import Layout, Padding


def windows(
    layout: Layout,
    lengths: Shape,
    size: Shape,
    strides: TensorLike | None,
    padding: Padding,
    dilations: TensorLike | None = None,
) -> tuple[Window, Window]:
    """The window across the planes, and that within each."""
    steps, gaps = layout.per_axis(strides, "strides"), layout.per_axis(dilations, "dilations")
    spans = tuple([(count - 1) * gap + 1 for count, gap in zip(size, gaps, strict=True)])
    margins = layout.margins(padding, lengths, spans, steps)
    padded = [length + sum(margin) for length, margin in zip(lengths, margins, strict=True)]
    if min(size) < 1 or any(
        n + step < span for n, step, span in zip(padded, steps, spans, strict=True)
    ):
        raise InvalidArgumentError(
            f"{layout.op_name}: a window of {list(size)} with dilations {list(gaps)} does not fit "
            f"volumes of {padded}."
        )
    fields = lengths, size, steps, gaps
    across = Window._make([*[(each[0], 1) for each in fields], (margins[0], (0, 0))])
    return across, Window._make([each[1:] for each in (*fields, tuple(margins))])


def planes_of(x: Tensor) -> Tensor:
    """The planes of all volumes, as one batch of images."""
    batch, planes, *image = x._array.shape
    return reshape(x, (batch * planes, *image))


def for_planes(filters: Tensor) -> Tensor:
    """The filters for `unfolded` volumes."""
    planes, height, width, depth, count = filters._array.shape
    return reshape(move_axis(filters, 0, 2), (height, width, planes * depth, count))


def unfolded(x: Tensor, across: Window, groups: int) -> Tensor:
    """An image for each position across the planes. Its channels count groups, planes and depth."""
    batch, planes, height, width, depth = x._array.shape
    x = reshape(x, (batch, planes, height * width * groups, depth // groups))
    patches = patches_of(x, _as_wide_as(x, across))
    return reshape(patches, (batch * across.positions[0], height, width, across.size[0] * depth))


def folded(images: Tensor, across: Window, batch: int) -> Tensor:
    """The transpose of `unfolded`, for one group."""
    (_, height, width, channels), taps = images._array.shape, across.size[0]
    patches = reshape(images, (batch, across.positions[0], height * width, taps, channels // taps))
    x = from_patches(patches, _as_wide_as(patches, across))
    return reshape(x, (batch, across.image[0], height, width, channels // taps))


def _as_wide_as(x: Tensor, across: Window) -> Window:
    return across._replace(image=(across.image[0], x._array.shape[2]))


def pooled(
    x: Tensor, across: Window, within: Window, pool: Callable[[Tensor, Window], Tensor]
) -> Tensor:
    """Pools each plane, and then across them. In that order, the first of equal maxima wins."""
    (batch, planes, *_, depth), (height, width) = x._array.shape, within.positions
    # A whole row counts as channels, along which the kernels have their vectors.
    rows = reshape(pool(planes_of(x), within), (batch, planes, height, width * depth))
    y = pool(rows, across._replace(image=(planes, height)))
    return reshape(y, (batch, across.positions[0], height, width, depth))
