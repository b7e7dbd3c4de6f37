"""CUDA's emitter: operations on its `Expr`s write lines of CUDA C."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from eagerflow.kernels.emitter import Emitter
from eagerflow.kernels.expr import FLOAT32, Expr, Number
from eagerflow.kernels.functions import FUNCTIONS


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, cached: NumPy works it out anew each time, which takes as long as a launch."""
    return dtype.name


def is_half(dtype: np.dtype) -> bool:
    return name_of(dtype) in ("float16", "bfloat16")


class CudaCode(Emitter):
    """The statements of a kernel. Its C types are named as the dtypes are: see prelude.cuh."""

    def __init__(self, real: np.dtype) -> None:
        super().__init__(real)
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def write(self, *lines: str) -> None:
        self._lines += lines

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """The body of a loop or a branch."""
        self.write(f"{header} {{")
        yield
        self.write("}")

    def local(self, expression: str, dtype: np.dtype) -> Expr:
        """A new C variable."""
        name = f"v{next(self._numbers)}"
        self.write(f"{dtype.name} {name} = {expression};")
        return Expr(self, name, dtype)

    def load(self, element: str, dtype: np.dtype) -> Expr:
        """An array's element, such as "x[i]". A 16-bit float becomes a float32."""
        return self.local(element, FLOAT32 if is_half(dtype) else dtype)

    def store(self, element: str, value: Number, dtype: np.dtype) -> None:
        """Writes a value to an array's element, or to a `local`."""
        self.write(f"{element} = {self.cast(value, dtype).name};")

    def constant(self, number: float, dtype: np.dtype) -> Expr:
        text = str(int(number) if dtype.kind in "iub" else float(number))
        if not math.isfinite(number):
            text = text.replace("inf", "INFINITE").replace("nan", "NOT_A_NUMBER")
        return Expr(self, f"(({dtype.name}){text})", dtype)

    def convert(self, x: Expr, dtype: np.dtype) -> Expr:
        if is_half(dtype) and x.dtype.kind != "f":
            x = x.astype(FLOAT32)
        return Expr(self, f"(({dtype.name}){x.name})", dtype)

    def reinterpret(self, x: Expr, dtype: np.dtype) -> Expr:
        return self.local(f"same_bits<{dtype.name}>({x.name})", dtype)

    def primitive(self, function: str, operands: list[Expr], result: np.dtype) -> Expr:
        return self.local(FUNCTIONS[function].cuda.format(*[x.name for x in operands]), result)
