"""The ONNX rules for elementwise ops. Most need none: their formula is translated step by step."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow.dtypes import DType, numpy_dtype
from eagerflow.export.graphs import BOOL, FLOAT32, Builder, Rule, Value
from eagerflow.export.refusals import Unsupported
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.scalar import trace


def _plain(op_type: str) -> Callable[..., Value]:
    return lambda g, *inputs: g.op(op_type, *inputs)


def _log1p(g: Builder, x: Value) -> Value:
    rounded = x + 1
    corrected = g.op("Log", rounded) * (x / (rounded - 1))  # undoes the rounding of the sum
    return (rounded.equals(1) | x.equals(math.inf)).where(x, corrected)


def _expm1(g: Builder, x: Value) -> Value:
    half = g.op("Tanh", x * 0.5)
    return (abs(x) < 0.5).where(half * 2 / (1 - half), g.op("Exp", x) - 1)


def _remainder(g: Builder, x: Value, y: Value) -> Value:
    rest = g.op("Mod", x, y, fmod=1)
    return (g.op("Sign", rest) * g.op("Sign", y) < 0).where(rest + y, rest)


def _arctan2(g: Builder, y: Value, x: Value) -> Value:
    angle = g.op("Atan", y.equals(0).where(y, y / abs(x)))
    return (x < 0).where((y < 0).where(-angle - math.pi, math.pi - angle), angle)


def _hypot(g: Builder, x: Value, y: Value) -> Value:
    longer = g.op("Max", abs(x), abs(y))
    ratio = g.op("Min", abs(x), abs(y)) / longer
    is_extreme = longer.equals(0) | longer.equals(math.inf)
    return is_extreme.where(longer, longer * g.op("Sqrt", ratio * ratio + 1))


# The scalar functions of `kernels/functions.py`.
_SCALAR_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        name: _plain(name.replace("arc", "a").capitalize())
        for name in "sqrt floor ceil reciprocal sign exp log tanh erf sin cos tan sinh cosh arcsin "
        "arccos arctan arcsinh arccosh arctanh equal less greater where".split()
    },
    "add": _plain("Add"),
    "subtract": _plain("Sub"),
    "multiply": _plain("Mul"),
    "divide": _plain("Div"),
    "negative": _plain("Neg"),
    "absolute": _plain("Abs"),
    "rint": _plain("Round"),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "power": _plain("Pow"),
    "uniform_power": _plain("Pow"),
    "less_equal": _plain("LessOrEqual"),
    "greater_equal": _plain("GreaterOrEqual"),
    "isnan": _plain("IsNaN"),
    "isinf": _plain("IsInf"),
    "logical_and": _plain("And"),
    "logical_or": _plain("Or"),
    "logical_xor": _plain("Xor"),
    "logical_not": _plain("Not"),
    "not_equal": lambda g, x, y: ~x.equals(y),
    "isfinite": lambda g, x: abs(x) < math.inf,
    "positive": lambda g, x: x,
    "square": lambda g, x: x * x,
    "erfc": lambda g, x: 1 - g.op("Erf", x),
    "log2": lambda g, x: g.op("Log", x) / math.log(2),
    "log10": lambda g, x: g.op("Log", x) / math.log(10),
    "log1p": _log1p,
    "expm1": _expm1,
    "remainder": _remainder,
    "arctan2": _arctan2,
    "hypot": _hypot,
}


def by_formula(
    g: Builder, formula: Callable[..., object], inputs: Sequence[Value], attrs: Sequence[object]
) -> Value:
    """Translates an op on floats and bools, step by step through its formula.

    A formula may use a bool as a number and the reverse, so each operand is cast to what its step
    takes.
    """
    try:
        program = trace(lambda *scalars: formula(*scalars, *attrs), len(inputs))
    except TypeError:
        raise Unsupported("ONNX has no such op") from None
    floats = next((x.dtype for x in inputs if x.dtype != BOOL), FLOAT32)
    values = {f"x{position}": x for position, x in enumerate(inputs)}

    def operand(arg: str | float, dtype: np.dtype) -> Value:
        return values[arg].cast(dtype) if isinstance(arg, str) else g.constant(arg, dtype)

    for name, function, args, _ in program.steps:
        if function not in _SCALAR_FUNCTIONS:
            raise Unsupported(f"ONNX has no {function}")
        conditions = FUNCTIONS[function].conditions
        operands = [operand(arg, BOOL if i < conditions else floats) for i, arg in enumerate(args)]
        values[name] = _SCALAR_FUNCTIONS[function](g, *operands)
    return operand(program.results[0], g.results[0].dtype)


def _source_of_reshape(x: Value) -> Value | None:
    return x.node.inputs[0] if x.node is not None and x.node.op_type == "Reshape" else None


# A dense layer reshapes its input to a matrix. It reshapes the result back after the bias and
# `relu` if it is large, and before them if it is small. The graph must be the same at every size,
# so `_add` and `_relu` always move the Reshape to the end.
def _add(g: Builder, x: Value, y: Value) -> Value:
    source = _source_of_reshape(x)
    is_product = source is not None and source.node is not None and source.node.op_type == "MatMul"
    if source is not None and is_product and y.rank == 1:
        is_bias = y.shape == x.shape[-1:] == source.shape[-1:]
        return g.reshape(source + y, x.shape) if is_bias else x + y
    return x + y


def _relu(g: Builder, x: Value) -> Value:
    if x.dtype.kind != "f":
        return g.op("Max", x, 0)
    source = _source_of_reshape(x)
    return g.op("Relu", x) if source is None else g.reshape(g.op("Relu", source), x.shape)


def _silu(g: Builder, x: Value) -> Value:
    return x * g.op("Sigmoid", x)


def _gelu(g: Builder, x: Value) -> Value:
    return x * (g.op("Erf", x / math.sqrt(2)) + 1) * 0.5


def _cast(g: Builder, x: Value, dtype: DType) -> Value:
    return x.cast(numpy_dtype(dtype))


def _check_numerics(g: Builder, x: Value, message: str) -> Value:
    g.require(abs(x) < math.inf, f"A tensor has NaN or infinity: {message}")
    return x


def _assert(g: Builder, holds: Value, *args: object) -> list[Value]:
    *_shown_tensors, claim, _labels, _summarize = args
    g.require(holds, str(claim))
    return []


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Identity", "StopGradient", "Copy"], lambda g, *inputs: inputs[0]),
    "CustomGradient": lambda g, *args: args[args[-1].num_inputs : -1],
    "Cast": _cast,
    "SelectV2": _plain("Where"),
    "AddV2": _add,
    "AddN": lambda g, *terms: functools.reduce(operator.add, terms),
    "Relu": _relu,
    "CheckNumerics": _check_numerics,
    "Assert": _assert,
    # These have formulas, but runtimes know the shorter forms.
    "Sigmoid": _plain("Sigmoid"),
    "Silu": _silu,
    "Gelu": _gelu,
}

# Formulas compute on floats, so the same ops on integers need rules of their own.
INTEGER_RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in "Sub Mul Neg Abs Sign Pow Equal Less Greater".split()},
    **{name: _plain(name) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")},
    "Invert": _plain("BitwiseNot"),
    "Maximum": _plain("Max"),
    "Minimum": _plain("Min"),
    "LessEqual": _plain("LessOrEqual"),
    "GreaterEqual": _plain("GreaterOrEqual"),
    "NotEqual": _SCALAR_FUNCTIONS["not_equal"],
    "Square": _SCALAR_FUNCTIONS["square"],
    "Round": lambda g, x: x,
    "SquaredDifference": lambda g, x, y: (x - y) * (x - y),
    "FloorMod": _plain("Mod"),
    "FloorDiv": lambda g, x, y: (x - g.op("Mod", x, y)) / y,
}
