"""Ops that repeat, pad and cycle elements. All are composed of simpler ones."""

from __future__ import annotations

from typing import Literal

import numpy as np

from eagerflow import dtypes
from eagerflow.array import creation
from eagerflow.array.gathering import take
from eagerflow.array.joining import axis_or_value_error, concat
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to, expand_dims, reshape, transpose
from eagerflow.array.slicing import STRIDED_SLICE_GRAD, slice_along
from eagerflow.core.conversion import as_axis, as_indices, as_ints, as_tensor
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.errors import InvalidArgumentError


def tile(input: TensorLike, multiples: TensorLike, name: str | None = None) -> Tensor:
    """`input` laid end to end `multiples[i]` times along each axis `i`."""
    x, counts = as_tensor(input), as_ints(multiples)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise InvalidArgumentError(
            f"Tile({x._describe()}): {list(counts)} is not a count per axis."
        )
    pairs = list(zip(counts, x._array.shape, strict=True))
    spaced = reshape(x, [each for _, size in pairs for each in (1, size)])
    repeated = broadcast_to(spaced, [each for pair in pairs for each in pair])
    return reshape(repeated, [count * size for count, size in pairs])


def repeat(
    input: TensorLike, repeats: TensorLike, axis: AxesLike = None, name: str | None = None
) -> Tensor:
    """Each slice along `axis`, or each element, `repeats` times: one count, or one for each."""
    x = reshape(input, [-1]) if axis is None else as_tensor(input)
    counts = as_ints(repeats)
    x = x if x.ndim else reshape(x, [1])
    axis = 0 if axis is None else axis_or_value_error(axis, x.ndim)
    shape = x._array.shape
    if len(counts) not in (1, shape[axis]):
        raise ValueError(f"Repeat({x._describe()}): {len(counts)} counts do not fit axis {axis}.")
    if min(counts, default=0) < 0:
        raise InvalidArgumentError(f"Repeat({x._describe()}): a count is negative.")
    if len(counts) != 1:
        return take(x, np.repeat(np.arange(shape[axis]), counts), axis)
    before, after = shape[:axis], shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, shape[axis], counts[0], *after))
    return reshape(spread, (*before, shape[axis] * counts[0], *after))


def pad(
    tensor: TensorLike,
    paddings: TensorLike,
    mode: str = "CONSTANT",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> Tensor:
    """`tensor` with `paddings[i] = [before, after]` more slices along each axis `i`.

    The mode "REFLECT" mirrors about the edge element; "SYMMETRIC" repeats that too.
    """
    x, widths, mode = as_tensor(tensor), as_tensor(paddings)._escape(), mode.upper()
    if mode not in ("CONSTANT", "REFLECT", "SYMMETRIC"):
        raise ValueError(f"The mode of pad must be CONSTANT, REFLECT or SYMMETRIC, not {mode!r}.")
    if widths.shape != (x.ndim, 2) or widths.dtype.kind != "i" or (widths < 0).any():
        raise InvalidArgumentError(f"Pad({x._describe()}): bad paddings {widths.tolist()}.")
    edges = list(zip(x._array.shape, widths.tolist(), strict=True))
    if mode == "CONSTANT":
        key = tuple([slice(before, before + size) for size, (before, _) in edges])
        shape = tuple([size + sum(width) for size, width in edges])
        padded = STRIDED_SLICE_GRAD.run((x,), (key, shape))
        if isinstance(constant_values, int | float) and constant_values == 0:
            return padded
        inside = STRIDED_SLICE_GRAD.run((creation.ones_like(x, dtypes.bool),), (key, shape))
        return where(inside, padded, reshape(as_tensor(constant_values, x.dtype), ()))
    style: Literal["reflect", "symmetric"] = "reflect" if mode == "REFLECT" else "symmetric"
    for axis, (size, width) in enumerate(edges):
        available = size - 1 if mode == "REFLECT" else size
        if max(width) > max(available, 0):
            raise InvalidArgumentError(f"MirrorPad({x._describe()}): {width} exceeds axis {axis}.")
        if any(width):
            x = take(x, np.pad(np.arange(size), width, style), axis)
    return x


def reverse(tensor: TensorLike, axis: TensorLike, name: str | None = None) -> Tensor:
    """`tensor` backwards along each of the axes."""
    x = as_tensor(tensor)
    axes = [as_axis(each, x.ndim, "ReverseV2") for each in as_ints(axis)]
    if len(set(axes)) != len(axes):
        raise InvalidArgumentError(f"ReverseV2: the axes {axes} hold a duplicate.")
    return x[tuple([slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)])]


def reverse_sequence(
    input: TensorLike,
    seq_lengths: TensorLike,
    seq_axis: int | None = None,
    batch_axis: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Each example with its first `seq_lengths[i]` steps reversed, and its padding left alone."""
    x, lengths = as_tensor(input), as_indices(seq_lengths)
    if seq_axis is None:
        raise TypeError("reverse_sequence needs seq_axis.")
    time, batch = (as_axis(axis, x.ndim, "ReverseSequence") for axis in (seq_axis, batch_axis or 0))
    if time == batch or lengths.shape != [x.shape[batch]] or lengths.dtype not in dtypes.INDEX:
        raise InvalidArgumentError(
            f"ReverseSequence({x._describe()}, {lengths._describe()}): it takes two different "
            f"axes, not {batch} and {time}, and an integer length for each example."
        )
    steps, lengths = as_tensor(np.arange(x.shape[time]), lengths.dtype), expand_dims(lengths, 1)
    # A length that is negative or too large gives an index that is, so the gather raises.
    sources = where((steps < lengths) | (lengths < 0), lengths - 1 - steps, steps)
    order = [batch, time, *[axis for axis in range(x.ndim) if axis not in (batch, time)]]
    return transpose(take(transpose(x, order), sources, 1, 1), np.argsort(order).tolist())


def roll(input: TensorLike, shift: TensorLike, axis: TensorLike, name: str | None = None) -> Tensor:
    """`input` moved forward by each shift along its axis. What falls off the end comes first."""
    x, shifts, axes = as_tensor(input), as_ints(shift), as_ints(axis)
    if len(shifts) != len(axes):
        raise InvalidArgumentError(f"Roll: {len(shifts)} shifts do not fit {len(axes)} axes.")
    for places, each in zip(shifts, axes, strict=True):
        along = as_axis(each, x.ndim, "Roll")
        cut = -places % max(x._array.shape[along], 1)
        head, tail = slice_along(x, along, slice(cut, None)), slice_along(x, along, slice(cut))
        x = concat([head, tail], along)
    return x
