"""Decompositions, solves and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import eagerflow as tf
from eagerflow import dtypes
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.nest import Structure
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import Axis, as_axes, as_float, as_floats, convert_to_tensor
from keras_eagerflow.src.ops.numpy.shapes import expand_dims, moveaxis


def cholesky(x: TensorLike, upper: bool = False) -> Tensor:
    factor = tf.linalg.cholesky(as_float(x))
    tf.debugging.Assert(~tf.reduce_any(factor != factor), ["The matrix is not positive definite."])
    return tf.linalg.adjoint(factor) if upper else factor


def cholesky_inverse(x: TensorLike, upper: bool = False) -> Tensor:
    factor = as_float(x)
    one = tf.eye(factor.shape[-1], batch_shape=factor.shape[:-2], dtype=factor.dtype)
    inverse = tf.linalg.triangular_solve(factor, one, lower=not upper)
    return tf.matmul(inverse, inverse, adjoint_a=not upper, adjoint_b=upper)


def det(x: TensorLike) -> Tensor:
    return tf.linalg.det(as_float(x))


def inv(x: TensorLike) -> Tensor:
    return tf.linalg.inv(as_float(x))


def eig(x: TensorLike) -> tuple[Tensor, ...]:
    return tuple(tf.linalg.eig(as_float(x)))


def eigh(x: TensorLike) -> tuple[Tensor, ...]:
    return tuple(tf.linalg.eigh(as_float(x)))


def lu_factor(x: TensorLike) -> tuple[Tensor, Tensor]:
    """As on TensorFlow, the second result says where each row went."""
    factors, order = tf.linalg.lu(as_float(x))
    return factors, tf.argsort(order)


def qr(x: TensorLike, mode: str = "reduced") -> tuple[Tensor, ...]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"The mode of qr must be 'reduced' or 'complete', not {mode!r}.")
    return tuple(tf.linalg.qr(as_float(x), mode == "complete"))


def svd(
    x: TensorLike, full_matrices: bool = True, compute_uv: bool = True
) -> Tensor | tuple[Tensor, ...]:
    if not compute_uv:
        return tf.linalg.svd(as_float(x), compute_uv=False)
    values, left, right = tf.linalg.svd(as_float(x), full_matrices)
    return left, values, tf.linalg.adjoint(right)


def _for_vectors_too(
    function: Callable[[Tensor, Tensor], Tensor], a: TensorLike, b: TensorLike
) -> Tensor:
    a, b = as_floats(a, b)
    return function(a, b[..., None])[..., 0] if b.ndim == a.ndim - 1 else function(a, b)


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    return _for_vectors_too(tf.linalg.solve, a, b)


def solve_triangular(a: TensorLike, b: TensorLike, lower: bool = False) -> Tensor:
    return _for_vectors_too(lambda a, b: tf.linalg.triangular_solve(a, b, lower), a, b)


def pinv(x: TensorLike, rcond: TensorLike | None = None) -> Tensor:
    return tf.linalg.pinv(as_float(x), rcond)


def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> Tensor:
    def solved(a: Tensor, b: Tensor) -> Tensor:
        epsilon = dtypes.epsilon(a.dtype)
        cutoff = epsilon * max(a.shape) if rcond is None else epsilon if rcond < 0 else rcond
        return pinv(a, cutoff) @ b

    return _for_vectors_too(solved, a, b)


def matrix_rank(x: TensorLike, tol: TensorLike | None = None) -> Tensor:
    return tf.linalg.matrix_rank(as_float(x), tol)


def matrix_power(x: TensorLike, n: int) -> Tensor:
    square = inv(x) if n < 0 else convert_to_tensor(x)
    result = tf.eye(square.shape[-1], batch_shape=square.shape[:-2], dtype=square.dtype)
    for bit in f"{abs(n):b}":
        result = result @ result @ square if bit == "1" else result @ result
    return result


def _vector_norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    sizes = tf.abs(x)
    if order in (math.inf, -math.inf):
        return (tf.reduce_max if order > 0 else tf.reduce_min)(sizes, axes)
    if order == 0:
        return tf.reduce_sum(tf.cast(sizes != 0, sizes.dtype), axes)
    if order == 2:
        return tf.math.reduce_euclidean_norm(sizes, axes)
    if order > 0:  # this does not overflow, and has a finite gradient at 0
        (axis,) = axes
        return tf.norm(sizes, order, axis)
    return tf.reduce_sum(sizes**order, axes) ** (1 / order)


def _matrix_norm(x: Tensor, order: float | str) -> Tensor:
    if order in ("nuc", 2, -2):
        sizes = tf.linalg.svd(x, compute_uv=False)
    elif order in (1, -1, math.inf, -math.inf):
        sizes = tf.reduce_sum(tf.abs(x), -2 if order in (1, -1) else -1)
    else:
        raise ValueError(f"There is no matrix norm of the order {order!r}.")
    if isinstance(order, str):
        return tf.reduce_sum(sizes, -1)
    return tf.reduce_max(sizes, -1) if order > 0 else tf.reduce_min(sizes, -1)


def norm(
    x: TensorLike, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False
) -> Tensor:
    x = as_float(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        found = _vector_norm(x, 2, axes)
    elif len(axes) == 2:
        found = _matrix_norm(moveaxis(x, axes, (-2, -1)), ord)
    elif len(axes) == 1 and not isinstance(ord, str):
        found = _vector_norm(x, ord, axes)
    else:
        raise ValueError(f"There is no norm of the order {ord!r} over {len(axes)} axes.")
    return expand_dims(found, axes) if keepdims else found


def jvp(
    fun: Callable[..., Structure], primals: Structure, tangents: Structure, has_aux: bool = False
) -> tuple[Structure, ...]:
    points, directions = private.map_structure(convert_to_tensor, (tuple(primals), tuple(tangents)))
    points = private.map_structure(tf.identity, points)  # one tensor may be given twice
    with tf.autodiff.ForwardAccumulator(points, directions) as accumulator:
        result, *aux = fun(*points) if has_aux else (fun(*points),)
    return result, accumulator.jvp(result, "zero"), *aux
