"""Runs the real CuPy without a GPU. Call `install` before CuPy is imported.

    driver        CUDA's runtime and driver: devices, memory, launches, and counts of those
    ptx           parses what NVRTC compiles a kernel to
    translation   writes that as C, one statement for each of its `instructions`
    threads.c     runs a grid of threads, with barriers and shuffles
    libraries     `cublas`, `cusolver` and `cufft`, on NumPy and SciPy

It needs Linux and gcc 12. docs/gpu.md says what it cannot check.
"""

import os

from tests.cuda.emulator import building


def install():
    os.environ.update(
        CUPY_COMPILE_WITH_PTX="1",
        CUPY_ACCELERATORS="",  # CUB is machine code inside the wheel
        CUPY_CACHE_DIR=str(building.folder() / "cupy"),
    )
    from tests.cuda.emulator import cublas, cufft, cusolver, driver, libraries  # noqa: F401

    driver.install()
    libraries.install()
