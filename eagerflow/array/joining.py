"""Ops that join tensors and take them apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from eagerflow import errors
from eagerflow.array.casting import identity
from eagerflow.array.creation import filled
from eagerflow.array.slicing import slice_along
from eagerflow.core.conversion import as_axis, as_int, as_ints, as_tensor
from eagerflow.core.derivatives import Joint, keep_shape
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Operand, Tensor, TensorLike
from eagerflow.dtypes import ANY
from eagerflow.kernels import Array, Shape
from eagerflow.kernels.cpu import copies

Gradients: TypeAlias = tuple[Tensor | None, ...]  # one for each output of an op, or None
_Tensors: TypeAlias = Sequence[TensorLike] | Tensor | np.ndarray


def _adjacent_slices(sizes: Iterable[int]) -> list[slice]:
    """Slices of these sizes, one after the other from 0."""
    return [slice(*edges) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _split(x: Array, sizes: tuple[int, ...], axis: int) -> tuple[Array, ...]:
    """Plain slices, which are faster than `np.split` on small arrays."""
    before = (slice(None),) * axis
    return tuple([x[*before, part] for part in _adjacent_slices(sizes)])


def _concat_gradients(
    g: Tensor, wanted: Sequence[bool], shapes: list[tuple[int, ...]], axis: int
) -> list[Tensor | None]:
    parts = _adjacent_slices([shape[axis] for shape in shapes])
    return [
        slice_along(g, axis, part) if needed else None
        for part, needed in zip(parts, wanted, strict=True)
    ]


def _unstack_gradient(gradients: Gradients, shape: Shape, axis: int) -> Tensor:
    some = next(g for g in gradients if g is not None)
    zero = filled(some._array.shape, 0, some.dtype, some._kind.device)
    return stack([zero if g is None else g for g in gradients], axis)


def _split_gradient(gradients: Gradients, shape: Shape, sizes: Sequence[int], axis: int) -> Tensor:
    some = next(g for g in gradients if g is not None)

    def zeros(size: int) -> Tensor:
        return filled((*shape[:axis], size, *shape[axis + 1 :]), 0, some.dtype, some._kind.device)

    parts = [zeros(size) if g is None else g for g, size in zip(gradients, sizes, strict=True)]
    return concat(parts, axis)


SPLIT: Op[tuple[Tensor, ...], tuple[int, ...], int] = Op(
    "SplitV",
    _split,
    [ANY],
    [_split_gradient],
    keep_shape,
    linear=True,
    attrs=("sizes", "axis"),
)
CONCAT: Op[Tensor, int] = Op(
    "ConcatV2",
    lambda *args: np.concatenate(args[:-1], args[-1]),
    [ANY],
    Joint(_concat_gradients),
    lambda inputs, output: ([x._array.shape for x in inputs],),
    fast=Kernels(cpu=lambda *args: copies.concatenate(args[:-1], args[-1])),
    linear=True,
    attrs=("axis",),
)
STACK: Op[Tensor, int] = Op(
    "Pack",
    lambda *args: np.stack(args[:-1], args[-1]),
    [ANY],
    Joint(lambda g, wanted, axis: unstack(g, axis=axis)),
    fast=Kernels(cpu=lambda *args: copies.stack(args[:-1], args[-1])),
    linear=True,
    attrs=("axis",),
)
UNSTACK: Op[tuple[Tensor, ...], int] = Op(
    "Unpack",
    lambda x, axis: tuple(np.moveaxis(x, axis, 0)),
    [ANY],
    [_unstack_gradient],
    keep_shape,
    linear=True,
    attrs=("axis",),
)


def axis_or_value_error(axis: TensorLike, rank: int) -> int:
    """`as_axis`, for the functions that raise `ValueError` in TensorFlow."""
    if not -rank <= as_int(axis) < rank:
        raise ValueError(f"Argument `axis` = {axis} is not in [{-rank}, {rank}).")
    return as_int(axis) % rank


def concat(values: _Tensors, axis: TensorLike, name: str = "concat") -> Tensor:
    """The tensors joined along an existing axis."""
    parts = [values] if isinstance(values, Operand | np.ndarray) else list(values)
    if not parts:
        raise errors.InvalidArgumentError("ConcatV2: there is nothing to concatenate.")
    tensors = operands("ConcatV2", parts)
    if len(tensors) == 1:
        if (given := as_tensor(axis)).ndim or not given.dtype.is_integer:
            raise ValueError(f"ConcatV2: {given._describe()} is no axis. Write concat([a, b], 0).")
        return identity(tensors[0])
    if not tensors[0]._array.ndim:
        raise errors.InvalidArgumentError("ConcatV2: cannot concatenate scalars. Use stack().")
    return CONCAT.run(tensors, (as_axis(axis, tensors[0]._array.ndim, "ConcatV2"),))


def stack(values: _Tensors, axis: TensorLike = 0, name: str = "stack") -> Tensor:
    """The tensors joined along a new axis."""
    has_tensor = isinstance(values, list | tuple) and any(isinstance(x, Operand) for x in values)
    if as_int(axis) == 0 and not has_tensor:
        return as_tensor(values)
    if len(values) == 0:
        raise ValueError("Pack: there is nothing to stack.")
    tensors = operands("Pack", list(values))
    return STACK.run(tensors, (axis_or_value_error(axis, tensors[0]._array.ndim + 1),))


def unstack(
    value: TensorLike, num: int | None = None, axis: TensorLike = 0, name: str = "unstack"
) -> list[Tensor]:
    """The slices of `value` along an axis, which must number `num` if that is given."""
    x = as_tensor(value)
    axis = axis_or_value_error(axis, x._array.ndim)
    if num is not None and as_int(num) != x._array.shape[axis]:
        raise errors.InvalidArgumentError(
            f"Unpack({x._describe()}): axis {axis} is not {num} long."
        )
    return list(UNSTACK.run((x,), (axis,)))


def split(
    value: TensorLike,
    num_or_size_splits: TensorLike,
    axis: TensorLike = 0,
    num: int | None = None,
    name: str = "split",
) -> list[Tensor]:
    """`value` cut along an axis into that many equal parts, or into those sizes; one may be -1."""
    x, sizes = as_tensor(value), list(as_ints(num_or_size_splits))
    axis = as_axis(axis, x._array.ndim, "Split")
    length = x._array.shape[axis]
    if not isinstance(num_or_size_splits, list | tuple) and as_tensor(num_or_size_splits).ndim == 0:
        sizes = [length // sizes[0]] * sizes[0] if sizes[0] > 0 else []
    elif sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = length - sum(sizes) - 1
    if not sizes or min(sizes) < 0 or sum(sizes) != length or num not in (None, len(sizes)):
        raise errors.InvalidArgumentError(
            f"Split({x._describe()}): axis {axis} does not split into {num_or_size_splits}."
        )
    return list(SPLIT.run((x,), (tuple(sizes), axis)))
