"""CUDA's emitter: it writes a `ScalarProgram` as CUDA C.

The source needs no header, no barrier and no atomic: each element has exactly one thread. So it
also builds for the host, where the tests run it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import halves
from eagerflow.kernels.complex_scalars import part_dtype
from eagerflow.kernels.emitter import Emitter, precision_of
from eagerflow.kernels.expr import FLOAT32, FLOAT64, Expr
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.rule import Loop
from eagerflow.kernels.scalar import ScalarProgram

C_TYPES = {
    "bool": "bool",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
    "complex64": "float",  # two for each number
    "complex128": "double",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": "long long",
    "uint64": "unsigned long long",
}
_BITS = np.dtype(np.uint16)
_PRELUDE = r"""
#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)
#ifdef __CUDACC__
__device__ inline float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
__device__ inline unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif
template <typename To, typename From> __device__ inline To same_bits(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}
"""
_KERNEL = """
extern "C" __global__ void fused({parameters}) {{
    {prologue}
    const long long stride = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += stride) {{
        {body}
    }}
}}
"""
# `rows` is sorted, stably, and `order` leads back to the gradient. The first of a run of equal rows
# does the work of all, in their order, so nothing races and every run gives the same result.
_FIRST_OF_RUN = [
    "const long long first = i / width, j = i % width, row = rows[first], at = row * width + j;",
    "if (first > 0 && rows[first - 1] == row) continue;",
]
_FIND_RUN = [
    "const long long row = i / width, j = i % width, at = i;",
    "long long first = 0;",
    "for (long long end = count; first < end;) {",
    "    const long long middle = first + (end - first) / 2;",
    "    if (rows[middle] < row) first = middle + 1; else end = middle;",
    "}",
]
_EACH_OF_RUN = "for (long long k = first; k < count && rows[k] == row; k++)"


class Parameter(NamedTuple):
    """An argument of a kernel: an array of this dtype, or else a number."""

    name: str
    dtype: str
    is_array: bool = True
    is_written: bool = False

    def declaration(self) -> str:
        """As the kernel's source has it."""
        c_type = C_TYPES[self.dtype] + ("*" if self.is_array else "")
        return f"{c_type} {self.name}" if self.is_written else f"const {c_type} {self.name}"


class Source(NamedTuple):
    """A kernel named `fused`. Its first parameter is `size`, the number of work items."""

    code: str
    parameters: tuple[Parameter, ...]


class _CudaEmitter(Emitter):
    """Writes a kernel for one program. Its arrays are `a0, a1, ...`, of these dtypes."""

    def __init__(self, program: ScalarProgram, dtypes: Sequence[np.dtype]) -> None:
        super().__init__(precision_of(map(part_dtype, dtypes)))
        self._program, self._dtypes, self._numbers = program, dtypes, itertools.count()
        self.lines: list[str] = []
        scalars = [Expr(self, f"scalars[{i}]", FLOAT64) for i in range(program.num_uniforms)]
        self._uniforms = self.run_uniform_steps(program, scalars)
        self._prologue, self.lines = self.lines, []

    def _compute(self, expression: str, dtype: np.dtype) -> Expr:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"const {C_TYPES[dtype.name]} {name} = {expression};")
        return Expr(self, name, dtype)

    def constant(self, number: float, dtype: np.dtype) -> Expr:
        text = str(float(number) if dtype.kind == "f" else int(number))
        if not math.isfinite(number):
            text = text.replace("inf", "INFINITE").replace("nan", "NOT_A_NUMBER")
        return Expr(self, f"(({C_TYPES[dtype.name]}){text})", dtype)

    def convert(self, x: Expr, dtype: np.dtype) -> Expr:
        return Expr(self, f"(({C_TYPES[dtype.name]}){x.name})", dtype)

    def reinterpret(self, x: Expr, dtype: np.dtype) -> Expr:
        return self._compute(f"same_bits<{C_TYPES[dtype.name]}>({x.name})", dtype)

    def primitive(self, function: str, operands: list[Expr], result: np.dtype) -> Expr:
        return self._compute(FUNCTIONS[function].cuda.format(*[x.name for x in operands]), result)

    def parts(self, arrays: Iterable[int], index: str) -> list[tuple[int, str]]:
        """Each array with its element at `index` in C, or with each part of a complex one."""
        pair = f"2 * ({index})", f"2 * ({index}) + 1"
        return [
            (array, f"a{array}[{at}]")
            for array in arrays
            for at in (pair if self._dtypes[array].kind == "c" else [index])
        ]

    def load(self, arrays: Iterable[int], index: str) -> list[Expr]:
        return [self._load(*each) for each in self.parts(arrays, index)]

    def _load(self, array: int, element: str) -> Expr:
        dtype = part_dtype(self._dtypes[array])
        if dtype == np.float16:
            return self._compute(f"from_float16({element})", FLOAT32)
        if dtype.name == "bfloat16":
            return halves.from_bfloat16(self._compute(element, _BITS))
        return self._compute(element, dtype)

    def run_and_store(self, elements: Sequence[Expr], outputs: range, index: str) -> None:
        results = self.run_program(self._program, elements, self._uniforms)
        for i, (array, element) in enumerate(self.parts(outputs, index)):
            result = results[i]
            if self._program.results[i] == f"x{outputs.start + i}":
                continue  # the rule leaves this state alone
            value = result.name
            if self._dtypes[array] == np.float16:
                value = f"to_float16({value})"
            elif self._dtypes[array].name == "bfloat16":
                value = halves.to_bfloat16(result.astype(FLOAT32)).name
            self.lines.append(f"{element} = {value};")

    def source(self, leading: list[Parameter], outputs: range) -> Source:
        arrays = [
            Parameter(f"a{i}", dtype.name, is_written=i in outputs)
            for i, dtype in enumerate(self._dtypes)
        ]
        parameters = (Parameter("size", "int64", is_array=False), *leading, *arrays)
        code = _KERNEL.format(
            parameters=", ".join(each.declaration() for each in parameters),
            prologue="\n    ".join(self._prologue),
            body="\n        ".join(self.lines),
        )
        return Source(_PRELUDE + code, parameters)


def elementwise_source(program: ScalarProgram, dtypes: Sequence[np.dtype]) -> Source:
    """A kernel over flat arrays: the program's elements, then one for each result."""
    code, count = _CudaEmitter(program, dtypes), program.num_elements
    outputs = range(count, len(dtypes))
    code.run_and_store(code.load(range(count), "i"), outputs, "i")
    return code.source([], outputs)


def update_source(program: ScalarProgram, dtypes: Sequence[np.dtype], loop: Loop) -> Source:
    """A kernel that changes the states in place. The arrays are the states, then the gradient."""
    code, states = _CudaEmitter(program, dtypes), range(len(dtypes) - 1)
    leading = [Parameter("scalars", "float64")]
    if loop is Loop.DENSE:
        code.run_and_store(code.load(range(len(dtypes)), "i"), states, "i")
        return code.source(leading, states)
    leading += [Parameter(name, "int64", is_array=False) for name in ("width", "count")]
    leading += [Parameter(name, "int64") for name in ("rows", "order")]
    code.lines += _FIND_RUN if loop is Loop.ALL_ROWS else _FIRST_OF_RUN
    totals = ["real_total", "imag_total"] if dtypes[-1].kind == "c" else ["total"]
    if loop is not Loop.ROWS:
        code.lines += [f"double {total} = 0;" for total in totals]
    code.lines.append(_EACH_OF_RUN + " {")
    grad = code.load([len(states)], "order[k] * width + j")
    if loop is not Loop.ROWS:
        code.lines += [f"{total} += {x.name};" for total, x in zip(totals, grad, strict=True)]
        code.lines.append("}")
        grad = [Expr(code, total, FLOAT64) for total in totals]
    code.run_and_store([*code.load(states, "at"), *grad], states, "at")
    if loop is Loop.ROWS:
        code.lines.append("}")
    return code.source(leading, states)
