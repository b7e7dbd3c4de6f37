"""Writes a `ScalarProgram` as the source of a Numba loop.

Each array has its own dtype. Elements are computed in float64 if any array is float64, and
otherwise in float32. Uniform steps run once, before the loop, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eagerflow.kernels.rule import Loop
from eagerflow.kernels.scalar import PREDICATES, ScalarProgram, Statement

# These compile to vector instructions and round exactly as NumPy's do.
VECTORISED = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "positive": "{0}",
    "square": "{0} * {0}",
    "reciprocal": "{real}(1) / {0}",
    "absolute": "abs({0})",
    "sqrt": "np.sqrt({0})",
    "floor": "np.floor({0})",
    "ceil": "np.ceil({0})",
    "sign": "select({0} > 0, {real}(1), select({0} < 0, {real}(-1), {0}))",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "select({0}, {1}, {2})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "isnan": "{0} != {0}",
    "isinf": "abs({0}) == {real}(np.inf)",
    "isfinite": "abs({0}) < {real}(np.inf)",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_xor": "{0} ^ {1}",
    "logical_not": "not {0}",
}
_FUNCTIONS = {
    **VECTORISED,
    "power": "np.power({0}, {1})",
    "remainder": "np.remainder({0}, {1})",
    "hypot": "np.hypot({0}, {1})",
    "arctan2": "np.arctan2({0}, {1})",
    "copysign": "np.copysign({0}, {1})",
    **{
        name: f"np.{name}({{0}})"
        for name in "exp expm1 log log1p log2 log10 cbrt sin cos tan arctan tanh rint".split()
    },
}
_HALVES = ("float16", "bfloat16")  # Numba has neither: they travel as uint16
NO_SCALARS = np.empty(0)

_DENSE = """\
for i in range(len(a0)):
    {body}
"""
_ROWS = """\
for k in range(len(rows)):
    # Fresh rows are scattered over memory, where the hardware cannot foresee them.
    ahead = np.uint64(rows[min(k + 8, len(rows) - 1)])
    for j in range(0, min(a0.shape[1], 128), 16):
        {prefetch}
    row = np.uint64(rows[k])
    for j in range(a0.shape[1]):
        {body}
"""
_ALL_ROWS = """\
k = np.searchsorted(rows, first_row)
for row in range(len(a0)):
    if k < len(rows) and rows[k] == first_row + row:
        for j in range(a0.shape[1]):
            {body}
        k += 1
    else:
        for j in range(a0.shape[1]):
            {body_without_gradient}
"""


class _Writer:
    """Writes the statements of one program."""

    def __init__(self, program: ScalarProgram, dtypes: Sequence[np.dtype]) -> None:
        self.program = program
        self.dtypes = [dtype.name for dtype in dtypes]
        self.real = "np.float64" if "float64" in self.dtypes else "np.float32"
        self.bools = {step.name for step in program.steps if step.function in PREDICATES}

    def value(self, operand: str | float, real: str) -> str:
        # Every operand is cast: a bare literal would widen float32 to float64.
        if isinstance(operand, float) and not math.isfinite(operand):
            return f"{real}({str(operand).replace('inf', 'np.inf').replace('nan', 'np.nan')})"
        return f"{real}({operand})"

    def statement(self, step: Statement) -> str:
        real = "np.float64" if step.uniform else self.real
        args = [self.value(arg, real) for arg in step.args]
        conditions = len(args) if "logical" in step.function else int(step.function == "where")
        for position, arg in enumerate(step.args[:conditions]):
            args[position] = str(arg) if arg in self.bools else f"({args[position]} != 0)"
        return f"{step.name} = {step.template(_FUNCTIONS).format(*args, real=real)}"

    def prologue(self) -> list[str]:
        loads = [f"u{i} = scalars[{i}]" for i in range(self.program.num_uniforms)]
        return loads + [self.statement(step) for step in self.program.steps if step.uniform]

    def load(self, array: int, index: str | None) -> str:
        if index is None:
            return f"x{array} = {self.real}(0)"
        dtype, element = self.dtypes[array], f"a{array}[{index}]"
        return f"x{array} = " + (f"from_{dtype}({element})" if dtype in _HALVES else element)

    def store(self, array: int, index: str, result: str | float) -> str:
        dtype = self.dtypes[array]
        if dtype in _HALVES:
            return f"a{array}[{index}] = to_{dtype}({self.value(result, 'np.float32')})"
        return f"a{array}[{index}] = {self.value(result, self.real)}"

    def body(self, loads: Sequence[str | None], first_output: int, index: str) -> list[str]:
        """Loads `x0, x1, ...` at their indices (None is zero), computes, and stores at `index`."""
        lines = [self.load(array, at) for array, at in enumerate(loads)]
        lines += [self.statement(step) for step in self.program.steps if not step.uniform]
        for array, result in enumerate(self.program.results, first_output):
            if result != f"x{array}":  # a state that the rule leaves alone is not written
                lines.append(self.store(array, index, result))
        return lines

    def module(self, leading: dict[str, str], rank: int, outputs: range, loop: list[str]) -> str:
        """The whole source. `leading` has the types of the arguments before the arrays."""
        arguments = {"scalars": array_type("float64", 1), **leading}
        for array, dtype in enumerate(self.dtypes):
            arguments[f"a{array}"] = array_type(dtype, rank, writeable=array in outputs)
        lines = [f"SIGNATURE = types.void({', '.join(arguments.values())})"]
        lines += [f"def kernel({', '.join(arguments)}):", *_indented([*self.prologue(), *loop])]
        return "\n".join(lines) + "\n"


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def _filled(template: str, **blocks: list[str]) -> list[str]:
    lines = []
    for line in template.splitlines():
        indent, _, name = line.removesuffix("}").partition("{")
        lines += [indent + statement for statement in blocks[name]] if name else [line]
    return lines


def array_type(dtype: str, rank: int, writeable: bool = False) -> str:
    """The source of Numba's type for a C-contiguous array."""
    element = "uint16" if dtype in _HALVES else dtype
    return f"types.Array(types.{element}, {rank}, 'C', readonly={not writeable})"


def as_numba_arrays(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Float arrays as a generated loop takes them."""
    return [array.view(np.uint16) if array.itemsize == 2 else array for array in arrays]


def _update_loop(writer: _Writer, loop: Loop) -> list[str]:
    states = range(len(writer.dtypes) - 1)
    if loop is Loop.DENSE:
        return _filled(_DENSE, body=writer.body(["i"] * len(writer.dtypes), 0, "i"))
    at_row = ["row, j" for _ in states]
    body = writer.body([*at_row, "k, j"], 0, "row, j")
    if loop is Loop.ALL_ROWS:
        idle = writer.body([*at_row, None], 0, "row, j")
        return _filled(_ALL_ROWS, body=body, body_without_gradient=idle)
    return _filled(_ROWS, body=body, prefetch=[f"prefetch(a{array}, ahead, j)" for array in states])


def update_source(program: ScalarProgram, dtypes: Sequence[np.dtype], loop: Loop) -> str:
    """A loop that changes the states in place. The arrays are the states, then the gradient."""
    writer = _Writer(program, dtypes)
    lines = _update_loop(writer, loop)
    exponents, with_roots = program.with_powers_as_roots()
    if exponents:  # Ftrl's is nearly always 1/2, and a root vectorises where a power does not
        condition = " and ".join(f"{exponent} == 0.5" for exponent in exponents)
        fast = _update_loop(_Writer(with_roots, dtypes), loop)
        lines = [f"if {condition}:", *_indented(fast), "else:", *_indented(lines)]
    leading = {"first_row": "types.int64"} if loop is Loop.ALL_ROWS else {}
    leading |= {"rows": array_type("int64", 1)} if loop is not Loop.DENSE else {}
    return writer.module(leading, 1 if loop is Loop.DENSE else 2, range(len(dtypes) - 1), lines)
