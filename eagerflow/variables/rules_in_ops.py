"""Runs an update rule in ops, so that a gradient can flow through a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from eagerflow import dtypes, math
from eagerflow.array.casting import cast, complex, identity, imag, real, widened
from eagerflow.array.creation import ones_like
from eagerflow.array.gathering import GATHER_GRAD
from eagerflow.array.selecting import where
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor
from eagerflow.kernels.complex_scalars import grouped
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.rule import Loop, Rule

_RENAMED = {
    "absolute": "abs",
    "gammaln": "lgamma",
    "i0e": "bessel_i0e",
    "i1e": "bessel_i1e",
    "isfinite": "is_finite",
    "isinf": "is_inf",
    "isnan": "is_nan",
    "power": "pow",
    "psi": "digamma",
    "remainder": "floormod",
    "rint": "round",
    "uniform_power": "pow",
}


def _with_sign_of(size: Tensor, x: Tensor) -> Tensor:
    return where((x < 0) | (1 / x < 0), -abs(size), abs(size))


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "cbrt": lambda x: math.sign(x) * abs(x) ** (1 / 3),
    "copysign": _with_sign_of,
    "fmod": lambda x, y: math.sign(x) * (abs(x) % abs(y)),
    "hypot": lambda x, y: math.sqrt(x * x + y * y),
    "log10": lambda x: math.log(x) / math.log(as_tensor(10, x.dtype)),
    "log2": lambda x: math.log(x) / math.log(as_tensor(2, x.dtype)),
    "positive": identity,
    "where": where,
}


def op_for(function: str) -> Callable[..., Tensor]:
    """The function of tensors for an entry of the table of scalar functions."""
    name = _RENAMED.get(function, function.replace("arc", "a"))
    return _COMPOSED.get(function) or getattr(math, name)


def _parts(x: Tensor) -> list[Tensor]:
    return [real(x), imag(x)] if x.dtype.is_complex else [x]


def _evaluated(rule: Rule, arrays: Sequence[Tensor], scalars: Tensor) -> list[Tensor]:
    """The rule's results, in ops. As in a kernel, steps on scalars alone compute in float64."""
    elements = [part for x in arrays for part in _parts(x)]
    is_double = any(x.dtype is dtypes.float64 for x in elements)
    precision = dtypes.float64 if is_double else dtypes.float32
    values = {f"x{i}": x for i, x in enumerate(elements)}
    values |= {f"u{i}": scalars[i] for i in range(rule.program.num_uniforms)}

    def operand(arg: str | float, dtype: dtypes.DType) -> Tensor:
        return cast(values[arg] if isinstance(arg, str) else arg, dtype)

    for name, function, args, is_uniform in rule.program.steps:
        count, dtype = FUNCTIONS[function].conditions, dtypes.float64 if is_uniform else precision
        types = [dtypes.bool] * count + [dtype] * (len(args) - count)
        values[name] = op_for(function)(*map(operand, args, types))
    results = [operand(result, precision) for result in rule.program.results]
    return [
        complex(x[0], x[1]) if len(x) == 2 else x[0]
        for x in grouped(results, rule.are_complex[:-1])
    ]


def new_states(
    rule: Rule,
    loop: Loop,
    states: Sequence[Tensor],
    scalars: Tensor,
    grad: Tensor,
    rows: Tensor | None = None,
) -> list[Tensor]:
    """What a kernel would write to a variable and its slots. A sparse gradient has `rows`."""
    shape = states[0]._array.shape
    if rows is not None:
        grad = GATHER_GRAD.run((widened(grad), rows), (shape, 0, 0))
    if grad._array.shape != shape:
        raise ValueError(f"A gradient of {grad._describe()} does not fit {states[0]._describe()}.")
    results = [
        cast(x if x._array.shape == shape else broadcast_to(x, shape), old.dtype)
        for x, old in zip(_evaluated(rule, [*states, grad], scalars), states, strict=True)
    ]
    if rows is None or loop is Loop.ALL_ROWS:
        return results
    uses = GATHER_GRAD.run((ones_like(rows), rows), (shape[:1], 0, 0))
    is_given = reshape(uses > 0, (shape[0], *[1] * (len(shape) - 1)))
    return [where(is_given, new, old) for new, old in zip(results, states, strict=True)]
