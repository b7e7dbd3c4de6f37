"""The one place where generated kernels are launched.

CuPy's `RawKernel` checks neither the number nor the types of its arguments, and ignores strides, so
a mistake there would corrupt memory silently.
"""

from __future__ import annotations

from functools import lru_cache

import cupy
import numpy as np

from eagerflow.kernels import Array, Write, at_most_once, ceil_divide
from eagerflow.kernels.cuda.source import Source

_THREADS = 256
# Enough to fill any GPU, and few enough that a thread's prologue serves many elements.
_MOST_BLOCKS = 2048
# Without fused multiply-adds, results round as they do on the CPU. Updates wait for memory anyway.
OPTIONS = ("--fmad=false",)


@lru_cache(maxsize=1024)
def _compiled(code: str) -> cupy.RawKernel:
    kernel = cupy.RawKernel(code, "fused", OPTIONS)  # CuPy keeps the binary on disk
    kernel.compile()
    return kernel


def prepare_launch(source: Source, size: int, *arguments: Array | int) -> Write:
    """Compiles, checks and casts every argument, and returns the call that launches."""
    kernel, checked = _compiled(source.code), []
    for parameter, argument in zip(source.parameters, (size, *arguments), strict=True):
        if not parameter.is_array:
            argument = np.int64(argument)
        elif not isinstance(argument, cupy.ndarray) or argument.dtype.name != parameter.dtype:
            raise TypeError(f"The kernel's {parameter.name} must be {parameter.dtype} on the GPU.")
        elif not argument.flags.c_contiguous:
            if parameter.is_written:
                raise TypeError(f"The kernel writes to {parameter.name}, so it must be contiguous.")
            argument = cupy.ascontiguousarray(argument)
        checked.append(argument)
    blocks = min(ceil_divide(size, _THREADS), _MOST_BLOCKS)
    return at_most_once(kernel, (blocks,), (_THREADS,), tuple(checked)) if size else lambda: None
