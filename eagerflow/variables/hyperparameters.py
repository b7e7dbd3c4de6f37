"""Packs an update's hyperparameters into one vector: as data, they can change without a compile."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerflow.array.casting import cast
from eagerflow.array.joining import stack
from eagerflow.core.conversion import as_tensor
from eagerflow.core.devices import gpu_backend
from eagerflow.core.interpreters import find
from eagerflow.core.op import Effect, Kernels, Op
from eagerflow.core.resource import Resource, is_handle
from eagerflow.core.tensor import Tensor, TensorLike, from_host
from eagerflow.dtypes import float64
from eagerflow.kernels import Array
from eagerflow.variables.substitution import Substitution
from eagerflow.variables.variable import Variable

_NOT_A_REAL_SCALAR = "a hyperparameter must be a real scalar"


def _pack(*args: Any) -> Array:
    *operands, numbers, positions = args
    packed = list(numbers)
    for position, operand in zip(positions, operands):  # noqa: B905 - a keyword would slow each step
        array = operand.read() if type(operand) is Resource else operand
        if array.ndim or type(number := array.item()) is complex:
            raise ValueError(_NOT_A_REAL_SCALAR)
        packed[position] = number
    return np.array(packed, np.float64)


def _pack_on_gpu(*args: Any) -> Array:
    """`_pack` for a GPU. Hyperparameters that are there already are not copied to the host."""
    *operands, numbers, positions = args
    on_host, on_gpu = np.array(numbers, np.float64), {}
    for position, operand in zip(positions, operands, strict=True):
        array = operand.read() if type(operand) is Resource else operand
        if array.ndim or array.dtype.kind == "c":
            raise ValueError(_NOT_A_REAL_SCALAR)
        if type(array) is np.ndarray:
            on_host[position] = array
        else:
            on_gpu[position] = array
    return gpu_backend().packed(on_host, on_gpu)


def _plan_packing(*args: Any) -> Array:
    *operands, numbers, positions = args
    arrays = [x.read() if isinstance(x, Resource) else x for x in operands]
    packed = np.array(numbers, np.float64, like=arrays[0])
    for position, array in zip(positions, arrays, strict=True):
        packed[position] = array
    return packed


def _packed_in_ops(*args: Any) -> Tensor:
    *operands, numbers, positions = args
    packed = [cast(number, float64) for number in numbers]
    for position, x in zip(positions, operands, strict=True):
        packed[position] = cast(x, float64)
        if packed[position].ndim:
            raise ValueError(_NOT_A_REAL_SCALAR)
    return stack(packed)


# Its inputs are tensors and handles. Each replaces the number at its entry in `positions`.
PACK_SCALARS: Op[Tensor, tuple[TensorLike, ...], tuple[int, ...]] = Op(
    "PackScalars",
    _pack,
    (),
    attrs=("numbers", "positions"),
    fast=Kernels(cuda=_pack_on_gpu, native=_plan_packing),
    effect=Effect.READ,
    on_values=lambda *args: [_packed_in_ops(*args)],
)


class Packer:
    """Packs the same hyperparameters into a float64 vector at each step, reading variables anew."""

    def __init__(self, values: Sequence[TensorLike]) -> None:
        numbers, positions, tensors = list(values), [], []
        for position, value in enumerate(values):
            if type(value) is not float and type(value) is not int:
                tensors.append(value._handle if type(value) is Variable else as_tensor(value))
                positions.append(position)
                numbers[position] = 0.0
        self._values = values
        self._inputs, self._attrs = tuple(tensors), (tuple(numbers), tuple(positions))
        self._is_lasting = all(map(is_handle, tensors))  # NumPy's arrays may change in place

    def is_for(self, values: Sequence[TensorLike]) -> bool:
        """Whether `values` are the very objects that it packs, so that it can be used again."""
        return self._is_lasting and all(map(operator.is_, values, self._values))

    def packed(self) -> Tensor:
        if not self._inputs:
            return from_host(np.array(self._values, np.float64))
        if find(Substitution) is not None:  # a gradient may follow, so tapes must hear of each read
            read = [as_tensor(self._values[position]) for position in self._attrs[1]]
            return PACK_SCALARS.run(tuple(read), self._attrs)
        return PACK_SCALARS.run(self._inputs, self._attrs)
