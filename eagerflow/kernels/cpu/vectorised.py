"""Compiles a writer of vector code (see `vector_code`), without loading Numba before that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_SOURCE = """\
from math import inf, nan
from eagerflow.kernels.cpu.vector_code import staged
from eagerflow.kernels.scalar import ScalarProgram, Statement
from {module} import {writer} as writer

body = staged(writer, {real!r}, {dtypes!r}, {is_shared}, *{constants!r})
SIGNATURE = types.void({signature})
def kernel({names}):
    body(({names},))
"""


@cache
def compiled(
    writer: Callable[..., None], real: str, parameters: str, *constants: Any
) -> Callable[..., None]:
    """The kernel that `writer(code, *constants, *parameters)` writes, computing in `real`.

    `parameters` has a word for each: "int", or an array's dtype ("real" for that one), a colon and
    its rank. Arrays may have any strides, but vectors are read along memory. After a first
    word "shared", the kernel takes `pool.board(count), count`, and the writer the piece's number.
    """
    from eagerflow.kernels.cpu.cache import compile_kernel

    is_shared = parameters.startswith("shared")
    parameters = parameters.replace("shared", "int64:1 int")
    words = [word.replace("real", real).partition(":") for word in parameters.split()]
    elements = {"float16": "uint16", "bfloat16": "uint16", "bool": "boolean"}
    signature: Sequence[str] = [
        f"types.Array(types.{elements.get(dtype, dtype)}, {rank}, 'A', readonly=True)"
        if rank
        else "types.int64"
        for dtype, _, rank in words
    ]
    source = _SOURCE.format(
        module=writer.__module__,
        writer=writer.__name__,
        real=real,
        is_shared=is_shared,
        dtypes=[dtype for dtype, _, _ in words],
        constants=constants,
        signature=", ".join(signature),
        names=", ".join(f"a{i}" for i in range(len(words))),
    )
    return compile_kernel(source)


def vector_size(dtype: np.dtype) -> tuple[int, int]:
    """The lanes in a vector register, and the number of those registers."""
    from eagerflow.kernels.cpu.vector_code import registers

    return registers()[0] // dtype.itemsize, registers()[1]
