"""What the hardware can do at best, measured with NumPy alone."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.worker import median_seconds
from benchmarks.workloads import normal


def bytes_per_second() -> float:
    """Read and written by `a += b` on every core, over arrays far larger than the caches."""
    cores = os.cpu_count() or 1
    pairs = [np.ones((2, (1 << 25) // cores), np.float32) for _ in range(cores)]
    with ThreadPoolExecutor(cores) as pool:

        def sweep() -> None:
            list(pool.map(lambda pair: np.add(*pair, out=pair[0]), pairs))

        return 3 * 4 * (1 << 25) / min(median_seconds(sweep) for _ in range(3))


def flops_per_second() -> float:
    """Of a large float32 product in NumPy's BLAS."""
    a = normal(0, 2048, 2048)
    return 2 * 2048**3 / min(median_seconds(lambda: a @ a) for _ in range(3))
