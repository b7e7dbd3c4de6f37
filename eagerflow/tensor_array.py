"""`TensorArray`: a list of tensors for loops to fill."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

from eagerflow import dtypes, errors, nest
from eagerflow.array import joining
from eagerflow.array.creation import zeros
from eagerflow.array.dynamic_slicing import SET_AT, Index
from eagerflow.array.scattering import tensor_scatter_nd_update
from eagerflow.array.selecting import where
from eagerflow.core.conversion import as_int, as_ints, as_tensor, convert_to_tensor
from eagerflow.core.examples import is_batched, may_differ
from eagerflow.core.interpreters import threads
from eagerflow.core.no_value import NoValue
from eagerflow.core.shapes import ShapeLike, TensorShape
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels import Shape


class _Cleared:
    """Stands in for an element that `read` has freed."""


_Elements: TypeAlias = list[Tensor | _Cleared | None]


def _as_list(parts: _Elements | Tensor) -> _Elements:
    return [*joining.unstack(parts)] if isinstance(parts, Tensor) else parts


class TensorArray:
    """Tensors of one dtype, by index. As in TensorFlow's eager mode, writes change it in place.

    Inside `function` it is a value: a write returns a new array, and a read frees nothing. Only a
    write whose result is dropped unused changes the array itself.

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
        self._size = max(as_int(size), 0)  # as in TensorFlow, a negative size makes it empty
        # A list of the elements, or one stacked tensor. Only the stacked form can take an index
        # that stays a tensor.
        self._parts: _Elements | Tensor = [None] * self._size
        # Inside `function` a write returns a copy. Until that copy is first used, its `_source` is
        # the original, whose `_unused` holds the copy and its attributes.
        self._source: weakref.ref[TensorArray] | None = None
        self._unused: tuple[weakref.ref[TensorArray], dict[str, object]] | None = None

    def _mark_in_use(self) -> None:
        """Marks the array as used, and applies an earlier write whose result was dropped unused.

        Every method calls this first.
        """
        if self._source is not None and (source := self._source()) is not None:
            source._unused = None
        if self._unused is not None and self._unused[0]() is None:
            written = self._unused[1]
            parts = nest.flatten(written["_parts"])
            # A write in a branch that did not run has no value, and is not applied.
            if not any(isinstance(x, Tensor) and type(x._array) is NoValue for x in parts):
                vars(self).update(written)
        self._source = self._unused = None

    def __copy__(self) -> Self:
        self._mark_in_use()
        other = object.__new__(type(self))
        vars(other).update(vars(self), _parts=copy.copy(self._parts))
        return other

    def _to_change(self) -> Self:
        """The array that a write changes and returns."""
        self._mark_in_use()
        if not threads.state.is_in_function:
            return self
        other = copy.copy(self)
        other._source, self._unused = weakref.ref(self), (weakref.ref(other), vars(other))
        return other

    def _is_blank(self) -> bool:
        """Whether nothing is written yet, and only an unknown element shape prevents stacking."""
        self._mark_in_use()
        is_unwritten = type(self._parts) is list and all(x is None for x in self._parts)
        return is_unwritten and not self.dynamic_size and not self.element_shape.is_fully_defined()

    def _can_be_stacked(self) -> bool:
        self._mark_in_use()
        has_gaps = type(self._parts) is list and any(type(x) is _Cleared for x in self._parts)
        return self.element_shape.is_fully_defined() and not (self.dynamic_size or has_gaps)

    def _stacked(self, element_shape: Shape | None = None) -> Tensor:
        """The elements as one tensor. A blank array becomes zeros of that shape, and keeps them."""
        if element_shape is not None and self._is_blank():
            self.element_shape.assert_is_compatible_with(element_shape)
            self._parts = zeros((self._size, *element_shape), self.dtype)
            self.element_shape = TensorShape(element_shape)
        return self.stack()

    def _holding(self, stacked: Tensor | None) -> Self:
        """An array like this one, with the slices of a tensor for its elements, or with none."""
        other = copy.copy(self)
        other._parts = [None] * self._size if stacked is None else stacked
        if stacked is not None:
            other.element_shape = stacked.shape[1:]
        return other

    def size(self, name: str | None = None) -> Tensor:
        """The number of elements."""
        self._mark_in_use()
        return as_tensor(self._size)

    def _key(self, index: TensorLike) -> Tensor | None:
        """The index as a tensor, if it may differ between replays or examples. Otherwise None."""
        if not isinstance(index, Tensor) or index.ndim or not index.dtype.is_integer:
            return None
        # A negative index is moved out of range, so that it raises and does not count from the end.
        return where(index < 0, self._size, index) if may_differ(index) else None

    def _position(self, index: TensorLike, may_grow: bool = False) -> int:
        position = as_int(index)
        if position < 0 or (position >= self._size and not may_grow):
            raise errors.OutOfRangeError(
                f"Index {position} is outside a TensorArray of size {self._size}."
            )
        return position

    def _element(self, position: int) -> Tensor:
        element = self._parts[position]
        if isinstance(element, _Cleared):
            raise errors.InvalidArgumentError(
                f"Element {position} was freed when it was read. Use clear_after_read=False."
            )
        return zeros(self.element_shape, self.dtype) if element is None else element

    def read(self, index: TensorLike, name: str | None = None) -> Tensor:
        """The element at `index`. With `clear_after_read`, the array then frees it."""
        self._mark_in_use()
        if (key := self._key(index)) is not None and self._can_be_stacked():
            return self.stack()[key]
        position = self._position(index)
        element = self._element(position)
        if self._clears and not threads.state.is_in_function:
            self._parts = _as_list(self._parts)
            self._parts[position] = _Cleared()
        return element

    def write(self, index: TensorLike, value: TensorLike, name: str | None = None) -> Self:
        """Sets one element, and returns the array."""
        self._mark_in_use()
        key = self._key(index) if self._infers_shape else None
        if isinstance(self._parts, Tensor) and key is None and not self.dynamic_size:
            key = as_tensor(self._position(index))
        if key is None or not (self._is_blank() or self._can_be_stacked()):
            return self._write_all([index], [value])
        tensor = as_tensor(value, self.dtype)
        self._check(tensor, self.element_shape)
        stacked, changed = self._stacked(tensor._array.shape), self._to_change()
        if is_batched(key):
            changed._parts = tensor_scatter_nd_update(stacked, key[None, None], tensor[None])
        else:
            changed._parts = SET_AT.run((stacked, tensor, key), ((Index.GIVEN,),))
        return changed

    def _check(self, tensor: Tensor, shape: TensorShape) -> TensorShape:
        """Checks a new element, and returns what is then known of the elements' shape."""
        if tensor.dtype is not self.dtype:
            raise errors.InvalidArgumentError(
                f"A TensorArray of {self.dtype.name} cannot take {tensor._describe()}."
            )
        merged = shape.merge_with(tensor.shape)
        return merged if self._infers_shape else shape

    def _write_all(self, indices: Iterable[TensorLike], values: Sequence[TensorLike]) -> Self:
        self._mark_in_use()
        positions = [self._position(index, self.dynamic_size) for index in indices]
        tensors, shape = [as_tensor(value, self.dtype) for value in values], self.element_shape
        if len(positions) != len(tensors):
            raise ValueError(f"There are {len(positions)} indices for {len(tensors)} values.")
        for tensor in tensors:
            shape = self._check(tensor, shape)
        changed = self._to_change()
        parts = changed._parts  # `changed` is not in use yet
        changed._parts = elements = _as_list(parts)
        elements += [None] * (max(positions, default=-1) + 1 - len(elements))
        for position, tensor in zip(positions, tensors, strict=True):
            elements[position] = tensor
        changed.element_shape, changed._size = shape, len(elements)
        return changed

    def gather(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """The elements at `indices`, stacked along a new first axis."""
        self._mark_in_use()
        elements = [self._element(self._position(index)) for index in as_ints(indices)]
        known = self.element_shape if self.element_shape.is_fully_defined() else ()
        return joining.stack(elements) if elements else zeros((0, *known), self.dtype)

    def stack(self, name: str | None = None) -> Tensor:
        """All elements, stacked."""
        self._mark_in_use()
        if isinstance(self._parts, Tensor):
            return self._parts
        if self._can_be_stacked() and all(each is None for each in self._parts):
            return zeros((self._size, *self.element_shape), self.dtype)
        return self.gather(range(self._size))

    def concat(self, name: str | None = None) -> Tensor:
        """All elements, joined along their first axis."""
        self._mark_in_use()
        return joining.concat(list(map(self._element, range(self._size))), 0)

    def scatter(self, indices: TensorLike, value: TensorLike, name: str | None = None) -> Self:
        """Sets these elements to the slices of `value`, and returns the array."""
        positions = as_ints(indices)
        return self._write_all(positions, joining.unstack(convert_to_tensor(value, self.dtype)))

    def _replace(self, values: list[Tensor]) -> Self:
        self._mark_in_use()
        if len(values) > self._size and not self.dynamic_size:
            raise ValueError(f"{len(values)} values exceed a TensorArray of {self._size}.")
        changed = self._write_all(range(len(values)), values)
        assert isinstance(changed._parts, list)
        changed._parts, changed._size = changed._parts[: len(values)], len(values)
        return changed

    def unstack(self, value: TensorLike, name: str | None = None) -> Self:
        """Replaces the elements with the slices of `value`, and returns the array."""
        tensor = convert_to_tensor(value, self.dtype)
        is_whole = self._is_blank() and self._infers_shape and tensor.shape[:1] == [self._size]
        if not (is_whole and self._size and threads.state.is_in_function):
            return self._replace(joining.unstack(tensor))
        shape, changed = self._check(tensor[0], self.element_shape), self._to_change()
        changed._parts, changed.element_shape = tensor, shape
        return changed

    def split(self, value: TensorLike, lengths: TensorLike, name: str | None = None) -> Self:
        """Replaces the elements with parts of `value` of these lengths, and returns the array."""
        return self._replace(joining.split(convert_to_tensor(value, self.dtype), as_ints(lengths)))

    def identity(self) -> Self:
        """The array itself."""
        return self

    def mark_used(self) -> None:
        """Does nothing: a write takes effect whether or not its result is used."""
