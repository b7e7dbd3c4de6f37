"""`Recording`: a trace that is ready to stand in for a call."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from eagerflow.core.tensor import Tensor, wrap
from eagerflow.random import streams
from eagerflow.tracing import fusion, keys, passes
from eagerflow.tracing.replay import Replay
from eagerflow.tracing.trace import GUARD, SHAPE_GUARD, Trace
from eagerflow.tracing.tracer import Tracer


def _hollow(tensor: Tensor) -> Tensor:
    return wrap(np.empty(0), tensor._kind)


class Recording:
    """A trace, and what must still hold for it to be replayed. It is compiled at its first use."""

    def __init__(self, tracer: Tracer, trace: Trace, result: Any) -> None:
        self._trace, self._listeners = trace, tracer.replay_listeners
        self._template = keys.refilled(result, _hollow)
        self._kinds = [trace.specs[value].kind for value in trace.results]
        self._resources, self._dims = list(tracer.dims), list(tracer.dims.values())
        self._epoch = streams.epoch() if tracer.draws else None
        self.guards = [node.note for node in trace.nodes if node.name in (GUARD, SHAPE_GUARD)]
        self.num_ops, self.replays = len(trace.nodes), 0

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(fusion.fused(passes.simplified(self._trace)))

    def staleness(self) -> str:
        if self._epoch is not None and self._epoch != streams.epoch():
            return "the random streams were seeded or restored"
        dims = [getattr(resource.buffer, "shape", None) for resource in self._resources]
        return "" if dims == self._dims else "a variable changed its shape"

    def wrapped(self, arrays: list[Any]) -> Any:
        self.replays += 1
        for tell in self._listeners:
            tell()
        if type(self._template) is Tensor:
            return wrap(arrays[0], self._kinds[0])
        tensors = map(wrap, arrays, self._kinds)
        return keys.refilled(self._template, lambda _: next(tensors))
