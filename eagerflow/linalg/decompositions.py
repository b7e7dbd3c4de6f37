"""Eigenvalues, singular values and QR, on LAPACK.

Eigenvectors and singular vectors are defined up to a sign or phase, and where values repeat up to a
rotation. Their gradients are right for functions that do not depend on that choice, while the
values are distinct.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.array import casting
from eagerflow.array.casting import cast, conj, imag, real
from eagerflow.array.creation import zeros_like
from eagerflow.array.joining import Gradients, concat
from eagerflow.array.selecting import one_hot
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import keep_all, keep_output
from eagerflow.core.op import Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.kernels import lapack
from eagerflow.linalg.matrices import adjoint, diag, diag_part
from eagerflow.linalg.solvers import lower_half, matrix_op, solve, triangular_solve
from eagerflow.math.arithmetic import abs as magnitude
from eagerflow.math.guarded import reciprocal_no_nan
from eagerflow.math.reductions import argmax, reduce_max, reduce_sum
from eagerflow.nest import Structure


class QR(NamedTuple):
    """Orthonormal columns `q`, and an upper triangle `r`."""

    q: Tensor
    r: Tensor


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _inverse_gaps(values: Tensor) -> Tensor:
    """`1 / (values[j] - values[i])` at `[i, j]`, and 0 where they are equal."""
    return reciprocal_no_nan(values[..., None, :] - values[..., None])


def _eigh_gradient(g: Gradients, outputs: tuple[Tensor, Tensor]) -> Tensor:
    values, vectors = outputs
    inner = zeros_like(vectors) if g[0] is None else diag(g[0])
    if g[1] is not None:
        inner = inner + _inverse_gaps(values) * (adjoint(vectors) @ g[1])
    whole, size = vectors @ inner @ adjoint(vectors), values.shape[-1]
    return (whole + adjoint(whole)) * lower_half(size)  # only this triangle is read


def _keep_output_and_dtype(
    inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Tensor]
) -> tuple[tuple[Tensor, Tensor], dtypes.DType]:
    return outputs, inputs[0].dtype


def _eig_gradient(g: Gradients, outputs: tuple[Tensor, Tensor], dtype: dtypes.DType) -> Tensor:
    """The eigenvalues' share divides by no gap between them, so it holds where they repeat."""
    values, vectors = outputs
    rows = adjoint(vectors)
    rhs = zeros_like(rows) if g[0] is None else g[0][..., None] * rows
    if g[1] is not None and values.shape[-1]:
        rhs += (conj(_inverse_gaps(values)) * (rows @ _before_scaling(g[1], vectors))) @ rows
    gradient = solve(rows, rhs)
    return gradient if dtype.is_complex else real(gradient)


def _before_scaling(g: Tensor, vectors: Tensor) -> Tensor:
    """The gradient through the step that gives each vector length 1, and a real largest element."""
    along = reduce_sum(conj(vectors) * g, -2, keepdims=True)
    largest = argmax(magnitude(real(vectors)), -2)
    is_largest = one_hot(largest, vectors.shape[-1], axis=-2, dtype=vectors.dtype.real_dtype)
    turn = imag(along) * is_largest / reduce_sum(real(vectors) * is_largest, -2, keepdims=True)
    return g - cast(real(along), g.dtype) * vectors - casting.complex(0.0, turn)


def _outside_span(g: Tensor, basis: Tensor, count: int) -> Tensor:
    """The part of the gradient of the first `count` vectors of `basis` outside their span."""
    own, others = basis[..., :count], basis[..., count:]
    if others.shape[-1] > 1:
        raise LookupError("The gradient of Svd with full_matrices=True is not implemented here.")
    return (
        g[..., :count]
        - own @ (adjoint(own) @ g[..., :count])
        - others @ (adjoint(g[..., count:]) @ own)
    )


def _svd_gradient(g: Gradients, outputs: tuple[Tensor, ...], full_matrices: bool) -> Tensor:
    values, full_u, full_v = outputs
    count, s = values.shape[-1], cast(values, full_u.dtype)
    u, v = full_u[..., :count], full_v[..., :count]
    inner = diag(zeros_like(s) if g[0] is None else cast(g[0], s.dtype))
    gaps, inverse = _inverse_gaps(s * s), reciprocal_no_nan(s)
    outside = zeros_like(u @ adjoint(v))
    if g[1] is not None:
        rotation = adjoint(u) @ g[1][..., :count]
        inner = inner + gaps * _skew(rotation) * s[..., None, :]
        if s.dtype.is_complex:  # the phase of u relative to v
            inner = inner + diag(casting.complex(0.0, imag(diag_part(rotation))) * inverse)
        outside += (_outside_span(g[1], full_u, count) * inverse[..., None, :]) @ adjoint(v)
    if g[2] is not None:
        inner = inner + s[..., None] * gaps * _skew(adjoint(v) @ g[2][..., :count])
        outside += (u * inverse[..., None, :]) @ adjoint(_outside_span(g[2], full_v, count))
    return u @ inner @ adjoint(v) + outside


def _drops_terms(gradients: list[np.ndarray | None], outputs: list[np.ndarray]) -> bool:
    """Whether the gradient leaves out terms, because a value that it uses is repeated.

    That happens only if the vectors have a gradient. Values count as equal to within rounding.
    """
    values, (for_values, *others) = outputs[0], gradients
    count, for_vectors = values.shape[-1], [each for each in others if each is not None]
    if not for_vectors or not values.size:
        return False
    is_used = np.any([each[..., :count].any(-2) for each in for_vectors], 0)
    if for_values is not None:
        is_used |= for_values != 0
    epsilon = dtypes.epsilon(dtypes.float64 if values.real.itemsize == 8 else dtypes.float32)
    values = values.astype(np.complex128)
    if outputs[1].shape[-2] != outputs[-1].shape[-2]:  # the longer side of an SVD adds zeros
        values = np.concatenate([values, np.zeros_like(values[..., :1])], -1)
    tolerance = 4 * epsilon * abs(values).max(-1)[..., None, None]
    equals = (abs(values[..., :count, None] - values[..., None, :]) <= tolerance).sum(-1)
    return bool((is_used & (equals > 1)).any())


def _tall_qr_gradient(for_q: Tensor, for_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    size = r.shape[-1]
    lower = (r @ adjoint(for_r) - adjoint(for_q) @ q) * lower_half(size)
    return adjoint(triangular_solve(r, adjoint(for_q + q @ (lower + adjoint(lower))), lower=False))


def _qr_gradient(g: Gradients, a: Tensor, outputs: tuple[Tensor, Tensor], full: bool) -> Tensor:
    q, r = outputs
    for_q = zeros_like(q) if g[0] is None else g[0]
    for_r = zeros_like(r) if g[1] is None else g[1]
    rows, columns = a.shape[-2:]
    if full and rows > columns:
        raise LookupError("The gradient of Qr with full_matrices=True is not implemented here.")
    if rows >= columns:
        return _tall_qr_gradient(for_q, for_r, q, r)
    for_q = for_q + a[..., rows:] @ adjoint(for_r[..., rows:])
    square = _tall_qr_gradient(for_q, for_r[..., :rows], q, r[..., :rows])
    return concat([square, q @ for_r[..., rows:]], -1)


EIGH: Op[tuple[Tensor, Tensor]] = matrix_op(
    "SelfAdjointEigV2",
    lapack.eigh,
    [_eigh_gradient],
    keep_output,
    reads_one_triangle=True,
    drops_terms=_drops_terms,
)
EIG: Op[tuple[Tensor, Tensor]] = matrix_op(
    "Eig", lapack.eig, [_eig_gradient], _keep_output_and_dtype, drops_terms=_drops_terms
)
SVD: Op[tuple[Tensor, Tensor, Tensor], bool] = matrix_op(
    "Svd",
    lapack.svd,
    [_svd_gradient],
    keep_output,
    attrs=("full_matrices",),
    drops_terms=_drops_terms,
)
QR_OP: Op[tuple[Tensor, Tensor], bool] = matrix_op(
    "Qr", lapack.qr, [_qr_gradient], keep_all, attrs=("full_matrices",)
)


def eig(tensor: TensorLike, name: str | None = None) -> tuple[Tensor, Tensor]:
    """The complex eigenvalues of any square matrix, and its eigenvectors as columns of length 1.

    The values of a complex matrix rise in magnitude. Those of a real one are not sorted, and each
    with a positive imaginary part is followed by its conjugate.
    """
    x = as_tensor(tensor)
    if x.dtype not in dtypes.INEXACT - dtypes.HALF:
        raise ValueError(f"eig needs float32, float64 or complex numbers, not {x._describe()}.")
    return EIG.run((x,))


def eigvals(tensor: TensorLike, name: str | None = None) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(tensor)[0]


def eigh(tensor: TensorLike, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors, of the Hermitian matrix with this lower triangle."""
    return EIGH.run((as_tensor(tensor),))


def eigvalsh(tensor: TensorLike, name: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(tensor)[0]


def svd(
    tensor: TensorLike,
    full_matrices: bool = False,
    compute_uv: bool = True,
    name: str | None = None,
) -> Structure:
    """The singular value decomposition: `s, u, v` with `tensor == u @ diag(s) @ adjoint(v)`.

    The singular values `s` are in falling order. Without `compute_uv`, only they are returned.
    """
    outputs = SVD.run((as_tensor(tensor),), (bool(full_matrices and compute_uv),))
    return outputs if compute_uv else outputs[0]


def qr(input: TensorLike, full_matrices: bool = False, name: str | None = None) -> QR:
    """The QR decomposition: `input == q @ r`, with orthonormal `q` and upper triangular `r`."""
    return QR(*QR_OP.run((as_tensor(input),), (bool(full_matrices),)))


def matrix_rank(
    a: TensorLike,
    tol: TensorLike | None = None,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """How many singular values exceed `tol`, which by default follows the rounding error."""
    a = as_tensor(a)
    s = svd(a, compute_uv=False)
    if tol is None:
        tol = reduce_max(s, -1, keepdims=True) * (max(a.shape[-2:]) * dtypes.epsilon(s.dtype))
    return reduce_sum(cast(s > tol, dtypes.int32), -1)
