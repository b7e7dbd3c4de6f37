"""Exchange with other array libraries. Both ways copy, so nobody can change a tensor."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from eagerflow.core.conversion import as_tensor, from_gpu, is_on_a_gpu
from eagerflow.core.tensor import Tensor, TensorLike

__all__ = ["from_dlpack", "to_dlpack"]


class _Capsule:
    """Lets NumPy, which takes only objects with DLPack's methods, take a bare capsule."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        """In DLPack's struct, two int32s follow the data pointer."""
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(self._capsule, b"dltensor")
        return tuple((ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p)))


def to_dlpack(tf_tensor: TensorLike) -> object:
    """A DLPack capsule with a copy of the value."""
    return as_tensor(tf_tensor).__dlpack__()


def from_dlpack(dlcapsule: object) -> Tensor:
    """A tensor with a copy of what a capsule, or an object with `__dlpack__`, holds."""
    source: Any = dlcapsule if hasattr(dlcapsule, "__dlpack__") else _Capsule(dlcapsule)
    if is_on_a_gpu(source):
        return from_gpu(source)
    return as_tensor(np.from_dlpack(source))
