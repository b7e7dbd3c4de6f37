"""Writes a `ScalarProgram` as CUDA C, with the precision rules of `kernels.cpu.source`.

The source needs no header, no barrier and no atomic: each element has exactly one thread. So it
also builds for the host, where the tests run it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.kernels.rule import Loop
from eagerflow.kernels.scalar import PREDICATES, ScalarProgram, Statement

_NAMED_ALIKE = "sqrt floor ceil exp expm1 log log1p log2 log10 cbrt sin cos tan tanh rint"
FUNCTIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "positive": "{0}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "absolute": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "where": "{0} ? {1} : {2}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "isnan": "{0} != {0}",
    "isinf": "fabs({0}) == INFINITE",
    "isfinite": "fabs({0}) < INFINITE",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "({0} != 0) != ({1} != 0)",
    "logical_not": "!{0}",
    "power": "{1} == 0.5f ? sqrt({0}) : pow({0}, {1})",
    "remainder": "floor_mod({0}, {1})",
    "arctan": "atan({0})",
    "arctan2": "atan2({0}, {1})",
    "hypot": "hypot({0}, {1})",
    "copysign": "copysign({0}, {1})",
    **{name: f"{name}({{0}})" for name in _NAMED_ALIKE.split()},
}
C_TYPES = {
    "bool": "bool",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
    "int64": "long long",
}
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
__device__ inline float from_bfloat16(unsigned short bits) {
    return __uint_as_float((unsigned int)bits << 16);
}
__device__ inline unsigned short to_bfloat16(float value) {
    const unsigned int bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <typename T> __device__ inline T floor_mod(T x, T y) {
    const T rest = fmod(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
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


class Source(NamedTuple):
    """A kernel named `fused`. Its first parameter is `size`, the number of work items."""

    code: str
    parameters: tuple[Parameter, ...]


class _Writer:
    def __init__(self, program: ScalarProgram, dtypes: Sequence[np.dtype]) -> None:
        self.program = program
        self.dtypes = [dtype.name for dtype in dtypes]
        self.real = "double" if "float64" in self.dtypes else "float"

    def value(self, operand: str | float, real: str) -> str:
        if isinstance(operand, float) and not math.isfinite(operand):
            operand = str(operand).replace("inf", "INFINITE").replace("nan", "NOT_A_NUMBER")
        return f"{real}({operand})"

    def statement(self, step: Statement) -> str:
        real = "double" if step.uniform else self.real
        expression = step.template(FUNCTIONS).format(*[self.value(arg, real) for arg in step.args])
        return (
            f"const {'bool' if step.function in PREDICATES else real} {step.name} = {expression};"
        )

    def element(self, array: int, index: str) -> str:
        dtype, element = self.dtypes[array], f"a{array}[{index}]"
        return f"from_{dtype}({element})" if dtype.endswith("16") else element

    def body(self, inputs: Sequence[str], first_output: int, index: str) -> list[str]:
        lines = [f"const {self.real} x{i} = {value};" for i, value in enumerate(inputs)]
        lines += [self.statement(step) for step in self.program.steps if not step.uniform]
        for array, result in enumerate(self.program.results, first_output):
            dtype, value = self.dtypes[array], self.value(result, self.real)
            if result != f"x{array}":
                value = f"to_{dtype}({value})" if dtype.endswith("16") else value
                lines.append(f"a{array}[{index}] = {value};")
        return lines

    def kernel(self, leading: list[Parameter], outputs: range, body: list[str]) -> Source:
        arrays = [
            Parameter(f"a{i}", dtype, True, i in outputs) for i, dtype in enumerate(self.dtypes)
        ]
        parameters = (Parameter("size", "int64", False), *leading, *arrays)
        declared = [
            f"{'const ' * (not written)}{C_TYPES[dtype]}{'*' * is_array} {name}"
            for name, dtype, is_array, written in parameters
        ]
        prologue = [f"const double u{i} = scalars[{i}];" for i in range(self.program.num_uniforms)]
        prologue += [self.statement(step) for step in self.program.steps if step.uniform]
        code = _KERNEL.format(
            parameters=", ".join(declared),
            prologue="\n    ".join(prologue),
            body="\n        ".join(body),
        )
        return Source(_PRELUDE + code, parameters)


def elementwise_source(program: ScalarProgram, dtypes: Sequence[np.dtype]) -> Source:
    """A kernel over flat arrays: the program's elements, then one for each result."""
    writer, count = _Writer(program, dtypes), program.num_elements
    body = writer.body([writer.element(array, "i") for array in range(count)], count, "i")
    return writer.kernel([], range(count, len(dtypes)), body)


def update_source(program: ScalarProgram, dtypes: Sequence[np.dtype], loop: Loop) -> Source:
    """A kernel that changes the states in place. The arrays are the states, then the gradient."""
    writer, count = _Writer(program, dtypes), len(dtypes) - 1
    leading = [Parameter("scalars", "float64")]
    if loop is Loop.DENSE:
        inputs = [writer.element(array, "i") for array in range(count + 1)]
        return writer.kernel(leading, range(count), writer.body(inputs, 0, "i"))
    leading += [Parameter(name, "int64", False) for name in ("width", "count")]
    leading += [Parameter(name, "int64") for name in ("rows", "order")]
    states = [writer.element(array, "at") for array in range(count)]
    grad = writer.element(count, "order[k] * width + j")
    if loop is Loop.ROWS:
        steps = ["    " + line for line in writer.body([*states, grad], 0, "at")]
        body = [*_FIRST_OF_RUN, _EACH_OF_RUN + " {", *steps, "}"]
    else:
        body = [*(_FIND_RUN if loop is Loop.ALL_ROWS else _FIRST_OF_RUN), "double total = 0;"]
        body += [f"{_EACH_OF_RUN} total += {grad};", *writer.body([*states, "total"], 0, "at")]
    return writer.kernel(leading, range(count), body)
