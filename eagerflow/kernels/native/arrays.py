"""`PlannedArray`: takes NumPy's calls, and adds to a plan the kernels that will compute them.

A NumPy call that it does not support raises, and that op is then left to Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NoReturn, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from eagerflow.kernels import Array, Axes, Shape
from eagerflow.kernels.cpu import reductions
from eagerflow.kernels.cpu.launcher import Machinery
from eagerflow.kernels.expr import FLOAT32, FLOAT64, FLOATS, INT64
from eagerflow.kernels.indexing import ROW_WRITERS
from eagerflow.kernels.native import operations
from eagerflow.kernels.native.memory import Block, Place
from eagerflow.kernels.native.plan import NotNative, Plan


def _of_layout(name: str) -> property:
    return property(lambda x: getattr(x.layout, name))


def _viewing(method: Callable[..., np.ndarray]) -> Callable[..., PlannedArray]:
    return lambda x, *args, **kwargs: x.seen_as(method(x.layout, *args, **kwargs))


def _reducing(function: str) -> Callable[..., PlannedArray]:
    def reduce(
        x: PlannedArray,
        axis: Axes | int | None = None,
        dtype: np.dtype | None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> PlannedArray:
        if not x.size or out or (dtype is not None and dtype != x.dtype):
            raise NotNative("This reduction has no kernel.")
        if x.dtype not in FLOATS:
            is_exact = x.dtype.kind in "iu" and x.size << 8 * x.itemsize <= 1 << 53
            if not is_exact or function == "multiply" or (function == "add" and dtype is None):
                raise NotNative("This reduction has no kernel.")
            return reduce(x.astype(FLOAT64), axis, keepdims=keepdims).astype(INT64).astype(x.dtype)
        axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        array: Array = x
        result: Array = reductions.reduced(function, array, axes, keepdims)
        return result

    return reduce


class PlannedArray(NDArrayOperatorsMixin):
    """An array without values. `layout` is a real one, never read, for NumPy to make views of."""

    def __init__(self, plan: Plan, block: Block, layout: np.ndarray, offset: int = 0) -> None:
        self.plan, self.layout = plan, layout
        self.place = Place(block, offset, layout.dtype, layout.shape, layout.strides)

    @classmethod
    def empty(cls, plan: Plan, shape: Shape, dtype: DTypeLike = float) -> Self:
        layout = np.empty(shape, dtype)
        return cls(plan, plan.block(layout.nbytes), layout)

    @classmethod
    def given(cls, plan: Plan, shape: Shape, dtype: np.dtype) -> Self:
        """The next array that each run is given."""
        return cls(plan, plan.given_block(), np.empty(shape, dtype))

    @classmethod
    def constant(cls, plan: Plan, array: np.ndarray) -> Self:
        """An array that nobody will change."""
        array = np.asarray(array, order="C")
        return cls(plan, plan.constant_block(array), array)

    shape, strides, dtype = map(_of_layout, ("shape", "strides", "dtype"))
    ndim, size, itemsize, flags = map(_of_layout, ("ndim", "size", "itemsize", "flags"))
    T, mT = property(_viewing(np.transpose)), property(_viewing(np.matrix_transpose))
    transpose, swapaxes = _viewing(np.ndarray.transpose), _viewing(np.ndarray.swapaxes)
    squeeze, view = _viewing(np.ndarray.squeeze), _viewing(np.ndarray.view)
    sum, prod, max, min = map(_reducing, ("add", "multiply", "maximum", "minimum"))

    def seen_as(self, view: np.ndarray) -> PlannedArray:
        """The planned array that matches `view`, which is a view of this one's `layout`."""
        offset = self.place.offset + view.ctypes.data - self.layout.ctypes.data
        return PlannedArray(self.plan, self.place.block, view, offset)

    def overlaps(self, other: PlannedArray) -> bool:
        """Whether they may share memory."""
        return self.place.block.root is other.place.block.root

    def reshape(self, *shape: Array, copy: bool | None = None) -> PlannedArray:
        try:
            return self.seen_as(self.layout.reshape(*shape, copy=False))
        except ValueError:
            if copy is False or self.flags.c_contiguous:
                raise
        return self.copy().reshape(*shape)

    def ravel(self) -> PlannedArray:
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> PlannedArray:
        if not copy and dtype == self.dtype:
            return self
        result = PlannedArray.empty(self.plan, self.shape, dtype)
        operations.assign(result, self)
        return result

    def copy(self, order: Literal["C"] = "C") -> PlannedArray:
        return self.astype(self.dtype)

    def all(self, axis: Axes | None = None, keepdims: bool = False) -> PlannedArray:
        return self.astype(bool, False).astype(FLOAT32).min(axis, keepdims=keepdims).astype(bool)

    def any(self, axis: Axes | None = None, keepdims: bool = False) -> PlannedArray:
        return self.astype(bool, False).astype(FLOAT32).max(axis, keepdims=keepdims).astype(bool)

    def dot(self, other: Array) -> Array:
        if self.ndim != 2 or other.ndim != 2:
            raise NotNative("Only matrices are multiplied.")
        return self @ other

    def take(self, indices: Array, axis: int) -> Array:
        return operations.take(self, self._operand(indices), axis)

    def __len__(self) -> int:
        return len(self.layout)

    def __iter__(self) -> Iterator[PlannedArray]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Array) -> PlannedArray:
        parts: list[Array] = list(key) if isinstance(key, tuple) else [key]
        if not any(part is ... for part in parts):
            parts.append(...)  # a view, also where NumPy would give a scalar
        for position, part in enumerate(parts):
            if isinstance(part, PlannedArray):
                before, after = parts[:position], parts[position + 1 :]
                if any(each is ... for each in before):
                    axis = self.ndim - 1 - len([each for each in after if each is not None])
                else:
                    axis = len([each for each in before if each is not None])
                return self._at(axis, part)[*before, *after]
            if not (part is None or part is ... or type(part) in (int, slice)):
                raise NotNative("Only slices and scalars are indices.")
        return self.seen_as(self.layout[tuple(parts)])

    def _at(self, axis: int, index: PlannedArray) -> PlannedArray:
        """The view at an index that is known only when the plan runs."""
        if index.ndim or index.dtype.kind not in "iu":
            raise NotNative("Only slices and scalars are indices.")
        first = self[*[slice(None)] * axis, 0]
        block, slot = self.plan.moving_block(self.place.block)
        address = PlannedArray(self.plan, slot, np.empty((), np.int64))
        operations.locate(first, index, self.shape[axis], self.strides[axis], address)
        return PlannedArray(self.plan, block, first.layout)

    def __setitem__(self, key: object, value: Array) -> None:
        target = self[key]
        operations.assign(target, target._source(self._operand(value, self.dtype)))

    def _source(self, x: PlannedArray) -> PlannedArray:
        """`x`, or a copy if a kernel that writes this array could overwrite `x` before reading."""
        return x.copy() if self.overlaps(x) and self.place != x.place else x

    def _operand(self, value: Array, dtype: np.dtype | None = None) -> PlannedArray:
        if isinstance(value, PlannedArray):
            return value
        return PlannedArray.constant(self.plan, np.array(value, dtype))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: Array, out: tuple[Array] | None = None
    ) -> Array:
        if method != "__call__" or (out and not isinstance(out[0], PlannedArray)):
            raise NotNative("A ufunc can only be called plainly.")
        if ufunc is np.matmul and not out:
            return operations.product(*map(self._operand, args))
        given = [getattr(x, "dtype", type(x)) for x in args]
        *types, result_type = ufunc.resolve_dtypes((*given, None))
        operands = [self._operand(x, t).astype(t, False) for x, t in zip(args, types, strict=True)]
        shape = np.broadcast_shapes(*[x.shape for x in operands])
        result = out[0] if out else PlannedArray.empty(self.plan, shape, result_type)
        operations.apply(ufunc.__name__, [result._source(x) for x in operands], result)
        return result

    def __array_function__(
        self, function: Callable[..., Array], types: object, args: Sequence[Array], kwargs: dict
    ) -> Array:
        if function in _VIEWS:
            views = function(args[0].layout, *args[1:], **kwargs)
            return list(map(self.seen_as, views)) if type(views) is list else self.seen_as(views)
        if function in _FROM_NUMBERS:  # it was called with `like`
            return self._operand(function(*args, **kwargs)).copy()
        if function not in _FUNCTIONS:
            raise NotNative(f"A plan has no {function.__name__}.")
        return _FUNCTIONS[function](self, *args, **kwargs)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotNative("A planned array has no values yet.")

    __array__ = __bool__ = __index__ = __float__ = _refuse

    def assume_true(self) -> bool:
        """See `kernels.usually`."""
        operations.count_zeros(self.ravel())
        return True

    def plan_launch(self, kernel: Machinery, args: Sequence[Array]) -> int:
        """Adds to the plan a kernel that was called with this array. Returns 0, for no faults."""

        def as_argument(x: Array) -> Array:
            if isinstance(x, np.ndarray):
                if x.size and (x.flags.writeable or not x.flags.c_contiguous):
                    raise NotNative("A kernel might write to this array, which is not the plan's.")
                x = PlannedArray.constant(self.plan, x)
            return x.place if isinstance(x, PlannedArray) else x

        self.plan.launch(kernel, list(map(as_argument, args)))
        return 0


def _empty(like: PlannedArray, shape: Shape, dtype: DTypeLike = float) -> PlannedArray:
    return PlannedArray.empty(like.plan, shape, dtype)


def _zeros(like: PlannedArray, shape: Shape, dtype: DTypeLike = float) -> PlannedArray:
    result = _empty(like, shape, dtype)
    result[...] = 0
    return result


def _where(like: PlannedArray, condition: Array, x: Array, y: Array) -> PlannedArray:
    dtype = np.result_type(*[getattr(each, "dtype", each) for each in (x, y)])
    operands = [like._operand(each, dtype).astype(dtype, False) for each in (x, y)]
    operands.insert(0, like._operand(condition).astype(bool, False))
    result = _empty(like, np.broadcast_shapes(*[each.shape for each in operands]), dtype)
    operations.apply("where", operands, result)
    return result


def _concatenate(like: PlannedArray, parts: Sequence[Array], axis: int = 0) -> PlannedArray:
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum([part.shape[axis] for part in parts])
    result = _empty(like, tuple(shape), np.result_type(*[part.dtype for part in parts]))
    for part in parts:
        result[*[slice(None)] * (axis % len(shape)), start : start + part.shape[axis]] = part
        start += part.shape[axis]
    return result


def _stack(like: PlannedArray, parts: Sequence[Array], axis: int = 0) -> PlannedArray:
    return _concatenate(like, [np.expand_dims(part, axis) for part in parts], axis)


_VIEWS = {np.broadcast_to, np.expand_dims, np.flip, np.moveaxis}
_FROM_NUMBERS = {np.arange, np.array}
_FUNCTIONS: dict[object, Callable[..., PlannedArray]] = {
    np.empty: _empty,
    np.zeros: _zeros,
    np.empty_like: lambda like, x: _empty(like, x.shape, x.dtype),
    np.zeros_like: lambda like, x: _zeros(like, x.shape, x.dtype),
    np.where: _where,
    np.concatenate: _concatenate,
    np.stack: _stack,
}
ROW_WRITERS[PlannedArray] = operations.write_rows
