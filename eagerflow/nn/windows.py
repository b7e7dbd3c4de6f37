"""What convolution and pooling share: layouts, sizes and padding.

Their ops see only images of `[batch, height, width, depth]`, and a `Window` over them. A sequence
is an image of height 1, and a volume is a stack of images, its planes: see `nn.volumes`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias, TypeVar

from eagerflow.array.shaping import move_axis, reshape
from eagerflow.core.conversion import as_ints
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError, UnimplementedError
from eagerflow.kernels import Shape
from eagerflow.kernels.windows import Pair, Window

# "SAME", "VALID", or what to add before and after each axis.
Padding: TypeAlias = str | Iterable[TensorLike]
_Item = TypeVar("_Item")

_FORMATS = {1: ("NWC", "NCW", "NHWC", "NCHW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}


def _same_margins(length: int, span: int, stride: int) -> Pair:
    """The padding of one axis that gives `ceil(length / stride)` windows."""
    count = (length + stride - 1) // stride
    total = max((count - 1) * stride + span - length, 0)
    return total // 2, total - total // 2


class Layout(NamedTuple):
    """Where an op's operands have their axes. `rank` counts the spatial ones."""

    op_name: str
    rank: int
    channels_first: bool

    @classmethod
    def of(cls, op_name: str, rank: int, data_format: str | None) -> Layout:
        if rank not in _FORMATS:
            raise UnimplementedError(f"{op_name} needs 1, 2 or 3 spatial axes, not {rank}.")
        if data_format is not None and data_format not in _FORMATS[rank]:
            raise ValueError(f"{op_name}: data_format {data_format!r} is not in {_FORMATS[rank]}.")
        return cls(op_name, rank, data_format is not None and data_format.startswith("NC"))

    def spatial(self, each_axis: tuple[_Item, ...]) -> tuple[_Item, ...]:
        """The entries for the spatial axes, from one for every axis."""
        return each_axis[2:] if self.channels_first else each_axis[1:-1]

    def per_axis(self, sizes: TensorLike | None, what: str) -> Shape:
        """Strides, dilations or sizes: one for all, one for each spatial axis, or for each axis."""
        given = (1,) if sizes is None else as_ints(sizes)
        if len(given) not in (1, self.rank, self.rank + 2):
            raise ValueError(
                f"{self.op_name}: {what} must have 1, {self.rank} or {self.rank + 2} values."
            )
        if min(given) < 1:
            raise InvalidArgumentError(f"{self.op_name}: {what} must be positive, not {given}.")
        if len(given) == self.rank + 2:
            if (given[0], given[1 if self.channels_first else -1]) != (1, 1):
                raise UnimplementedError(f"{self.op_name}: {what} must be 1 for batch and depth.")
            given = self.spatial(given)
        return given * self.rank if len(given) == 1 else given

    def pair(self, sizes: TensorLike | None, what: str) -> Pair:
        """`per_axis`, for the height and the width."""
        given = self.per_axis(sizes, what)
        return (1, given[0]) if self.rank == 1 else (given[-2], given[-1])

    def images(self, x: Tensor) -> Tensor:
        """`x` as images or volumes, channels last. Any further leading axes join the batch."""
        if x.ndim < self.rank + 2:
            raise InvalidArgumentError(
                f"{self.op_name}({x._describe()}): it needs rank {self.rank + 2}."
            )
        moved = move_axis(x, -self.rank - 1, -1) if self.channels_first else x
        if x.ndim == 4 and self.rank == 2:
            return moved
        shape = moved._array.shape
        batch = math.prod(shape[: -self.rank - 1])
        return reshape(moved, (batch, *[1] * (2 - self.rank), *shape[-self.rank - 1 :]))

    def restored(self, y: Tensor, like: Tensor) -> Tensor:
        """Undoes `images`, which was given `like`."""
        if like.ndim != 4 or self.rank != 2:
            y = reshape(y, like._array.shape[: -self.rank - 1] + y._array.shape[-self.rank - 1 :])
        return move_axis(y, -1, -self.rank - 1) if self.channels_first else y

    def margins(self, padding: Padding, lengths: Shape, spans: Shape, strides: Shape) -> list[Pair]:
        """What to add before and after each spatial axis of `images`."""
        if isinstance(padding, str):
            if padding not in ("SAME", "VALID"):
                raise InvalidArgumentError(
                    f"{self.op_name}: padding {padding!r} is not SAME or VALID."
                )
            if padding == "VALID":
                return [(0, 0)] * len(lengths)
            return list(map(_same_margins, lengths, spans, strides))
        pairs = tuple([as_ints(each) for each in padding])
        if len(pairs) != self.rank + 2 or any(len(each) != 2 for each in pairs):
            raise ValueError(f"{self.op_name}: padding needs a pair for each axis, not {padding}.")
        batch, depth = pairs[0], pairs[1 if self.channels_first else -1]
        if any(batch + depth) or min(map(min, pairs)) < 0:
            raise InvalidArgumentError(
                f"{self.op_name}: padding must be 0 for batch and depth, and not negative."
            )
        margins = [(before, after) for before, after in self.spatial(pairs)]
        return [(0, 0), *margins] if self.rank == 1 else margins

    def with_padding(self, window: Window, padding: Padding) -> Window:
        """The window with its margins."""
        vertical, horizontal = self.margins(padding, window.image, window.spans, window.strides)
        window = window._replace(margins=(vertical, horizontal))
        for length, span, stride in zip(window.padded, window.spans, window.strides, strict=True):
            if length - span + stride < 0 or min(window.size) < 1:
                raise InvalidArgumentError(
                    f"{self.op_name}: a window of {list(window.size)} with dilations "
                    f"{list(window.dilations)} does not fit images of {list(window.padded)}."
                )
        return window
