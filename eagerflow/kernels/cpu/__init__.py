"""The CPU back end: NumPy and its BLAS, and generated Numba loops where one pass beats several."""

from __future__ import annotations

from typing import Any

import numpy as np

from eagerflow.kernels import Kernel
from eagerflow.kernels.cpu import (
    cross_entropy,
    elementwise,
    loops,
    products,
    rows,
    updates,
    windows,
)

_OWN_KERNELS: dict[str, Any] = {
    "SparseSoftmaxCrossEntropyWithLogits": cross_entropy.sparse_cross_entropy,
    "GatherV2Grad": updates.gather_transposed,
    "MatMul": products.matrix_product,
    "BatchMatMulV2": products.matmul,
    **rows.KERNELS,
    **windows.KERNELS,
}


# glibc gives freed memory back to the system, so that each step would fault it in again, until it
# has seen a large block freed. This one is never touched.
np.empty(30 << 20, np.uint8)


class CpuBackend:
    """See `eagerflow.kernels.Backend`."""

    dlpack_type, ordinal = 1, 0
    elementwise = staticmethod(elementwise.kernel_for)
    fusable, fused = staticmethod(loops.functions_for), staticmethod(loops.loop_for)
    updater = staticmethod(updates.updater)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def copy_of(self, foreign: Any) -> np.ndarray:
        return np.from_dlpack(foreign).copy()

    def runs_on_host(self, op_name: str) -> bool:
        return False

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.zeros(shape, dtype)

    def kernel(self, op_name: str, portable: Kernel) -> Kernel:
        return _OWN_KERNELS.get(op_name, portable)
