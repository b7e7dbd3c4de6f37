"""The CPU back end: NumPy and its BLAS, and generated Numba loops where one pass beats several."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import Kernel
from eagerflow.kernels.cpu import elementwise, updates


class CpuBackend:
    """See `eagerflow.kernels.Backend`."""

    elementwise = staticmethod(elementwise.kernel_for)
    prepare_update = staticmethod(updates.prepare)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.zeros(shape, dtype)

    def kernel(self, op_name: str, portable: Kernel) -> Kernel:
        return portable
