"""A guard lets a replay go on only if what Python looked at is as it was in the recorded call.

When one fails, another recording is tried, so nothing may have changed by then. A guard that
follows an effect is moved to the start, with a forecast: what it depends on runs there, and writes
to copies of the variables.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from eagerflow.core.interpreters import only
from eagerflow.core.op import Effect, Kernels, Location, Op
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import new_handle, resource_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.kernels import Array, Shape, usually
from eagerflow.tracing.keys import Unrecordable
from eagerflow.variables.resource_ops import ASSIGN, READ
from eagerflow.variables.updates import LOCK


class GuardFailed(Exception):
    """A value or a shape that Python looked at is not what it was in the recorded call."""


def _require_value(x: np.ndarray, expected: bytes, what: str) -> None:
    if x.tobytes() != expected:
        raise GuardFailed(what)


def _plan_value_check(x: Array, expected: bytes, what: str) -> None:
    usually(x.ravel().view(np.uint8) == np.frombuffer(expected, np.uint8))


def _require_shape(x: Array, expected: Shape, what: str) -> None:
    if x.shape != expected:
        raise GuardFailed(what)


VALUE_GUARD: Op[None, bytes, str] = Op(
    "ValueGuard",
    _require_value,
    (),
    attrs=("expected", "what"),
    fast=Kernels(native=_plan_value_check),
    location=Location.HOST,
    effect=Effect.GUARD,
)
SHAPE_GUARD: Op[None, Shape, str] = Op(
    "ShapeGuard",
    _require_shape,
    (),
    attrs=("expected", "what"),
    fast=Kernels(native=_require_shape),
    effect=Effect.GUARD,
)


def _silenced(instruction: Instruction) -> Instruction:
    """A branch or a loop without its prints and asserts, which its real run will do."""

    def silent(body: Program) -> Program:
        kept = [each for each in body.instructions if each.op.effect is not Effect.EXTERNAL]
        return replace(body, instructions=tuple(map(_silenced, kept)))

    return instruction.with_bodies(silent)


def _needed_by_guards(program: Program) -> dict[int, Instruction]:
    """The guards and what they depend on, by position. Of a write, only the part that they see."""
    needed: set[int] = set()  # values and handles
    chosen = {}
    for position, instruction in reversed(list(enumerate(program.instructions))):
        op, inputs, outputs, attrs, *_ = instruction
        seen = [i for i, x in enumerate(inputs) if x in needed and program.is_handle(x)]
        if not (op.effect is Effect.GUARD or needed.intersection(outputs) or (op.writes and seen)):
            continue
        if op.effect is Effect.EXTERNAL:
            raise Unrecordable(
                f"Python looks at a value that depends on {op.name}",
                "Branch with tf.cond or tf.where, or look at the value outside the function.",
            )
        if op.part_for is not None:
            places, attrs = op.part_for(seen, *attrs)
            instruction = instruction._replace(
                inputs=tuple([inputs[i] for i in places]), attrs=attrs
            )
        needed.update(instruction.inputs)
        chosen[position] = _silenced(instruction)
    return dict(sorted(chosen.items()))


def with_guards_first(program: Program) -> Program:
    """A program with the same results and effects, in which no guard follows an effect."""
    instructions = program.instructions
    first_effect = next((i for i, each in enumerate(instructions) if each.op.has_effect), None)
    if first_effect is None or all(
        x.op.effect is not Effect.GUARD for x in instructions[first_effect:]
    ):
        return program
    chosen = _needed_by_guards(program)
    specs, constants = dict(program.specs), dict(program.constants)
    written = [x for each in chosen.values() if each.op.writes for x in each.inputs]
    copies: dict[int, int] = {}
    start: list[Instruction] = []
    for handle in dict.fromkeys(filter(program.is_handle, written)):
        copy, value = _copy_of(constants[handle])
        specs |= {copy._id: Spec.of(copy), value._id: Spec.of(value)}
        constants[copy._id], copies[handle] = copy, copy._id
        start += [
            Instruction(LOCK, (handle,), ()),  # or another thread could make the forecast wrong
            Instruction(READ, (handle,), (value._id,)),
            Instruction(ASSIGN, (copy._id, value._id), (), (False,)),
        ]
    for each in chosen.values():
        start.append(each._replace(inputs=tuple([copies.get(x, x) for x in each.inputs])))
    rest = []
    for position, each in enumerate(instructions):
        if position not in chosen:
            rest.append(each)
        elif each.op.has_effect:  # the forecast has its outputs already
            unused = {next(ids): specs[value] for value in each.outputs}
            specs |= unused
            rest.append(each._replace(outputs=tuple(unused)))
    return replace(program, instructions=(*start, *rest), specs=specs, constants=constants)


def _copy_of(handle: Tensor) -> tuple[Tensor, Tensor]:
    """A new resource with the same value, and that value."""
    real = resource_of(handle)
    copy = new_handle(real.dtype, real.device, f"forecast of {real.name}")
    with only(()):
        ASSIGN.run((copy, value := READ.run((handle,))), (False,))
    return copy, value
