"""Lets a replay on a GPU go on while its indices are checked, and wait once, before it writes."""

from __future__ import annotations

from eagerflow.core.devices import CPU, gpu_backend
from eagerflow.core.op import Effect
from eagerflow.core.program import Instruction, Program
from eagerflow.kernels import Array, Kernel


def has_indices_on_gpu(program: Program) -> bool:
    """Whether an op has integers as input, and something on a GPU."""
    kinds = [[program.specs[x].kind for x in each.inputs] for each in program.instructions]
    return any(
        any(x.dtype.is_integer for x in own) and any(x.device is not CPU for x in own)
        for own in kinds
    )


def _needs_good_values(program: Program, instruction: Instruction) -> bool:
    """Whether the op must wait for the index checks, as it could do harm with bad values."""
    op = instruction.op
    if op.effect is Effect.UPDATE:  # on a GPU, that finishes all checks after its own
        return any(each.device is CPU for each in program.resources_of(instruction))
    is_harmless = op.is_builtin or op.elementwise
    return not is_harmless or op.may_fail or (op.has_effect and op.effect is not Effect.DRAW)


def with_checks_deferred(program: Program, position: int, kernel: Kernel) -> Kernel:
    """Wraps the kernel of the instruction there. The replay must end with `finish_checks`."""
    gpu, instruction = gpu_backend(), program.instructions[position]

    def after_checks(*arrays: Array) -> object:
        gpu.finish_checks()
        return kernel(*arrays)

    if _needs_good_values(program, instruction):
        return after_checks
    has_integers = any(program.specs[x].kind.dtype.is_integer for x in instruction.inputs)
    return gpu.deferring(kernel, position) if has_integers else kernel
