"""Parts of matrices, and small products. Everything works on batches."""

from __future__ import annotations

import math

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import conj
from eagerflow.array.creation import ones_like
from eagerflow.array.joining import stack, unstack
from eagerflow.array.selecting import keep_where, where
from eagerflow.array.shaping import expand_dims, move_axis, reshape, squeeze
from eagerflow.core.conversion import as_int, as_ints, as_tensor
from eagerflow.core.derivatives import keep_shape
from eagerflow.core.elementwise import operands
from eagerflow.core.op import Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.kernels import Array, Shape
from eagerflow.math.products import matmul
from eagerflow.math.reductions import reduce_sum


def _on_diagonal(values: Array, offset: int, shape: Shape) -> Array:
    result = np.zeros(values.shape[:-1] + shape[-2:], values.dtype, like=values)
    if result.diagonal(offset, -2, -1).shape != values.shape:
        raise ValueError(f"it is not diagonal {offset} of a {shape[-2]} by {shape[-1]} matrix")
    steps = np.arange(values.shape[-1], like=values)
    result[..., steps + max(-offset, 0), steps + max(offset, 0)] = values
    return result


DIAG: Op[Tensor, int, Shape] = Op(
    "MatrixDiagV3",
    _on_diagonal,
    [dtypes.ANY],
    [lambda g, offset, shape: DIAG_PART.run((g,), (offset,))],
    linear=True,
    attrs=("offset", "shape"),
)
DIAG_PART: Op[Tensor, int] = Op(
    "MatrixDiagPartV3",
    lambda x, offset: x.diagonal(offset, -2, -1),
    [dtypes.ANY],
    [lambda g, shape, offset: DIAG.run((g,), (offset, shape))],
    keep_shape,
    linear=True,
    attrs=("offset",),
)


def _one_offset(k: TensorLike) -> int:
    offsets = set(as_ints(k))
    if len(offsets) != 1:
        raise errors.UnimplementedError("k must name one diagonal: bands are not supported.")
    return offsets.pop()


def diag(
    diagonal: TensorLike,
    name: str = "diag",
    k: TensorLike = 0,
    num_rows: TensorLike = -1,
    num_cols: TensorLike = -1,
    padding_value: TensorLike = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Matrices with these values on diagonal `k`, which is above the main one if positive."""
    x, offset = as_tensor(diagonal), _one_offset(k)
    rows, columns = as_int(num_rows), as_int(num_cols)
    if not x.ndim:
        raise errors.InvalidArgumentError("MatrixDiagV3: the diagonal must not be a scalar.")
    least_rows, least_columns = x.shape[-1] + max(-offset, 0), x.shape[-1] + max(offset, 0)
    if rows == columns == -1:
        rows = columns = max(least_rows, least_columns)
    shape = least_rows if rows == -1 else rows, least_columns if columns == -1 else columns
    attrs = offset, shape
    if isinstance(padding_value, int | float) and padding_value == 0:
        return DIAG.run((x,), attrs)
    is_on_diagonal = DIAG.run((ones_like(x, dtypes.bool),), attrs)
    return where(is_on_diagonal, DIAG.run((x,), attrs), padding_value)


def diag_part(
    input: TensorLike,
    name: str = "diag_part",
    k: TensorLike = 0,
    padding_value: TensorLike = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Diagonal `k` of each matrix. One diagonal needs no padding or alignment."""
    return DIAG_PART.run((as_tensor(input),), (_one_offset(k),))


def tensor_diag(diagonal: TensorLike, name: str | None = None) -> Tensor:
    """A tensor of twice the rank, with `diagonal[i, j]` at `[i, j, i, j]` and zeros elsewhere."""
    x = as_tensor(diagonal)
    if not x.ndim:
        raise errors.InvalidArgumentError("Diag: the diagonal must not be a scalar.")
    return reshape(diag(reshape(x, [x._array.size])), 2 * x._array.shape)


def tensor_diag_part(input: TensorLike, name: str | None = None) -> Tensor:
    """The elements at `[i, j, i, j]`, for a tensor whose shape is some shape twice."""
    x = as_tensor(input)
    shape = x._array.shape[: x.ndim // 2]
    if x._array.shape != 2 * shape:
        raise errors.InvalidArgumentError(
            f"DiagPart({x._describe()}): the two halves of the shape must be equal."
        )
    return reshape(diag_part(reshape(x, 2 * [math.prod(shape)])), shape)


def set_diag(
    input: TensorLike,
    diagonal: TensorLike,
    name: str = "set_diag",
    k: TensorLike = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """The matrices with other values on diagonal `k`."""
    x, values = operands("MatrixSetDiagV3", (input, diagonal))
    if diag_part(x, k=k).shape != values.shape:
        raise errors.InvalidArgumentError(
            f"MatrixSetDiagV3({x._describe()}, {values._describe()}): it is not that diagonal."
        )
    attrs = _one_offset(k), x._array.shape
    return where(np.eye(x.shape[-2], x.shape[-1], attrs[0], bool), DIAG.run((values,), attrs), x)


def band_part(
    input: TensorLike, num_lower: TensorLike, num_upper: TensorLike, name: str | None = None
) -> Tensor:
    """The matrices with only a band kept, and zeros elsewhere.

    The band has `num_lower` diagonals below the main one and `num_upper` above it. A negative count
    keeps that whole triangle.
    """
    x, lower, upper = as_tensor(input), as_int(num_lower), as_int(num_upper)
    if x.ndim < 2 or lower > x.shape[-2] or upper > x.shape[-1]:
        raise errors.InvalidArgumentError(
            f"MatrixBandPart({x._describe()}): no band {lower, upper}."
        )
    rows, columns = x._array.shape[-2:]
    inside = np.tri(rows, columns, columns if upper < 0 else upper, bool)
    inside &= ~np.tri(rows, columns, -1 - (rows if lower < 0 else lower), bool)
    return where(inside, x, False) if x.dtype.is_bool else keep_where(as_tensor(inside), x)


def trace(x: TensorLike, name: str | None = None) -> Tensor:
    """The sum of the main diagonal."""
    return reduce_sum(diag_part(x), -1)


def matrix_transpose(
    a: TensorLike, name: str = "matrix_transpose", conjugate: bool = False
) -> Tensor:
    """The last two axes swapped."""
    x = conj(a) if conjugate else as_tensor(a)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose needs rank 2 or more, not {x._describe()}.")
    return move_axis(x, -1, -2)


def adjoint(matrix: TensorLike, name: str | None = None) -> Tensor:
    """The conjugate transpose."""
    return matrix_transpose(matrix, conjugate=True)


def matvec(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    adjoint_a: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """The product of matrices and vectors. The sparse flags are hints without effect."""
    a, b = operands("MatVec", (a, b))
    return squeeze(matmul(a, expand_dims(b, -1), transpose_a, adjoint_a=adjoint_a), -1)


def cross(a: TensorLike, b: TensorLike, name: str | None = None) -> Tensor:
    """The cross product of vectors along the last axis."""
    a, b = operands("Cross", (a, b))
    if a.shape != b.shape or a.shape[-1:] != [3]:
        raise errors.InvalidArgumentError(
            f"Cross({a._describe()}, {b._describe()}): the shapes must be equal, and end in 3."
        )
    (a0, a1, a2), (b0, b1, b2) = unstack(a, axis=-1), unstack(b, axis=-1)
    return stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], -1)
