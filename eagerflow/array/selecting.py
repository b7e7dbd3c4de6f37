"""Ops that choose between values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.conversion import as_axis, as_indices, as_int, as_tensor
from eagerflow.core.derivatives import PartialGradient
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.placement import off_the_host
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels import cuda, indexing
from eagerflow.kernels.cpu import gathers
from eagerflow.kernels.cpu.elementwise import select


class Mask(NamedTuple):
    """The positions where `condition` equals `keeps`."""

    condition: Tensor
    keeps: bool

    @property
    def key(self) -> tuple[int, bool]:
        """Equal for two masks that are known to be the same."""
        return self.condition._id, self.keeps

    def applied(self, x: Tensor) -> Tensor:
        """`x` in these places, and zero in the others."""
        return (keep_where if self.keeps else drop_where)(self.condition, x)


class MaskedGradient(PartialGradient):
    """A gradient that is zero outside a mask, whatever `values` holds. See `autodiff.masks`.

    With `goes_on`, the mask is passed on to the derivatives of the op that made the tensor.
    Otherwise it is applied before those run.
    """

    __slots__ = ("goes_on", "mask")

    def __init__(self, values: Tensor, mask: Mask, goes_on: bool = False) -> None:
        self.values, self.shape = values, values._array.shape
        self.mask, self.goes_on = mask, goes_on

    def _as_tensor(self) -> Tensor:
        return self.mask.applied(self.values)


SELECT: Op[Tensor] = Op(
    "SelectV2",
    np.where,
    [dtypes.BOOL, dtypes.ANY],
    [
        None,
        lambda g, condition: MaskedGradient(g, Mask(condition, True)),
        lambda g, condition: MaskedGradient(g, Mask(condition, False)),
    ],
    lambda inputs, output: inputs[:1],
    linear=True,
    broadcasts=True,
    widens=True,
    fast=Kernels(cpu=select, cuda=cuda.kernel("loops.select")),
    formula=np.where,
    selects=True,
)
WHERE: Op[Tensor] = Op("Where", np.argwhere, [dtypes.ANY], shape_varies=True)
ONE_HOT: Op[Tensor, int, int, np.dtype] = Op(
    "OneHot",
    indexing.one_hot,
    [dtypes.INTEGER],
    attrs=("depth", "axis", "dtype"),
    fast=Kernels(cpu=gathers.one_hot),
)


def keep_where(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where the condition holds, and zero elsewhere, even in place of NaN."""
    return SELECT.run((condition, x, as_tensor(0, x.dtype)))


def drop_where(condition: Tensor, x: Tensor) -> Tensor:
    """Zero where the condition holds, even in place of NaN, and `x` elsewhere."""
    return SELECT.run((condition, as_tensor(0, x.dtype), x))


def where(
    condition: TensorLike,
    x: TensorLike | None = None,
    y: TensorLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere.

    Without `x` and `y`, it returns the coordinates of the elements that are not zero, one in each
    row.

    Where a branch is not used, the elementwise ops that made it give no NaN in the gradient.
    """
    if x is None and y is None:
        condition = as_tensor(condition)
        if not condition._array.ndim:
            raise errors.InvalidArgumentError("Where: a scalar has no coordinates.")
        return WHERE.run((condition,))
    if x is None or y is None:
        raise ValueError("Where needs both x and y, or neither.")
    return SELECT.run((as_tensor(condition, dtypes.bool), *operands("SelectV2", (x, y))))


def one_hot(
    indices: TensorLike,
    depth: TensorLike,
    on_value: TensorLike | None = None,
    off_value: TensorLike | None = None,
    axis: AxesLike = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """One-hot vectors of length `depth`, along a new axis that is the last by default.

    Each has `on_value` (1) at its index, and `off_value` (0) elsewhere. An index out of range gives
    `off_value` throughout.
    """
    if type(indices) is np.ndarray:
        indices = as_tensor(indices, dtypes.int64)
    indices = off_the_host(as_indices(indices))
    position = as_axis(-1 if axis is None else axis, indices._array.ndim + 1, "OneHot")
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    given = [as_tensor(value, dtype) for value in (on_value, off_value) if value is not None]
    if not given:
        stored = dtypes.numpy_dtype(dtype or dtypes.float32)
        return ONE_HOT.run((indices,), (as_int(depth), position, stored))
    dtype = dtype or given[0].dtype
    if any(value.dtype is not dtype or value._array.ndim for value in given):
        raise TypeError(f"OneHot: on_value and off_value must be scalars of dtype {dtype.name}.")
    on = as_tensor(True, dtype) if on_value is None else given[0]
    off = as_tensor(False, dtype) if off_value is None else given[-1]
    return where(ONE_HOT.run((indices,), (as_int(depth), position, np.dtype(bool))), on, off)
