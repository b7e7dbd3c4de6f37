"""New arrays on the GPU. CuPy's own count of bytes wraps around for a huge shape."""

from __future__ import annotations

import math

import cupy
from numpy.typing import DTypeLike

from eagerflow.kernels import Array, Shape


def _checked(shape: Shape | int) -> Shape | int:
    if (shape if isinstance(shape, int) else math.prod(shape)) >= 1 << 58:
        raise MemoryError
    return shape


def empty(shape: Shape | int, dtype: DTypeLike) -> Array:
    return cupy.empty(_checked(shape), dtype)


def zeros(shape: Shape | int, dtype: DTypeLike) -> Array:
    return cupy.zeros(_checked(shape), dtype)
