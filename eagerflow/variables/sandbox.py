"""`Sandbox`: runs a function on copies of the variables that it touches."""

from __future__ import annotations

from collections.abc import Iterator

from eagerflow.core.interpreters import Interpreter, active, note_beyond_ops, only
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.placement import Placement
from eagerflow.core.resource import is_handle, new_handle, resource_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.interrupts import block
from eagerflow.variables import new_state


class Sandbox(Interpreter):
    """Protects existing variables for one run, by giving its ops copies of them.

    Variables that the run makes are real. Random state is a variable like any other, so each run
    draws the same numbers.
    """

    def __init__(self) -> None:
        self._start = next(ids)
        self._copies: dict[int, Tensor] = {}

    @block
    def running(self) -> Iterator[None]:
        """Runs the block in the sandbox. The caller's tapes and recorders see nothing of it."""
        note_beyond_ops("it ran a function in a sandbox", None)
        outer = [each for each in active() if isinstance(each, Sandbox)]
        # A tape goes below a placement, and must stay above the sandbox.
        placements = [each for each in active() if isinstance(each, Placement)]
        with only([*outer, self, *placements]), new_state.outside_any_batch():
            yield

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.effect is Effect.UPDATE:
            raise ValueError(f"The function runs {op.name}. Check the loss, not the training step.")
        return self._run(op, inputs, attrs)

    def _run(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        is_old = [is_handle(x) and not self._is_new(x) for x in inputs]
        protected = [self._copy_of(x) if old else x for x, old in zip(inputs, is_old, strict=True)]
        return op.run(tuple(protected), attrs)

    def finish_building(self) -> None:
        """The variables made so far have their first values, and are protected like the others."""
        self._start = next(ids)

    def _is_new(self, handle: Tensor) -> bool:
        return handle._id > self._start

    def _copy_of(self, handle: Tensor) -> Tensor:
        if handle._id not in self._copies:
            self._copies[handle._id] = self._new_copy(handle)
        return self._copies[handle._id]

    def _new_copy(self, handle: Tensor) -> Tensor:
        return copy_of(handle)


def copy_of(handle: Tensor) -> Tensor:
    """A new resource with the same value."""
    real = resource_of(handle)
    copy = new_handle(real.dtype, real.device, real.name)
    if real.buffer is not None:  # sharing is safe: a write copies first
        resource_of(copy).buffer = real.read()
    return copy
