"""Joins elementwise ops of one shape into one kernel."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import replace
from typing import Any

from eagerflow import dtypes
from eagerflow.core.composites import scalar_program
from eagerflow.core.op import AnyOp, Attrs, Effect, Op
from eagerflow.core.program import Instruction, Program
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import SMALL, Kernel
from eagerflow.kernels.scalar import ScalarProgram, trace

_MOST_OPS = 1000  # in one kernel: the time to compile grows faster than their number
_MOST_OPERANDS = 64
_FLOATS = frozenset({dtypes.float32, dtypes.float64})
_rounds_as_eagerly = False


def round_as_eagerly() -> None:
    """From now on, only what keeps the bits of an eager call is fused."""
    global _rounds_as_eagerly
    _rounds_as_eagerly = True


def rounds_as_eagerly() -> bool:
    """Whether `round_as_eagerly` has been called."""
    return _rounds_as_eagerly


def _lower(reused: tuple[int | None, ...], body: Program) -> Kernel:
    """One kernel for the whole body."""
    specs = [body.specs[value] for value in body.arguments + body.results]
    shapes = [spec.shape for spec in specs[: len(body.arguments)]]
    array_dtypes = [dtypes.numpy_dtype(spec.kind.dtype) for spec in specs]
    return specs[-1].kind.device.backend.fused(scalar_program(body), shapes, array_dtypes, reused)


def _run_body(*args: Any) -> tuple[Tensor, ...]:
    *inputs, body = args
    return body.run(*inputs)


FUSED: Op[tuple[Tensor, ...], Program] = Op(
    "fused", None, (), attrs=("body",), allocates=True, lower=_lower, composite=_run_body
)


def is_fused(instruction: Instruction) -> bool:
    """Whether it is one kernel for several elementwise ops."""
    return instruction.op is FUSED


def formula_of(instruction: Instruction) -> ScalarProgram | None:
    """The formula of a fused op's kernel; None for any other op."""
    return scalar_program(instruction.bodies[0]) if is_fused(instruction) else None


@functools.lru_cache(maxsize=1024)
def _functions_of(op: AnyOp, num_inputs: int, attrs: Attrs) -> tuple[str, ...] | None:
    """The scalar function of each step in an op's formula, unless that needs whole arrays."""
    if (formula := op.formula) is None:
        return None
    try:
        steps = trace(lambda *scalars: formula(*scalars, *attrs), num_inputs).steps
    except TypeError:
        return None
    return tuple([step.function for step in steps])


def _group_key(program: Program, instruction: Instruction) -> Hashable | None:
    """Equal for instructions that can share a kernel, and None for one that cannot be fused."""
    op, inputs, outputs, attrs, *_ = instruction
    if op.formula is None or (_rounds_as_eagerly and op.formula is not op.kernel):
        return None
    kinds = {program.specs[value].kind for value in inputs + outputs}
    numbers = {kind.dtype for kind in kinds} - {dtypes.bool}
    shape, kind = program.specs[outputs[0]]
    if kind.device.backend.fuses_halves:  # it rounds after each op, as an eager call does
        numbers = {dtypes.float32 if each in dtypes.HALF else each for each in numbers}
    is_uniform = len(numbers) <= 1 and all(each.device is kind.device for each in kinds)
    if not is_uniform or not numbers <= _FLOATS or 0 in shape:
        return None
    real = next(iter(numbers), dtypes.float32)
    supported = kind.device.backend.fusable(exactly=_rounds_as_eagerly)
    functions = _functions_of(op, len(inputs), attrs)
    if functions is None or not all(each in supported for each in functions):
        return None
    return shape, real, kind.device


def _groups(program: Program) -> Iterator[tuple[list[Instruction], bool]]:
    """The instructions in groups, in a valid order, and whether each group can be fused.

    A group stays open until something needs one of its values. Any effect but a draw closes all
    groups: one might still need a variable's old value, which would make a write copy it.
    """
    open_groups: dict[Hashable, list[Instruction]] = {}
    owners: dict[int, Hashable] = {}  # for each value, the key of the open group that makes it

    def closed(keys: Container[Hashable]) -> Iterator[tuple[list[Instruction], bool]]:
        for key in [key for key in open_groups if key in keys]:
            for instruction in open_groups[key]:
                del owners[instruction.outputs[0]]
            yield open_groups.pop(key), True

    for instruction in program.instructions:
        key = _group_key(program, instruction)
        needed = {owners[value] for value in instruction.inputs if value in owners} - {key}
        if len(open_groups.get(key, ())) >= _MOST_OPS:
            needed.add(key)
        is_barrier = instruction.op.has_effect and instruction.op.effect is not Effect.DRAW
        yield from closed(set(open_groups) if is_barrier else needed)
        if key is None:
            yield [instruction], False
        else:
            open_groups.setdefault(key, []).append(instruction)
            owners[instruction.outputs[0]] = key
    yield from closed(set(open_groups))


class _Fuser:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._uses_left = Counter(value for each in program.instructions for value in each.inputs)
        self._uses_left.update(program.results)

    def instructions(self) -> Iterator[Instruction]:
        for group, can_fuse in _groups(self._program):
            yield from self._emitted(group, can_fuse)

    def _emitted(self, group: list[Instruction], can_fuse: bool) -> Iterator[Instruction]:
        uses = Counter(value for each in group for value in each.inputs)
        made = dict.fromkeys(value for each in group for value in each.outputs)
        inputs = tuple([value for value in uses if value not in made])
        outputs = tuple([value for value in made if self._uses_left[value] > uses[value]])
        if len(group) > 1 and len(inputs) + len(outputs) > _MOST_OPERANDS:
            yield from self._emitted(group[: len(group) // 2], can_fuse)
            yield from self._emitted(group[len(group) // 2 :], can_fuse)
            return
        self._uses_left.subtract(uses)
        body = Program(inputs, tuple(group), outputs, self._program.specs, {})
        # One pass of NumPy is as good, unless it would allocate much.
        is_small = (
            can_fuse
            and len(group) == 1
            and math.prod(body.specs[group[0].outputs[0]].shape) < SMALL
        )
        if not can_fuse or not outputs or (is_small and len(scalar_program(body).steps) == 1):
            yield from group
        else:
            yield Instruction(FUSED, inputs, outputs, (body,), True, (None,) * len(outputs))


def fused(program: Program) -> Program:
    """The program with its elementwise ops fused. It must have no dead code."""
    return replace(program, instructions=tuple(_Fuser(program).instructions()))
