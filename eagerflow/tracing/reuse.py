"""Lets an op write its result over an input that nothing needs any more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from eagerflow.core.program import Instruction, Program


def _reused(program: Program, instruction: Instruction, free: set[int]) -> tuple[int | None, ...]:
    op, inputs, outputs, *_ = instruction
    if op.in_place is not None:
        return (0,) if inputs[0] in free and inputs[0] not in inputs[1:] else ()
    reused: list[int | None] = []
    for output in outputs if op.lower is not None else ():
        spec = program.specs[output]
        alike = [i for i, x in enumerate(inputs) if x in free and program.specs[x] == spec]
        reused.append(next((i for i in alike if i not in reused), None))
    return tuple(reused)


def _rewritten(program: Program, owned: Collection[int]) -> tuple[Program, set[int]]:
    """The program with reuse marked, and the values whose memory no other value shares."""
    uses_left = Counter(value for each in program.instructions for value in each.inputs)
    uses_left.update(program.results)
    unshared, instructions = set(owned), []
    for instruction in program.instructions:
        op, inputs, outputs, *_ = instruction
        uses_left.subtract(inputs)
        if not op.allocates:
            unshared.difference_update(inputs if outputs else ())
        else:
            if op.lower is not None or op.in_place is not None:
                free = {x for x in inputs if x in unshared and not uses_left[x]}
                instruction = instruction._replace(reused=_reused(program, instruction, free))
            unshared.update(outputs)
        instructions.append(instruction)
    return replace(program, instructions=tuple(instructions)), unshared


def with_memory_reused(program: Program) -> Program:
    """Marks the inputs that ops may write over. It must be the last pass: others may add uses."""
    return _rewritten(program, ())[0]


def with_state_reused(body: Program, count: int) -> tuple[Program, list[int]]:
    """The pass for a loop's body, whose results 1 to `count` become its first arguments.

    The body may write over some of those. Their positions are returned: the loop must copy them
    before its first turn.
    """
    _, unshared = _rewritten(body, ())
    returned = Counter(body.results)
    owned = [
        i for i, x in enumerate(body.results[1 : count + 1]) if x in unshared and returned[x] == 1
    ]
    return _rewritten(body, [body.arguments[i] for i in owned])[0], owned
