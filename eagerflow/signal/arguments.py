"""Checks and adjustments of arguments that the functions of `signal` share."""

from __future__ import annotations

from eagerflow import dtypes
from eagerflow.array.slicing import slice_along
from eagerflow.array.tiling import pad
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType, DTypeLike
from eagerflow.errors import InvalidArgumentError


def as_length(value: TensorLike, name: str, least: int = 0) -> int:
    """A number of samples as a Python integer."""
    if type(value) is not int and as_tensor(value).ndim:
        raise ValueError(f"{name} must be a scalar, not {as_tensor(value)._describe()}.")
    length = as_int(value)
    if length < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, not {length}.")
    return length


def as_float_dtype(dtype: DTypeLike) -> DType:
    """The dtype that was asked for a window or a filter."""
    dtype = dtypes.as_dtype(dtype)
    if not dtype.is_floating:
        raise ValueError(f"dtype must be a floating point type, not {dtype.name}.")
    return dtype


def require_rank(x: Tensor, least: int, function: str) -> Tensor:
    """`x`, if it has enough axes."""
    if x.ndim < least:
        raise ValueError(f"{function} needs rank {least} or more, not {x._describe()}.")
    return x


def resized(x: Tensor, axis: int, size: int, filler: TensorLike = 0) -> Tensor:
    """`x` cropped or padded at the end of an axis."""
    missing = size - x._array.shape[axis]
    if missing <= 0:
        return slice_along(x, axis, slice(size)) if missing else x
    widths = [[0, missing if each == axis % x.ndim else 0] for each in range(x.ndim)]
    return pad(x, widths, constant_values=filler)
