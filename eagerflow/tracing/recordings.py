"""`Recording`: a program that is ready to stand in for a call."""

from __future__ import annotations

import functools

import numpy as np

from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels import Array
from eagerflow.random import streams
from eagerflow.tracing import fusion, keys, passes
from eagerflow.tracing.replay import Replay
from eagerflow.tracing.tracer import Tracer


def _placeholder(tensor: Tensor) -> Tensor:
    return wrap(np.empty(0), tensor._kind)


class Recording:
    """A program, and what must still hold for it to be replayed. Its first use compiles it."""

    def __init__(self, tracer: Tracer, program: Program, result: object) -> None:
        self.program, self.guards, self.replays = program, tracer.guards, 0
        self._template = keys.refilled(result, _placeholder)
        self._kinds = [program.specs[value].kind for value in program.results]
        self._resources = list(tracer.variable_shapes)
        self._shapes = list(tracer.variable_shapes.values())
        self._epoch = streams.epoch() if tracer.draws else None

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(fusion.fused(passes.simplified(self.program)))

    def staleness(self) -> str:
        """Why it can never be replayed again, if that is so."""
        if self._epoch is not None and self._epoch != streams.epoch():
            return "the random streams were seeded or restored"
        shapes = [getattr(resource.buffer, "shape", None) for resource in self._resources]
        return "" if shapes == self._shapes else "a variable changed its shape"

    def wrapped(self, arrays: list[Array]) -> object:
        """What a replay returned, as the function would return it."""
        self.replays += 1
        if type(self._template) is Tensor:
            return wrap(arrays[0], self._kinds[0])
        tensors = map(wrap, arrays, self._kinds)
        return keys.refilled(self._template, lambda _: next(tensors))
