"""The ops on variable handles, with TensorFlow's keywords: reads, assigns, and every apply op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from eagerflow import dtypes, errors
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_ints, as_tensor
from eagerflow.core.devices import current_device
from eagerflow.core.op import AnyOp, Attrs
from eagerflow.core.resource import new_handle, resource_of
from eagerflow.core.shapes import ShapeLike, TensorShape
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.variables import resource_ops
from eagerflow.variables.apply_ops import Handle, all_apply_ops, as_handle
from eagerflow.variables.variable import Variable

_APPLY_OPS = {op.__name__: op for op in all_apply_ops()}
globals().update(_APPLY_OPS)
if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Usually[Variable]]: ...


__all__ = [
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "AssignVariableOp",
    "DestroyResourceOp",
    "ReadVariableOp",
    "VarHandleOp",
    "VarIsInitializedOp",
    "ZeroVarInitializer",
]
__all__ += sorted(_APPLY_OPS)

_SHARED: dict[tuple[str, str], Tensor] = {}


def VarHandleOp(
    *,
    dtype: DTypeLike,
    shape: ShapeLike,
    container: str = "",
    shared_name: str = "",
    debug_name: str = "",
    allowed_devices: Sequence[str] = (),
    name: str | None = None,
) -> Tensor:
    """A handle to a resource without a value. Equal shared names mean the same resource.

    As in TensorFlow, `shape` only describes: the first assign sets the shape.
    """
    if allowed_devices:
        raise errors.UnimplementedError("VarHandleOp: allowed_devices is not supported.")
    TensorShape(shape)  # raises for an invalid one
    label = debug_name or shared_name or name or "unnamed"
    handle = new_handle(dtypes.as_dtype(dtype), current_device(), label)
    if shared_name:
        handle = _SHARED.setdefault((container, shared_name), handle)
    return _of_dtype("VarHandleOp", handle, dtype)


def _of_dtype(op_name: str, resource: Handle, dtype: DTypeLike) -> Tensor:
    handle, dtype = as_handle(resource, f"{op_name}: the resource"), dtypes.as_dtype(dtype)
    if resource_of(handle).dtype is not dtype:
        raise errors.InvalidArgumentError(
            f"{op_name}({handle._describe()}): it is not {dtype.name}."
        )
    return handle


def _run(
    op: AnyOp, resource: Handle, values: Sequence[TensorLike] = (), attrs: Attrs = ()
) -> Usually[Tensor]:
    handle = as_handle(resource, f"{op.name}: the resource")
    tensors = [as_tensor(value, resource_of(handle).dtype) for value in values]
    return op.run((handle, *tensors), attrs)


def ReadVariableOp(*, resource: Handle, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """A snapshot of the value. Its gradient passes straight through to the handle."""
    return _run(resource_ops.READ, _of_dtype("ReadVariableOp", resource, dtype))


def AssignVariableOp(
    *, resource: Handle, value: TensorLike, validate_shape: bool = False, name: str | None = None
) -> None:
    """Replaces the value, or gives the first one."""
    _run(resource_ops.ASSIGN, resource, [value], (validate_shape,))


def AssignAddVariableOp(*, resource: Handle, value: TensorLike, name: str | None = None) -> None:
    """Adds a value of the same shape."""
    _run(resource_ops.ASSIGN_ADD, resource, [value])


def AssignSubVariableOp(*, resource: Handle, value: TensorLike, name: str | None = None) -> None:
    """Subtracts a value of the same shape."""
    _run(resource_ops.ASSIGN_SUB, resource, [value])


def VarIsInitializedOp(*, resource: Handle, name: str | None = None) -> Tensor:
    """Whether the resource has a value."""
    return _run(resource_ops.IS_INITIALIZED, resource)


def DestroyResourceOp(
    *, resource: Handle, ignore_lookup_error: bool = True, name: str | None = None
) -> None:
    """Drops the value. Earlier reads keep theirs."""
    _run(resource_ops.DESTROY, resource, (), (ignore_lookup_error,))


def ZeroVarInitializer(
    var: Handle, dtype: DTypeLike, shape: TensorLike, name: str | None = None
) -> Tensor:
    """Gives a resource without a value one of zeros, and returns its handle."""
    handle = _of_dtype("ZeroVarInitializer", var, dtype)
    _run(resource_ops.ZERO_INITIALIZE, handle, (), (as_ints(shape),))
    return handle
