"""Python's slice notation, and the functions that spell it out."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from eagerflow.array.gathering import boolean_mask
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.derivatives import keep_shape
from eagerflow.core.op import Op
from eagerflow.core.tensor import Operand, Subscript, Tensor, TensorLike
from eagerflow.dtypes import ANY
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Array, Shape

_Part: TypeAlias = int | slice | EllipsisType | None
Key: TypeAlias = tuple[_Part, ...]


def _place_in_zeros(values: Array, key: Key, shape: tuple[int, ...]) -> Array:
    result = np.zeros(shape, values.dtype, like=values)
    result[key] = values
    return result


STRIDED_SLICE: Op[Tensor, Key] = Op(
    "StridedSlice",
    operator.getitem,
    [ANY],
    [lambda g, shape, key: STRIDED_SLICE_GRAD.run((g,), (key, shape))],
    keep_shape,
    linear=True,
    attrs=("key",),
)
STRIDED_SLICE_GRAD: Op[Tensor, Key, Shape] = Op(
    "StridedSliceGrad",
    _place_in_zeros,
    [ANY],
    [lambda g, key, shape: STRIDED_SLICE.run((g,), (key,))],
    linear=True,
    attrs=("key", "shape"),
)


def _bound(index: Any) -> int | None:
    if index is None or type(index) is int:
        return index
    try:
        if not isinstance(index, bool):
            return operator.index(index)
    except TypeError:
        pass
    raise TypeError(
        "Only integers, slices, `...`, None, scalar integer tensors and a boolean mask are valid "
        f"indices, not {index!r:.80}. Use gather() to pick several."
    )


def as_key(key: Subscript) -> Key:
    """An index as a tuple of integers, slices of integers, None and `...`."""
    parts: list[_Part] = []
    for part in key if isinstance(key, tuple | list) else (key,):
        if isinstance(part, slice):
            parts.append(slice(_bound(part.start), _bound(part.stop), _bound(part.step)))
        else:
            parts.append(part if part is Ellipsis else _bound(part))
    return tuple(parts)


def is_mask(key: Subscript) -> TypeGuard[TensorLike]:
    """Whether an index is a boolean tensor or array."""
    return getattr(key, "dtype", None) == np.bool_


def getitem(tensor: TensorLike, key: Subscript) -> Tensor:
    """`tensor[key]`."""
    if is_mask(key):
        return boolean_mask(tensor, key)
    return STRIDED_SLICE.run((as_tensor(tensor),), (as_key(key),))


def slice_along(x: Tensor, axis: int, part: slice | int) -> Tensor:
    """`x[:, ..., :, part]`, with `part` at `axis`."""
    return STRIDED_SLICE.run((x,), ((*[slice(None)] * (axis % x._array.ndim), part),))


def slice_by_size(
    input_: TensorLike, begin: TensorLike, size: TensorLike, name: str | None = None
) -> Tensor:
    """The block that starts at `begin` and has `size`, where -1 means up to the end."""
    x, starts, sizes = as_tensor(input_), as_ints(begin), as_ints(size)
    shape, key = x._array.shape, []
    for start, count, length in zip(starts, sizes, shape, strict=False):
        stop = length if count == -1 else start + count
        if 0 <= start <= stop <= length:
            key.append(slice(start, stop))
    if not len(key) == len(starts) == len(sizes) == len(shape):
        raise InvalidArgumentError(
            f"Slice({x._describe()}): no block has begin {list(starts)} and size {list(sizes)}."
        )
    return STRIDED_SLICE.run((x,), (tuple(key),))


def strided_slice(
    input_: TensorLike,
    begin: TensorLike,
    end: TensorLike,
    strides: TensorLike | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Operand | None = None,
    name: str | None = None,
) -> Tensor:
    """Slice notation, spelt out. Bit `i` of a mask changes the meaning of part `i`."""
    starts, stops = as_ints(begin), as_ints(end)
    steps = (1,) * len(starts) if strides is None else as_ints(strides)
    if not len(starts) == len(stops) == len(steps):
        raise InvalidArgumentError("StridedSlice: begin, end and strides differ in length.")
    key: list[_Part] = []
    for position, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            first = None if begin_mask & bit else start
            key.append(slice(first, None if end_mask & bit else stop, step))
    return (as_tensor(input_) if var is None else var)[tuple(key)]
