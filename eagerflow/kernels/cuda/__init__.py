"""The CUDA back end, on CuPy. Importing this package does not import CuPy."""

from __future__ import annotations

import importlib
import warnings

from eagerflow.interrupts import uninterrupted

_INSTALL = 'pip install ".[cuda13]" in eagerflow\'s folder, or ".[cuda12]" for an older driver'


def count_gpus() -> tuple[int, str]:
    """How many GPUs can be used, and if none, what is missing."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cupy = uninterrupted(importlib.import_module, "cupy")
    except Exception as error:  # a broken CuPy must not stop programs that need no GPU
        return 0, f"CuPy cannot be imported ({error}). To install it: {_INSTALL}."
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return 0, f"CuPy finds no usable GPU ({error}). Install or update NVIDIA's driver."
    return count, "" if count else "CuPy finds no GPU. Check CUDA_VISIBLE_DEVICES."
