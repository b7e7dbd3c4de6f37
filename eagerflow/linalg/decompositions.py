"""Eigenvalues, singular values and QR, on LAPACK, and the norms that need them.

Eigenvectors and singular vectors are defined up to a sign or phase, and where values repeat up to a
rotation. Their gradients are right for functions that do not depend on that choice, while the
values are distinct.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.array import casting
from eagerflow.array.casting import cast, imag
from eagerflow.array.creation import zeros_like
from eagerflow.array.joining import concat
from eagerflow.array.selecting import drop_where, where
from eagerflow.array.shaping import reshape, transpose
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.op import Op, keep_all, keep_output
from eagerflow.core.tensor import Tensor, Value
from eagerflow.dtypes import INEXACT
from eagerflow.kernels import lapack
from eagerflow.linalg.matrices import adjoint, diag, diag_part
from eagerflow.linalg.solvers import triangular_solve
from eagerflow.math.arithmetic import abs
from eagerflow.math.guarded import reciprocal_no_nan
from eagerflow.math.reductions import reduce_max, reduce_sum
from eagerflow.math.statistics import reduce_euclidean_norm


class QR(NamedTuple):
    """Orthonormal columns `q`, and an upper triangle `r`."""

    q: Tensor
    r: Tensor


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _inverse_gaps(values: Tensor) -> Tensor:
    """`1 / (values[j] - values[i])` at `[i, j]`, and 0 where they are equal."""
    return reciprocal_no_nan(values[..., None, :] - values[..., None])


def _eigh_gradient(g: tuple[Any, Any], outputs: tuple[Tensor, Tensor]) -> Tensor:
    values, vectors = outputs
    inner = zeros_like(vectors) if g[0] is None else diag(g[0])
    if g[1] is not None:
        inner = inner + _inverse_gaps(values) * (adjoint(vectors) @ g[1])
    whole, size = vectors @ inner @ adjoint(vectors), values.shape[-1]
    return (whole + adjoint(whole)) * (
        np.tri(size) - np.eye(size) / 2
    )  # only this triangle is read


def _outside_span(g: Tensor, basis: Tensor, count: int) -> Tensor:
    """The gradient that moves the first `count` vectors of `basis` out of their own span."""
    own, others = basis[..., :count], basis[..., count:]
    if others.shape[-1] > 1:
        raise LookupError("The gradient of Svd with full_matrices=True is not implemented here.")
    return (
        g[..., :count]
        - own @ (adjoint(own) @ g[..., :count])
        - others @ (adjoint(g[..., count:]) @ own)
    )


def _svd_gradient(g: tuple[Any, ...], outputs: tuple[Tensor, ...], full_matrices: bool) -> Tensor:
    values, full_u, full_v = outputs
    count, s = values.shape[-1], cast(values, full_u.dtype)
    u, v = full_u[..., :count], full_v[..., :count]
    inner = diag(zeros_like(s) if g[0] is None else cast(g[0], s.dtype))
    gaps, inverse, outside = _inverse_gaps(s * s), reciprocal_no_nan(s), zeros_like(u @ adjoint(v))
    if g[1] is not None:
        turn = adjoint(u) @ g[1][..., :count]
        inner = inner + gaps * _skew(turn) * s[..., None, :]
        if s.dtype.is_complex:  # the phase of u against v
            inner = inner + diag(casting.complex(0.0, imag(diag_part(turn))) * inverse)
        outside = outside + (_outside_span(g[1], full_u, count) * inverse[..., None, :]) @ adjoint(
            v
        )
    if g[2] is not None:
        inner = inner + s[..., None] * gaps * _skew(adjoint(v) @ g[2][..., :count])
        outside = outside + (u * inverse[..., None, :]) @ adjoint(
            _outside_span(g[2], full_v, count)
        )
    return u @ inner @ adjoint(v) + outside


def _tall_qr_gradient(for_q: Tensor, for_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    size = r.shape[-1]
    lower = (r @ adjoint(for_r) - adjoint(for_q) @ q) * (np.tri(size) - np.eye(size) / 2)
    return adjoint(triangular_solve(r, adjoint(for_q + q @ (lower + adjoint(lower))), lower=False))


def _qr_gradient(
    g: tuple[Any, Any], a: Tensor, outputs: tuple[Tensor, Tensor], full: bool
) -> Tensor:
    q, r = outputs
    for_q, for_r = (
        zeros_like(y) if each is None else each for each, y in zip(g, outputs, strict=True)
    )
    rows, columns = a.shape[-2:]
    if full and rows > columns:
        raise LookupError("The gradient of Qr with full_matrices=True is not implemented here.")
    if rows >= columns:
        return _tall_qr_gradient(for_q, for_r, q, r)
    for_q = for_q + a[..., rows:] @ adjoint(for_r[..., rows:])
    square = _tall_qr_gradient(for_q, for_r[..., :rows], q, r[..., :rows])
    return concat([square, q @ for_r[..., rows:]], -1)


EIGH = Op("SelfAdjointEigV2", lapack.eigh, [INEXACT], [_eigh_gradient], keep_output, widens=True)
SVD = Op("Svd", lapack.svd, [INEXACT], [_svd_gradient], keep_output, widens=True)
QR_OP = Op(
    "Qr",
    lambda a, full: tuple(np.linalg.qr(a, "complete" if full else "reduced")),
    [INEXACT],
    [_qr_gradient],
    keep_all,
    widens=True,
)


def eigh(tensor: Value, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors, of the Hermitian matrix with this lower triangle."""
    return EIGH.run((as_tensor(tensor),))


def eigvalsh(tensor: Value, name: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(tensor)[0]


def svd(
    tensor: Value, full_matrices: bool = False, compute_uv: bool = True, name: str | None = None
) -> Any:
    """`s, u, v` with `tensor == u @ diag(s) @ adjoint(v)`, or just the falling values `s`."""
    outputs = SVD.run((as_tensor(tensor),), (bool(full_matrices and compute_uv),))
    return outputs if compute_uv else outputs[0]


def qr(input: Value, full_matrices: bool = False, name: str | None = None) -> QR:
    """`q, r` with `input == q @ r`."""
    return QR(*QR_OP.run((as_tensor(input),), (bool(full_matrices),)))


def matrix_rank(
    a: Value, tol: Value = None, validate_args: bool = False, name: Any = None
) -> Tensor:
    """How many singular values exceed `tol`, which by default follows the rounding error."""
    a = as_tensor(a)
    s = svd(a, compute_uv=False)
    if tol is None:
        tol = reduce_max(s, -1, keepdims=True) * (max(a.shape[-2:]) * dtypes.epsilon(s.dtype))
    return reduce_sum(cast(s > tol, dtypes.int32), -1)


def _vector_norm(x: Tensor, order: Any, axes: Any) -> Tensor:
    if order in ("euclidean", "fro", 2):
        return reduce_euclidean_norm(x, axes, keepdims=True)
    if order in (1, math.inf):
        return (reduce_sum if order == 1 else reduce_max)(abs(x), axes, keepdims=True)
    powers = reduce_sum(abs(x) ** float(order), axes, keepdims=True)
    return drop_where(powers == 0.0, where(powers == 0.0, 1.0, powers) ** (1 / order))


def _matrix_norm(x: Tensor, order: Any, axes: list[int]) -> Tensor:
    if order in ("euclidean", "fro"):
        return _vector_norm(x, 2, axes)
    if order == 2:
        matrices = transpose(x, [*[axis for axis in range(x.ndim) if axis not in axes], *axes])
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return reshape(reduce_max(svd(matrices, compute_uv=False), -1), kept)
    summed, other = axes if order == 1 else axes[::-1]
    return reduce_max(reduce_sum(abs(x), summed, keepdims=True), other, keepdims=True)


def norm(
    tensor: Value,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """The norm of all elements, of vectors along an axis, or of matrices along a pair of axes.

    `ord` is "euclidean", 1, 2 or infinity; for vectors any positive number; for matrices "fro".
    At zero, the gradient is 0.
    """
    x, listed = as_tensor(tensor), None if axis is None else as_ints(axis)
    axes = list(range(x.ndim)) if listed is None else [as_axis(a, x.ndim, "Norm") for a in listed]
    if listed is not None and (len(axes) not in (1, 2) or len(set(axes)) < len(axes)):
        raise ValueError(f"The axis of a norm must be None, one axis, or two, not {axis}.")
    if listed is not None and len(axes) == 2:
        if ord not in ("euclidean", "fro", 1, 2, math.inf):
            raise ValueError(f"There is no matrix norm of order {ord!r}.")
        result = _matrix_norm(x, ord, axes)
    elif ord == "euclidean" or (not isinstance(ord, str) and ord > 0):
        result = _vector_norm(x, ord, axes)
    else:
        raise ValueError(f"There is no vector norm of order {ord!r}.")
    shape = [size for each, size in enumerate(result.shape) if keepdims or each not in axes]
    return reshape(result, shape)


def normalize(
    tensor: Value, ord: Any = "euclidean", axis: Any = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """`tensor` divided by its norm, and that norm, which keeps the dimensions."""
    x = as_tensor(tensor)
    length = norm(x, ord, axis, keepdims=True)
    return x / cast(length, x.dtype), length
