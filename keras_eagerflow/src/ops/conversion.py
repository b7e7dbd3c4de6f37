"""Values to tensors, and Keras's rules for the dtype of a result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias, TypeGuard

import numpy as np

import eagerflow as tf
from eagerflow.core.conversion import as_tensor, dtype_of
from eagerflow.core.tensor import Convertible, Operand, Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from keras_eagerflow.src import private

DTypeName: TypeAlias = DTypeLike | None  # None stands for Keras's `floatx`
Axis: TypeAlias = int | Sequence[int] | None
_NUMBERS = (bool, int, float)


def decline(what: str) -> NoReturn:
    """Raises the error for a feature of Keras that this back end leaves out."""
    raise NotImplementedError(f"Keras on eagerflow has no {what}. See docs/keras.md in eagerflow.")


def as_dtype(dtype: DTypeName) -> tf.DType:
    if type(dtype) is tf.DType:
        return dtype
    name = private.standardize_dtype(dtype)
    if name == "string" or name.startswith("float8"):
        decline(f"{name} tensors")
    return tf.as_dtype(name)


def convert_to_tensor(
    x: TensorLike, dtype: DTypeName = None, sparse: bool | None = None, ragged: bool | None = None
) -> Tensor:
    if type(x) is Tensor and (dtype is None or x.dtype is dtype) and not (sparse or ragged):
        return x
    if sparse or ragged or isinstance(x, tf.SparseTensor):
        decline("ragged tensors" if ragged else "sparse tensors")
    if dtype is None:
        return as_tensor(x)
    dtype = as_dtype(dtype)
    try:
        tensor = as_tensor(x, dtype)
    except TypeError:  # such as floats for an integer dtype
        tensor = as_tensor(x)
    return tf.cast(tensor, dtype)


def convert_to_numpy(x: TensorLike) -> np.ndarray:
    return np.array(convert_to_tensor(x) if isinstance(x, Convertible) else x)


def is_tensor(x: object) -> TypeGuard[Operand]:
    """Whether Keras should treat `x` as a tensor. Keras's own variables do not count."""
    return isinstance(x, Convertible) and not isinstance(x, private.Variable)


@functools.lru_cache(maxsize=1024)
def _result_type(floatx: str, *kinds: tf.DType | type) -> tf.DType:
    return as_dtype(private.result_type(*[getattr(each, "name", each) for each in kinds]))


def result_type(*kinds: tf.DType | type) -> tf.DType:
    """`int` and `float` stand for Python's numbers, which adapt to the others."""
    return _result_type(private.floatx(), *kinds)


def promoted(*values: TensorLike, at_least: tf.DType | type = bool) -> list[Tensor]:
    """The values as tensors of one dtype."""
    first = values[0]
    if at_least is bool and all(type(x) is Tensor and x.dtype is first.dtype for x in values):  # type: ignore[union-attr]
        return list(values)  # type: ignore[arg-type]
    given = [x if type(x) in _NUMBERS else convert_to_tensor(x) for x in values]
    kinds = [dtype_of(x) if isinstance(x, Convertible) else type(x) for x in given]
    dtype = result_type(*kinds, at_least)
    return [convert_to_tensor(x, dtype) for x in given]


def as_float(x: TensorLike) -> Tensor:
    """Integers and bools become floats."""
    x = convert_to_tensor(x)
    if x.dtype.is_floating or x.dtype.is_complex:
        return x
    return tf.cast(x, as_dtype(private.promote_to_float_dtype(x.dtype.name)))


def on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[TensorLike], Tensor]:
    return lambda x: function(as_float(x))


def as_floats(*values: TensorLike) -> list[Tensor]:
    return list(map(as_float, promoted(*values)))


def as_number(x: TensorLike) -> Tensor:
    """Bools become int32."""
    x = convert_to_tensor(x)
    return tf.cast(x, tf.int32) if x.dtype.is_bool else x


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"The axis {axis} is out of bounds for a tensor of rank {rank}.")
    return axis % rank


def as_axes(axis: Axis, rank: int) -> list[int]:
    """The axes as a list of numbers from 0. None stands for all axes."""
    if axis is None:
        return list(range(rank))
    return [as_axis(each, rank) for each in (axis if isinstance(axis, Sequence) else [axis])]
