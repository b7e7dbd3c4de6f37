"""Cuts the body of a branch or a loop out of a recording.

Code is *due* if the eager call would run it: the branch that is taken, or a loop's first turn.
Such code runs as any other does, seen by the tracer and by the tapes. If its ops make a program,
they are then taken back, and one op with that program stands in their place. If not, they stay,
with a guard on each decision. So no Python runs twice.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from eagerflow import dtypes
from eagerflow.array.creation import filled
from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.masks import has_finite_slopes
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.core.interpreters import active, find, only
from eagerflow.core.no_value import take_value_from, twin
from eagerflow.core.op import Effect
from eagerflow.core.program import Instruction, Program
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.interrupts import block
from eagerflow.nest import Structure
from eagerflow.tracing.calls import announce
from eagerflow.tracing.passes import can_fail
from eagerflow.tracing.pullbacks import let_go_of_tensors
from eagerflow.tracing.speculation import Abandoned, Speculation
from eagerflow.tracing.tracer import Tracer, any_lives_on
from eagerflow.tracing.values import Flat, flattened

_NEVER_RAN = (
    "was made in a branch or a loop that did not run. Return it from there, or assign it to a "
    "variable."
)


class Body(NamedTuple):
    """What a body's code returned, and its ops; or None if those cannot replace the code."""

    result: Flat
    instructions: list[Instruction] | None


def varying_through(
    instructions: Sequence[Instruction], program: Program, varying: set[int]
) -> None:
    """Adds to `varying` the values that depend on it, on a variable or on an effect."""
    for op, inputs, outputs, *_ in instructions:
        if op.has_effect or not varying.isdisjoint(inputs) or any(map(program.is_handle, inputs)):
            varying.update(outputs)


def can_record_bodies() -> bool:
    """Whether a `function` is recording, under interpreters that can take an op with a body."""
    if (tracer := find(Tracer)) is None or tracer.obstacle:
        return False
    # An accumulator's own ops would become part of the body.
    return all(x.takes_programs and not isinstance(x, ForwardAccumulator) for x in active())


class Attempt:
    """An attempt to record a branch or a loop as one op."""

    def __init__(self, tracer: Tracer, tapes: list[TapeRecorder]) -> None:
        self.tracer, self._tapes = tracer, tapes
        self._is_nested = tracer.seen is not None
        self.is_speculating = find(Speculation) is not None
        self.restart()

    def restart(self) -> None:
        """Begins the attempt anew from here, so that `take_back` leaves the ops so far."""
        self._start = len(self.tracer.instructions)
        self._tape_starts = [len(tape.records) for tape in self._tapes]

    @classmethod
    def begin(cls) -> Attempt | None:
        """A new attempt, or None unless `can_record_bodies`."""
        if (tracer := find(Tracer)) is None or not can_record_bodies():
            return None
        return cls(tracer, [each for each in active() if isinstance(each, TapeRecorder)])

    @block
    def under_way(self) -> Iterator[None]:
        """Inside the block, the tracer keeps each tensor that it sees."""
        tracer, outer = self.tracer, self.tracer.seen
        try:
            tracer.seen = {} if outer is None else outer
            yield
        finally:
            tracer.seen = outer

    def tensor(self, value: int) -> Tensor:
        """The tensor with this id, which a body has used, made or returned."""
        assert self.tracer.seen is not None
        return twin(self.tracer.seen[value])

    def new_tensor(self, value: int) -> Tensor:
        """A tensor with the same array as that one, and a new id."""
        tensor = self.tensor(value)
        return wrap(tensor._array, tensor._kind)

    def handed_out(self, flat: Flat) -> Structure:
        """A value for the user's code. The tracer will notice if that keeps one of its tensors."""
        tensors = list(map(twin, flat.tensors))
        for each in filter(self.tracer.varies, tensors):
            self.tracer.let_vary(each)
        return flat.packed(tensors)

    def constant(self, tensor: Tensor) -> int:
        """Makes a new tensor known to the tracer, and returns its id."""
        self.tracer.note(tensor)
        return tensor._id

    def decide(self, pred: Tensor) -> bool:
        """The predicate's value. It gets a guard only if the attempt is given up."""
        self._decided = pred
        return bool(pred._peek())

    def is_differentiated(self, values: Collection[int]) -> bool:
        """Whether an op with these inputs needs derivatives."""
        is_tracked = any(not tape.tracked.keys().isdisjoint(values) for tape in self._tapes)
        # In a loop, a tape may come to follow the state only in a later turn.
        return (
            is_tracked or self.tracer.is_differentiated or (self._is_nested and bool(self._tapes))
        )

    def _state(self) -> object:
        """A summary of all that a body must not change, if its ops are to replace it."""
        tapes = [(len(x.switches), len(x.watched) - len(x.variables)) for x in self._tapes]
        return self.tracer.num_events, active(), tapes

    def run(self, function: Callable[[], Structure], is_due: bool = True) -> Body:
        """Calls the code of a body, and returns its result and its ops."""
        tracer, before = self.tracer, self._state()
        start, made = len(tracer.instructions), len(tracer.made)
        constants = len(tracer.computed_constants)
        entered = len(tracer.differentiators)
        outer, tracer.start_of_body = tracer.start_of_body, next(ids)
        try:
            result = flattened(function())
        except Exception:
            if is_due:  # the user's code may catch it, and go on
                self.give_up(())
            raise
        finally:
            tracer.start_of_body = outer
        for x in result.tensors:
            tracer.note(x)
        instructions = tracer.instructions[start:]
        if (
            self._state() != before
            or any_lives_on(tracer.differentiators[entered:])
            or not all(map(self._can_be_in_a_body, instructions))
        ):
            return Body(result, None)
        for tape, tape_start in zip(self._tapes, self._tape_starts, strict=True):
            let_go_of_tensors(tape, tape_start)
        # A tensor that Python has kept would lose its place in the program, and its gradient.
        tensors = tracer.made[made:] + tracer.computed_constants[constants:]
        if _alive(tensors):
            gc.collect(1)  # it may only be caught in a cycle
        return Body(result, None if _alive(tensors) else instructions)

    def _can_be_in_a_body(self, instruction: Instruction) -> bool:
        op, _, outputs, *_ = instruction
        if op.overrides_gradient:  # its gradient function holds the values of this one run
            return not (self._tapes or self.tracer.is_differentiated)
        return op.effect is not Effect.GUARD and not (op.effect is Effect.EXTERNAL and outputs)

    def speculate(self, function: Callable[[], Structure]) -> Body | None:
        """Calls code that is not due, so that it has no effect and raises nothing."""
        tracer = self.tracer
        start, made = len(tracer.instructions), len(tracer.made)
        constants = len(tracer.computed_constants)
        tape_starts = [len(tape.records) for tape in self._tapes]
        try:
            with only([Speculation(tracer), *active()]):
                body = self.run(function, is_due=False)
        except (Exception, Abandoned):
            body = None
        del tracer.instructions[start:]
        for tape, tape_start in zip(self._tapes, tape_starts, strict=True):
            del tape.records[tape_start:], tape.kept[tape_start:]
        for tensor in _alive(tracer.made[made:]):
            take_value_from(tensor, _NEVER_RAN)
        for tensor in _alive(tracer.computed_constants[constants:]):
            if any(tensor._id in tape.tracked for tape in self._tapes):
                take_value_from(tensor, _NEVER_RAN)
            else:  # such as a cached table. Its op is gone, so it is a constant like any other.
                tracer.specs.pop(tensor._id, None)
        return None if body is None or body.instructions is None else body

    def take_back(self) -> None:
        """The tracer and the tapes forget all ops since the attempt began."""
        del self.tracer.instructions[self._start :]
        for tape, start in zip(self._tapes, self._tape_starts, strict=True):
            del tape.records[start:], tape.kept[start:]

    def give_up(self, constants: Collection[int]) -> None:
        """Leaves the ops as they ran, with a guard on the predicate before them.

        `constants` are loop state that was assumed to vary from turn to turn, and no longer does.
        """
        tracer, instructions = self.tracer, self.tracer.instructions[self._start :]
        tracer.varying.difference_update(constants, *[each.outputs for each in instructions])
        varying_through(instructions, self.program((), (), ()), tracer.varying)
        tracer.instructions[self._start :] = [
            each
            for each in instructions
            if each.op.effect is not Effect.GUARD or each.inputs[0] in tracer.varying
        ]
        tracer.guard_at(self._start, self._decided)

    def program(
        self, arguments: Sequence[int], instructions: Sequence[Instruction], results: Sequence[int]
    ) -> Program:
        """The program for a body. The handles among its arguments are listed as constants too."""
        specs = self.tracer.specs
        handles = {x: self.tensor(x) for x in arguments if specs[x].kind.dtype is dtypes.resource}
        return Program(tuple(arguments), tuple(instructions), tuple(results), specs, handles)

    def hoist(
        self, instructions: Sequence[Instruction], state: Collection[int], has_run: bool
    ) -> list[Instruction]:
        """Records, before a loop, the ops that give the same in each turn. Returns the others."""
        program, changing, rest = self.program((), (), ()), set(state), []
        for op, inputs, *_ in instructions:
            changing.update(filter(program.is_handle, inputs) if op.writes else ())
        for each in instructions:
            op, inputs, outputs, attrs, gives_tuple, _ = each
            stays = op.has_effect or not outputs or op.overrides_gradient or each.bodies
            # Code that was not due may have failed, even for constants.
            untried = self.tracer.varying if has_run and not self.is_speculating else inputs
            if (
                stays
                or not changing.isdisjoint(inputs)
                or can_fail(program, each, untried)
                or self._could_spoil_a_gradient(each)
            ):
                changing.update(outputs)
                rest.append(each)
            else:
                made = tuple(map(self.tensor, outputs))
                announce(
                    op, tuple(map(self.tensor, inputs)), made if gives_tuple else made[0], attrs
                )
        return rest

    def _could_spoil_a_gradient(self, instruction: Instruction) -> bool:
        """Whether, if hoisted, it could multiply the zero gradient of a skipped turn by NaN."""
        op, inputs, *_ = instruction
        is_harmless = not op.derivatives or op.effect is Effect.READ or has_finite_slopes(op)
        return not is_harmless and self.is_differentiated(inputs)


def _alive(references: Sequence[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]


def captured_by(instructions: Sequence[Instruction], results: Sequence[int]) -> list[int]:
    """The values that a body takes from around it."""
    made = {value for each in instructions for value in each.outputs}
    used = [*[value for each in instructions for value in each.inputs], *results]
    return [value for value in dict.fromkeys(used) if value not in made]


def effect_of(bodies: Sequence[Program]) -> Effect:
    """The effect that an op with these bodies must declare."""
    if any(each.op.has_effect for body in bodies for each in body.instructions):
        return Effect.WRITE
    return Effect.READ if bodies[0].constants else Effect.NONE


def float_arguments(body: Program) -> list[int]:
    """The body's arguments that can have a gradient: floats, and variables of floats."""

    def dtype_of(value: int) -> dtypes.DType:
        if value in body.constants:
            return resource_of(body.constants[value]).dtype
        return body.specs[value].kind.dtype

    return [value for value in body.arguments if dtype_of(value) in dtypes.INEXACT]


def zeros_for(x: Tensor) -> Tensor:
    """Zeros like a tensor, or like the variable of a handle."""
    if is_handle(x):
        resource = resource_of(x)
        return filled(resource.dims or (), 0, resource.dtype, resource.device)
    return filled(x._array.shape, 0, x.dtype, x._kind.device)
