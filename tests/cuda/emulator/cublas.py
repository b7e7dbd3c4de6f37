"""cuBLAS on NumPy. Its batched solvers are with cuSOLVER's."""

import numpy as np

from tests.cuda.emulator.libraries import DATA_TYPES, emulates, matrix, pointers, vector

_COMPUTE_16F, _COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 64, 68, 70, 77
# What the library accepts: the type of the operands, that of the result, and that of the sums.
_COMBINATIONS = {
    *[(half, out, _COMPUTE_32F) for half in (2, 14) for out in (half, 0)],
    *[(single, single, sums) for single in (0, 4) for sums in (_COMPUTE_32F, _COMPUTE_TF32)],
    *[(double, double, _COMPUTE_64F) for double in (1, 5)],
    # CuPy's own batched `@` names the sums by their data type, as cuBLAS 10 did.
    *[(each, each, each) for each in (0, 1, 4, 5)],
}
products = []  # the dtype of the operands and the compute type, of the latest ones


def _operand(address, rows, columns, leading, dtype, operation):
    if not operation:
        return matrix(address, rows, columns, leading, dtype)
    transposed = matrix(address, columns, rows, leading, dtype).T
    return transposed.conj() if operation == 2 else transposed


def _to_ten_bits(x):
    """TensorFloat-32 keeps that many of the fraction."""
    return ((np.ascontiguousarray(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(x.dtype)


@emulates("cublasGemmStridedBatchedEx")
def _batched_product(
    handle, flip_a: int, flip_b: int, m: int, n: int, k: int, alpha,
    a, a_type: int, lda: int, a_stride, b, b_type: int, ldb: int, b_stride, beta,
    c, c_type: int, ldc: int, c_stride, count: int, compute: int,
):  # fmt: skip
    assert a_type == b_type and (a_type, c_type, compute) in _COMBINATIONS
    dtype, out_dtype = np.dtype(DATA_TYPES[a_type]), np.dtype(DATA_TYPES[c_type])
    wide = np.dtype("f4") if dtype.itemsize == 2 else dtype
    products[:] = [*products[-999:], (dtype.name, compute)]
    alpha, beta = vector(alpha, 1, wide)[0], vector(beta, 1, wide)[0]
    for i in range(count):
        x = _operand(a + i * a_stride * dtype.itemsize, m, k, lda, dtype, flip_a).astype(wide)
        y = _operand(b + i * b_stride * dtype.itemsize, k, n, ldb, dtype, flip_b).astype(wide)
        if compute == _COMPUTE_TF32:
            x, y = _to_ten_bits(x), _to_ten_bits(y)
        out = matrix(c + i * c_stride * out_dtype.itemsize, m, n, ldc, out_dtype)
        product = x @ y if alpha == 1 else alpha * (x @ y)
        out[...] = product + beta * out.astype(wide) if beta else product


@emulates("cublasGemmEx")
def _product(
    handle, flip_a: int, flip_b: int, m: int, n: int, k: int, alpha,
    a, a_type: int, lda: int, b, b_type: int, ldb: int, beta,
    c, c_type: int, ldc: int, compute: int,
):  # fmt: skip
    operands = a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0
    _batched_product(handle, flip_a, flip_b, m, n, k, alpha, *operands, 1, compute)


@emulates("cublas([SDCZ])gemmBatched")
def _listed_products(
    dtype, handle, flip_a: int, flip_b: int, m: int, n: int, k: int, alpha,
    lefts, lda: int, rights, ldb: int, beta, results, ldc: int, count: int,
):  # fmt: skip
    code = next(code for code, each in DATA_TYPES.items() if dtype == each)
    compute = _COMPUTE_32F if code in (0, 4) else _COMPUTE_64F
    for a, b, c in zip(*[pointers(x, count) for x in (lefts, rights, results)], strict=True):
        operands = a, code, lda, b, code, ldb, beta, c, code, ldc
        _product(handle, flip_a, flip_b, m, n, k, alpha, *operands, compute)


@emulates("cublasGet(?:PointerMode|MathMode)", is_work=False)
def _get_mode(handle, mode):
    vector(mode, 1, np.int32)[0] = 0


@emulates("cublasGetVersion", is_work=False)
def _version(handle, out):
    vector(out, 1, np.int32)[0] = 130000
