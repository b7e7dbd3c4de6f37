"""Slices at an index that stays a tensor, so that one recording serves all its values."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from eagerflow.array.casting import cast
from eagerflow.array.creation import filled
from eagerflow.core.derivatives import Joint, PartialGradient
from eagerflow.core.op import Inputs, Op
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import ANY, INTEGER
from eagerflow.kernels import Array, Kernel, Shape, is_planned


class Index(enum.Enum):
    """A placeholder in a key. The op's index inputs fill the placeholders in order."""

    GIVEN = "given"

    def __repr__(self) -> str:
        return self.value


Key: TypeAlias = tuple[int | slice | EllipsisType | Index | None, ...]


def _array_key(key: Key, indices: Sequence[Array]) -> tuple[Array, ...]:
    """The key with its placeholders filled. It gives a view, also where NumPy gives a scalar."""
    # Indices become Python integers, because CuPy checks the bounds only of those.
    given = iter([x if is_planned(x) else int(x) for x in indices])
    parts = tuple([next(given) if part is Index.GIVEN else part for part in key])
    return parts if ... in key else (*parts, ...)


def _slice(x: Array, *args: Array) -> Array:
    return x[_array_key(args[-1], args[:-1])].copy()  # a view would keep `x` from being overwritten


def set_in_place(x: Array, values: Array, *args: Array) -> Array:
    """`x[key] = values`, where `args` holds the indices and then the key."""
    x[_array_key(args[-1], args[:-1])] = values
    return x


def _add_in_place(x: Array, values: Array, *args: Array) -> Array:
    part = x[_array_key(args[-1], args[:-1])]
    np.add(part, values, part)
    return x


class SliceAtGradient(PartialGradient):
    """The gradient of `SLICE_AT`, for an input of this shape."""

    __slots__ = ("indices", "key")

    def __init__(self, values: Tensor, shape: Shape, indices: Inputs, key: Key) -> None:
        self.values, self.shape, self.indices, self.key = values, shape, indices, key

    def added_to(self, total: Tensor) -> Tensor:
        return ADD_AT.run((total, cast(self.values, total.dtype), *self.indices), (self.key,))

    @classmethod
    def total(cls, terms: Sequence[SliceAtGradient]) -> Tensor:
        first = terms[0]
        total = filled(first.shape, 0, first.dtype, first.values._kind.device)
        for term in terms:
            total = term.added_to(total)
        return total


def _slice_gradients(
    g: Tensor, wanted: list[bool], shape: Shape, indices: Inputs, key: Key
) -> list[SliceAtGradient]:
    return [SliceAtGradient(g, shape, indices, key)]


def _add_gradients(g: Tensor, wanted: list[bool], indices: Inputs, key: Key) -> list[Tensor | None]:
    return [g, SLICE_AT.run((g, *indices), (key,)) if wanted[1] else None]


def _set_gradients(g: Tensor, wanted: list[bool], indices: Inputs, key: Key) -> list[Tensor | None]:
    part = SLICE_AT.run((g, *indices), (key,))
    zeros = filled(part._array.shape, 0, g.dtype, g._kind.device)
    return [SET_AT.run((g, zeros, *indices), (key,)) if wanted[0] else None, part]


SLICE_AT: Op[Tensor, Key] = Op(
    "SliceAt",
    _slice,
    [ANY, INTEGER],
    Joint(_slice_gradients),
    lambda inputs, output: (inputs[0]._array.shape, inputs[1:]),
    attrs=("key",),
    linear=True,
    allocates=True,
)


def _changing(name: str, in_place: Kernel, gradients: Joint) -> Op[Tensor, Key]:
    """Declares an op that copies its first input, and changes a slice of that by its second."""
    return Op(
        name,
        lambda x, *args: in_place(x.copy(), *args),
        [ANY, ANY, INTEGER],
        gradients,
        lambda inputs, output: (inputs[2:],),
        attrs=("key",),
        linear=True,
        allocates=True,
        in_place=in_place,
    )


SET_AT = _changing("SetSliceAt", set_in_place, Joint(_set_gradients))
ADD_AT = _changing("AddSliceAt", _add_in_place, Joint(_add_gradients))
