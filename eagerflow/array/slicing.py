"""The op for `x[key]` with integers and slices, its gradients, and the parsing of such a key."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from eagerflow.array.casting import cast
from eagerflow.array.dynamic_slicing import Index, Key
from eagerflow.core.derivatives import Joint, PartialGradient, keep_shape
from eagerflow.core.examples import BatchedValueError, is_batched
from eagerflow.core.interpreters import is_varying
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Operand, Subscript, Tensor
from eagerflow.dtypes import ANY, INEXACT, int64
from eagerflow.kernels import Array, Shape
from eagerflow.kernels.cpu import copies

_Part: TypeAlias = int | slice | EllipsisType | Index | None
_MOST_NARROW_TERMS = 128


def _place_in_zeros(values: Array, key: Key, shape: Shape) -> Array:
    result: Array = np.zeros(shape, values.dtype, like=values)
    result[key] = values
    return result


def _view(x: Array, key: Key) -> np.ndarray:
    return x[key if ... in key else (*key, ...)]  # a view, also where `x[key]` is a scalar


def _place_on_cpu(values: np.ndarray, key: Key, shape: Shape) -> np.ndarray:
    block = [part for part in key if isinstance(part, slice) and part.step in (None, 1)]
    if len(block) == len(key) and values.ndim and values.shape[-1] >= 8:
        return copies.padded(values, block, shape)
    result = copies.zeros(shape, values.dtype, values)
    copies.copy_into(_view(result, key), values)
    return result


def _sum_of_slices(*args: Array) -> Array:
    *parts, keys, shape = args
    dtype, is_on_host = parts[0].dtype, type(parts[0]) is np.ndarray
    # The slices may all be the same one, and long sums stay accurate.
    wide = np.result_type(dtype, np.float64) if len(parts) > _MOST_NARROW_TERMS else dtype
    result = (
        copies.zeros(shape, wide, parts[0]) if is_on_host else np.zeros(shape, wide, like=parts[0])
    )
    for values, key in zip(parts, keys, strict=True):
        if is_on_host:
            copies.add_into(_view(result, key), values)
        else:
            result[key] += values
    return result.astype(dtype, copy=False)


class SliceGradient(PartialGradient):
    """The gradient of `x[key]`, for an `x` of this shape."""

    __slots__ = ("key",)

    def __init__(self, values: Tensor, shape: Shape, key: Key) -> None:
        self.values, self.shape, self.key = values, shape, key

    @classmethod
    def total(cls, terms: Sequence[SliceGradient]) -> Tensor:
        values, keys = tuple([each.values for each in terms]), tuple([each.key for each in terms])
        if len(terms) == 1:
            return STRIDED_SLICE_GRAD.run(values, (keys[0], terms[0].shape))
        return SUM_OF_SLICES.run(values, (keys, terms[0].shape))


STRIDED_SLICE: Op[Tensor, Key] = Op(
    "StridedSlice",
    operator.getitem,
    [ANY],
    [SliceGradient],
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
    fast=Kernels(cpu=_place_on_cpu, cpu_small=_place_in_zeros),
)
SUM_OF_SLICES: Op[Tensor, tuple[Key, ...], Shape] = Op(
    "SumOfSlices",
    _sum_of_slices,
    [INEXACT],
    Joint(lambda g, wanted, keys, shape: [STRIDED_SLICE.run((g,), (key,)) for key in keys]),
    linear=True,
    widens=True,
    attrs=("keys", "shape"),
)


class NotASlice(TypeError):
    """A key holds an array of indices, or an index that differs between the examples of `vmap`."""


def picks_several(part: Subscript) -> bool:
    """Whether a part of a key is an array of indices, or differs between examples of `vmap`."""
    has_axes = isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) != 0
    return has_axes or is_batched(part)


def _bound(index: Any) -> int | None:
    if index is None or type(index) is int:
        return index
    try:
        if not isinstance(index, bool):
            return operator.index(index)
    except BatchedValueError:
        raise
    except TypeError:
        pass
    raise TypeError(
        "Only integers, slices, `...`, None, and arrays of integers or bools are valid indices, "
        f"not {index!r:.80}."
    )


def _as_index(part: Operand, indices: list[Tensor]) -> _Part:
    tensor = part._as_tensor()
    if not tensor.dtype.is_integer or not is_varying(tensor):
        return _bound(tensor)
    if indices and indices[0].dtype is not tensor.dtype:
        indices[:] = [cast(each, int64) for each in indices]
    indices.append(cast(tensor, indices[0].dtype) if indices else tensor)
    return Index.GIVEN


def as_key(key: Subscript, indices: list[Tensor]) -> Key:
    """An index as a tuple of integers, slices of integers, None and `...`.

    A scalar that may differ in a replay stays a tensor, and is appended to `indices`.
    """
    parts: list[_Part] = []
    for part in key if isinstance(key, tuple | list) else (key,):
        if isinstance(part, slice):
            parts.append(slice(_bound(part.start), _bound(part.stop), _bound(part.step)))
        elif type(part) is int or part is None or part is Ellipsis:
            parts.append(part)
        elif picks_several(part):
            raise NotASlice
        elif isinstance(part, Operand):
            parts.append(_as_index(part, indices))
        else:
            parts.append(_bound(part))
    return tuple(parts)


def slice_along(x: Tensor, axis: int, part: slice | int) -> Tensor:
    """`x[:, ..., :, part]`, with `part` at `axis`."""
    return STRIDED_SLICE.run((x,), ((*[slice(None)] * (axis % x._array.ndim), part),))
