"""Runs a whole program as one call of machine code, on the CPU.

Each op's own kernel runs once, on planned arrays: see `kernels.native`. Where that fails, the
machine code stops at the op, and Python runs it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np

from eagerflow.core.devices import CPU
from eagerflow.core.op import Effect
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import Resource, resource_of, with_locks, write_alone
from eagerflow.dtypes import numpy_dtype
from eagerflow.errors import FailedPreconditionError
from eagerflow.kernels import SMALL, Array
from eagerflow.kernels.native.arrays import PlannedArray
from eagerflow.kernels.native.executable import Executable
from eagerflow.kernels.native.memory import Arenas
from eagerflow.kernels.native.plan import NotNative, Plan
from eagerflow.tracing.guards import GuardFailed
from eagerflow.tracing.replay import Run, count_of_early, failure, kernel_of, without_interrupts

_shape_of = attrgetter("shape")
_PYTHON_COST = 4  # an op in Python costs as much as so many native ones save


class _PlannedResource(Resource):
    """A variable, as kernels see it while planning. `Planner` copies reads before a write."""

    __slots__ = ("for_python",)

    def __init__(self, real: Resource, plan: Plan, is_written: bool) -> None:
        super().__init__(real.dtype, real.device, real.name)
        self.buffer = PlannedArray.given(plan, real.buffer.shape, real.buffer.dtype)
        # Python must not wait for the lock of one that is only read, while it holds the others.
        self.for_python = real if is_written else self.buffer.place

    def read(self) -> Array:
        return self.buffer

    def assign(self, value: Array) -> None:
        self.buffer[...] = value

    def _unshare(self, others: object) -> None:
        pass


def _is_plannable(instruction: Instruction) -> bool:
    """Whether its kernel does nothing but compute with its arrays."""
    op, inputs, outputs, *_ = instruction
    if op.fast.native is not None:
        return True
    is_ours = op.is_builtin or op.elementwise or op.lower is not None or op.effect is Effect.UPDATE
    return is_ours and op.effect is not Effect.EXTERNAL and bool(inputs and (outputs or op.writes))


def _planned_outputs(program: Program, instruction: Instruction, given: list[Array]) -> list[Array]:
    op, _, outputs, attrs, gives_tuple, _ = instruction
    if not _is_plannable(instruction):
        raise NotNative
    if op.fast.native is not None:
        result = op.fast.native(*given, *attrs)
    else:
        result = kernel_of(program, instruction, SMALL)(*given)
    made = list(result) if gives_tuple else [result] * len(outputs)
    for array, value in zip(made, outputs, strict=True):
        shape, kind = program.specs[value]
        fits = array.shape == shape and array.dtype == numpy_dtype(kind.dtype)
        if not (fits and isinstance(array, PlannedArray)):
            raise NotNative
    return made


def _in_python(program: Program, position: int, is_early: bool) -> Callable[..., list[Array]]:
    op, inputs, outputs, _, gives_tuple, _ = instruction = program.instructions[position]
    kernel = functools.cache(lambda: kernel_of(program, instruction))
    shapes = [program.specs[value].shape for value in outputs]

    def as_operand(x: Array, value: int) -> Array:
        if program.is_handle(value) and not isinstance(x, Resource):
            real = resource_of(program.constants[value])
            snapshot = Resource(real.dtype, real.device, real.name)
            snapshot.buffer = x
            return snapshot
        # A user's kernel might keep its arrays.
        return x if op.is_builtin or op.lower or isinstance(x, Resource) or op.writes else x.copy()

    def run(*arrays: Array) -> list[Array]:
        try:
            result = kernel()(*map(as_operand, arrays, inputs))
        except Exception as error:
            raise failure(error, program, position, is_early) from None
        made = list(result) if gives_tuple else [result] * len(outputs)
        if op.shape_varies and list(map(_shape_of, made)) != shapes:
            raise GuardFailed
        return made

    return run


class Planner(Plan):
    """A plan that takes programs. The native kernel of a branch or a loop gives it their bodies."""

    def __init__(self) -> None:
        super().__init__()
        self.num_ops = 0
        self.left_to_python: list[str] = []  # the names of those ops
        self._is_early = False

    def empty(self, spec: Spec) -> PlannedArray:
        """A planned array of this shape and dtype, not yet written."""
        return PlannedArray.empty(self, spec.shape, numpy_dtype(spec.kind.dtype))

    def run(self, program: Program, given: dict[int, Array], num_early: int = 0) -> list[Array]:
        """Adds a program, and returns its results. `given` has its arguments and handles."""
        values = dict(given)
        for value in program.constants.keys() - given.keys():
            values[value] = PlannedArray.constant(self, program.constants[value]._array)
        for position, dead in enumerate(program.last_uses()):
            instruction = program.instructions[position]
            if instruction.op.writes:
                self._before_write(instruction, values, dead)
            if instruction.op.effect not in (Effect.LOCK, Effect.UNINTERRUPTED):
                inputs = [values[value] for value in instruction.inputs]
                is_early = position < num_early or self._is_early
                made = self._add(program, position, inputs, is_early)
                values.update(zip(instruction.outputs, made, strict=True))
            for value in dead:
                del values[value]
        return [values[value] for value in program.results]

    def _before_write(self, write: Instruction, values: dict[int, Array], dead: list[int]) -> None:
        inputs = [values[x] for x in write.inputs]
        places = [x.buffer.place for x in inputs if isinstance(x, Resource)]
        # A pointwise op may write over the very elements that it reads.
        last_reads = {
            x: values[x]
            for x in dead
            if write.op.pointwise and getattr(values.get(x), "place", None) in places
        }
        others = {x: array for x, array in values.items() if x not in last_reads}
        self.copy_reads(others, inputs)
        values.update(others)

    def copy_reads(self, values: dict[int, Array], inputs: Sequence[Array]) -> None:
        """Copies the values that share memory with a variable in `inputs`, before its write."""
        blocks = {x.buffer.place.block for x in inputs if isinstance(x, Resource)}
        for value, array in values.items():
            if isinstance(array, PlannedArray) and array.place.block.root in blocks:
                values[value] = array.copy()

    def _add(
        self, program: Program, position: int, inputs: list[Array], is_early: bool
    ) -> list[Array]:
        instruction, start = program.instructions[position], len(self.commands)
        before = self.num_ops, len(self.left_to_python), self._is_early
        try:
            self._is_early = is_early
            made = _planned_outputs(program, instruction, inputs)
        except Exception:  # planned arrays lack much of NumPy, which says so in many ways
            self.undo(start)
            made = [self.empty(program.specs[value]) for value in instruction.outputs]
            self.stop()
            self.num_ops, self.left_to_python[before[1] :] = before[0], [instruction.op.name]
        self.num_ops, self._is_early = self.num_ops + 1, before[2]
        places = [x.for_python if isinstance(x, _PlannedResource) else x.place for x in inputs]
        function = _in_python(program, position, is_early)
        self.or_in_python(start, function, places, [y.place for y in made])
        return made


class NativeReplay:
    """A `Replay` in machine code. While it runs, it locks the variables that it writes."""

    def __init__(self, program: Program, arenas: Arenas) -> None:
        self.program, planner = program, Planner()
        handles = {x: resource_of(y) for x, y in program.constants.items() if program.is_handle(x)}
        written = {
            resource
            for each in program.instructions
            if each.op.writes or each.op.effect is Effect.LOCK
            for resource in program.resources_of(each)
        }
        self._written = [each for each in dict.fromkeys(handles.values()) if each in written]
        self._read = [each for each in dict.fromkeys(handles.values()) if each not in written]
        stand_ins = {
            x: _PlannedResource(x, planner, x in written) for x in self._written + self._read
        }
        self._shapes = [each.buffer.shape for each in stand_ins.values()]
        self._shapes += [program.specs[value].shape for value in program.arguments]
        given: dict[int, Array] = {value: stand_ins[each] for value, each in handles.items()}
        for value in program.arguments:
            shape, kind = program.specs[value]
            given[value] = PlannedArray.given(planner, shape, numpy_dtype(kind.dtype))
        results = dict(enumerate(planner.run(program, given, count_of_early(program))))
        planner.copy_reads(results, [stand_ins[each] for each in self._written])
        self.in_python = sorted(set(planner.left_to_python))
        self.pays = _PYTHON_COST * len(planner.left_to_python) <= planner.num_ops
        self._executable = Executable(planner, [y.place for y in results.values()], arenas)
        self.num_launches = self._executable.num_launches
        self.run: Run = self._run
        if any(each.op.effect is Effect.UNINTERRUPTED for each in program.instructions):
            self.run = without_interrupts(self._run)

    def _run(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            given = list(map(Resource.read, self._read))
            for x in arrays:
                given.append(x if x.flags.c_contiguous else x.copy())
            return with_locks(self._written, write_alone, self._written, self._run_on, given)
        except FailedPreconditionError:
            if any(each.buffer is None for each in self._written + self._read):
                raise GuardFailed("a variable was destroyed") from None
            raise

    def _run_on(self, buffers: list[np.ndarray], others: list[np.ndarray]) -> list[Array]:
        given = buffers + others
        if list(map(_shape_of, given)) != self._shapes:
            raise GuardFailed("the shape of a variable")
        return self._executable(given)


def can_be_native(program: Program) -> bool:
    """Whether all the program's values are on the CPU, and all its variables are initialised."""
    made = [value for each in program.instructions for value in each.outputs]
    values = [*program.arguments, *program.constants, *made]
    handles = [x for value, x in program.constants.items() if program.is_handle(value)]
    return (
        all(program.specs[value].kind.device is CPU for value in values)
        and all(resource_of(x).buffer is not None for x in handles)
        and not any(map(program.is_handle, [*made, *program.results]))
    )
