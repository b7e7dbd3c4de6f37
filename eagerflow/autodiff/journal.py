"""`Journal`: all that ran, tracked or not, with values and source lines, for diagnostics."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from eagerflow.autodiff.records import Node, differentiated_now
from eagerflow.autodiff.source_flow import Call, Flow, calls_that_made
from eagerflow.core.callers import Line, is_being_shown, user_line, user_lines
from eagerflow.core.derivatives import Gradient
from eagerflow.core.interpreters import Recorder
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.dtypes import DType


class Escape(NamedTuple):
    """A value that left the ops for Python or NumPy. Tensors with ids above `time` came later."""

    tensor: Tensor
    calls: tuple[Line, ...]  # the innermost first
    time: int

    @property
    def line(self) -> Line | None:
        return self.calls[0] if self.calls else None


class Journal(Recorder):
    """Keeps every op that its thread runs, and every tensor."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[int, Tensor] = {}
        self.makers: dict[int, Node] = {}  # by id, the op that made a tensor
        self._first_uses: dict[int, Node] = {}
        self.escapes: list[Escape] = []
        self._from_numpy: set[int] = set()
        # For each constant that was made after an escape, the user's calls that made it.
        self._origins: dict[int, tuple[Call, ...]] = {}
        self.watched_at: dict[int, int] = {}  # by id: the next id when a tape was told to watch it
        # The targets and sources of the latest backward pass, and each gradient on the way.
        self.targets: list[int] = []
        self.sources: set[int] = set()
        self.gradients: dict[int, Gradient] = {}

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        outputs, forward = outputs_of(output), differentiated_now()
        forward = forward and self.makers.get(forward.outputs[0], forward)
        line = (forward and forward.line) or user_line()
        links = tuple([x._id for x in inputs]), tuple([y._id for y in outputs])
        node = Node(op, *links, attrs, line, forward)
        self.nodes.append(node)
        self.tensors.update({each._id: each for each in (*inputs, *outputs)})
        self.makers.update(dict.fromkeys(node.outputs, node))
        for x in inputs:
            if self._first_uses.setdefault(x._id, node) is node and x._id not in self.makers:
                self._note_origin(x)

    def _note_origin(self, constant: Tensor) -> None:
        if self.escapes and constant._id > self.escapes[0].time and constant._kind.differentiable:
            self._origins.setdefault(constant._id, calls_that_made(constant))

    def escaped(self, tensor: Tensor) -> None:
        if not is_being_shown():
            self.escapes.append(Escape(tensor, tuple(user_lines()), next(ids)))

    def imported(self, tensor: Tensor, array: np.ndarray, dtype: DType | None) -> Tensor:
        self._from_numpy.add(tensor._id)
        self._note_origin(tensor)
        return tensor

    def coming_back(self, constants: list[Tensor]) -> list[Escape]:
        """The escapes whose values seem to have come back into the ops as one of the constants.

        No gradient follows such a value. The evidence is the user's source code, or an exact copy.
        """
        escapes = [each for each in self.escapes if each.tensor._kind.differentiable]
        if not escapes:
            return []
        # Of the constants that a loop makes in one place, the latest of each value is enough.
        latest = {
            (self._origins[x._id], x._array.ndim or x._peek().item()): x
            for x in constants
            if x._id in self._origins
        }
        without_origin = [x for x in constants if x._id not in self._origins]
        copies = {_fingerprint(x): x._id for x in constants}
        gradients = [x._id for x in constants if self._is_returned_gradient(x)]
        op_lines = {node.line for node in self.nodes if node.line is not None}
        flows = {calls: Flow.from_calls(calls, op_lines) for calls in {x.calls for x in escapes}}
        reached = {
            calls: [x._id for (origin, _), x in latest.items() if flow.reaches(origin, x)]
            for calls, flow in flows.items()
            if flow is not None
        }

        def comes_back(escape: Escape) -> bool:
            fingerprint = _fingerprint(escape.tensor)
            copy = copies.get(fingerprint, -1) if fingerprint else -1
            made = [*reached.get(escape.calls, ()), *gradients, copy]
            untraced = without_origin if escape.calls in reached else constants
            return max(made) > escape.time or any(self._looks_like(escape, x) for x in untraced)

        return list(filter(comes_back, escapes))

    def _is_returned_gradient(self, constant: Tensor) -> bool:
        """Whether a gradient function returned this as an array, which no user's line converts."""
        use = self._first_uses.get(constant._id)
        if use is None or use.gradient_of is None or constant._id not in self._from_numpy:
            return False
        return use.op.is_view and use.gradient_of.op.has_user_gradient

    def _looks_like(self, escape: Escape, constant: Tensor) -> bool:
        """Guesses from lines, shapes and values whether the constant came from the escape."""
        if constant._id < escape.time:
            return False
        use = self._first_uses.get(constant._id)
        if use and use.line and escape.line and use.line[:2] == escape.line[:2]:
            return True
        is_alike = escape.tensor._array.shape == constant._array.shape
        if constant._id in self._from_numpy:
            return is_alike or not constant._array.ndim
        return is_alike and bool((escape.tensor._peek() == constant._peek()).all())


def _fingerprint(x: Tensor) -> bytes:
    """A hash that copies share. It is empty for few distinct values, which may match by chance."""
    values = x._peek()
    is_varied = values.size > 2 and len(np.unique(values)) > 2
    return hashlib.blake2b(values.tobytes()).digest() if is_varied else b""
