"""The ops that read and write a resource through its handle."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVarTuple

import numpy as np

from eagerflow import errors
from eagerflow.array import gathering
from eagerflow.array.dynamic_slicing import set_in_place
from eagerflow.array.slicing import STRIDED_SLICE, Key
from eagerflow.core.derivatives import passthrough
from eagerflow.core.interpreters import find
from eagerflow.core.op import AnyOp, Effect, Op
from eagerflow.core.program import ProgramRecorder
from eagerflow.core.resource import Resource, is_handle, resource_of, write
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import ANY, INTEGER, NUMERIC, REAL, RESOURCE, Family, numpy_dtype
from eagerflow.interrupts import uninterrupted
from eagerflow.kernels import Array, Kernel, Shape, indexing
from eagerflow.kernels.scalar import holds_integers

_Arguments = TypeVarTuple("_Arguments")


def _keep_dims(inputs: tuple[Tensor, ...], output: Tensor) -> tuple[object, ...]:
    source = inputs[0]  # a value, where a `Substitution` has put one in the handle's place
    return resource_of(source).dims if is_handle(source) else source._array.shape, *inputs[1:]


READ: Op[Tensor] = Op(
    "ReadVariableOp",
    Resource.read,
    [RESOURCE],
    [passthrough],
    effect=Effect.READ,
    tangent=lambda tangents, handle: tangents[0],
)
GATHER: Op[Tensor, int, int] = Op(
    "ResourceGather",
    lambda resource, *args: resource.gather(indexing.gather, *args),
    [RESOURCE, INTEGER],
    [gathering.gather_gradient, None],
    _keep_dims,
    attrs=("axis", "batch_dims"),
    effect=Effect.READ,
    tangent=lambda tangents, handle, indices, *attrs: gathering.GATHER.run(
        (tangents[0], indices), attrs
    ),
)
# A copy, not a view: a slice that is kept must not make the next write copy the whole variable.
SLICE: Op[Tensor, Key] = Op(
    "ResourceStridedSlice",
    lambda resource, key: resource.gather(lambda buffer: buffer[key].copy()),
    [RESOURCE],
    STRIDED_SLICE.derivatives,
    _keep_dims,
    attrs=("key",),
    effect=Effect.READ,
    tangent=lambda tangents, handle, key: STRIDED_SLICE.run((tangents[0],), (key,)),
)
IS_INITIALIZED: Op[Tensor] = Op(
    "VarIsInitializedOp",
    lambda resource: resource.device.backend.from_host(np.array(resource.buffer is not None)),
    [RESOURCE],
    effect=Effect.PROBE,
)


def _check_dtype(resource: Resource, value: Array) -> None:
    if value.dtype != numpy_dtype(resource.dtype):
        raise ValueError("the value must have the variable's dtype")


def _assign(resource: Resource, value: Array, validate_shape: bool) -> None:
    _check_dtype(resource, value)
    if validate_shape and resource.dims not in (None, value.shape):
        raise ValueError("the value must have the variable's shape")
    resource.assign(value)


def _assigned(old: Tensor, new: Tensor, validate_shape: bool = True) -> list[Tensor]:
    if new.dtype is not old.dtype or (validate_shape and new.shape != old.shape):
        raise ValueError(f"{new._describe()} does not fit a variable of {old._describe()}.")
    return [new]


def _allocating(name: str, kernel: Kernel, attr: str) -> AnyOp:
    return Op(name, kernel, [RESOURCE], attrs=(attr,), effect=Effect.ALLOCATE)


def _destroy(resource: Resource, ignore_lookup_error: bool) -> None:
    if not resource.destroy() and not ignore_lookup_error:
        raise errors.NotFoundError(f"DestroyResourceOp: variable {resource.name!r} has no value.")


ASSIGN: Op[None, bool] = Op(
    "AssignVariableOp",
    _assign,
    [RESOURCE, ANY],
    attrs=("validate_shape",),
    effect=Effect.ASSIGN,
    combines="replace",
    on_values=_assigned,
)
ZERO_INITIALIZE: Op[None, Shape] = _allocating(
    "ZeroVarInitializer", Resource.zero_initialize, "shape"
)
DESTROY: Op[None, bool] = _allocating("DestroyResourceOp", _destroy, "ignore_lookup_error")


def _in_place(change: Callable[..., object], *first: object) -> Kernel:
    """A kernel that calls `change(*first, buffer, value, ...)` under the variable's lock."""

    def kernel(resource: Resource, value: Array, *args: object) -> None:
        _check_dtype(resource, value)
        write((resource,), True, lambda buffers: change(*first, buffers[0], value, *args))

    return kernel


def _writing(
    op_name: str, accepts: list[Family], change: Callable[..., None], ufunc: np.ufunc | None
) -> Op[None]:
    return Op(op_name, _in_place(change, ufunc), [RESOURCE, *accepts], effect=Effect.WRITE)


def _combine(ufunc: np.ufunc, buffer: Array, value: Array) -> None:
    if value.shape != buffer.shape:
        raise ValueError("the value must have the variable's shape")
    ufunc(buffer, value, buffer)


def _scatter(ufunc: np.ufunc | None, buffer: Array, updates: Array, indices: Array) -> None:
    if buffer.ndim == 0:
        raise ValueError("a scalar variable has no rows")
    expected = indices.shape + buffer.shape[1:]
    if updates.ndim and updates.shape != expected:
        raise ValueError(f"the updates must be a scalar or have shape {list(expected)}")
    indexing.check_indices(indices, len(buffer))
    rows = indices.ravel()
    updates = updates.reshape(len(rows), *buffer.shape[1:]) if updates.ndim else updates
    if ufunc is np.divide and holds_integers(buffer):
        _divide_integer_rows(buffer, rows, np.broadcast_to(updates, (len(rows), *buffer.shape[1:])))
    else:
        indexing.combine_rows(ufunc, buffer, rows, updates)


def _divide_integer_rows(buffer: Array, rows: Array, divisors: Array) -> None:
    if not divisors.all():
        raise ValueError("integer division by zero")
    for row, divisor in zip(rows, divisors, strict=True):  # towards zero, for which no ufunc exists
        buffer[row] = (buffer[row] - np.fmod(buffer[row], divisor)) // divisor


def _scatter_nd(ufunc: np.ufunc | None, buffer: Array, updates: Array, indices: Array) -> None:
    indexing.combine_nd(ufunc, buffer, indices, updates)


ASSIGN_ADD = _writing("AssignAddVariableOp", [NUMERIC], _combine, np.add)
ASSIGN_SUB = _writing("AssignSubVariableOp", [NUMERIC], _combine, np.subtract)
ASSIGN_ADD.combines, ASSIGN_SUB.combines = "add", "subtract"
ASSIGN_ADD.on_values = lambda old, x: [old + _assigned(old, x)[0]]
ASSIGN_SUB.on_values = lambda old, x: [old - _assigned(old, x)[0]]
ASSIGN_SLICE: Op[None, Key] = Op(
    "ResourceStridedSliceAssign",
    _in_place(set_in_place),
    [RESOURCE, ANY, INTEGER],  # the value may be followed by indices: see `dynamic_slicing`
    attrs=("key",),
    effect=Effect.WRITE,
)

_COMBINERS = {
    "Update": (None, ANY),
    "Add": (np.add, NUMERIC),
    "Sub": (np.subtract, NUMERIC),
    "Min": (np.minimum, REAL),
    "Max": (np.maximum, REAL),
    "Mul": (np.multiply, NUMERIC),
    "Div": (np.divide, NUMERIC),
}
SCATTER = {
    how: _writing(f"ResourceScatter{how}", [family, INTEGER], _scatter, ufunc)
    for how, (ufunc, family) in _COMBINERS.items()
}
SCATTER_ND = {
    how: _writing(f"ResourceScatterNd{how}", [family, INTEGER], _scatter_nd, ufunc)
    for how, (ufunc, family) in _COMBINERS.items()
    if how not in ("Mul", "Div")
}


UNINTERRUPTED: Op[None] = Op("Uninterrupted", lambda: None, (), effect=Effect.UNINTERRUPTED)


def all_or_none(write: Callable[[*_Arguments], object], *args: *_Arguments) -> None:
    """Calls a function whose writes belong together. Ctrl-C waits for it, in a replay too."""
    if find(ProgramRecorder) is not None:
        UNINTERRUPTED.run(())
    uninterrupted(write, *args)
