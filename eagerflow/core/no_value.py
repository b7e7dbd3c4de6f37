"""Tensors that have a shape but no value, and twins: second objects for the same tensor."""

from __future__ import annotations

import math
from typing import NoReturn, Self

import numpy as np

from eagerflow.core.callers import is_being_shown
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Shape


class NoValue:
    """Takes the place of a tensor's array. Any use but of its shape raises, with the `reason`."""

    __slots__ = ("dtype", "ndim", "reason", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype, reason: str) -> None:
        self.shape, self.dtype, self.reason = shape, dtype, reason
        self.ndim, self.size = len(shape), math.prod(shape)

    def refuse(self) -> NoReturn:
        raise TypeError(f"This {self.dtype}{list(self.shape)} {self.reason}")

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        self.refuse()

    __array__ = __bool__ = __getitem__ = __len__ = _refuse
    __complex__ = __float__ = __index__ = __int__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def item(self) -> Self:
        return self if is_being_shown() else self.refuse()

    def __repr__(self) -> str:
        return "<no value>"

    def __format__(self, spec: str) -> str:
        return repr(self)


def take_value_from(tensor: Tensor, reason: str) -> None:
    """Removes this object's value, so that any use of it raises. Its twins keep the value."""
    tensor._array = NoValue(tensor._array.shape, tensor._array.dtype, reason)


def twin(tensor: Tensor) -> Tensor:
    """Another object for the same tensor. Tapes and programs cannot tell the two apart."""
    other = Tensor()
    other._array, other._kind, other._id = tensor._array, tensor._kind, tensor._id
    return other
