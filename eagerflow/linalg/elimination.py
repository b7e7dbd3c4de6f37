"""The LU decomposition, and what is computed from its factors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.creation import eye
from eagerflow.array.gathering import take
from eagerflow.array.joining import Gradients
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to
from eagerflow.core.conversion import as_indices, as_tensor
from eagerflow.core.derivatives import keep_output
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels import lapack
from eagerflow.linalg.matrices import adjoint, band_part
from eagerflow.linalg.solvers import matrix_op, triangular_solve


class Lu(NamedTuple):
    """Both triangles in one matrix, and the order `p` of the rows that their product has."""

    lu: Tensor
    p: Tensor


def _below_diagonal(matrix: Tensor) -> np.ndarray:
    return np.tri(matrix.shape[-1], k=-1, dtype=bool)


def _lower(factors: Tensor) -> Tensor:
    return where(_below_diagonal(factors), factors, eye(factors.shape[-1], dtype=factors.dtype))


def _upper(factors: Tensor) -> Tensor:
    return band_part(factors, 0, -1)


def _rows_in_order(matrix: Tensor, order: Tensor) -> Tensor:
    batch = np.broadcast_shapes(matrix._array.shape[:-2], order._array.shape[:-1])
    matrix = broadcast_to(matrix, (*batch, *matrix.shape[-2:]))
    return take(matrix, broadcast_to(order, (*batch, order.shape[-1])), len(batch), len(batch))


def _lu_gradient(g: Gradients, outputs: tuple[Tensor, Tensor], index_type: np.dtype) -> Tensor:
    (factors, order), for_factors = outputs, g[0]
    assert for_factors is not None
    lower, upper = _lower(factors), _upper(factors)
    inner = where(
        _below_diagonal(factors), adjoint(lower) @ for_factors, for_factors @ adjoint(upper)
    )
    solved = triangular_solve(lower, inner, adjoint=True)
    gradient = adjoint(triangular_solve(upper, adjoint(solved), lower=False))
    return _rows_in_order(gradient, INVERSE_ORDER.run((order,)))


def _inverse_order(order: np.ndarray) -> np.ndarray:
    if (np.sort(order, -1) != np.arange(order.shape[-1])).any():
        raise ValueError("perm must hold the number of each row once")
    return order.argsort(-1)


LU: Op[tuple[Tensor, Tensor], np.dtype] = matrix_op(
    "Lu", lapack.lu, [_lu_gradient], keep_output, attrs=("index_type",), location=Location.HOST
)
INVERSE_ORDER: Op[Tensor] = Op(
    "LuInversePermutation", _inverse_order, [dtypes.INDEX], location=Location.HOST, may_fail=True
)


def lu(input: TensorLike, output_idx_type: DTypeLike = dtypes.int32, name: str | None = None) -> Lu:
    """The LU decomposition: `lu, p` with `L @ U == input[p]`.

    `U` is the upper triangle of `lu`. `L` is the rest, with ones on its diagonal. A singular matrix
    raises `InvalidArgumentError`.
    """
    index_type = dtypes.as_dtype(output_idx_type)
    if index_type not in dtypes.INDEX:
        raise errors.InvalidArgumentError(
            f"Lu: output_idx_type must be int32 or int64, not {index_type.name}."
        )
    return Lu(*LU.run((as_tensor(input),), (dtypes.numpy_dtype(index_type),)))


def _checked(lower_upper: TensorLike, perm: TensorLike) -> Lu:
    factors, order = as_tensor(lower_upper), as_indices(perm)
    has_one_for_each = factors.ndim == order.ndim + 1
    if not has_one_for_each or factors._array.shape[-2:] != 2 * order._array.shape[-1:]:
        raise ValueError(
            "lower_upper must hold square matrices, and perm a vector for each that is as long: "
            f"not {factors._describe()} and {order._describe()}."
        )
    return Lu(factors, order)


def lu_solve(
    lower_upper: TensorLike,
    perm: TensorLike,
    rhs: TensorLike,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """`solve`, from the results of `lu`. `validate_args` checks that `perm` is a permutation."""
    factors, b = operands("LuSolve", (lower_upper, rhs))
    factors, order = _checked(factors, perm)
    if b.ndim < 2 or b.shape[-2] != factors.shape[-1]:
        raise ValueError(
            f"rhs must be a matrix with the rows of {factors._describe()}, not {b._describe()}."
        )
    if validate_args:
        INVERSE_ORDER.run((order,))
    solved = triangular_solve(_lower(factors), _rows_in_order(b, order))
    return triangular_solve(factors, solved, lower=False)


def lu_matrix_inverse(
    lower_upper: TensorLike, perm: TensorLike, validate_args: bool = False, name: str | None = None
) -> Tensor:
    """`inv`, from the results of `lu`. `validate_args` checks that `perm` is a permutation."""
    factors, order = _checked(lower_upper, perm)
    return lu_solve(factors, order, eye(factors.shape[-1], dtype=factors.dtype), validate_args)


def lu_reconstruct(
    lower_upper: TensorLike, perm: TensorLike, validate_args: bool = False, name: str | None = None
) -> Tensor:
    """The matrix that `lu` was given. `perm` is checked, whatever `validate_args` says."""
    factors, order = _checked(lower_upper, perm)
    return _rows_in_order(_lower(factors) @ _upper(factors), INVERSE_ORDER.run((order,)))
