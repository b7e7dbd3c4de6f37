"""Makes one elementwise op of a function that is written in elementwise ops.

The function is recorded once, on scalars. The formulas of its ops then make one formula, which runs
in one pass over memory. The backward pass does the same to its derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow import dtypes
from eagerflow.core.derivatives import keep_inputs
from eagerflow.core.devices import CPU
from eagerflow.core.interpreters import only, threads
from eagerflow.core.op import Op
from eagerflow.core.program import Program, ProgramRecorder
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels.functions import VECTORISED
from eagerflow.kernels.scalar import Scalar, ScalarProgram, evaluate, rounded, trace


def scalar_program(program: Program) -> ScalarProgram:
    """Joins the formulas of a program's ops into one. Raises `TypeError` if an op has none."""

    def formula(*scalars: Scalar) -> list[object]:
        values: dict[int, object] = dict(zip(program.arguments, scalars, strict=True))
        values |= {value: x._peek().item() for value, x in program.constants.items()}
        for op, inputs, (output, *_), attrs, *_ in program.instructions:
            if op.formula is None:
                raise TypeError(f"{op.name} has no formula.")
            value, kind = (
                op.formula(*[values[x] for x in inputs], *attrs),
                program.specs[output].kind,
            )
            values[output] = rounded(value, kind.dtype) if kind.is_half else value
        return [values[result] for result in program.results]

    return trace(formula, len(program.arguments))


def recorded(function: Callable[..., Tensor | None], accepts: Sequence[dtypes.Family]) -> Program:
    """Records a function of tensors on scalars. If it returns None, the program has no result."""
    examples = [np.ones((), bool if family is dtypes.BOOL else float) for family in accepts]
    thread = threads.state
    device, thread.device = thread.device, CPU
    thread.renew_context()  # this may happen inside a kernel, which uses the present one
    try:
        with only(()), ProgramRecorder() as recorder:
            result = function(*[recorder.argument(wrap(x, CPU.kinds[x.dtype])) for x in examples])
    finally:
        thread.device = device
    return recorder.program([] if result is None else [result])


def is_one_formula(program: Program) -> bool:
    """Whether its ops join into a formula that vectorises, and computes from the arguments."""
    try:
        steps = scalar_program(program).steps
    except TypeError:
        return False
    return len(steps) > 0 and VECTORISED.issuperset(step.function for step in steps)


def elementwise_composite(
    name: str,
    function: Callable[..., Tensor],
    accepts: Sequence[dtypes.Family] = (dtypes.FLOAT,),
    is_builtin: bool = True,
) -> Op[Tensor]:
    """Declares an op that computes `function`, which is written in elementwise ops, in one pass.

    `accepts` has `FLOAT` or `BOOL` for each input, and ends with `FLOAT`.
    """

    @functools.cache
    def program() -> ScalarProgram:
        return scalar_program(recorded(function, accepts))

    return Op(
        name,
        lambda *inputs: evaluate(program(), inputs),
        accepts,
        keeps=keep_inputs,
        composite=function,
        elementwise=True,
        broadcasts=True,
        is_builtin=is_builtin,
    )


def in_one_pass(
    name: str, *accepts: dtypes.Family
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Decorates a function written in elementwise ops, so that on real floats it runs as one op."""

    def decorate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        families = accepts or [dtypes.FLOAT] * function.__code__.co_argcount
        op = elementwise_composite(name, function, families)

        def run(*inputs: Tensor) -> Tensor:
            return op.run(inputs) if inputs[-1]._kind.dtype.is_floating else function(*inputs)

        return run

    return decorate
