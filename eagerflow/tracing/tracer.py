"""`Tracer`: records an eager call, and decides whether replaying its ops would always be right."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import BackwardPass
from eagerflow.core.callers import user_line
from eagerflow.core.interpreters import Interpreter, find
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Location, Op, Output, outputs_of
from eagerflow.core.program import Instruction, Program, ProgramRecorder
from eagerflow.core.resource import Resource, is_handle, resource_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.kernels import Array, Shape


class GuardFailed(Exception):
    """A value or a shape that Python looked at is not what it was in the recorded call."""


def _require_value(x: np.ndarray, expected: bytes, what: str) -> None:
    if x.tobytes() != expected:
        raise GuardFailed(what)


def _require_shape(x: Array, expected: Shape, what: str) -> None:
    if x.shape != expected:
        raise GuardFailed(what)


VALUE_GUARD: Op[None, bytes, str] = Op(
    "ValueGuard", _require_value, (), attrs=("expected", "what"), location=Location.HOST
)
SHAPE_GUARD: Op[None, Shape, str] = Op("ShapeGuard", _require_shape, (), attrs=("expected", "what"))


class Tracer(ProgramRecorder):
    """Records one call of a `function`, with guards wherever Python looked at a value."""

    def __init__(self) -> None:
        super().__init__()
        self._start = next(ids)
        self._varying: set[int] = set()  # the values that may differ in another call
        self._first_effect = ""
        self._differentiators: list[weakref.ref[Interpreter]] = []
        self.guards: list[str] = []  # what each is for
        self.variable_shapes: dict[Resource, Shape | None] = {}  # of each that is read
        self.draws = False
        self.obstacle = ""  # why no such call can be replayed
        self.reason_to_discard = ""  # why this one cannot, though a later one may
        self.made_variable = ""  # the name of the latest

    def argument(self, tensor: Tensor) -> Tensor:
        fresh = super().argument(tensor)
        self._varying.add(fresh._id)
        return fresh

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        super().record(op, inputs, output, attrs)
        handles = list(filter(is_handle, inputs))
        for handle in handles:
            if handle._id > self._start:
                self.reason_to_discard = "it made a variable"
                self.made_variable = resource_of(handle).name
            if op.effect is Effect.READ:
                self._note_shape(resource_of(handle))
        if op.has_effect:
            self._first_effect = self._first_effect or op.name
        if op.effect is Effect.ALLOCATE:
            self.reason_to_discard = "it initialised or destroyed a variable"
        self.draws |= op.effect is Effect.DRAW
        if op.has_effect or handles or any(x._id in self._varying for x in inputs):
            for y in outputs_of(output):
                self._varying.add(y._id)
                if op.shape_varies:
                    self._guard(SHAPE_GUARD, y, y._array.shape, f"the shape that {op.name} gives")

    def _note_shape(self, resource: Resource) -> None:
        if self.variable_shapes.setdefault(resource, resource.dims) != resource.dims:
            self.beyond_ops(f"it changes the shape of {resource.name!r}")

    def escaped(self, tensor: Tensor) -> None:
        if tensor._id in self._varying:
            what = f"the value of a {tensor._describe()} in Python"
            self._guard(VALUE_GUARD, tensor, tensor._peek().tobytes(), what)

    def _guard(self, guard: AnyOp, tensor: Tensor, expected: bytes | Shape, what: str) -> None:
        what = f"{what} ({user_line()})"
        if self._first_effect:
            self.beyond_ops(
                f"it uses {what} after {self._first_effect}, which a replay could not undo"
            )
        elif not self.obstacle:
            self.instructions.append(Instruction(guard, (tensor._id,), (), (expected, what)))
            self.guards.append(what)

    def entered(self, other: Interpreter) -> None:
        if isinstance(other, TapeRecorder | ForwardAccumulator):
            self._differentiators.append(weakref.ref(other))
        elif isinstance(other, BackwardPass) and other.first_id < self._start:
            self.beyond_ops("it takes gradients from a tape that began outside it")

    def beyond_ops(self, reason: str, is_lasting: bool = True) -> None:
        if is_lasting:
            self.obstacle = self.obstacle or reason
        else:
            self.reason_to_discard = reason

    def program(self, results: Sequence[Tensor]) -> Program:
        for each in filter(None, [reference() for reference in self._differentiators]):
            if not (isinstance(each, TapeRecorder) and each.is_spent):
                self.beyond_ops("a tape or an accumulator that records in it lives on outside")
        for resource in list(self.variable_shapes):
            self._note_shape(resource)
        return super().program(results)


def is_tracing() -> bool:
    """Whether a `function` is recording this thread's ops."""
    return find(Tracer) is not None
