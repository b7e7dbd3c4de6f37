"""The CUDA back end, on CuPy. Importing this package does not import CuPy."""

from __future__ import annotations

import importlib
import warnings
from dataclasses import dataclass

from eagerflow.interrupts import imported, uninterrupted
from eagerflow.kernels import Array, Kernel

_INSTALL = 'pip install ".[cuda13]" in eagerflow\'s folder, or ".[cuda12]" for an older driver'


@dataclass
class Settings:
    """What `eagerflow.config` chooses."""

    uses_tensor_float_32: bool = True


settings = Settings()


def kernel(name: str, unless_floats: Kernel | None = None) -> Kernel:
    """A function of this package, as "module.function", which is imported at its first call.

    `unless_floats` runs in its place if the first array is not of real floats.
    """
    module, function = name.split(".")
    loaded: list[Kernel] = []

    def run(*args: Array) -> object:
        if unless_floats is not None and args[0].dtype.kind in "biuc":
            return unless_floats(*args)
        if not loaded:
            loaded.append(getattr(imported(f"{__name__}.{module}"), function))
        return loaded[0](*args)

    return run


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
