"""Each pass takes a program and gives one with the same results, effects and errors.

Its gradients need not be the same: the passes are for a replay, which nothing differentiates.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace

import numpy as np

from eagerflow.core.interpreters import only
from eagerflow.core.op import outputs_of
from eagerflow.core.program import Instruction, Program, attr_key
from eagerflow.core.resource import Resource

_MOST_BYTES_COMPARED = 4096


def _rewritten(
    program: Program,
    substitute: Callable[[Instruction], Sequence[int] | None],
    same: dict[int, int],
) -> Program:
    """Drops each instruction for which `substitute` gives values that can stand for its outputs."""
    kept = []
    for instruction in program.instructions:
        inputs = tuple([same.get(value, value) for value in instruction.inputs])
        instruction = instruction._replace(inputs=inputs)
        if (others := substitute(instruction)) is None:
            kept.append(instruction)
        else:
            same.update(zip(instruction.outputs, others, strict=True))
    results = tuple([same.get(value, value) for value in program.results])
    return replace(program, instructions=tuple(kept), results=results)


def _must_run(instruction: Instruction) -> bool:
    """An op without outputs, such as a guard, is there for some other reason than its result."""
    return instruction.op.has_effect or not instruction.outputs


def without_views(program: Program) -> Program:
    """Drops ops such as `stop_gradient`: the backward pass is part of the program already."""

    def passed_on(instruction: Instruction) -> Sequence[int] | None:
        if not instruction.op.is_view:
            return None
        sources = instruction.inputs[-len(instruction.outputs) :]
        pairs = zip(sources, instruction.outputs, strict=True)
        return sources if all(program.specs[x] == program.specs[y] for x, y in pairs) else None

    return _rewritten(program, passed_on, {})


def with_constants_folded(program: Program) -> Program:
    """Runs now the ops that would give the same in every call."""
    constants = dict(program.constants)

    def folded(instruction: Instruction) -> Sequence[int] | None:
        op, inputs, outputs, attrs, *_ = instruction
        if _must_run(instruction) or any(
            x not in constants or program.is_handle(x) for x in inputs
        ):
            return None
        output = op.run(tuple([constants[x] for x in inputs]), attrs)
        constants.update(zip(outputs, outputs_of(output), strict=True))
        return outputs

    with only(()):
        return replace(_rewritten(program, folded, {}), constants=constants)


def without_common_subexpressions(program: Program) -> Program:
    """Equal constants become one; so do equal ops, and reads with no write between them."""
    first_constants: dict[Hashable, int] = {}
    same = {}
    for value, tensor in program.constants.items():
        array = tensor._array
        is_small = isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES_COMPARED
        key = program.specs[value], array.tobytes() if is_small else id(array)
        same[value] = first_constants.setdefault(key, value)
    first_outputs: dict[Hashable, tuple[int, ...]] = {}
    writes: Counter[Resource] = Counter()  # so far

    def earlier(instruction: Instruction) -> Sequence[int] | None:
        op, inputs, outputs, attrs, *_ = instruction
        resources = program.resources_of(instruction)
        if op.writes:
            writes.update(resources)
        if _must_run(instruction):
            return None
        key = op, inputs, attr_key(attrs), *[writes[resource] for resource in resources]
        first = first_outputs.setdefault(key, outputs)
        return None if first is outputs else first

    return _rewritten(program, earlier, same)


def can_fail(program: Program, instruction: Instruction, varying: Container[int]) -> bool:
    """Whether an op that ran once could raise for other values, as any may for a bad index."""
    specs = [program.specs[x] for x in instruction.inputs if x in varying]
    return instruction.op.may_fail or any(spec.kind.dtype.is_integer for spec in specs)


def without_dead_code(program: Program) -> Program:
    """Keeps what leads to a result, an effect or a guard, and what checks its indices."""
    needed, kept = set(program.results), []
    varying = {x for each in program.instructions for x in each.inputs} - program.constants.keys()
    for instruction in reversed(program.instructions):
        is_used = not needed.isdisjoint(instruction.outputs)
        if is_used or _must_run(instruction) or can_fail(program, instruction, varying):
            needed.update(instruction.inputs)
            kept.append(instruction)
    constants = {value: x for value, x in program.constants.items() if value in needed}
    return replace(program, instructions=tuple(kept[::-1]), constants=constants)


def simplified(program: Program) -> Program:
    """The program after all the passes of this file."""
    program = without_dead_code(without_views(program))
    return without_dead_code(without_common_subexpressions(with_constants_folded(program)))
