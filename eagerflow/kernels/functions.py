"""The table of scalar functions, which the CPU's emitter and CUDA's share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from eagerflow.kernels import composite_math, special_math, vector_math
from eagerflow.kernels.expr import Expr, apply, where


class ScalarFunction(NamedTuple):
    """How one function is computed: by a `composite` of others, or else by each target."""

    composite: Callable[..., Expr] | None = None
    cuda: str = ""  # a C expression in {0}, {1}, ...
    # LLVM's instruction or intrinsic, by the operands' kind: "f", "i", "u" or "b".
    llvm: Mapping[str, str] = {}
    libm: str = ""  # the C library's function that the CPU calls for each lane of floats
    vector_form: Callable[..., Expr] | None = None  # for vectors, it takes the place of `libm`
    form_holds: Callable[..., Expr] | None = None  # where the form is valid; `libm` does the rest
    is_approximate: bool = False  # its last bits may differ from NumPy's or SciPy's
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


def _library(name: str, form: Callable[..., Expr] | None = None, count: int = 1) -> ScalarFunction:
    arguments = "{0}" if count == 1 else _TWO
    return ScalarFunction(
        cuda=f"{name}({arguments})", libm=name, vector_form=form, is_approximate=True
    )


def _special(name: str) -> ScalarFunction:
    composite = special_math.in_float64(getattr(special_math, name))
    return ScalarFunction(composite, is_approximate=True)


def _predicate(composite: Callable[..., Expr], conditions: int = 0) -> ScalarFunction:
    return ScalarFunction(composite, conditions=conditions, is_predicate=True)


def _remainder(x: Expr, y: Expr) -> Expr:
    """Python's `x % y`, which has the sign of `y`. C's `fmod` has the sign of `x`."""
    rest = apply("fmod", x, y)
    moved = where((rest < 0) ^ (y < 0), rest + y, rest)
    return where(rest == 0, apply("copysign", 0, y), moved)


_TWO = "{0}, {1}"
_OWN_FORMS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "erfc")
SPECIAL = ("gammaln", "psi", "trigamma", "erfinv", "ndtri", "i0e", "i1e", "i2e")
# Each is named as in NumPy or SciPy, if they have it. To add one: docs/scalar-functions.md.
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
    "remainder": ScalarFunction(_remainder),
    "isnan": _predicate(lambda x: x != x),
    "isinf": _predicate(lambda x: abs(x) == math.inf),
    "isfinite": _predicate(lambda x: abs(x) < math.inf),
    "logical_and": _predicate(lambda x, y: x & y, conditions=2),
    "logical_or": _predicate(lambda x, y: x | y, conditions=2),
    "logical_xor": _predicate(lambda x, y: x ^ y, conditions=2),
    "logical_not": _predicate(lambda x: ~x, conditions=1),
    **{name: _library(name, getattr(vector_math, name)) for name in _OWN_FORMS},
    **{
        name: _library(name, getattr(vector_math, name))._replace(
            form_holds=vector_math.is_moderate_angle
        )
        for name in ("sin", "cos", "tan")
    },
    **{
        name: _library(name.replace("arc", "a"), getattr(composite_math, name))
        for name in "sinh cosh arcsin arccos arctan arcsinh arccosh arctanh".split()
    },
    "arctan2": _library("atan2", vector_math.arctan2, count=2),
    "power": _library("pow", vector_math.power, count=2),
    **{name: _library(name) for name in ("log2", "log10", "cbrt")},
    "hypot": _library("hypot", count=2),
    **{name: _special(name) for name in SPECIAL},
    "fmod": ScalarFunction(
        cuda="fmod({0}, {1})",
        llvm={"i": "srem", "u": "urem"},
        libm="fmod",
        vector_form=vector_math.fmod,
        form_holds=vector_math.has_small_quotient,
    ),
    # Integer division, which rounds towards zero.
    "quotient": _on_integers("/", "sdiv", "udiv"),
    "multiply_add": ScalarFunction(cuda="fma({0}, {1}, {2})", llvm={"f": "llvm.fmuladd"}),
    # Unlike `multiply_add`, this rounds once on every processor.
    "fma": ScalarFunction(cuda="fma({0}, {1}, {2})", llvm={"f": "llvm.fma"}),
    # A power whose exponent is the same for all elements. As in NumPy, 1/2 takes a root, which is
    # many times faster. Ftrl's exponent is nearly always that.
    "uniform_power": _library("pow", vector_math.power)._replace(
        cuda="{1} == 0.5f ? sqrt({0}) : pow({0}, {1})"
    ),
    **{
        f"round_to_{name}": ScalarFunction(cuda=f"(float){name}({{0}})", llvm={"f": ""})
        for name in ("float16", "bfloat16")
    },
}
# A formula computes on floats and truth values, so these are for emitters alone.
_NOT_IN_FORMULAS = {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
_NOT_IN_FORMULAS |= {"quotient", "multiply_add", "fma", "round_to_float16", "round_to_bfloat16"}
IN_FORMULAS = frozenset(FUNCTIONS) - _NOT_IN_FORMULAS
# These have NumPy's bits on every device. No two math libraries round the others alike.
EXACT = frozenset(name for name in IN_FORMULAS if not FUNCTIONS[name].is_approximate)
# What the CPU computes for all lanes at once.
VECTORISED = frozenset(
    name for name in IN_FORMULAS if FUNCTIONS[name].vector_form or not FUNCTIONS[name].libm
)


def unsupported(function: str) -> TypeError:
    """The error for a function that the table lacks."""
    known = ", ".join(sorted(IN_FORMULAS - {"uniform_power", "trigamma", "i2e"}))  # the ufuncs
    return TypeError(f"{function} cannot be used in a compiled formula. These can: {known}.")
