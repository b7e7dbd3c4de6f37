"""`TensorArray`: a list of tensors for loops to fill."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from eagerflow import dtypes, errors
from eagerflow.array import joining
from eagerflow.array.creation import zeros
from eagerflow.core.conversion import as_int, as_ints, as_tensor, convert_to_tensor
from eagerflow.core.shapes import ShapeLike, TensorShape
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike


class _Cleared:
    """Stands in for an element that `read` has freed."""


class TensorArray:
    """Tensors of one dtype, by index. As in TensorFlow's eager mode, writes change it in place.

    Args:
        dynamic_size: A write past the end makes it longer.
        clear_after_read: `read` frees the element. True by default.
        infer_shape: All elements must have the shape of the first. Unwritten ones are zeros.
    """

    def __init__(
        self,
        dtype: DTypeLike,
        size: TensorLike | None = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        handle: None = None,
        flow: None = None,
        infer_shape: bool = True,
        element_shape: ShapeLike = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if size is None or handle is not None or flow is not None:
            raise ValueError("A TensorArray needs a size, and takes no handle or flow.")
        self.dtype = dtypes.as_dtype(dtype)
        self.dynamic_size = bool(dynamic_size)
        self.element_shape = TensorShape(element_shape)
        self._clears = clear_after_read is None or clear_after_read
        self._infers_shape = infer_shape
        self._elements: list[Tensor | _Cleared | None] = [None] * as_int(size)

    def size(self, name: str | None = None) -> Tensor:
        """The number of elements."""
        return as_tensor(len(self._elements))

    def _position(self, index: TensorLike, may_grow: bool = False) -> int:
        position = as_int(index)
        if position < 0 or (position >= len(self._elements) and not may_grow):
            raise errors.OutOfRangeError(
                f"Index {position} is outside a TensorArray of size {len(self._elements)}."
            )
        return position

    def _element(self, position: int) -> Tensor:
        element = self._elements[position]
        if isinstance(element, _Cleared):
            raise errors.InvalidArgumentError(
                f"Element {position} was freed when it was read. Use clear_after_read=False."
            )
        return zeros(self.element_shape, self.dtype) if element is None else element

    def read(self, index: TensorLike, name: str | None = None) -> Tensor:
        """One element."""
        position = self._position(index)
        element = self._element(position)
        if self._clears:
            self._elements[position] = _Cleared()
        return element

    def write(self, index: TensorLike, value: TensorLike, name: str | None = None) -> Self:
        """Sets one element, and returns the array."""
        return self._write_all([index], [value])

    def _write_all(self, indices: Iterable[TensorLike], values: Sequence[TensorLike]) -> Self:
        positions = [self._position(index, self.dynamic_size) for index in indices]
        tensors, shape = [as_tensor(value, self.dtype) for value in values], self.element_shape
        if len(positions) != len(tensors):
            raise ValueError(f"There are {len(positions)} indices for {len(tensors)} values.")
        for tensor in tensors:
            if tensor.dtype is not self.dtype:
                raise errors.InvalidArgumentError(
                    f"A TensorArray of {self.dtype.name} cannot take {tensor._describe()}."
                )
            merged = shape.merge_with(tensor.shape)
            shape = merged if self._infers_shape else shape
        self.element_shape = shape
        self._elements += [None] * (max(positions, default=-1) + 1 - len(self._elements))
        for position, tensor in zip(positions, tensors, strict=True):
            self._elements[position] = tensor
        return self

    def gather(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """Some elements, stacked."""
        elements = [self._element(self._position(index)) for index in as_ints(indices)]
        known = self.element_shape if self.element_shape.is_fully_defined() else ()
        return joining.stack(elements) if elements else zeros((0, *known), self.dtype)

    def stack(self, name: str | None = None) -> Tensor:
        """All elements, stacked."""
        return self.gather(range(len(self._elements)))

    def concat(self, name: str | None = None) -> Tensor:
        """All elements, joined along their first axis."""
        return joining.concat(list(map(self._element, range(len(self._elements)))), 0)

    def scatter(self, indices: TensorLike, value: TensorLike, name: str | None = None) -> Self:
        """Sets these elements to the slices of `value`, and returns the array."""
        positions = as_ints(indices)
        return self._write_all(positions, joining.unstack(convert_to_tensor(value, self.dtype)))

    def _replace(self, values: list[Tensor]) -> Self:
        if len(values) > len(self._elements) and not self.dynamic_size:
            raise ValueError(f"{len(values)} values exceed a TensorArray of {len(self._elements)}.")
        self._write_all(range(len(values)), values)
        del self._elements[len(values) :]
        return self

    def unstack(self, value: TensorLike, name: str | None = None) -> Self:
        """Replaces the elements with the slices of `value`, and returns the array."""
        return self._replace(joining.unstack(convert_to_tensor(value, self.dtype)))

    def split(self, value: TensorLike, lengths: TensorLike, name: str | None = None) -> Self:
        """Replaces the elements with parts of `value` of these lengths, and returns the array."""
        return self._replace(joining.split(convert_to_tensor(value, self.dtype), as_ints(lengths)))

    def identity(self) -> Self:
        """The array itself."""
        return self

    def mark_used(self) -> None:
        """Does nothing: a write takes effect whether or not its result is used."""
