"""Runs a program's kernels one after another, from Python, with no tensors in between."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from eagerflow import errors
from eagerflow.core.devices import gpu_backend
from eagerflow.core.op import AnyOp, Effect, as_array
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import with_locks
from eagerflow.dtypes import numpy_dtype
from eagerflow.interrupts import uninterrupted
from eagerflow.kernels import Array, Kernel
from eagerflow.kernels.indexing import LateIndexError
from eagerflow.tracing.deferring import has_indices_on_gpu, with_checks_deferred
from eagerflow.tracing.guards import GuardFailed

Run: TypeAlias = Callable[[Sequence[Array]], list[Array]]


class EarlyError(Exception):
    """An op raised, and nothing has changed yet."""


def count_of_early(program: Program) -> int:
    """How many instructions, from the first, can raise without leaving an effect behind."""
    instructions = program.instructions
    guards = [i for i, each in enumerate(instructions) if each.op.effect is Effect.GUARD]
    for position in range(guards[-1] if guards else 0, len(instructions)):  # see `guards`
        op, _, outputs, _, gives_tuple, _ = instructions[position]
        if op.has_effect:
            # A write checks all before it changes anything. A loop or a collective does not.
            return position if outputs or gives_tuple else position + 1
    return len(instructions)


def failure(error: Exception, program: Program, position: int, is_early: bool) -> Exception:
    """What to raise for an error of an instruction's kernel."""
    if isinstance(error, GuardFailed):
        return error
    if is_early:
        return EarlyError()
    if isinstance(error, errors.OpError) or not isinstance(error, errors.KERNEL_ERRORS):
        return error
    op, inputs, *_ = program.instructions[position]
    operands = ", ".join(str(program.specs[x]) for x in inputs[:8])
    return errors.from_kernel_error(error, f"{op.name}({operands})")


def without_interrupts(run: Run) -> Run:
    """Wraps a replay, so that Ctrl-C waits for its end."""
    return lambda arrays: uninterrupted(run, arrays)


class Replay:
    """Call `run` on the arguments' arrays, with NumPy's warnings off, for those of the results.

    A guard raises `GuardFailed`. An op that fails before any effect raises `EarlyError`: the call
    can then still run eagerly, where the user's own code may catch that error. The body of a branch
    or a loop leaves that to the program around it.
    """

    def __init__(self, program: Program, is_body: bool = False) -> None:
        self.program = program
        self._constants = {value: x._array for value, x in program.constants.items()}
        self._num_early = 0 if is_body else count_of_early(program)
        kernels = [kernel_of(program, each) for each in program.instructions]
        self.run: Run = self._run
        if has_indices_on_gpu(program):
            kernels = [with_checks_deferred(program, *each) for each in enumerate(kernels)]
            self.run = self._run_and_finish_checks
        self._steps = [
            (kernel, each.inputs, each.outputs, each.gives_tuple, dead)
            for kernel, each, dead in zip(
                kernels, program.instructions, program.last_uses(), strict=True
            )
        ]
        if locked := program.locked_resources():
            self.run = functools.partial(with_locks, locked, self.run)
        if any(each.op.effect is Effect.UNINTERRUPTED for each in program.instructions):
            self.run = without_interrupts(self.run)

    def _run(self, arrays: Sequence[Array]) -> list[Array]:
        values = self._constants.copy()
        values.update(zip(self.program.arguments, arrays))  # noqa: B905 - a keyword costs time
        value_of, steps = values.__getitem__, iter(self._steps)
        try:
            for kernel, inputs, outputs, gives_tuple, dead in steps:
                if gives_tuple:
                    values.update(zip(outputs, kernel(*map(value_of, inputs))))  # noqa: B905
                elif outputs:
                    values[outputs[0]] = kernel(*map(value_of, inputs))
                else:
                    kernel(*map(value_of, inputs))
                for value in dead:
                    del values[value]
        except Exception as error:
            position = len(self._steps) - len(list(steps)) - 1
            raise self._failure(error, position) from None
        return list(map(value_of, self.program.results))

    def _failure(self, error: Exception, position: int) -> Exception:
        position = error.place if isinstance(error, LateIndexError) else position
        return failure(error, self.program, position, position < self._num_early)

    def _run_and_finish_checks(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            return self._run(arrays)
        finally:  # a bad index comes before any error that followed from it
            try:
                gpu_backend().finish_checks()
            except LateIndexError as error:
                raise self._failure(error, error.place) from None


def kernel_of(program: Program, instruction: Instruction, least_size: int = 0) -> Kernel:
    """The function from an instruction's arrays to its own, with its attrs filled in."""
    op, inputs, outputs, attrs, gives_tuple, reused = instruction
    if op.lower is not None:
        return op.lower(reused, *attrs)
    specs = [program.specs[value] for value in outputs]
    if reused and op.in_place is not None:
        kernel = op.in_place
    else:
        given = [program.specs[value] for value in inputs]
        largest = max([least_size, *[math.prod(spec.shape) for spec in given + specs]])
        kernel = op.kernel_for(tuple([spec.kind for spec in given]), largest)
    if outputs and not op.is_builtin and not op.elementwise:
        kernel = _checking_results(kernel, op, specs)
    if all(spec.shape for spec in specs):
        return (lambda *arrays: kernel(*arrays, *attrs)) if attrs else kernel
    if gives_tuple:  # NumPy gives scalars for arrays of rank 0
        return lambda *arrays: map(as_array, kernel(*arrays, *attrs))
    return lambda *arrays: as_array(kernel(*arrays, *attrs))


def _checking_results(kernel: Kernel, op: AnyOp, expected: list[Spec]) -> Kernel:
    """Checks a user's kernel's results: later kernels are compiled for these specs alone."""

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
