"""`Tensor`: an immutable array on a device, and the ways its value reaches Python."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.devices import CPU, Kind, current_device, stays_on_host
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import active
from eagerflow.core.shapes import TensorShape, known_shape

# Whatever converts to a tensor: a tensor, a variable, an array, a number or a nested list.
TensorLike: TypeAlias = (
    "Convertible | TensorShape | np.ndarray | np.generic | complex | Sequence[TensorLike]"
)
_Binary: TypeAlias = Callable[[Any, TensorLike], "Tensor"]
_Unary: TypeAlias = Callable[[Any], "Tensor"]

ids = itertools.count()


class Convertible:
    """Something with a dtype of its own that turns into a tensor by running ops."""

    __slots__ = ()

    def _as_tensor(self) -> Tensor:
        raise NotImplementedError


class Stateful(Protocol):
    """All that `core` knows of a variable."""

    @property
    def _handle(self) -> Tensor: ...


class Operand(Convertible):
    """What tensors and variables share. `eagerflow.operators` binds their operators."""

    __slots__ = ()
    __array_priority__ = 100  # so that `array + tensor` is our op, not NumPy's

    __add__: _Binary
    __radd__: _Binary
    __sub__: _Binary
    __rsub__: _Binary
    __mul__: _Binary
    __rmul__: _Binary
    __truediv__: _Binary
    __rtruediv__: _Binary
    __floordiv__: _Binary
    __mod__: _Binary
    __pow__: _Binary
    __rpow__: _Binary
    __matmul__: _Binary
    __and__: _Binary
    __or__: _Binary
    __xor__: _Binary
    __eq__: _Binary  # type: ignore[assignment]
    __ne__: _Binary  # type: ignore[assignment]
    __lt__: _Binary
    __le__: _Binary
    __gt__: _Binary
    __ge__: _Binary
    __getitem__: _Binary
    __neg__: _Unary
    __abs__: _Unary
    __invert__: _Unary
    __iter__: Callable[[Any], Iterator[Tensor]]

    @property
    def shape(self) -> TensorShape:
        """The size of each dimension."""
        raise NotImplementedError

    @property
    def device(self) -> str:
        """The name of the device that holds the value."""
        raise NotImplementedError

    @property
    def ndim(self) -> Any:
        """The number of dimensions."""
        return self.shape.rank

    def get_shape(self) -> TensorShape:
        """The same as `shape`."""
        return self.shape

    def set_shape(self, shape: Any) -> None:
        """Raises `ValueError` unless `shape` fits."""
        self.shape.assert_is_compatible_with(shape)

    def ref(self) -> Reference:
        """A hashable stand-in, for sets and dictionary keys."""
        return Reference(self)

    def numpy(self) -> Any:
        """A copy of the value: a NumPy array, or a NumPy scalar for rank 0."""
        array = self.__array__(copy=True)
        return array if array.ndim else array[()]

    def _escape(self) -> np.ndarray:
        """The host array itself. Callers must not hand it out."""
        return self._exported()._peek()

    def _exported(self) -> Tensor:
        tensor = self._as_tensor()
        if tensor._kind.dtype is dtypes.resource:
            raise TypeError("A resource handle has no value. Read it with raw_ops.ReadVariableOp.")
        for interpreter in active():
            interpreter.escaped(tensor)
        return tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self._escape()
        if copy or (dtype is not None and dtype != array.dtype):
            try:
                return quietly(np.array, array, dtype, copy=copy, order="C")
            except MemoryError as error:
                raise errors.from_kernel_error(error, "Copy to NumPy") from None
        # Unlike a plain view, this one cannot be made writeable again.
        return np.lib.stride_tricks.as_strided(array, writeable=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        # Consumers such as PyTorch write through an export that is marked read-only.
        if copy is False:
            raise BufferError("A tensor is immutable, so DLPack can only export a copy of it.")
        tensor = self._exported()
        if tensor.dtype is dtypes.bfloat16:
            raise BufferError("DLPack export does not support bfloat16: cast to float32 first.")
        return tensor._array.copy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        backend = self._as_tensor()._kind.device.backend
        return backend.dlpack_type, backend.ordinal

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Shares GPU memory, unprotected: a consumer must not write, nor outlive the value."""
        if self.device == CPU.name:
            raise AttributeError("Only a tensor on the GPU has __cuda_array_interface__.")
        return self._exported()._array.__cuda_array_interface__

    def __bool__(self) -> bool:
        return bool(self._escape())

    def __int__(self) -> int:
        return int(self._escape())

    def __float__(self) -> float:
        return float(self._escape())

    def __complex__(self) -> complex:
        return complex(self._escape())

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

    _array: Any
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
        """The array on the host, for diagnostics: unlike `_escape`, it tells no recorder."""
        return self._kind.device.backend.to_host(self._array)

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

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return from_host, (self.__array__(copy=True),)

    def __repr__(self) -> str:
        value = self._describe() if self.dtype is dtypes.resource else f"numpy={shown(self)}"
        return f"<tf.Tensor: shape={self.shape}, dtype={self.dtype.name}, {value}>"

    def __str__(self) -> str:
        value = self._describe() if self.dtype is dtypes.resource else self._escape()
        return f"tf.Tensor({value!s}, shape={self.shape}, dtype={self.dtype.name})"


class Reference:
    """A hashable stand-in for a tensor or variable, equal only to another for the same one."""

    __slots__ = ("_target",)

    def __init__(self, target: Any) -> None:
        self._target = target

    def deref(self) -> Any:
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


def wrap(array: Any, kind: Kind) -> Tensor:
    """A tensor for an array that nobody will change. `__init__` would be slower by half."""
    tensor = Tensor()
    tensor._array, tensor._kind, tensor._id = array, kind, next(ids)
    return tensor


def from_host(array: np.ndarray) -> Tensor:
    """A tensor on the current device. Nobody else may hold `array`."""
    device = current_device()
    if device is not CPU and stays_on_host(array):
        device = CPU
    try:
        return wrap(device.backend.from_host(array), device.kinds[array.dtype])
    except MemoryError as error:
        raise errors.from_kernel_error(error, f"Copy to {device.short_name}") from None


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor, a variable or an `IndexedSlices`."""
    return isinstance(x, Convertible)
