"""Batched LAPACK kernels, with TensorFlow's conventions."""

from __future__ import annotations

import math
import warnings

import numpy as np

from eagerflow.interrupts import imported
from eagerflow.kernels import Array

_LU_BLOCK = 32  # columns that are eliminated between two matrix products
_MOST_FOR_KRONECKER = 6  # up to this size, a Sylvester equation is fastest as one linear system


def require_square(matrix: Array) -> None:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError("the input must be a square matrix, or a batch of them")


def check_system(matrix: Array, rhs: Array) -> None:
    require_square(matrix)
    if rhs.ndim < 2 or rhs.shape[-2] != matrix.shape[-1]:
        raise ValueError("the right-hand side must be a matrix with as many rows")


def solve(matrix: Array, rhs: Array) -> Array:
    """`x` with `matrix @ x == rhs`."""
    check_system(matrix, rhs)
    return np.linalg.solve(matrix, rhs)


def triangular_solve(matrix: Array, rhs: Array, lower: bool) -> Array:
    """Solves by substitution. A zero on the diagonal gives infinity or NaN, not an error."""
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
    """The lower Cholesky factor. For a matrix that is not positive definite, that is NaN."""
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


def eig(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors. Each vector has length 1, and its largest element is real."""
    require_square(matrix)
    if not np.isfinite(matrix).all():
        raise ValueError("the matrix holds NaN or infinity")
    # SciPy's would keep single precision, but its threads and NumPy's then fight for the cores.
    values, vectors = np.linalg.eig(matrix)
    if matrix.dtype.kind == "c":  # TensorFlow sorts only these
        order = np.argsort(abs(values), -1, kind="stable")
        values = np.take_along_axis(values, order, -1)
        vectors = np.take_along_axis(vectors, order[..., None, :], -1)
    dtype = np.result_type(matrix, np.complex64)
    return values.astype(dtype, copy=False), vectors.astype(dtype, copy=False)


def svd(matrix: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    """`s, u, v`. A matrix that is not finite gives NaN, where LAPACK would fail or never return."""
    is_finite = np.isfinite(matrix).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(is_finite, matrix, 0), full_matrices)
    u, v = (np.where(is_finite, each, np.nan) for each in (u, vh.conj().swapaxes(-1, -2)))
    return np.where(is_finite[..., 0], s, np.nan), u, v


def qr(matrix: Array, full_matrices: bool) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(matrix, "complete" if full_matrices else "reduced"))


def lu(matrix: Array, index_type: np.dtype) -> tuple[Array, Array]:
    """Both triangles in one matrix, and the order of the rows that they factorise."""
    require_square(matrix)
    size, count = matrix.shape[-1], math.prod(matrix.shape[:-2])
    factors = matrix.reshape(count, size, size).copy()
    rows = np.tile(np.arange(size, dtype=index_type), (count, 1))
    # Of complex numbers, LAPACK takes the largest `|re| + |im|` as its pivot, and TensorFlow the
    # largest modulus. And many small matrices are faster all at once.
    if matrix.dtype.kind == "c" or size * size < min(count, _LU_BLOCK**2):
        _eliminate(factors, rows)
    elif size:
        factorise = imported("scipy.linalg").get_lapack_funcs("getrf", (matrix,))
        for index in range(count):
            factors[index], swaps, _ = factorise(factors[index])
            order = list(range(size))
            for row, other in enumerate(swaps.tolist()):
                order[row], order[other] = order[other], order[row]
            rows[index] = order
    if not (abs(factors.diagonal(0, 1, 2)) > 0).all():
        raise ValueError("the input is not invertible")
    return factors.reshape(matrix.shape), rows.reshape(matrix.shape[:-1])


def _eliminate(a: Array, rows: Array) -> None:
    """Crout's method with partial pivoting, in place, on a stack of matrices."""
    each, size = np.arange(len(a)), a.shape[-1]
    for start in range(0, size, _LU_BLOCK):
        stop = min(start + _LU_BLOCK, size)
        for k in range(start, stop):
            a[:, k:, k] -= (a[:, k:, start:k] @ a[:, start:k, k, None])[..., 0]
            pivot = k + abs(a[:, k:, k]).argmax(1)
            for x in (a, rows):
                x[:, k], x[each, pivot] = x[each, pivot], x[:, k].copy()
            a[:, k + 1 :, k] /= a[:, k, k, None]
            a[:, k, k + 1 :] -= (a[:, k, None, start:k] @ a[:, start:k, k + 1 :])[:, 0]
        a[:, stop:, stop:] -= a[:, stop:, start:stop] @ a[:, start:stop, stop:]


def _highest(s: Array) -> Array:
    """Each matrix's largest singular value. It is a slice, since an empty matrix has none."""
    return s[..., :1]


def pinv(matrix: Array, rcond: Array) -> Array:
    s, u, v = svd(matrix, False)
    cutoff = rcond[..., None].real * _highest(s)
    return (v * np.where(s <= cutoff, 0, 1 / s)[..., None, :]) @ u.conj().swapaxes(-1, -2)


def pinv_truncation_gradient(g: Array, matrix: Array, rcond: Array) -> Array:
    """What the gradient of `pinv` gains when a dropped singular value is above rounding error."""
    s, u, v = svd(matrix, False)
    highest = _highest(s)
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


def sqrtm(matrix: Array) -> Array:
    """The square root: NaN for a matrix that is not finite, or has no root of its own dtype."""
    require_square(matrix)
    axes, eps = (-2, -1), np.finfo(matrix.dtype).eps
    wide = matrix.astype(np.result_type(matrix, np.float64))
    is_finite = np.isfinite(matrix).all(axes)
    is_hermitian = is_finite & (matrix == matrix.conj().mT).all(axes)
    root = np.full_like(wide, np.nan)
    for chosen, method in (is_hermitian, _hermitian_root), (is_finite & ~is_hermitian, _any_root):
        if matrix.size and chosen.any():
            root[chosen] = method(wide[chosen], eps)
    return root.astype(matrix.dtype, copy=False)


def _hermitian_root(matrices: Array, eps: float) -> Array:
    """By eigenvectors, since the Schur method is unstable where the eigenvalue 0 repeats."""
    values, vectors = np.linalg.eigh(matrices)
    rounding = matrices.shape[-1] * eps * abs(values).max(-1, keepdims=True)
    values = np.where((-rounding <= values) & (values < 0), 0, values).astype(matrices.dtype)
    return (vectors * np.sqrt(values)[:, None]) @ vectors.conj().mT


def _any_root(matrices: Array, eps: float) -> Array:
    linalg, axes = imported("scipy.linalg"), (-2, -1)
    with warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):  # if singular
        roots = linalg.sqrtm(matrices)
    # Rounding may have put an eigenvalue of 0 just below 0. The real part is a root then.
    roots = roots if matrices.dtype.kind == "c" else roots.real
    errors = abs(roots @ roots - matrices).max(axes, keepdims=True)
    return np.where(errors <= eps**0.5 * abs(matrices).max(axes, keepdims=True), roots, np.nan)


def sylvester(a: Array, c: Array) -> Array:
    """`x` with `a @ x + x @ a == c`, for batches that broadcast. NaN where `a` is not finite."""
    size, is_finite = a.shape[-1], np.isfinite(a).all((-2, -1), keepdims=True)
    if not a.size or not c.size:
        return np.zeros(np.broadcast_shapes(a.shape, c.shape), c.dtype)
    a = np.where(is_finite, a, np.eye(size))  # in double precision, as NumPy's solvers work
    try:
        x = _by_kronecker(a, c) if size <= _MOST_FOR_KRONECKER else _by_schur(a, c)
    except np.linalg.LinAlgError:
        raise ValueError("the square root of a singular matrix has no derivative") from None
    return np.where(is_finite, x, np.nan).astype(c.dtype, copy=False)


def _by_kronecker(a: Array, c: Array) -> Array:
    size, one = a.shape[-1], np.eye(a.shape[-1])
    system = np.einsum("...ik,jl->...ijkl", a, one) + np.einsum("ik,...lj->...ijkl", one, a)
    system = system.reshape(*a.shape[:-2], size * size, size * size)
    x = np.linalg.solve(system, c.reshape(*c.shape[:-2], size * size, 1))
    return x.reshape(*x.shape[:-2], size, size)


def _by_schur(a: Array, c: Array) -> Array:
    """The method of Bartels and Stewart."""
    linalg = imported("scipy.linalg")
    triangle, basis = linalg.schur(a, check_finite=False)
    x = basis.conj().mT @ c @ basis
    substitute = linalg.get_lapack_funcs("trsyl", (x,))
    triangle = np.broadcast_to(triangle, x.shape)
    for index in np.ndindex(x.shape[:-2]):
        solution, scale, is_singular = substitute(triangle[index], triangle[index], x[index])
        if is_singular:
            raise np.linalg.LinAlgError
        x[index] = solution / scale
    return basis @ x @ basis.conj().mT
