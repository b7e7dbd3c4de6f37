"""`Speculation`: runs a branch that is not taken, only to find its ops and their shapes."""

from __future__ import annotations

import contextlib

import numpy as np

from eagerflow import errors
from eagerflow.core.interpreters import Interpreter
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.variables.sandbox import copy_of


class Abandoned(BaseException):
    """Speculation cannot go on. Like Ctrl-C, this gets past the user's `except Exception`."""


def _harmless(x: Tensor, integer: int, replaces_floats: bool) -> Tensor:
    """A value like `x` for which an op may not fail, such as an index of 0."""
    shape, dtype = x._array.shape, x.dtype
    if is_handle(x) or not (dtype.is_integer or replaces_floats):
        return x
    array = np.full(shape, integer if dtype.is_integer else 1, x._array.dtype)
    if len(shape) > 1 and not dtype.is_integer:
        array[...] = np.eye(*shape[-2:])
    return wrap(x._kind.device.backend.from_host(array), x._kind)


class Speculation(Interpreter):
    """The lowest interpreter: writes go to copies, prints and asserts are skipped, no op fails."""

    takes_programs = True

    def __init__(self, tracer: Interpreter) -> None:
        self._tracer, self._start = tracer, next(ids)
        self._copies: dict[int, Tensor] = {}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.effect is Effect.ALLOCATE or (op.effect is Effect.EXTERNAL and op.derivatives):
            raise Abandoned
        if op.effect is Effect.EXTERNAL:
            return None
        handles = list(filter(is_handle, inputs))
        self._copies |= {x._id: copy_of(x) for x in handles if x._id not in self._copies}
        output = self._run(op, tuple([self._copies.get(x._id, x) for x in inputs]), attrs)
        if any(resource_of(x).dims != resource_of(self._copies[x._id]).dims for x in handles):
            raise Abandoned
        return output

    def _run(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        with contextlib.suppress(errors.OpError):
            return op.run(inputs, attrs)
        for choice in (0, False), (1, False), (0, True):
            with contextlib.suppress(errors.OpError):
                return op.run(tuple([_harmless(x, *choice) for x in inputs]), attrs)
        raise Abandoned

    def escaped(self, tensor: Tensor) -> None:
        if self._tracer.varies(tensor):
            raise Abandoned

    def about_to_change(self, made_at: int) -> None:
        if made_at < self._start:
            raise Abandoned

    def beyond_ops(self, reason: str, fix: str | None) -> None:
        raise Abandoned
