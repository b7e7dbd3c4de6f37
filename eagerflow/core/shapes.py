"""`TensorShape`: a shape of which parts may be unknown."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, SupportsIndex, TypeAlias, overload

from eagerflow import dtypes
from eagerflow.core.aliases import Usually
from eagerflow.dtypes import DTypeLike
from eagerflow.nest import Structure

# Sizes, of which None is unknown; one size; or None for an unknown rank.
ShapeLike: TypeAlias = Iterable[SupportsIndex | None] | SupportsIndex | None


def _dimension(size: SupportsIndex | None) -> int | None:
    if size is None:
        return None
    if operator.index(size) < 0:
        raise ValueError(f"Dimension {size} must be >= 0.")
    return operator.index(size)


class TensorShape:
    """A sequence of sizes. A size of None is unknown; `TensorShape(None)` has unknown rank."""

    __slots__ = ("_dims",)
    _dims: tuple[Usually[int], ...] | None

    def __init__(self, dims: ShapeLike) -> None:
        if dims is None:
            self._dims = None
        elif isinstance(dims, TensorShape):
            self._dims = dims._dims
        else:
            is_single = not hasattr(dims, "__iter__") or getattr(dims, "ndim", 1) == 0
            sizes: Structure = [dims] if is_single else dims
            self._dims = tuple(map(_dimension, sizes))

    @property
    def rank(self) -> int | None:
        """The number of dimensions, or None if unknown."""
        return None if self._dims is None else len(self._dims)

    ndims = rank

    @property
    def dims(self) -> list[int | None] | None:
        """The sizes, or None if the rank is unknown."""
        return None if self._dims is None else list(self._dims)

    def as_list(self) -> list[Usually[int]]:
        """The sizes as a list."""
        return list(self._known())

    def is_fully_defined(self) -> bool:
        """Whether the rank and every size are known."""
        return self._dims is not None and None not in self._dims

    def num_elements(self) -> int | None:
        """The product of the sizes, or None if one is unknown."""
        return math.prod(self._known()) if self.is_fully_defined() else None

    def concatenate(self, other: ShapeLike) -> TensorShape:
        """These sizes followed by those of `other`."""
        tail = TensorShape(other)._dims
        return TensorShape(None if self._dims is None or tail is None else self._dims + tail)

    def is_compatible_with(self, other: ShapeLike) -> bool:
        """Whether some shape fits both."""
        dims = TensorShape(other)._dims
        if self._dims is None or dims is None:
            return True
        return len(dims) == len(self._dims) and all(
            a is None or b is None or a == b for a, b in zip(self._dims, dims, strict=True)
        )

    def assert_is_compatible_with(self, other: ShapeLike) -> None:
        """Raises `ValueError` unless some shape fits both."""
        if not self.is_compatible_with(other):
            raise ValueError(f"Shapes {self} and {TensorShape(other)} are incompatible.")

    def assert_has_rank(self, rank: int) -> None:
        """Raises `ValueError` if the rank is known and differs."""
        if self.rank not in (None, rank):
            raise ValueError(f"Shape {self} must have rank {rank}.")

    def merge_with(self, other: ShapeLike) -> TensorShape:
        """The shape that holds what is known of both."""
        self.assert_is_compatible_with(other)
        dims = TensorShape(other)._dims
        if self._dims is None or dims is None:
            return TensorShape(self._dims if dims is None else dims)
        return TensorShape([b if a is None else a for a, b in zip(self._dims, dims, strict=True)])

    def _known(self) -> tuple[Usually[int], ...]:
        if self._dims is None:
            raise ValueError("The shape has unknown rank.")
        return self._dims

    def __len__(self) -> int:
        return len(self._known())

    def __iter__(self) -> Iterator[Usually[int]]:
        return iter(self._known())

    @overload
    def __getitem__(self, key: int) -> Usually[int]: ...
    @overload
    def __getitem__(self, key: slice) -> TensorShape: ...
    def __getitem__(self, key: int | slice) -> TensorShape | int | None:
        if isinstance(key, slice):
            return TensorShape(None if self._dims is None else self._dims[key])
        return None if self._dims is None else self._dims[key]

    def __bool__(self) -> bool:
        return self._dims is not None

    def __eq__(self, other: Any) -> bool:
        try:
            return self._dims == TensorShape(other)._dims
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return hash(self._dims)

    def __add__(self, other: ShapeLike) -> TensorShape:
        return self.concatenate(other)

    def __radd__(self, other: ShapeLike) -> TensorShape:
        return TensorShape(other).concatenate(self)

    def __repr__(self) -> str:
        return f"TensorShape({self.dims})"

    def __str__(self) -> str:
        return "<unknown>" if self._dims is None else str(self._dims)


class _Described(Protocol):
    @property
    def shape(self) -> ShapeLike: ...
    @property
    def dtype(self) -> DTypeLike: ...


class TensorSpec:
    """Describes tensors by their dtype, and a shape of which parts may be unknown."""

    def __init__(
        self, shape: ShapeLike, dtype: DTypeLike = dtypes.float32, name: str | None = None
    ) -> None:
        self.shape, self.dtype, self.name = TensorShape(shape), dtypes.as_dtype(dtype), name

    def is_compatible_with(self, spec_or_tensor: _Described) -> bool:
        """Whether the dtypes are equal, and some shape fits both."""
        other = spec_or_tensor
        return self.dtype == other.dtype and self.shape.is_compatible_with(other.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype!r}, name={self.name!r})"


def known_shape(dims: tuple[int, ...]) -> TensorShape:
    """The `TensorShape` of an array's shape, which needs no checks."""
    shape = TensorShape.__new__(TensorShape)
    shape._dims = dims
    return shape


def broadcast_static_shape(shape_x: TensorShape, shape_y: TensorShape) -> TensorShape:
    """What is known of the shape to which two shapes broadcast."""
    first, second = TensorShape(shape_x).dims, TensorShape(shape_y).dims
    if first is None or second is None:
        return TensorShape(None)
    sizes = []
    for pair in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        fixed = set(pair) - {1, None}
        if len(fixed) > 1:
            raise ValueError(f"The shapes {shape_x} and {shape_y} do not broadcast.")
        sizes.append(fixed.pop() if fixed else None if None in pair else 1)
    return TensorShape(sizes[::-1])
