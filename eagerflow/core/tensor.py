"""`Tensor`: an immutable array on a device, and the ways its value reaches Python."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import ClassVar, Generic, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.aliases import Usually
from eagerflow.core.devices import CPU, Kind, current_device, stays_on_host
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import active
from eagerflow.core.shapes import ShapeLike, TensorShape, known_shape
from eagerflow.kernels import Array

_Target = TypeVar("_Target")

ids = itertools.count()


class Convertible:
    """Something with a dtype of its own that turns into a tensor by running ops."""

    __slots__ = ()

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        raise NotImplementedError

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError


class SupportsArray(Protocol):
    """An array or scalar of NumPy, or of a library that converts to it, such as pandas."""

    def __array__(self) -> np.ndarray: ...


# Whatever converts to a tensor: a tensor, a variable, an array, a number or a nested list.
TensorLike: TypeAlias = Convertible | TensorShape | SupportsArray | complex | Sequence["TensorLike"]
# One axis or several. What None means depends on the op.
AxesLike: TypeAlias = TensorLike | None
# What may stand in the brackets of `tensor[...]`.
Subscript: TypeAlias = TensorLike | slice | EllipsisType | Sequence["Subscript"] | None
_Binary: TypeAlias = Callable[["Operand", TensorLike], "Tensor"]
_Unary: TypeAlias = Callable[["Operand"], "Tensor"]


class Stateful(Protocol):
    """All that `core` knows of a variable."""

    @property
    def _handle(self) -> Tensor: ...


class Operand(Convertible):
    """What tensors and variables share. `eagerflow.operators` binds their operators."""

    __slots__ = ()
    __array_priority__ = 100  # so that `array + tensor` is our op, not NumPy's

    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __rfloordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __rmod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __rpow__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __rmatmul__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __rand__: ClassVar[_Binary]
    __ror__: ClassVar[_Binary]
    __rxor__: ClassVar[_Binary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __getitem__: ClassVar[Callable[[Operand, Subscript], Tensor]]
    __neg__: ClassVar[_Unary]
    __abs__: ClassVar[_Unary]
    __invert__: ClassVar[_Unary]
    __round__: ClassVar[Callable[..., Tensor]]
    __iter__: ClassVar[Callable[[Operand], Iterator[Tensor]]]

    @property
    def shape(self) -> TensorShape:
        """The size of each dimension."""
        raise NotImplementedError

    @property
    def device(self) -> str:
        """The name of the device that holds the value."""
        raise NotImplementedError

    @property
    def ndim(self) -> Usually[int]:
        """The number of dimensions."""
        return self.shape.rank

    def get_shape(self) -> TensorShape:
        """The same as `shape`."""
        return self.shape

    def set_shape(self, shape: ShapeLike) -> None:
        """Raises `ValueError` unless `shape` fits."""
        self.shape.assert_is_compatible_with(shape)

    def ref(self) -> Reference[Self]:
        """A hashable stand-in, for sets and dictionary keys."""
        return Reference(self)

    def numpy(self) -> Array:
        """A copy of the value: a NumPy array, or a NumPy scalar for rank 0."""
        array = self.__array__(copy=True)
        return array if array.ndim else array[()]

    def _escape(self) -> np.ndarray:
        """The value on the host, without a copy, so callers must not hand it out.

        The interpreters are told that the value escapes to Python.
        """
        return self._exported()._peek()

    def _exported(self) -> Tensor:
        tensor = self._as_tensor()
        if tensor._kind.dtype is dtypes.resource:
            raise TypeError("A resource handle has no value. Read it with raw_ops.ReadVariableOp.")
        for interpreter in active():
            interpreter.escaped(tensor)
        return tensor

    def __array__(
        self, dtype: np.dtype | type | str | None = None, copy: bool | None = None
    ) -> np.ndarray:
        array = self._escape()
        if copy or (dtype is not None and dtype != array.dtype):
            try:
                return quietly(np.array, array, dtype, copy=copy, order="C")
            except MemoryError as error:
                raise errors.from_kernel_error(error, "Copy to NumPy") from None
        # Unlike a plain view, this one cannot be made writeable again.
        return np.lib.stride_tricks.as_strided(array, writeable=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: object) -> object:
        # Consumers such as PyTorch write through an export that is marked read-only.
        if copy is False:
            raise BufferError("A tensor is immutable, so DLPack can only export a copy of it.")
        tensor = self._exported()
        if tensor.dtype is dtypes.bfloat16 and tensor._kind.device is CPU:
            raise BufferError("DLPack export does not support bfloat16: cast to float32 first.")
        on_device = tensor._kind.device.backend.on_device
        return on_device(lambda: tensor._array.copy().__dlpack__(**options))()

    def __dlpack_device__(self) -> tuple[int, int]:
        backend = self._as_tensor()._kind.device.backend
        return backend.dlpack_type, backend.ordinal

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        """Shares GPU memory, unprotected: a consumer must not write, nor outlive the value."""
        if self.device == CPU.name:
            raise AttributeError("Only a tensor on the GPU has __cuda_array_interface__.")
        return self._exported()._array.__cuda_array_interface__

    def __bool__(self) -> bool:
        return bool(self._escape())

    def _escape_as_scalar(self) -> np.ndarray:
        """`_escape`, for rank 0 only. Before 2.4, NumPy converts any array of one element."""
        array = self._escape()
        if type(array) is np.ndarray and array.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return array

    def __int__(self) -> int:
        return int(self._escape_as_scalar())

    def __float__(self) -> float:
        return float(self._escape_as_scalar())

    def __complex__(self) -> complex:
        return complex(self._escape_as_scalar())

    def __index__(self) -> int:
        return operator.index(self._escape())

    def __format__(self, spec: str) -> str:
        array = self._escape()
        return format(array if array.ndim else array.item(), spec)

    def __hash__(self) -> int:
        raise TypeError(f"{type(self).__name__} is unhashable. Use its ref() as the key.")


class Tensor(Operand):
    """An immutable array. Make one with `constant` or `convert_to_tensor`."""

    __slots__ = ("__weakref__", "_array", "_id", "_kind", "_origin")

    _array: Array
    _kind: Kind
    _id: int  # lets a tape name the tensor without keeping it alive
    _origin: object  # unset, unless a variable's operator made it: see `variables.variable.Origin`

    @property
    def dtype(self) -> dtypes.DType:
        """The type of the elements."""
        return self._kind.dtype

    @property
    def shape(self) -> TensorShape:
        """The size of each dimension."""
        return known_shape(self._array.shape)

    @property
    def device(self) -> str:
        """The name of the device that holds the value."""
        return self._kind.device.name

    def _as_tensor(self) -> Tensor:
        return self

    def _peek(self) -> np.ndarray:
        """The array on the host, for diagnostics: unlike `_escape`, it tells no interpreter."""
        try:
            return self._kind.device.backend.to_host(self._array)
        except MemoryError as error:
            raise errors.from_kernel_error(error, "Copy to the host") from None

    def _describe(self) -> str:
        if self.dtype is dtypes.resource:
            return self._array.describe()
        return f"{self.dtype.name}{list(self._array.shape)}"

    def __len__(self) -> int:
        if not self._array.shape:
            raise TypeError("A scalar tensor has no len().")
        return self._array.shape[0]

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: object) -> Tensor:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return from_host, (self.__array__(copy=True),)

    def __repr__(self) -> str:
        value = self._describe() if self.dtype is dtypes.resource else f"numpy={shown(self)}"
        return f"<tf.Tensor: shape={self.shape}, dtype={self.dtype.name}, {value}>"

    def __str__(self) -> str:
        value = self._describe() if self.dtype is dtypes.resource else self._escape()
        return f"tf.Tensor({value!s}, shape={self.shape}, dtype={self.dtype.name})"


class Reference(Generic[_Target]):
    """A hashable stand-in for a tensor or variable, equal only to another for the same one."""

    __slots__ = ("_target",)

    def __init__(self, target: _Target) -> None:
        self._target = target

    def deref(self) -> _Target:
        """The tensor or variable."""
        return self._target

    def __hash__(self) -> int:
        return id(self._target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and other._target is self._target

    def __repr__(self) -> str:
        return f"<Reference wrapping {self._target!r}>"


def shown(value: Operand) -> str:
    """The value as a `repr` shows it."""
    array = value._escape()
    return repr(array if array.ndim else array.item())


def wrap(array: Array, kind: Kind) -> Tensor:
    """Makes a tensor of an array that nobody will change.

    `Tensor` has no `__init__` for this, because that would take 50% longer.
    """
    tensor = Tensor()
    tensor._array, tensor._kind, tensor._id = array, kind, next(ids)
    return tensor


def from_host(array: np.ndarray) -> Tensor:
    """Makes a tensor on the current device. The caller must not keep or share `array`."""
    device = current_device()
    if device is not CPU and stays_on_host(array):
        device = CPU
    try:
        return wrap(device.backend.constant(array), device.kinds[array.dtype])
    except MemoryError as error:
        raise errors.from_kernel_error(error, f"Copy to {device.short_name}") from None


def is_tensor(x: object) -> bool:
    """Whether `x` is a tensor, a variable or an `IndexedSlices`."""
    return isinstance(x, Convertible)
