"""The table of scalar functions, which the CPU's emitter and CUDA's share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import vector_math
from eagerflow.kernels.expr import FLOATS, Expr, apply, where


class ScalarFunction(NamedTuple):
    """How one function is computed: by a `composite` of others, or else by each target."""

    composite: Callable[..., Expr] | None = None
    cuda: str = ""  # a C expression in {0}, {1}, ...
    # LLVM's instruction or intrinsic, by the operands' kind: "f", "i", "u" or "b".
    llvm: Mapping[str, str] = {}
    libm: str = ""  # the C library's function that the CPU calls for each lane of floats
    vector_forms: Mapping[np.dtype, Callable[..., Expr]] = {}  # these take the place of `libm`
    conditions: int = 0  # this many leading operands are truth values
    is_predicate: bool = False  # the result is a truth value


def _arithmetic(operator: str, instruction: str) -> ScalarFunction:
    llvm = {"f": f"f{instruction}", "i": instruction, "u": instruction}
    return ScalarFunction(cuda=f"{{0}} {operator} {{1}}", llvm=llvm)


def _comparison(operator: str, floats: str, signed: str, unsigned: str) -> ScalarFunction:
    llvm = {"f": f"fcmp {floats}", "i": f"icmp {signed}", "u": f"icmp {unsigned}"}
    return ScalarFunction(cuda=f"{{0}} {operator} {{1}}", llvm=llvm, is_predicate=True)


def _on_integers(operator: str, signed: str, unsigned: str) -> ScalarFunction:
    return ScalarFunction(cuda=f"{{0}} {operator} {{1}}", llvm={"i": signed, "u": unsigned})


def _on_bits(operator: str, instruction: str) -> ScalarFunction:
    return ScalarFunction(cuda=f"{{0}} {operator} {{1}}", llvm=dict.fromkeys("iub", instruction))


def _intrinsic(name: str, arguments: str = "{0}") -> ScalarFunction:
    return ScalarFunction(cuda=f"{name}({arguments})", llvm={"f": f"llvm.{name}"})


def _library(name: str, arguments: str = "{0}", **forms: Callable[..., Expr]) -> ScalarFunction:
    """`forms` has the vector forms, each under the name of its dtype."""
    vector_forms = {np.dtype(dtype): form for dtype, form in forms.items()}
    return ScalarFunction(cuda=f"{name}({arguments})", libm=name, vector_forms=vector_forms)


def _predicate(composite: Callable[..., Expr], conditions: int = 0) -> ScalarFunction:
    return ScalarFunction(composite, conditions=conditions, is_predicate=True)


def _remainder(x: Expr, y: Expr) -> Expr:
    """It has the sign of `y`, where C's has that of `x`."""
    rest = apply("fmod", x, y)
    moved = where((rest < 0) ^ (y < 0), rest + y, rest)
    return where(rest == 0, apply("copysign", 0, y), moved)


_TWO = "{0}, {1}"
# Each is named as in NumPy, but for the last three. docs/kernels.md shows how to add one.
FUNCTIONS: dict[str, ScalarFunction] = {
    "add": _arithmetic("+", "add"),
    "subtract": _arithmetic("-", "sub"),
    "multiply": _arithmetic("*", "mul"),
    "divide": ScalarFunction(cuda="{0} / {1}", llvm={"f": "fdiv"}),
    "negative": ScalarFunction(cuda="-{0}", llvm={"f": "fneg"}),
    "absolute": _intrinsic("fabs"),
    "copysign": _intrinsic("copysign", _TWO),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "rint")},
    "equal": _comparison("==", "oeq", "eq", "eq"),
    "not_equal": _comparison("!=", "une", "ne", "ne"),
    "less": _comparison("<", "olt", "slt", "ult"),
    "less_equal": _comparison("<=", "ole", "sle", "ule"),
    "greater": _comparison(">", "ogt", "sgt", "ugt"),
    "greater_equal": _comparison(">=", "oge", "sge", "uge"),
    "where": ScalarFunction(
        cuda="{0} ? {1} : {2}", llvm=dict.fromkeys("fiub", "select"), conditions=1
    ),
    "bitwise_and": _on_bits("&", "and"),
    "bitwise_or": _on_bits("|", "or"),
    "bitwise_xor": _on_bits("^", "xor"),
    "left_shift": _on_integers("<<", "shl", "shl"),
    "right_shift": _on_integers(">>", "ashr", "lshr"),
    "positive": ScalarFunction(lambda x: x),
    "square": ScalarFunction(lambda x: x * x),
    "reciprocal": ScalarFunction(lambda x: 1 / x),
    "sign": ScalarFunction(lambda x: where(x > 0, 1, where(x < 0, -1, abs(x)))),
    "maximum": ScalarFunction(lambda x, y: where((x > y) | (x != x), x, y)),
    "minimum": ScalarFunction(lambda x, y: where((x < y) | (x != x), x, y)),
    "remainder": ScalarFunction(_remainder, libm="fmod"),
    "isnan": _predicate(lambda x: x != x),
    "isinf": _predicate(lambda x: abs(x) == math.inf),
    "isfinite": _predicate(lambda x: abs(x) < math.inf),
    "logical_and": _predicate(lambda x, y: x & y, conditions=2),
    "logical_or": _predicate(lambda x, y: x | y, conditions=2),
    "logical_xor": _predicate(lambda x, y: x ^ y, conditions=2),
    "logical_not": _predicate(lambda x: ~x, conditions=1),
    "exp": _library("exp", float32=vector_math.exp_float32),
    "tanh": _library("tanh", float32=vector_math.tanh_float32),
    **{name: _library(name) for name in "expm1 log log1p log2 log10 cbrt sin cos tan".split()},
    "arctan": _library("atan"),
    "arctan2": _library("atan2", _TWO),
    "hypot": _library("hypot", _TWO),
    "power": _library("pow", _TWO),
    "fmod": _library("fmod", _TWO)._replace(llvm={"i": "srem", "u": "urem"}),
    # Integer division, which rounds towards zero.
    "quotient": _on_integers("/", "sdiv", "udiv"),
    "multiply_add": ScalarFunction(cuda="fma({0}, {1}, {2})", llvm={"f": "llvm.fmuladd"}),
    # A power whose exponent is the same for all elements. As in NumPy, 1/2 takes a root, which is
    # many times faster. Ftrl's exponent is nearly always that.
    "uniform_power": ScalarFunction(cuda="{1} == 0.5f ? sqrt({0}) : pow({0}, {1})", libm="pow"),
}
# A formula computes on floats and truth values, so these are for vector code alone.
_NOT_IN_FORMULAS = "bitwise_and bitwise_or bitwise_xor left_shift right_shift quotient multiply_add"
IN_FORMULAS = frozenset(FUNCTIONS).difference(_NOT_IN_FORMULAS.split())
# These have NumPy's bits on every device. No two math libraries round the others alike.
EXACT = frozenset(name for name in IN_FORMULAS if not FUNCTIONS[name].libm)
# What the CPU computes for all lanes at once, by precision.
VECTORISED = {
    real: EXACT.union(name for name in IN_FORMULAS if real in FUNCTIONS[name].vector_forms)
    for real in FLOATS
}


def unsupported(function: str) -> TypeError:
    """The error for a function that the table lacks."""
    known = ", ".join(sorted(name for name in IN_FORMULAS if hasattr(np, name)))
    return TypeError(f"{function} cannot be used in a compiled formula. These can: {known}.")
