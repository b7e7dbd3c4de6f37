"""TensorFlow's rules for turning Python and NumPy values into tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.core.devices import available
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import active
from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import Convertible, Tensor, TensorLike, from_host, wrap
from eagerflow.dtypes import DType, DTypeLike, numpy_dtype
from eagerflow.kernels.scalar import Scalar
from eagerflow.nest import Structure

# A list that holds tensors is stacked by an op, so that gradients flow through it.
# `eagerflow.operators` binds that op here.
stack: Callable[[Sequence[Tensor]], Tensor] = NotImplemented

_MAX_RANK = 64
_CUDA_MEMORIES = 2, 13  # DLPack's codes for a GPU's own memory, and for managed memory
# The categories of numbers. Each can represent the values of those before it.
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)
_INT32_RANGE = range(-(2**31), 2**31)
_PYTHON_CATEGORIES = {bool: _BOOL, int: _INTEGER, float: _FLOAT, complex: _COMPLEX}


@lru_cache(maxsize=256)
def _is_sequence(cls: type) -> bool:
    return issubclass(cls, Sequence | TensorShape) and not issubclass(cls, str | bytes)


def _leaves(value: Structure) -> tuple[Sequence[Structure], set[type]]:
    """The innermost items of nested sequences, and the set of their types."""
    level: Sequence[Structure] = [value]
    for _ in range(_MAX_RANK + 1):
        types = set(map(type, level))
        nested = set(filter(_is_sequence, types))
        if not nested:
            return level, types
        if nested != types:
            level = [item if type(item) in nested else (item,) for item in level]
        level = list(itertools.chain.from_iterable(level))
    raise ValueError(f"Cannot convert a sequence nested more than {_MAX_RANK} deep to a tensor.")


def _category_of(dtype: DType) -> int:
    if dtype.is_floating:
        return _FLOAT
    if dtype.is_complex:
        return _COMPLEX
    return _INTEGER if dtype.is_integer else _BOOL


def _widest_category(leaves: Sequence[Structure], types: set[type]) -> int:
    categories = [_BOOL]
    for cls in types:
        if issubclass(cls, str | bytes):
            raise TypeError("Cannot convert text: eagerflow has no string tensors.")
        if hasattr(cls, "__array__"):
            found = {np.asarray(leaf).dtype for leaf in leaves if type(leaf) is cls}
            categories += [_category_of(dtypes.as_dtype(each)) for each in found]
        elif issubclass(cls, int | float | complex):
            base = next(each for each in _PYTHON_CATEGORIES if issubclass(cls, each))
            categories.append(_PYTHON_CATEGORIES[base])
        else:
            raise ValueError(f"Cannot convert a value of type {cls.__name__} to a tensor.")
    return max(categories)


def _from_numbers(value: Structure, leaves: Sequence[Structure], category: int) -> np.ndarray:
    """Nested numbers and arrays, in the dtype that they get when none is asked for."""
    if leaves and category >= _FLOAT and hasattr(leaves[0], "__array__"):
        first = dtypes.as_dtype(np.asarray(leaves[0]).dtype)
        if _category_of(first) == category:
            return _host_array(value, first)
    defaults = dtypes.bool, dtypes.int64, dtypes.float32, dtypes.complex128
    array = _host_array(value, defaults[category if leaves else _FLOAT])
    if category == _INTEGER and np.array_equal(narrow := array.astype(np.int32), array):
        return narrow
    return array


def _host_array(value: object, dtype: DType) -> np.ndarray:
    try:
        return quietly(np.array, value, numpy_dtype(dtype), order="C")
    except MemoryError as error:
        raise errors.from_kernel_error(error, "Conversion to a tensor") from None
    except OverflowError as error:
        raise ValueError(f"Cannot convert {value!r:.100} to {dtype.name}: {error}.") from None
    except ValueError:
        raise ValueError(f"Cannot convert the non-rectangular {value!r:.100}.") from None


def _from_array(value: object, dtype: DType | None) -> Tensor:
    if type(value) is Scalar:
        raise ValueError("A formula cannot use ops. It must use NumPy's functions: np.sqrt.")
    array = np.asarray(value)
    if array.dtype == object and array.ndim:
        return _from_python(array.tolist(), dtype)
    own_dtype = dtypes.as_dtype(array.dtype)
    if own_dtype.is_complex and dtype is not None and not dtype.is_complex:
        raise TypeError(f"Cannot convert complex values to {dtype.name}.")
    tensor = from_host(_host_array(array, dtype or own_dtype))
    for interpreter in active():
        tensor = interpreter.imported(tensor, array, dtype)
    return tensor


def is_on_a_gpu(foreign: object) -> bool:
    """Whether another library's array is in a GPU's memory.

    DLPack is asked first, because `__cuda_array_interface__` may raise for bfloat16.
    """
    if hasattr(foreign, "__dlpack_device__"):
        try:
            return foreign.__dlpack_device__()[0] in _CUDA_MEMORIES
        except Exception:  # DLPack cannot describe it, as with a sharded array, but NumPy may
            return False
    return hasattr(foreign, "__cuda_array_interface__")


def from_gpu(foreign: object, dtype: DType | None = None) -> Tensor:
    """A tensor with a copy of another library's GPU array."""
    gpu = available().get("GPU:0")
    if gpu is None:
        raise errors.FailedPreconditionError("The array is on a GPU, and eagerflow is using none.")
    try:
        array = gpu.backend.copy_of(foreign)
        array = array if dtype is None else array.astype(numpy_dtype(dtype), copy=False)
    except MemoryError as error:
        raise errors.from_kernel_error(error, "Conversion to a tensor") from None
    return wrap(array, gpu.kinds[array.dtype])


def _from_python(value: Structure, dtype: DType | None) -> Tensor:
    if isinstance(value, range) or (isinstance(value, TensorShape) and value.is_fully_defined()):
        # Even an empty range or shape holds integers. The dummy leaf 0 tells `_from_numbers` so.
        integers = _host_array(value, dtype or dtypes.int64)
        return from_host(integers if dtype else _from_numbers(integers, [0], _INTEGER))
    leaves, types = _leaves(value)
    if any(issubclass(cls, Convertible) for cls in types):
        first = next(leaf for leaf in leaves if isinstance(leaf, Convertible))
        return _stack_nested(value, dtype_of(first))
    category = _widest_category(leaves, types)
    if dtype is None:
        return from_host(_from_numbers(value, leaves, category))
    if category > _category_of(dtype):
        raise TypeError(f"Cannot convert {value!r:.100} to a tensor of dtype {dtype.name}.")
    return from_host(_host_array(value, dtype))


def _stack_nested(value: Structure, dtype: DType) -> Tensor:
    if _is_sequence(value.__class__) and len(value):
        return stack([_stack_nested(item, dtype) for item in value])
    return as_tensor(value, dtype)


def dtype_of(value: Convertible) -> DType:
    """The dtype that a tensor, variable or `IndexedSlices` has as an operand."""
    return getattr(value, "read_dtype", None) or value.dtype


def as_tensor(value: TensorLike, dtype: DType | None = None) -> Tensor:
    """`value` as a tensor. `dtype` applies to values that are not tensors or variables yet."""
    if type(value) is Tensor:
        return value
    if isinstance(value, Convertible):
        return value._as_tensor()
    cls = type(value)
    # Python's numbers are common operands, and need no search through a nested value.
    if cls is float and (dtype is None or dtype.is_floating):
        return from_host(_host_array(value, dtype or dtypes.float32))
    if cls is int and (value in _INT32_RANGE if dtype is None else dtype.is_numeric):
        return from_host(_host_array(value, dtype or dtypes.int32))
    if cls is not np.ndarray and is_on_a_gpu(value):
        return from_gpu(value, dtype)
    if hasattr(value, "__array__"):
        return _from_array(value, dtype)
    return _from_python(value, dtype)


def as_tensors(values: Sequence[TensorLike]) -> tuple[Tensor, ...]:
    """Operands that must share a dtype: that of the first tensor, or else of the first value."""
    for value in values:
        if isinstance(value, Convertible):
            dtype = dtype_of(value)
            return tuple([as_tensor(each, dtype) for each in values])
    first = as_tensor(values[0])
    return first, *[as_tensor(each, first.dtype) for each in values[1:]]


def convert_to_tensor(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    dtype_hint: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """`value` as a tensor of `dtype`, or of `dtype_hint` if it fits. Arrays are copied."""
    if dtype is None:
        try:
            return as_tensor(value, None if dtype_hint is None else dtypes.as_dtype(dtype_hint))
        except TypeError:
            return as_tensor(value)
    dtype = dtypes.as_dtype(dtype)
    tensor = as_tensor(value, dtype)
    if tensor._kind.dtype is not dtype:
        raise ValueError(
            f"Conversion to {dtype.name} was requested for a tensor of {tensor._describe()}. "
            "Use cast() to change a dtype."
        )
    return tensor


def as_indices(value: TensorLike) -> Tensor:
    """`value` as a tensor of indices: an empty list is of integers."""
    if type(value) is Tensor:
        return value
    return as_tensor(value, dtypes.int32 if isinstance(value, list) and not value else None)


def as_ints(value: TensorLike) -> tuple[int, ...]:
    """A shape or a list of axes as Python integers. A scalar counts as a list of one."""
    if type(value) is int:
        return (value,)
    items: Structure = value
    if _is_sequence(items.__class__):
        return tuple([item if type(item) is int else as_int(item) for item in items])
    array = as_tensor(value, dtypes.int64 if isinstance(value, np.ndarray) else None)._escape()
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise errors.InvalidArgumentError(f"Expected a vector of integers, got {value!r:.100}.")
    return tuple(array.ravel().tolist())


def as_int(value: TensorLike) -> int:
    """An axis or a size as a Python integer."""
    if type(value) is int:
        return value
    array = as_tensor(value)._escape()
    if array.size != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"Expected an integer, got {value!r:.100}.")
    return int(array.item())


def as_axis(axis: TensorLike, rank: int, op_name: str) -> int:
    """`axis` counted from the front."""
    index = as_int(axis)
    if not -rank <= index < rank:
        raise errors.InvalidArgumentError(f"{op_name}: axis {index} is not in [{-rank}, {rank}).")
    return index % rank
