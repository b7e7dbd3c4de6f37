"""cuSOLVER, and cuBLAS's solvers, on LAPACK. Matrices are column-major, and pivots count from 1."""

import numpy as np
from scipy import linalg

from tests.cuda.emulator.libraries import DATA_TYPES, emulates, matrix, pointers, vector

_LOWER = 0


def _lapack(name, dtype):
    return linalg.get_lapack_funcs(name, dtype=dtype)


def _integers(address, count=1):
    return vector(address, count, np.int32)


def _reals(address, count, dtype):
    return vector(address, count, np.finfo(dtype).dtype)


@emulates("cusolverGetProperty", is_work=False)
def _version(part: int, value):
    _integers(value)[0] = (12, 0, 0)[part]


# The size of a workspace is each of these functions' last argument.
for _pattern, _position in {
    "getrf": 5,
    "potrf": 5,
    "geqrf": 5,
    "(?:or|un)gqr": 7,
    "gesvd": 3,
    "(?:sy|he)evjBatched": 7,
    "gesvdjBatched": 11,
}.items():
    emulates(f"cusolverDn[SDCZ]{_pattern}_bufferSize", is_work=False)(
        lambda *words, at=_position: _integers(words[at]).fill(1)
    )
emulates("cusolverDnX(?:syevd|syevBatched)_bufferSize", is_work=False)(
    lambda *words: [vector(x, 1, np.int64).fill(1) for x in words[11:13]]
)
emulates("cusolverDnXgeev_bufferSize", is_work=False)(
    lambda *words: [vector(x, 1, np.int64).fill(1) for x in words[17:19]]
)


@emulates("cusolverDn([SDCZ])getrf")
def _lu(dtype, handle, m: int, n: int, a, lda: int, work, pivots, info):
    x = matrix(a, m, n, lda, dtype)
    x[...], swaps, _integers(info)[0] = _lapack("getrf", dtype)(x)
    _integers(pivots, len(swaps))[:] = swaps + 1


@emulates("cublas([SDCZ])getrfBatched")
def _batched_lu(dtype, handle, n: int, matrices, lda: int, pivots, info, count: int):
    for i, a in enumerate(pointers(matrices, count)):
        _lu(dtype, handle, n, n, a, lda, 0, pivots + 4 * n * i, info + 4 * i)


@emulates("cusolverDn([SDCZ])getrs")
def _lu_solve(dtype, handle, flip: int, n: int, width: int, a, lda: int, pivots, b, ldb: int, info):
    x, factors = matrix(b, n, width, ldb, dtype), matrix(a, n, n, lda, dtype)
    solve = _lapack("getrs", dtype)
    x[...], _integers(info)[0] = solve(factors, _integers(pivots, n) - 1, x, trans=flip)


@emulates("cublas([SDCZ])getrsBatched")
def _batched_lu_solve(
    dtype, handle, flip: int, n: int, width: int, matrices, lda: int, pivots, sides, ldb: int,
    info, count: int,
):  # fmt: skip
    for i, (a, b) in enumerate(zip(pointers(matrices, count), pointers(sides, count), strict=True)):
        _lu_solve(dtype, handle, flip, n, width, a, lda, pivots + 4 * n * i, b, ldb, info)


@emulates("cublas([SDCZ])getriBatched")
def _batched_inverse(
    dtype, handle, n: int, matrices, lda: int, pivots, results, ldc: int, info, count: int
):
    for i, (a, c) in enumerate(
        zip(pointers(matrices, count), pointers(results, count), strict=True)
    ):
        factors, swaps = matrix(a, n, n, lda, dtype), _integers(pivots + 4 * n * i, n) - 1
        inverse, _integers(info, count)[i] = _lapack("getri", dtype)(factors, swaps)
        matrix(c, n, n, ldc, dtype)[...] = inverse


@emulates("cublas([SDCZ])trsm")
def _triangular_solve(
    dtype, handle, side: int, part: int, flip: int, is_unit: int, m: int, n: int, alpha,
    a, lda: int, b, ldb: int,
):  # fmt: skip
    x, solve = matrix(b, m, n, ldb, dtype), linalg.get_blas_funcs("trsm", dtype=dtype)
    triangle = matrix(a, m, m, lda, dtype)
    x[...] = solve(vector(alpha, 1, dtype)[0], triangle, x, side, part == _LOWER, flip, is_unit)


@emulates("cublas([SDCZ])trsmBatched")
def _batched_triangular_solve(
    dtype, handle, side: int, part: int, flip: int, is_unit: int, m: int, n: int, alpha,
    matrices, lda: int, sides, ldb: int, count: int,
):  # fmt: skip
    for a, b in zip(pointers(matrices, count), pointers(sides, count), strict=True):
        _triangular_solve(dtype, handle, side, part, flip, is_unit, m, n, alpha, a, lda, b, ldb)


@emulates("cusolverDn([SDCZ])potrf")
def _cholesky(dtype, handle, part: int, n: int, a, lda: int, work, size: int, info):
    x = matrix(a, n, n, lda, dtype)
    x[...], _integers(info)[0] = _lapack("potrf", dtype)(x, lower=part == _LOWER, clean=False)


@emulates("cusolverDn([SDCZ])potrfBatched")
def _batched_cholesky(dtype, handle, part: int, n: int, matrices, lda: int, info, count: int):
    for i, a in enumerate(pointers(matrices, count)):
        _cholesky(dtype, handle, part, n, a, lda, 0, 0, info + 4 * i)


@emulates("cusolverDn([SDCZ])geqrf")
def _reflectors(dtype, handle, m: int, n: int, a, lda: int, tau, work, size: int, info):
    x = matrix(a, m, n, lda, dtype)
    x[...], vector(tau, min(m, n), dtype)[:], _, _integers(info)[0] = _lapack("geqrf", dtype)(x)


@emulates("cusolverDn([SDCZ])(?:or|un)gqr")
def _basis(dtype, handle, m: int, n: int, k: int, a, lda: int, tau, work, size: int, info):
    x = matrix(a, m, n, lda, dtype)
    x[...], _, _integers(info)[0] = _lapack("orgqr", dtype)(x, vector(tau, k, dtype))


@emulates("cusolverDn([SDCZ])gesvd")
def _svd(
    dtype, handle, job_u: int, job_v: int, m: int, n: int, a, lda: int, s, u, ldu: int,
    vh, ldv: int, work, size: int, real_work, info,
):  # fmt: skip
    assert m >= n
    job_u, job_v = chr(job_u & 255), chr(job_v & 255)
    left, _reals(s, n, dtype)[:], right = np.linalg.svd(matrix(a, m, n, lda, dtype), job_u == "A")
    for job, result, place in (job_u, left, (u, ldu)), (job_v, right, (vh, ldv)):
        address, leading = (a, lda) if job == "O" else place  # "O" overwrites the input
        if job != "N":
            matrix(address, *result.shape, leading, dtype)[...] = result
    _integers(info)[0] = 0


@emulates("cusolverDn([SDCZ])gesvdjBatched")
def _batched_svd(
    dtype, handle, job: int, m: int, n: int, a, lda: int, s, u, ldu: int, v, ldv: int,
    work, size: int, info, settings, count: int,
):  # fmt: skip
    assert max(m, n) <= 32
    for i in range(count):
        step = i * dtype.itemsize
        left, values, right = np.linalg.svd(matrix(a + step * lda * n, m, n, lda, dtype))
        _reals(s, count * len(values), dtype).reshape(count, -1)[i] = values
        matrix(u + step * ldu * m, m, m, ldu, dtype)[...] = left
        matrix(v + step * ldv * n, n, n, ldv, dtype)[...] = right.conj().T
    _integers(info, count)[:] = 0


@emulates("cusolverDn([SDCZ])(?:sy|he)evjBatched")
def _batched_eigh(
    dtype, handle, job: int, part: int, n: int, a, lda: int, w, work, size: int, info, settings,
    count: int,
):  # fmt: skip
    for i, values in enumerate(_reals(w, count * n, dtype).reshape(count, n)):
        x = matrix(a + i * dtype.itemsize * lda * n, n, n, lda, dtype)
        values[:], x[...] = np.linalg.eigh(x, "L" if part == _LOWER else "U")
    _integers(info, count)[:] = 0


@emulates("cusolverDnXsyevd")
def _eigh(
    handle, settings, job: int, part: int, n, a_type: int, a, lda, w_type: int, w, compute: int,
    work, size, host_work, host_size, info,
):  # fmt: skip
    _batched_eigh(np.dtype(DATA_TYPES[a_type]), handle, job, part, n, a, lda, w, 0, 0, info, 0, 1)


@emulates("cusolverDnXgeev")
def _eig(
    handle, settings, job_left: int, job_right: int, n, a_type: int, a, lda, w_type: int, w,
    left_type: int, left, ldl, right_type: int, right, ldr, compute: int,
    work, size, host_work, host_size, info,
):  # fmt: skip
    dtype = np.dtype(DATA_TYPES[a_type])
    found = _lapack("geev", dtype)(matrix(a, n, n, lda, dtype), compute_vl=False)
    *parts, _, matrix(right, n, n, ldr, dtype)[...], _integers(info)[0] = found
    vector(w, n, DATA_TYPES[w_type])[:] = parts[0] + 1j * parts[1] if len(parts) == 2 else parts[0]
