"""Tensors of coordinates, composed of simpler ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eagerflow import dtypes
from eagerflow.array import creation
from eagerflow.array.casting import cast
from eagerflow.array.gathering import gather
from eagerflow.array.joining import stack
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to, expand_dims, reshape
from eagerflow.core.conversion import as_axis, as_int, as_ints, as_tensor, as_tensors
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.errors import InvalidArgumentError


def meshgrid(*args: TensorLike, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    """Coordinate grids: each vector, broadcast over the grid that all of them span.

    With `indexing="xy"` the first two axes are swapped, and with "ij" they are not.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    vectors = [reshape(each, [-1]) for each in args]
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [len(vectors[axis]) for axis in axes]
    return [
        broadcast_to(reshape(vector, [len(vector), *[1] * (len(axes) - axis - 1)]), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: TensorLike,
    name: str | None = None,
    axis: TensorLike = 0,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, both included, along a new axis."""
    ends: Sequence[Tensor] = as_tensors((start, stop))
    if ends[0].dtype.is_integer:
        ends = [cast(end, dtypes.float64) for end in ends]
    count, rank = as_int(num), max(end.ndim for end in ends)
    if count < 0:
        raise InvalidArgumentError(f"LinSpace: num must not be negative, got {count}.")
    axis = as_axis(axis, rank + 1, "LinSpace")
    first, last = (
        expand_dims(reshape(end, (*[1] * (rank - end.ndim), *end.shape)), axis) for end in ends
    )
    fraction = np.linspace(0, 1, count).reshape(count, *[1] * (rank - axis))
    return where(fraction == 1, last, first + (last - first) * fraction)


def sequence_mask(
    lengths: TensorLike,
    maxlen: TensorLike | None = None,
    dtype: DTypeLike = dtypes.bool,
    name: str | None = None,
) -> Tensor:
    """A new last axis of size `maxlen`, true at the positions before each length."""
    lengths = as_tensor(lengths)
    longest = int(lengths._escape().max(initial=0)) if maxlen is None else as_int(maxlen)
    wide = dtypes.float64 if lengths.dtype.is_floating else dtypes.int64
    return cast(creation.range(longest, dtype=wide) < cast(expand_dims(lengths, -1), wide), dtype)


def unravel_index(indices: TensorLike, dims: TensorLike, name: str | None = None) -> Tensor:
    """The coordinates, along a new first axis, of positions in a flattened tensor of this shape."""
    flat, sizes = as_tensor(indices), as_ints(dims)
    if flat.ndim > 1 or flat.dtype not in dtypes.INDEX or min(sizes, default=0) <= 0:
        raise InvalidArgumentError(
            f"UnravelIndex({flat._describe()}): it takes a vector of integers, and sizes above 0."
        )
    # Gathering the first coordinate checks that the position lies inside.
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    first = gather(creation.range(sizes[0], dtype=flat.dtype), flat // strides[0])
    pairs = zip(strides[1:], sizes[1:], strict=True)
    return stack([first, *[flat // stride % size for stride, size in pairs]])
