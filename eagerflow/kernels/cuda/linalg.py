"""Decompositions and solves. Most are `kernels.lapack`'s, which NumPy hands to `cupy.linalg`."""

from __future__ import annotations

import cupy
import cupyx
import numpy as np

from eagerflow.interrupts import imported
from eagerflow.kernels import Array, Kernel, lapack
from eagerflow.kernels.cuda.source import is_half
from eagerflow.kernels.precision import in_float32


def _on_host(kernel: Kernel, *args: object) -> Array | tuple[Array, ...]:
    result = kernel(*[x.get() if isinstance(x, cupy.ndarray) else x for x in args])
    return tuple(map(cupy.asarray, result)) if isinstance(result, tuple) else cupy.asarray(result)


def checked(portable: Kernel, *args: Array) -> Array | tuple[Array, ...]:
    """Runs a kernel on the GPU. If cuSOLVER reports a fault, the CPU gives the error or NaNs."""
    arrays = [x for x in args if isinstance(x, cupy.ndarray)]

    def run(*given: Array) -> Array | tuple[Array, ...]:
        if all(x.size for x in arrays):
            try:
                with cupyx.errstate(linalg="raise"):
                    return _GPU_VERSIONS.get(portable, portable)(*given)
            except np.linalg.LinAlgError:
                pass
        return _on_host(portable, *given)

    dtype = arrays[0].dtype
    return (in_float32(run, dtype, len(arrays)) if is_half(dtype) else run)(*args)


def _of_one_batch(matrix: Array, rhs: Array) -> list[Array]:
    """Both operands, broadcast to one batch shape, since CuPy's solvers do not broadcast."""
    lapack.check_system(matrix, rhs)
    batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    return [cupy.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, rhs)]


def _triangular_solve(matrix: Array, rhs: Array, lower: bool) -> Array:
    solve = imported("cupyx.scipy.linalg").solve_triangular
    return solve(*_of_one_batch(matrix, rhs), lower=lower)


def _eig(matrix: Array) -> tuple[Array, Array]:
    """`lapack.eig` with the vectors scaled as LAPACK's are, which cuSOLVER does not promise."""
    values, vectors = lapack.eig(matrix)
    largest = np.take_along_axis(vectors, abs(vectors).argmax(-2)[..., None, :], -2)
    phase = np.where(largest.imag == 0, 1, largest / abs(largest))
    return values, vectors / (phase * np.linalg.norm(vectors, axis=-2, keepdims=True))


_GPU_VERSIONS: dict[Kernel, Kernel] = {
    lapack.solve: lambda matrix, rhs: cupy.linalg.solve(*_of_one_batch(matrix, rhs)),
    lapack.triangular_solve: _triangular_solve,
    lapack.cholesky: cupy.linalg.cholesky,
    lapack.eig: _eig,
}
