"""Batched LAPACK kernels, with TensorFlow's conventions."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.interrupts import imported
from eagerflow.kernels import Array


def require_square(matrix: Array) -> None:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError("the input must be a square matrix, or a batch of them")


def check_system(matrix: Array, rhs: Array) -> None:
    require_square(matrix)
    if rhs.ndim < 2 or rhs.shape[-2] != matrix.shape[-1]:
        raise ValueError("the right-hand side must be a matrix with as many rows")


def solve(matrix: Array, rhs: Array) -> Array:
    check_system(matrix, rhs)
    return np.linalg.solve(matrix, rhs)


def triangular_solve(matrix: Array, rhs: Array, lower: bool) -> Array:
    """By substitution. A zero on the diagonal gives infinity or NaN, not an error."""
    check_system(matrix, rhs)
    size, batch = matrix.shape[-1], np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    result = np.broadcast_to(rhs, batch + rhs.shape[-2:]).copy()
    if math.prod(batch) < size and result.size and type(matrix) is np.ndarray:
        substitute = imported("scipy.linalg").get_blas_funcs("trsm", (matrix,))
        matrix = np.broadcast_to(matrix, (*batch, size, size))
        for index in np.ndindex(batch):
            result[index] = substitute(1, matrix[index], result[index], lower=lower)
        return result
    for row in range(size) if lower else reversed(range(size)):  # the whole batch at once
        known, this = slice(row) if lower else slice(row + 1, None), slice(row, row + 1)
        result[..., this, :] -= matrix[..., this, known] @ result[..., known, :]
        result[..., this, :] /= matrix[..., this, this]
    return result


def cholesky(matrix: Array) -> Array:
    """Where a matrix is not positive definite, its lower triangle is NaN."""
    require_square(matrix)
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if matrix.ndim > 2:
            return np.stack([cholesky(each) for each in matrix])
        return np.tril(np.full_like(matrix, np.nan))


def slogdet(matrix: Array) -> tuple[Array, Array]:
    sign, logarithm = np.linalg.slogdet(matrix)
    return sign, logarithm.astype(matrix.dtype)


def cofactors(matrix: Array) -> Array:
    """The derivative of the determinant, which a singular matrix has too."""
    try:
        return np.linalg.det(matrix)[..., None, None] * np.linalg.inv(matrix).swapaxes(-1, -2)
    except np.linalg.LinAlgError:
        s, u, v = svd(matrix, False)
        others = np.where(np.eye(s.shape[-1], dtype=bool, like=s), 1, s[..., None, :]).prod(-1)
        phase = np.linalg.det(u) * np.linalg.det(v).conj()
        return phase[..., None, None] * (u.conj() * others[..., None, :]) @ v.swapaxes(-1, -2)


def eigh(matrix: Array) -> tuple[Array, Array]:
    require_square(matrix)
    if not np.isfinite(np.tril(matrix)).all():  # LAPACK may return plausible numbers
        raise ValueError("the matrix holds NaN or infinity")
    values, vectors = np.linalg.eigh(matrix)
    return values.astype(matrix.dtype), vectors


def svd(matrix: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    """A matrix that is not finite gives NaN, where LAPACK would fail or never return."""
    is_finite = np.isfinite(matrix).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(is_finite, matrix, 0), full_matrices)
    u, v = (np.where(is_finite, each, np.nan) for each in (u, vh.conj().swapaxes(-1, -2)))
    return np.where(is_finite[..., 0], s, np.nan), u, v


def qr(matrix: Array, full_matrices: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(matrix, "complete" if full_matrices else "reduced"))


def pinv(matrix: Array, rcond: Array) -> Array:
    s, u, v = svd(matrix, False)
    cutoff = rcond[..., None].real * s.max(-1, keepdims=True, initial=0)
    return (v * np.where(s <= cutoff, 0, 1 / s)[..., None, :]) @ u.conj().swapaxes(-1, -2)


def pinv_turning(g: Array, matrix: Array, rcond: Array) -> Array:
    """What the gradient of `pinv` gains when a dropped singular value is above rounding error."""
    s, u, v = svd(matrix, False)
    highest = s.max(-1, keepdims=True, initial=0)
    is_kept = s > rcond[..., None].real * highest
    is_dropped = ~is_kept & (s > max(matrix.shape[-2:]) * np.finfo(s.dtype).eps * highest)
    kept, dropped = s[..., :, None], s[..., None, :]
    pairs = is_kept[..., :, None] & is_dropped[..., None, :]
    ratio = np.where(pairs, dropped / (kept * (kept**2 - dropped**2)), 0)
    squared = ratio * np.where(pairs, dropped / kept, 0)
    inner = v.conj().mT @ g @ u
    core = (ratio + ratio.mT) * inner + (squared + squared.mT) * inner.conj().mT
    return u @ core @ v.conj().mT


def expm(matrix: Array) -> Array:
    require_square(matrix)
    return imported("scipy.linalg").expm(matrix).astype(matrix.dtype, copy=False)
