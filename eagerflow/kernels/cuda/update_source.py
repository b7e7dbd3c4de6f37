"""Writes the kernel that updates many variables at once.

Its one argument is a table of integers. That starts with the number of updates; then, for each and
for the end, its first block and where its record starts. A record has the number of the update's
kind, its size, and then the fields that the kind names.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.kernels.complex_scalars import part_dtype
from eagerflow.kernels.cuda.launch import Body
from eagerflow.kernels.cuda.source import CudaCode
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import FLOAT64, Expr
from eagerflow.kernels.rule import Loop
from eagerflow.kernels.scalar import ScalarProgram

_FIND_RECORD = """
int update = 0;
for (int end = table[0]; end - update > 1;) {
    const int middle = (update + end) / 2;
    if (table[1 + 2 * middle] <= blockIdx.x) update = middle; else end = middle;
}
const int64 block = blockIdx.x - table[1 + 2 * update];
const int64 blocks = table[3 + 2 * update] - table[1 + 2 * update];
const int record = table[2 + 2 * update];
const int64 kind = table[record], size = table[record + 1];
"""
_EACH = "for (int64 i = block * THREADS + threadIdx.x; i < size; i += blocks * THREADS)"
# `rows` is sorted, stably, and `order` leads back to the gradient. The first of a run of equal rows
# does the work of all, in their order, so nothing races and every run gives the same result.
_FIRST_OF_RUN = """
const int64 first = i / width, j = i % width, row = rows[first], at = row * width + j;
if (first > 0 && rows[first - 1] == row) continue;
if (row < 0 || row >= height) continue;  // a replay may not have looked at its checks yet
"""
_FIND_RUN = """
const int64 row = i / width, j = i % width, at = i;
int64 first = 0;
for (int64 end = count; first < end;) {
    const int64 middle = first + (end - first) / 2;
    if (rows[middle] < row) first = middle + 1; else end = middle;
}
"""
_EACH_OF_RUN = "for (int64 k = first; k < count && rows[k] == row; k++)"
_SPARSE_FIELDS = [("int64", "height"), ("int64", "width"), ("int64", "count")]
_SPARSE_FIELDS += [("int64*", "rows"), ("int64*", "order")]


class Kind(NamedTuple):
    """The code for one rule, loop and choice of dtypes."""

    fields: tuple[tuple[str, str], ...]  # each with its C type
    statements: str


class _RuleWriter:
    """The arrays `a0, a1, ...` are the states, and then the gradient."""

    def __init__(self, program: ScalarProgram, dtypes: Sequence[np.dtype]) -> None:
        self._program, self._dtypes, self._states = program, dtypes, range(len(dtypes) - 1)
        self.code = code = CudaCode(precision_of(map(part_dtype, dtypes)))
        scalars = [Expr(code, f"scalars[{i}]", FLOAT64) for i in range(program.num_uniforms)]
        self._uniforms = code.run_uniform_steps(
            program, [code.local(x.name, FLOAT64) for x in scalars]
        )

    def _parts(self, arrays: Iterable[int], index: str) -> list[tuple[str, np.dtype]]:
        """Each array's element at `index` in C, or each part of a complex one."""
        pair = f"2 * ({index})", f"2 * ({index}) + 1"
        return [
            (f"a{array}[{at}]", part_dtype(self._dtypes[array]))
            for array in arrays
            for at in (pair if self._dtypes[array].kind == "c" else [index])
        ]

    def _gradient(self, index: str) -> list[Expr]:
        return [self.code.load(*each) for each in self._parts([len(self._states)], index)]

    def _apply(self, grad: Sequence[Expr], index: str) -> None:
        code, parts = self.code, self._parts(self._states, index)
        states = [code.load(*each) for each in parts]
        results = code.run_program(self._program, [*states, *grad], self._uniforms)
        for i, (element, dtype) in enumerate(parts):
            if self._program.results[i] != f"x{i}":  # otherwise the rule leaves this state alone
                code.store(element, results[i], dtype)

    def write(self, loop: Loop) -> None:
        code, of_the_run = self.code, "order[k] * width + j"
        if loop is Loop.DENSE:
            self._apply(self._gradient("i"), "i")
            return
        code.write(_FIND_RUN if loop is Loop.ALL_ROWS else _FIRST_OF_RUN)
        if loop is Loop.ROWS:
            with code.block(_EACH_OF_RUN):
                self._apply(self._gradient(of_the_run), "at")
            return
        totals = [code.local("0", FLOAT64) for _ in self._parts([len(self._states)], "")]
        with code.block(_EACH_OF_RUN):
            for total, term in zip(totals, self._gradient(of_the_run), strict=True):
                code.store(total.name, total + term, FLOAT64)
        self._apply(totals, "at")


def kind_of_rule(program: ScalarProgram, dtypes: Sequence[np.dtype], loop: Loop) -> Kind:
    writer = _RuleWriter(program, dtypes)
    with writer.code.block(_EACH):
        writer.write(loop)
    arrays = [(f"{part_dtype(dtype).name}*", f"a{i}") for i, dtype in enumerate(dtypes)]
    fields = ("double*", "scalars"), *arrays, *(() if loop is Loop.DENSE else _SPARSE_FIELDS)
    return Kind(fields, str(writer.code))


def kind_of_counter(dtype: np.dtype) -> Kind:
    fields = (f"{dtype.name}*", "counter"), (f"{dtype.name}*", "increment")
    return Kind(fields, f"{_EACH} counter[i] += increment[i];")


def kind_of_finite_test(dtype: np.dtype) -> Kind:
    """The test for NaN and infinity. Like the updates, it takes many arrays in one launch."""
    fields = (f"{part_dtype(dtype).name}*", "numbers"), ("bool*", "are_finite")
    return Kind(fields, f"{_EACH} if (numbers[i] - numbers[i] != 0) are_finite[0] = false;")


@functools.lru_cache(maxsize=1024)
def body_for(kinds: tuple[Kind, ...]) -> Body:
    lines = [_FIND_RECORD]
    for number, (fields, statements) in enumerate(kinds):
        lines.append(f"if (kind == {number}) {{")
        for place, (c_type, name) in enumerate(fields, 2):
            lines.append(f"{c_type} const {name} = ({c_type})table[record + {place}];")
        lines += [statements, "}"]
    return Body("\n".join(lines))
