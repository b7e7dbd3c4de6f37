"""Records one call as a program, and stops it before it changes anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow import nest
from eagerflow.core.callers import Line, user_line
from eagerflow.core.interpreters import Interpreter, only, threads
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output, outputs_of
from eagerflow.core.program import Program
from eagerflow.core.resource import is_handle, resource_of
from eagerflow.core.tensor import Tensor, from_host, ids
from eagerflow.export.refusals import Refusal, value_refusal
from eagerflow.kernels import Shape
from eagerflow.nest import Structure
from eagerflow.tracing.tracer import Tracer
from eagerflow.tracing.values import as_results

_BUILD_FIRST = "If a layer has no weights yet, call the model once before you export it."


class Recorded(NamedTuple):
    """One call of the function."""

    program: Program  # its results are the leaves of `result`, but for any None
    result: Structure
    lines: dict[int, Line | None]  # the user's line that made each value
    escapes: dict[int, Line | None]  # where Python first looked at each value


class _Gate(Interpreter):
    """Lies below the tracer. It refuses effects, and notes the user's line for each op."""

    takes_programs = for_any_size = True

    def __init__(self) -> None:
        self.lines: dict[int, Line | None] = {}
        self.escapes: dict[int, Line | None] = {}
        self._start = next(ids)

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.only_checks:  # an assertion is about real inputs, so it must not see made-up ones
            return None
        if op.has_effect:
            raise self._refusal(op, inputs)
        output = op.run(inputs, attrs)
        self.lines |= dict.fromkeys([y._id for y in outputs_of(output)], user_line())
        return output

    def _refusal(self, op: AnyOp, inputs: Inputs) -> Refusal:
        if op.effect is Effect.DRAW:
            fix = f"Pass training=False, or take the numbers as an input. {_BUILD_FIRST}"
            return Refusal("it draws random numbers", fix)
        handle = next(filter(is_handle, inputs), None)
        if handle is None or not op.writes:
            return Refusal(f"{op.name} acts outside the model", "Do that outside the function.")
        name = resource_of(handle).name
        if handle._id > self._start:
            return Refusal(f"it makes a variable or a random stream ({name!r})", _BUILD_FIRST)
        fix = "An ONNX model has no state. Take the old value as an input, and return the new one."
        return Refusal(f"it writes to the variable {name!r} ({op.name})", fix)

    def escaped(self, tensor: Tensor) -> None:
        self.escapes.setdefault(tensor._id, user_line())

    def beyond_ops(self, reason: str, fix: str | None) -> None:
        # This reason is given whenever an op raises. The error itself must reach the caller.
        if not reason.startswith("it caught an error"):
            raise Refusal(reason, fix or _BUILD_FIRST)


def example(shape: Shape, dtype: np.dtype, integer: int = 1) -> np.ndarray:
    """A made-up input, with values that most functions accept."""
    if dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).uniform(0.25, 0.75, shape), dtype)
    return np.full(shape, 1 if dtype.kind == "b" else integer, dtype)


def _require_unseen(arguments: Sequence[Tensor], tracer: Tracer, gate: _Gate) -> None:
    """Raises if Python has looked at a value that follows from the arguments."""
    following = {x._id for x in arguments}
    for instruction in tracer.instructions:
        if not following.isdisjoint(instruction.inputs):
            following.update(instruction.outputs)
    for value, line in gate.escapes.items():
        if value in following:
            raise value_refusal(line)


def record(function: Callable[..., Structure], arrays: Sequence[np.ndarray]) -> Recorded:
    """Calls a function of tensors as `tf.function` would, out of sight of the caller's tapes."""
    gate, tracer, thread = _Gate(), Tracer(is_differentiated=False), threads.state
    arguments = [tracer.argument(from_host(array)) for array in arrays]
    outer = thread.is_in_function
    try:
        thread.is_in_function = True
        with only([gate, tracer]):
            result = as_results(function(*arguments))
    except Exception:
        _require_unseen(
            arguments, tracer, gate
        )  # if Python read them, made-up values are the cause
        raise
    finally:
        thread.is_in_function = outer
    leaves = [leaf for leaf in nest.flatten(result) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or is_handle(leaf):
            fix = "Return tensors, in tuples, lists or dicts."
            raise Refusal(f"it returns a {type(leaf).__name__}", fix)
    obstacle = tracer.obstacle
    if obstacle is not None:
        raise Refusal(str(obstacle), obstacle.fix)
    return Recorded(tracer.program(leaves), result, gate.lines, gate.escapes)
