"""Writes a program as one Python function over arrays, with a line for each kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from eagerflow import errors
from eagerflow.core.float_errors import quietly
from eagerflow.core.op import AnyOp, Attrs, Effect, as_array
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import with_locks
from eagerflow.dtypes import numpy_dtype
from eagerflow.interrupts import uninterrupted
from eagerflow.kernels import Array, Kernel
from eagerflow.tracing.tracer import GuardFailed


class EarlyError(Exception):
    """An op raised, and nothing has changed yet."""


class Replay:
    """Call it with the arguments' arrays. It returns those of the results.

    It returns None if a guard fails, and raises `EarlyError` if an op does before any effect has
    happened. The call can then still run eagerly, where the user's own code may catch that error.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self._names: dict[str, object] = {
            f"v{key}": x._array for key, x in program.constants.items()
        }
        self._too_late: dict[int, Instruction] = {}  # to go back, by the numbers of their lines
        lines = [f"def replay({_listed(program.arguments)}):"]
        has_acted = False
        for instruction, dead in zip(program.instructions, program.last_uses(), strict=True):
            lines.append(f" {self._call(instruction, len(lines))}")
            # A write checks all before it changes anything. A collective has involved others.
            if has_acted or (instruction.op.has_effect and instruction.outputs):
                self._too_late[len(lines)] = instruction
            has_acted |= instruction.op.has_effect
            for value in instruction.outputs:
                if not program.specs[value].shape:  # NumPy gives a scalar
                    lines.append(f" v{value} = as_array(v{value})")
            if dead:
                lines.append(f" del {_listed(dead)}")
        lines.append(f" return [{_listed(program.results)}]")
        self._names["as_array"] = as_array
        exec(compile("\n".join(lines), "<replay>", "exec"), self._names)
        self._function = cast(Callable[..., list[Array]], self._names.pop("replay"))
        self._run = functools.partial(quietly, self._function)
        if locked := program.locked_resources():
            self._run = functools.partial(with_locks, locked, self._run)
        if any(each.op.effect is Effect.UNINTERRUPTED for each in program.instructions):
            self._run = functools.partial(uninterrupted, self._run)

    def _call(self, instruction: Instruction, number: int) -> str:
        kernel, attrs = _lowered(self.program, instruction)
        named_attrs = {f"a{number}_{position}": attr for position, attr in enumerate(attrs)}
        self._names.update({f"k{number}": kernel, **named_attrs})
        operands = [*[f"v{value}" for value in instruction.inputs], *named_attrs]
        call = f"k{number}({', '.join(operands)})"
        if instruction.gives_tuple:
            return f"[{_listed(instruction.outputs)}] = {call}"
        return f"v{instruction.outputs[0]} = {call}" if instruction.outputs else call

    def __call__(self, arrays: list[Array]) -> list[Array] | None:
        try:
            return self._run(*arrays)
        except GuardFailed:
            return None
        except Exception as error:
            place = error.__traceback__
            while place is not None and place.tb_frame.f_code is not self._function.__code__:
                place = place.tb_next
            if (instruction := self._too_late.get(place.tb_lineno if place else 0)) is None:
                raise EarlyError from None
            if isinstance(error, errors.OpError) or not isinstance(error, errors.KERNEL_ERRORS):
                raise
            operands = ", ".join(str(self.program.specs[x]) for x in instruction.inputs[:8])
            raise errors.from_kernel_error(error, f"{instruction.op.name}({operands})") from None


def _listed(values: Sequence[int]) -> str:
    return ", ".join(f"v{value}" for value in values)


def _lowered(program: Program, instruction: Instruction) -> tuple[Kernel, Attrs]:
    """The kernel for an instruction, and what to pass it after the arrays."""
    op, inputs, outputs, attrs, _, reused = instruction
    if op.lower is not None:
        return op.lower(reused, *attrs), ()
    specs = [program.specs[value] for value in inputs]
    largest = max([math.prod(program.specs[value].shape) for value in inputs + outputs], default=0)
    kernel = op.kernel_for(tuple([spec.kind for spec in specs]), largest)
    if outputs and not op.is_builtin:
        kernel = _checking_results(kernel, op, [program.specs[value] for value in outputs])
    return kernel, attrs


def _checking_results(kernel: Kernel, op: AnyOp, expected: list[Spec]) -> Kernel:
    """Later kernels were compiled for these shapes and dtypes, and check neither."""

    def checked(*args: object) -> Array | tuple[Array, ...]:
        result = kernel(*args)
        for array, spec in zip(
            result if isinstance(result, tuple) else [result], expected, strict=True
        ):
            fits = op.shape_varies or array.shape == spec.shape  # a guard follows if it varies
            if not fits or array.dtype != numpy_dtype(spec.kind.dtype):
                raise ValueError(
                    f"it returned {array.dtype}{list(array.shape)}, but {spec} when the function "
                    "was recorded. Its dtype must not depend on the inputs' values, and if its "
                    "shape does, define it with shape_varies=True."
                )
        return result

    return checked
