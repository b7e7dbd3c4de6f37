"""The portable matrix product."""

from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Array, Kernel

_LONG, _BLOCK = 1 << 14, 1 << 12  # a sum of more than `_LONG` terms is added up in blocks


class Product(NamedTuple):
    """`left @ right + bias` for two matrices and a vector; with `rectifies`, no less than 0."""

    left: Array
    right: Array
    bias: Array | None = None
    rectifies: bool = False


def _rounds_often(a: Array) -> bool:
    """Whether a long product loses digits: BLAS keeps few partial sums, where a GPU keeps many."""
    return type(a) is np.ndarray and a.dtype in (np.float32, np.complex64)


def _in_blocks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total = (a[..., :_BLOCK] @ b[..., :_BLOCK, :]).astype(np.result_type(a.dtype, np.float64))
    for start in range(_BLOCK, a.shape[-1], _BLOCK):
        total += a[..., start : start + _BLOCK] @ b[..., start : start + _BLOCK, :]
    return total.astype(a.dtype)


def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    try:
        if a.shape[-1] > _LONG and a.shape[-1] == b.shape[-2] and _rounds_often(a):
            return _in_blocks(a, b)
        return a * b if a.shape[-1] == 1 == b.shape[-2] else a @ b  # NumPy's outer product is slow
    except ValueError:
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ") from None
        raise


def affine(
    x: Array, weights: Array, bias: Array, rectifies: bool = False, product: Kernel = matmul
) -> Array:
    """`x @ weights + bias` for two matrices and a vector; with `rectifies`, no less than 0."""
    y = product(x, weights, False, False)
    y += bias
    return np.maximum(y, 0, out=y) if rectifies else y
