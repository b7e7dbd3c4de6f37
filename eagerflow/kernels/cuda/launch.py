"""The one place where kernels are compiled and launched.

CuPy checks neither the number nor the types of a kernel's arguments, and ignores strides, so a
mistake there would corrupt memory silently. Here a kernel is only a body, and its parameters are
declared from the arguments that it gets.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import NamedTuple, TypeAlias

import cupy
import numpy as np
from cupy.cuda import compiler, nvrtc

from eagerflow.kernels import Array, Write, at_most_once, ceil_divide, disk_cache
from eagerflow.kernels.cuda.source import name_of

THREADS = 256
BLOCK = (THREADS,)
# Enough to fill any GPU, and few enough that a thread's prologue serves many elements.
MOST_BLOCKS = 2048
# Up to here a kernel's `index` has 32 bits, with which it divides several times faster.
LARGEST_SHORT_INDEX = 1 << 30
# Without fused multiply-adds, results round as they do on the CPU. Kernels wait for memory anyway.
OPTIONS = ("--fmad=false",)
FOR_EACH = "for (index i = (index)blockIdx.x * THREADS + threadIdx.x; i < size; "
FOR_EACH += "i += gridDim.x * THREADS)"

# An int is an `index`, a float is a double, and a tuple or a host's vector is `Numbers`.
Argument: TypeAlias = Array | int | float | tuple[int, ...]
Function: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], tuple[object, ...]], None]


class Body(NamedTuple):
    """CUDA C: a kernel's statements, and the headers of this folder that they need."""

    statements: str
    headers: tuple[str, ...] = ()


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def source_of(body: Body, parameters: Sequence[str], index: np.dtype) -> str:
    """A whole kernel, named `kernel`."""
    headers = [_header(name) for name in ("prelude.cuh", *body.headers)]
    signature = (
        f'extern "C" __global__ __launch_bounds__(THREADS) void kernel({", ".join(parameters)})'
    )
    lines = [f"#define THREADS {THREADS}", *headers, f"typedef {index.name} index;", signature]
    return "\n".join([*lines, "{", body.statements, "}"])


@functools.lru_cache(maxsize=4096)
def compiled(body: Body, parameters: tuple[str, ...], index: np.dtype) -> Function:
    """Compiles by NVRTC directly: `cupy.RawKernel` would flush subnormal numbers to zero."""
    source = source_of(body, parameters, index)
    target = cupy.cuda.Device().compute_capability, os.environ.get("CUPY_COMPILE_WITH_PTX")
    name = disk_cache.name_for(repr((nvrtc.getVersion(), target, OPTIONS)), source)
    if (code := disk_cache.load(name)) is None:
        code, _ = compiler.compile_using_nvrtc(source, OPTIONS)
        disk_cache.save(name, code)
    module = cupy.cuda.Module()
    module.load(code)
    return module.get_function("kernel")


def index_type(largest: int) -> np.dtype:
    return np.dtype(np.int32 if largest <= LARGEST_SHORT_INDEX else np.int64)


def by_value(numbers: np.ndarray) -> tuple[str, np.ndarray]:
    """The C type of a host's vector, and the struct that CuPy passes for it."""
    numbers = numbers if numbers.size else np.zeros(1, numbers.dtype)
    return f"Numbers<{name_of(numbers.dtype)}, {numbers.size}>", numbers.view(f"V{numbers.nbytes}")


def _declared(name: str, argument: Argument, index: np.dtype) -> tuple[str, object]:
    if isinstance(argument, cupy.ndarray):
        if not argument.flags.c_contiguous:
            raise TypeError(f"The kernel's {name} must be contiguous.")
        return f"{name_of(argument.dtype)}* {name}", argument
    if isinstance(argument, tuple | np.ndarray):
        c_type, numbers = by_value(np.array(argument, getattr(argument, "dtype", index)))
        return f"const {c_type} {name}", numbers
    number = index.type(argument) if isinstance(argument, int) else np.array(argument)[()]
    return f"const {name_of(number.dtype)} {name}", number


def prepared(body: Body, blocks: int, arguments: Mapping[str, Argument]) -> Write:
    """Compiles a kernel, and returns the call that launches it."""
    if not blocks:
        return lambda: None
    sizes = [x.size if isinstance(x, cupy.ndarray) else x for x in arguments.values()]
    index = index_type(max([abs(x) for x in sizes if isinstance(x, int)], default=0))
    declared = [_declared(name, argument, index) for name, argument in arguments.items()]
    parameters, values = zip(*declared, strict=True)
    return at_most_once(compiled(body, parameters, index), (blocks,), BLOCK, values)


def blocks_for(size: int) -> int:
    """How many blocks to launch for a kernel that loops over `size` elements with `FOR_EACH`."""
    return min(ceil_divide(size, THREADS), MOST_BLOCKS)


@functools.lru_cache(maxsize=1024)
def _in_a_loop(statements: str) -> Body:
    return Body(f"{FOR_EACH} {{\n{statements}\n}}")


def for_each(statements: str, size: int, /, **arguments: Argument) -> None:
    """Runs CUDA C for each `i` below `size`, in no order. Arguments have their names there."""
    prepared(_in_a_loop(statements), blocks_for(size), {"size": size, **arguments})()


def contiguous(x: Array) -> Array:
    return x if x.flags.c_contiguous else x.copy()
