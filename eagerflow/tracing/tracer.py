"""`Tracer`: records an eager call, and decides whether replaying its ops would always be right."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import BackwardPass
from eagerflow.core.callers import user_line
from eagerflow.core.interpreters import Interpreter, find
from eagerflow.core.no_value import twin
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output, outputs_of
from eagerflow.core.program import Instruction, Program, ProgramRecorder
from eagerflow.core.resource import Resource, is_handle, resource_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.kernels import Shape
from eagerflow.tracing.guards import SHAPE_GUARD, VALUE_GUARD
from eagerflow.tracing.keys import Unrecordable

_SHARED_TAPE = "Keep the `with` block and the call of `gradient` on one side of the function."


class Tracer(ProgramRecorder):
    """Records one call of a `function`, with guards wherever Python looked at a value."""

    takes_programs = True

    def __init__(self, is_differentiated: bool) -> None:
        super().__init__()
        self.is_differentiated = is_differentiated  # by a tape or an accumulator outside the call
        self._start = next(ids)
        self.varying: set[int] = set()  # the values that may differ in another call
        self.made: list[weakref.ref[Tensor]] = []  # the objects for those, which Python might keep
        self.computed_constants: list[weakref.ref[Tensor]] = []  # the other results, in bodies
        self.seen: dict[int, Tensor] | None = None  # in a branch or a loop: each tensor, by id
        self.differentiators: list[weakref.ref[Interpreter]] = []
        self.variable_shapes: dict[Resource, Shape | None] = {}
        self.start_of_body = 0  # the id of the next tensor, when that body began
        self.draws = False
        self.num_events = 0  # counts what happened that no op shows
        self.obstacle: Unrecordable | None = None  # why no such call can be replayed
        self.reason_to_discard = ""  # why this one cannot, though a later one may
        self.made_variable = ""  # the name of the last variable that the call made

    def take_argument(self, tensor: Tensor) -> None:
        super().take_argument(tensor)
        self.let_vary(tensor)

    def let_vary(self, tensor: Tensor) -> None:
        """Notes that a tensor may differ in another call, or in another turn of a loop."""
        self.varying.add(tensor._id)
        self.made.append(weakref.ref(tensor))

    def varies(self, tensor: Tensor) -> bool:
        return tensor._id in self.varying

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        super().record(op, inputs, output, attrs)
        if self.seen is not None:
            self.seen |= {x._id: twin(x) for x in inputs + outputs_of(output)}
        handles = list(filter(is_handle, inputs))
        for handle in handles:
            if handle._id > self._start:
                self.reason_to_discard = "it made a variable"
                self.made_variable = resource_of(handle).name
            self._note_shape(resource_of(handle))
        if op.effect is Effect.ALLOCATE:
            self.beyond_ops("it initialised or destroyed a variable", None)
        self.draws |= op.effect is Effect.DRAW
        if op.has_effect or handles or not self.varying.isdisjoint(self.instructions[-1].inputs):
            for y in outputs_of(output):
                self.let_vary(y)
                if op.shape_varies and (y._array.ndim or not op.hides_ops):  # a rank may vary too
                    self._guard(SHAPE_GUARD, y, y._array.shape, f"the shape that {op.name} gives")
        elif self.seen is not None:
            self.computed_constants += map(weakref.ref, outputs_of(output))

    def _note_shape(self, resource: Resource) -> None:
        if self.variable_shapes.setdefault(resource, resource.dims) != resource.dims:
            fix = "Give the variable its largest shape, and assign to a slice of it."
            self.beyond_ops(f"it changes the shape of {resource.name!r}", fix)

    def escaped(self, tensor: Tensor) -> None:
        if tensor._id in self.varying:
            what = f"the value of a {tensor._describe()} in Python"
            self._guard(VALUE_GUARD, tensor, tensor._peek().tobytes(), what)

    def guard_at(self, position: int, tensor: Tensor) -> None:
        """Inserts a guard on a tensor's value before the instruction at `position`."""
        count = len(self.instructions)
        tensor._exported()
        self.instructions[position:] = self.instructions[count:] + self.instructions[position:count]

    def note(self, tensor: Tensor) -> None:
        """A body returns this tensor, which no op may have seen yet."""
        assert self.seen is not None
        self.seen[self._used(tensor)] = twin(tensor)

    def _guard(self, guard: AnyOp, tensor: Tensor, expected: bytes | Shape, what: str) -> None:
        if not self.obstacle:
            attrs = expected, f"{what} ({user_line()})"
            self.instructions.append(Instruction(guard, (tensor._id,), (), attrs))

    def entered(self, other: Interpreter) -> None:
        if isinstance(other, TapeRecorder | ForwardAccumulator):
            self.differentiators.append(weakref.ref(other))
        elif isinstance(other, BackwardPass) and other.first_id < self._start:
            self.beyond_ops("it takes gradients from a tape that began outside it", _SHARED_TAPE)

    def about_to_change(self, made_at: int) -> None:
        self.num_events += made_at < self.start_of_body

    def beyond_ops(self, reason: str, fix: str | None) -> None:
        self.num_events += 1
        if fix is None:
            self.reason_to_discard = reason
        elif self.obstacle is None:
            self.obstacle = Unrecordable(reason, fix, user_line())

    def program(self, results: Sequence[Tensor]) -> Program:
        if any_lives_on(self.differentiators):
            reason = "a tape or an accumulator that records in it lives on outside"
            self.beyond_ops(reason, _SHARED_TAPE)
        for resource in list(self.variable_shapes):
            self._note_shape(resource)
        return super().program(results)


def any_lives_on(differentiators: Iterable[weakref.ref[Interpreter]]) -> bool:
    """Whether one of these tapes and accumulators can still be asked for a derivative."""
    alive = filter(None, [reference() for reference in differentiators])
    return not all(isinstance(each, TapeRecorder) and each.is_spent for each in alive)


def is_tracing() -> bool:
    """Whether a `function` is recording this thread's ops."""
    return find(Tracer) is not None
