"""Linear systems, inverses, determinants, and the matrix exponential and root, on LAPACK."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from eagerflow import dtypes
from eagerflow.array import casting
from eagerflow.array.casting import cast, conj, imag, real, widened
from eagerflow.array.creation import eye, zeros_like
from eagerflow.array.joining import Gradients, concat
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import (
    Derivatives,
    Joint,
    Keeps,
    keep_all,
    keep_inputs,
    keep_output,
    not_implemented,
)
from eagerflow.core.elementwise import operands
from eagerflow.core.examples import of_all_examples
from eagerflow.core.op import AnyOp, Kernels, Location, Op
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import INEXACT
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Kernel, cuda, lapack
from eagerflow.kernels.cpu import substitution
from eagerflow.linalg.matrices import adjoint as dagger
from eagerflow.linalg.matrices import band_part, diag_part, matrix_transpose
from eagerflow.math.arithmetic import abs
from eagerflow.math.exponentials import log
from eagerflow.math.reductions import reduce_any, reduce_max, reduce_sum


class LogDeterminant(NamedTuple):
    """A determinant as `sign * exp(log_abs_determinant)`."""

    sign: Tensor
    log_abs_determinant: Tensor


def lower_half(size: int) -> np.ndarray:
    """Ones below the diagonal, and halves on it."""
    return np.tri(size) - np.eye(size) / 2


def _solve_gradients(g: Tensor, wanted: list[bool], a: Tensor, x: Tensor) -> list[Tensor | None]:
    for_rhs = solve(a, g, adjoint=True)
    return [-(for_rhs @ dagger(x)) if wanted[0] else None, for_rhs]


def _triangular_gradients(
    g: Tensor, wanted: list[bool], a: Tensor, x: Tensor, lower: bool
) -> list[Tensor | None]:
    for_rhs = triangular_solve(a, g, lower, adjoint=True)
    band = (-1, 0) if lower else (0, -1)
    return [band_part(-(for_rhs @ dagger(x)), *band) if wanted[0] else None, for_rhs]


def _cholesky_gradient(g: Tensor, factor: Tensor) -> Tensor:
    """The gradient is symmetric, as in TensorFlow, although only the lower triangle is read."""
    size = factor.shape[-1]
    middle = (dagger(factor) @ g) * lower_half(size)
    solved = triangular_solve(factor, middle, adjoint=True)
    half = triangular_solve(factor, dagger(solved), adjoint=True)
    return 0.5 * (half + dagger(half))


def _cofactors_gradient(g: Tensor, a: Tensor, cofactors: Tensor) -> Tensor:
    inverse = matrix_transpose(inv(a))
    weight = reduce_sum(g * cofactors, [-2, -1], keepdims=True)
    return weight * inverse - cofactors @ matrix_transpose(g) @ inverse


def _slogdet_gradient(g: Gradients, a: Tensor, outputs: tuple[Tensor, Tensor]) -> Tensor:
    for_sign, factor = (zeros_like(outputs[0]) if each is None else each for each in g)
    if a.dtype.is_complex:  # the sign is the determinant's phase, so it has a gradient too
        factor = casting.complex(real(factor), imag(for_sign * conj(outputs[0])))
    # The singular matrices of a batch get NaN, and leave the others alone.
    is_singular = (outputs[0] == 0.0)[..., None, None]
    regular = where(is_singular, eye(a.shape[-1], dtype=a.dtype), a)
    return factor[..., None, None] * where(is_singular, np.nan, inv(regular, adjoint=True))


def _pinv_gradient(g: Tensor, a: Tensor, rcond: Tensor, p: Tensor) -> Tensor:
    """Golub and Pereyra's formula. One through the SVD would fail where singular values repeat.

    If the cutoff drops values that are not zero, a change in `a` also rotates the kept singular
    vectors towards the dropped ones. That term needs the SVD, and has no derivative here.
    """
    left, right = dagger(g) @ p @ dagger(p), dagger(p) @ p @ dagger(g)
    gradient = left - a @ (p @ left) + right - (right @ p) @ a - dagger(p) @ g @ dagger(p)
    return gradient + PINV_TRUNCATION_GRAD.run((g, a, rcond)) if _truncates(a, rcond) else gradient


def _truncates(a: Tensor, rcond: Tensor) -> bool:
    """Whether `rcond` drops singular values that are larger than rounding error.

    The answer goes to Python, so it is computed without gradients.
    """
    a = widened(casting.stop_gradient(a))
    whole = pinv(a, max(a.shape[-2:]) * dtypes.epsilon(a.dtype))
    return bool(reduce_any(of_all_examples(pinv(a, casting.stop_gradient(rcond)) != whole)))


def _expm_gradient(g: Tensor, a: Tensor) -> Tensor:
    """The gradient is the upper right block of `expm([[adjoint(a), g], [0, adjoint(a)]])`.

    `g` is scaled to a largest element of 1 first, so that its size costs no accuracy.
    """
    size, top = a.shape[-1], dagger(a)
    largest = reduce_max(abs(casting.stop_gradient(g)), [-2, -1], keepdims=True)
    scale = cast(where(largest > 0.0, largest, 1.0), g.dtype)
    block = concat([concat([top, g / scale], -1), concat([zeros_like(top), top], -1)], -2)
    return expm(block)[..., :size, size:] * scale


def _sylvester_gradients(
    g: Tensor, wanted: list[bool], a: Tensor, x: Tensor
) -> list[Tensor | None]:
    for_rhs = SYLVESTER.run((dagger(a), g))
    return [-(for_rhs @ dagger(x) + dagger(x) @ for_rhs) if wanted[0] else None, for_rhs]


_checked_on_gpu = cuda.kernel("linalg.checked")


def matrix_op(
    name: str,
    kernel: Kernel,
    derivatives: Derivatives,
    keeps: Keeps,
    on_cpu: Kernel | None = None,
    **traits: Any,
) -> AnyOp:
    """Declares an op whose kernel is LAPACK's, and on a GPU cuSOLVER's."""
    traits["fast"] = Kernels(cpu=on_cpu, cuda=functools.partial(_checked_on_gpu, kernel))
    return Op(name, kernel, [INEXACT], derivatives, keeps, widens=True, may_fail=True, **traits)


def _keep_matrix_and_solution(inputs: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor, Tensor]:
    return inputs[0], output


SOLVE: Op[Tensor] = matrix_op(
    "MatrixSolve", lapack.solve, Joint(_solve_gradients), _keep_matrix_and_solution, broadcasts=True
)
TRIANGULAR_SOLVE: Op[Tensor, bool] = matrix_op(
    "MatrixTriangularSolve",
    lapack.triangular_solve,
    Joint(_triangular_gradients),
    _keep_matrix_and_solution,
    broadcasts=True,
    attrs=("lower",),
    on_cpu=substitution.triangular_solve,
)
CHOLESKY: Op[Tensor] = matrix_op(
    "Cholesky", lapack.cholesky, [_cholesky_gradient], keep_output, reads_one_triangle=True
)
INVERSE: Op[Tensor] = matrix_op(
    "MatrixInverse", np.linalg.inv, [lambda g, y: -(dagger(y) @ g @ dagger(y))], keep_output
)
COFACTORS: Op[Tensor] = matrix_op(
    "Cofactors", lapack.cofactors, [_cofactors_gradient], keep_all, holomorphic=True
)
DETERMINANT: Op[Tensor] = matrix_op(
    "MatrixDeterminant",
    np.linalg.det,
    [lambda g, a: g[..., None, None] * COFACTORS.run((a,))],
    keep_inputs,
    holomorphic=True,
)
SLOGDET: Op[tuple[Tensor, Tensor]] = matrix_op(
    "LogMatrixDeterminant", lapack.slogdet, [_slogdet_gradient], keep_all
)
PINV_TRUNCATION_GRAD: Op[Tensor] = matrix_op(
    "PinvTruncationGrad",
    lapack.pinv_truncation_gradient,
    [
        lambda h, g, a, rcond: dagger(PINV_TRUNCATION_GRAD.run((dagger(h), a, rcond))),
        not_implemented("a truncated Pinv, a second time,"),
        None,
    ],
    keep_inputs,
)
PINV: Op[Tensor] = matrix_op("Pinv", lapack.pinv, [_pinv_gradient, None], keep_all)
EXPM: Op[Tensor] = matrix_op(
    "MatrixExponential", lapack.expm, [_expm_gradient], keep_inputs, location=Location.HOST
)
# The derivative of a square root is the `x` that solves `root @ x + x @ root == change`. Solving
# that needs no eigenvectors.
SYLVESTER: Op[Tensor] = matrix_op(
    "MatrixSquareRootGrad",
    lapack.sylvester,
    Joint(_sylvester_gradients),
    _keep_matrix_and_solution,
    broadcasts=True,
    location=Location.HOST,
)
SQRTM: Op[Tensor] = matrix_op(
    "MatrixSquareRoot",
    lapack.sqrtm,
    [lambda g, root: SYLVESTER.run((dagger(root), g))],
    keep_output,
    location=Location.HOST,
)


def solve(
    matrix: TensorLike, rhs: TensorLike, adjoint: bool = False, name: str | None = None
) -> Tensor:
    """Solves `matrix @ x == rhs` for `x`. A singular matrix raises `InvalidArgumentError`."""
    a, b = operands(SOLVE.name, (matrix, rhs))
    return SOLVE.run((dagger(a) if adjoint else a, b))


def triangular_solve(
    matrix: TensorLike,
    rhs: TensorLike,
    lower: bool = True,
    adjoint: bool = False,
    name: str | None = None,
) -> Tensor:
    """`solve` for a triangular matrix. The other triangle is not read."""
    a, b = operands(TRIANGULAR_SOLVE.name, (matrix, rhs))
    return TRIANGULAR_SOLVE.run((dagger(a) if adjoint else a, b), (bool(lower) != bool(adjoint),))


def cholesky(input: TensorLike, name: str | None = None) -> Tensor:
    """The lower triangular `L` with `L @ adjoint(L) == input`; NaN unless positive definite."""
    return CHOLESKY.run((as_tensor(input),))


def cholesky_solve(chol: TensorLike, rhs: TensorLike, name: str | None = None) -> Tensor:
    """`solve` for the matrix whose Cholesky factor is `chol`."""
    chol, rhs = operands("CholeskySolve", (chol, rhs))
    return triangular_solve(chol, triangular_solve(chol, rhs), adjoint=True)


def inv(input: TensorLike, adjoint: bool = False, name: str | None = None) -> Tensor:
    """The inverse. A singular matrix raises `InvalidArgumentError`."""
    return INVERSE.run((dagger(input) if adjoint else as_tensor(input),))


def det(input: TensorLike, name: str | None = None) -> Tensor:
    """The determinant. Its second derivative needs a matrix that is not singular."""
    return DETERMINANT.run((as_tensor(input),))


def slogdet(input: TensorLike, name: str | None = None) -> LogDeterminant:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return LogDeterminant(*SLOGDET.run((as_tensor(input),)))


def logdet(matrix: TensorLike, name: str | None = None) -> Tensor:
    """The logarithm of the determinant of a positive definite matrix."""
    return 2.0 * reduce_sum(log(diag_part(cholesky(matrix))), -1)


def pinv(
    a: TensorLike,
    rcond: TensorLike | None = None,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` times the greatest count as zero."""
    a = as_tensor(a)
    if a.ndim < 2:
        raise ValueError(f"pinv needs rank 2 or more, not {a._describe()}.")
    if a.dtype not in dtypes.INEXACT:
        raise TypeError(f"pinv needs floats or complex numbers, not {a._describe()}.")
    if rcond is None:
        rcond = 10 * max(a.shape[-2:]) * dtypes.epsilon(a.dtype)
    cutoff = cast(rcond, a.dtype)
    try:
        shape = (*np.broadcast_shapes(cutoff._array.shape, a._array.shape[:-2]), *a.shape[-2:])
    except ValueError:
        raise ValueError(
            f"pinv needs one rcond, or one for each matrix of {a._describe()}, not {cutoff.shape}."
        ) from None
    a = a if shape == a._array.shape else broadcast_to(a, shape)
    return PINV.run((a, cutoff))


def lstsq(
    matrix: TensorLike,
    rhs: TensorLike,
    l2_regularizer: TensorLike = 0.0,
    fast: bool = True,
    name: str | None = None,
) -> Tensor:
    """The `x` that minimises `|matrix @ x - rhs|² + l2_regularizer |x|²`; of several, the least.

    `fast` solves the normal equations, which needs full rank and squares the condition number.
    Otherwise, and without a regularizer, the pseudo-inverse is used.
    """
    a, b = operands("MatrixSolveLs", (matrix, rhs))
    if a.ndim < 2 or b.ndim < 2 or a.shape[-2] != b.shape[-2]:
        raise InvalidArgumentError(f"MatrixSolveLs({a._describe()}, {b._describe()}): rows differ.")
    if a.dtype not in dtypes.INEXACT:
        raise InvalidArgumentError(f"MatrixSolveLs needs floats or complex, not {a._describe()}.")
    if not fast and isinstance(l2_regularizer, int | float) and l2_regularizer == 0:
        return pinv(a, min(a.shape[-2:]) * dtypes.epsilon(a.dtype)) @ b
    rows, columns = a.shape[-2:]
    ridge = cast(l2_regularizer, a.dtype) * eye(min(rows, columns), dtype=a.dtype)
    if rows >= columns:
        return cholesky_solve(cholesky(dagger(a) @ a + ridge), dagger(a) @ b)
    return dagger(a) @ cholesky_solve(cholesky(a @ dagger(a) + ridge), b)


def expm(input: TensorLike, name: str | None = None) -> Tensor:
    """The matrix exponential."""
    return EXPM.run((as_tensor(input),))


def sqrtm(input: TensorLike, name: str | None = None) -> Tensor:
    """The principal square root. For a real matrix with a negative eigenvalue, it is NaN."""
    return SQRTM.run((as_tensor(input),))
