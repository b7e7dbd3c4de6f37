"""`Recording`: a program that is ready to stand in for a call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from eagerflow.core.no_value import take_value_from
from eagerflow.core.op import Effect
from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels import Array
from eagerflow.random import streams
from eagerflow.tracing import keys
from eagerflow.tracing.callbacks import Callbacks
from eagerflow.tracing.compiling import Account, Runner
from eagerflow.tracing.guards import GuardFailed, with_guards_first
from eagerflow.tracing.tracer import Tracer

_STALE = (
    "was kept from a call of a `function`, and later calls have not renewed it: they replay ops, "
    "and no Python. Return it from the function, or assign it to a variable there."
)


def _placeholder(tensor: Tensor) -> Tensor:
    return wrap(np.empty(0), tensor._kind)


class Recording:
    """A program, and what must still hold for it to be replayed."""

    def __init__(self, tracer: Tracer, program: Program, result: object, account: Account) -> None:
        self.program, self.replays, self.divergences = program, 0, 0
        self._callbacks = Callbacks.of(program)
        guards = [x for x in program.instructions if x.op.effect is Effect.GUARD]
        self.expectations = [each.attrs for each in guards]
        self.guards = [str(each.attrs[-1]) for each in guards]  # what each is for
        self.runners = [Runner(with_guards_first(program), account)]
        self._template = keys.refilled(result, _placeholder)
        self._kinds = [program.specs[value].kind for value in program.results]
        self._resources = list(tracer.variable_shapes)
        self._shapes = list(tracer.variable_shapes.values())
        self._epoch = streams.epoch() if tracer.draws else None
        self._kept_by_python = account.kept_by_python

    def _is_reseeded(self) -> bool:
        return self._epoch is not None and self._epoch != streams.epoch()

    def staleness(self) -> str:
        """Why the recording can never be replayed again; empty if it can."""
        if self._is_reseeded():
            return "the random streams were seeded or restored"
        shapes = [getattr(resource.buffer, "shape", None) for resource in self._resources]
        return "" if shapes == self._shapes else "a variable changed its shape"

    def __call__(self, tensors: Sequence[Tensor]) -> object:
        """What the function would return. It may raise as a `Replay` does."""
        arrays = self._replayed(self.runners[0], tensors)
        return self._packed(list(map(wrap, arrays, self._kinds)))

    def _replayed(self, runner: Runner, tensors: Sequence[Tensor]) -> list[Array]:
        # A native replay checks the variables' shapes itself.
        if self._is_reseeded() or (not runner.is_native and self.staleness()):
            raise GuardFailed
        arrays = [tensor._array for tensor in tensors]
        if self._callbacks is None:
            arrays = runner(arrays)
        else:
            self._expire_kept_tensors()  # first, since a callback might use one
            arrays = self._callbacks.replay(runner, arrays)
        self.replays += 1
        if self._kept_by_python:
            self._expire_kept_tensors()
        return arrays

    def _expire_kept_tensors(self) -> None:
        while self._kept_by_python:
            if (tensor := self._kept_by_python.pop()()) is not None:
                take_value_from(tensor, _STALE)

    def _packed(self, results: Sequence[Tensor]) -> object:
        if type(self._template) is Tensor:
            return results[0]
        remaining = iter(results)
        return keys.refilled(self._template, lambda _: next(remaining))
