"""Builds CUDA source for the host with g++, and runs its threads one after another."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np

SHIM = """
#include <math.h>
#include <string.h>
#define __global__
#define __device__
struct Dim { unsigned int x; };
static thread_local Dim gridDim, blockDim, blockIdx, threadIdx;
template <typename To, typename From> To pun(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
float __uint_as_float(unsigned int x) { return pun<float>(x); }
float from_float16(unsigned short x) { return pun<_Float16>(x); }
unsigned short to_float16(float x) { return pun<unsigned short>(_Float16(x)); }
"""
# From the last thread to the first, so that nothing can rely on their order.
LAUNCHER = """
extern "C" void launch(unsigned int blocks, unsigned int threads, {parameters}) {{
    gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x-- > 0;)
        for (threadIdx.x = threads; threadIdx.x-- > 0;) fused({names});
}}
"""
NUMPY_TYPES = {
    "bool": ["bool"],
    "unsigned short": ["float16", "bfloat16"],
    "float": ["float32", "complex64"],
    "double": ["float64", "complex128"],
    "long long": ["int64"],
}


@functools.cache
def build(code):
    """A function of the grid, the block and NumPy arguments, which it checks against the source."""
    declared = re.search(r"__global__ void fused\((.*?)\)", code)[1]
    parameters = re.findall(r"(?:const )?([a-z ]+?)(\*?) (\w+)(?:, |$)", declared)
    names = ", ".join(name for _, _, name in parameters)
    whole = SHIM + code + LAUNCHER.format(parameters=declared, names=names)
    folder = Path(os.environ["EAGERFLOW_CACHE_DIR"]) / "host_builds"
    library = folder / f"{hashlib.sha256(whole.encode()).hexdigest()[:32]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-x", "c++", "-std=c++14", "-O1", "-ffp-contract=off", "-shared", "-fPIC"]
        subprocess.run(["g++", *flags, "-o", draft, "-"], input=whole.encode(), check=True)
        draft.rename(library)
    function = ctypes.CDLL(str(library)).launch

    def launch(grid, block, arguments):
        assert grid[0] > 0 and 0 < block[0] <= 1024
        converted = []
        for (c_type, is_pointer, name), value in zip(parameters, arguments, strict=True):
            assert isinstance(value, np.ndarray if is_pointer else np.generic), name
            assert value.dtype.name in NUMPY_TYPES[c_type] and value.flags.c_contiguous, name
            converted.append(
                ctypes.c_void_p(value.ctypes.data) if is_pointer else ctypes.c_longlong(value)
            )
        function(grid[0], block[0], *converted)

    return launch
