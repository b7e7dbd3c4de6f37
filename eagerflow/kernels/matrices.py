"""The portable matrix product."""

import numpy as np

from eagerflow.kernels import Array, Kernel


def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    try:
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
