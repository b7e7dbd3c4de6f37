"""The CPU back end: NumPy and its BLAS, and compiled vector loops where one pass beats several."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow.kernels import Array, Kernel, Shape, Write
from eagerflow.kernels.cpu import elementwise, fused, updates

# glibc gives freed memory back to the system, so that each step would fault it in again, until it
# has seen a large block freed. So free one now. It is never touched, and so takes no real memory.
np.empty(30 << 20, np.uint8)


class CpuBackend:
    """See `eagerflow.kernels.Backend`."""

    dlpack_type, ordinal, fuses_halves = 1, 0, False
    elementwise = staticmethod(elementwise.kernel_for)
    fusable, fused = staticmethod(fused.fusable), staticmethod(fused.fused_kernel)
    updater = staticmethod(updates.updater)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    constant = from_host

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def copy_of(self, foreign: Array) -> np.ndarray:
        return np.from_dlpack(foreign).copy()

    def zeros(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.zeros(shape, dtype)

    def on_device(self, kernel: Kernel) -> Kernel:
        return kernel

    def prepare_count(
        self, scalars: Array, states: list[Array], increment: Array, _: None
    ) -> Write:
        return functools.partial(np.add, states[0], increment, states[0])
