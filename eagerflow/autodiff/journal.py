"""`Journal`: all that ran, tracked or not, with values and source lines, for diagnostics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eagerflow.autodiff.detours import Call, Flow, calls_that_made
from eagerflow.autodiff.records import Node, differentiated_now
from eagerflow.core.callers import Line, is_being_shown, user_line, user_lines
from eagerflow.core.derivatives import Gradient
from eagerflow.core.interpreters import Recorder
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.dtypes import DType


class Escape(NamedTuple):
    """A value that went to Python. Tensors with a higher id than `time` are younger."""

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
        self.makers: dict[int, Node] = {}
        self._first_uses: dict[int, Node] = {}
        self.escapes: list[Escape] = []
        self._from_numpy: set[int] = set()
        self._origins: dict[int, list[Call]] = {}  # of each constant that came after an escape
        self._flows: dict[tuple[Line, ...], Flow | None] = {}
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

    def comes_back(self, escape: Escape, constant: Tensor) -> bool:
        """Whether a constant was made of a value that went to Python, as far as anything shows."""
        if constant._id < escape.time:
            return False
        if escape.calls not in self._flows:
            self._flows[escape.calls] = Flow.from_calls(escape.calls)
        flow, origin = self._flows[escape.calls], self._origins.get(constant._id)
        use = self._first_uses.get(constant._id)
        if flow is None or origin is None:
            is_beside = use and use.line and escape.line and use.line[:2] == escape.line[:2]
            return bool(is_beside) or self._looks_like(escape.tensor, constant)
        # An array that a gradient function returns becomes a tensor outside the user's code.
        is_gradient = use and use.gradient_of and use.gradient_of.op.has_user_gradient
        if use and is_gradient and use.op.is_view and constant._id in self._from_numpy:
            return True
        return flow.reaches(origin) or _is_copy(escape.tensor, constant)

    def _looks_like(self, out: Tensor, back: Tensor) -> bool:
        is_alike = out._array.shape == back._array.shape
        if back._id in self._from_numpy:
            return is_alike or not back._array.ndim
        return is_alike and bool((out._peek() == back._peek()).all())


def _is_copy(out: Tensor, back: Tensor) -> bool:
    """Whether they hold the same numbers, and too many different ones for that to be by chance."""
    values = out._peek()
    return np.array_equal(values, back._peek()) and len(np.unique(values)) > 2
