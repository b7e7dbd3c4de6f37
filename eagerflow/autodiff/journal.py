"""`Journal`: all that ran, tracked or not, with values and source lines, for diagnostics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from eagerflow.autodiff.records import Node, differentiated_now
from eagerflow.core.callers import Line, is_being_shown, user_line
from eagerflow.core.derivatives import Gradient
from eagerflow.core.interpreters import Recorder
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor, ids
from eagerflow.dtypes import DType


class Escape(NamedTuple):
    """A value that went to Python. Tensors with a higher id than `time` are younger."""

    tensor: Tensor
    line: Line | None
    time: int


class Journal(Recorder):
    """Keeps every op that its thread runs, and every tensor."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[int, Tensor] = {}
        self.makers: dict[int, Node] = {}
        self.first_uses: dict[int, Node] = {}
        self.escapes: list[Escape] = []
        self.from_numpy: set[int] = set()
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
        for key in node.inputs:
            self.first_uses.setdefault(key, node)

    def escaped(self, tensor: Tensor) -> None:
        if not is_being_shown():
            self.escapes.append(Escape(tensor, user_line(), next(ids)))

    def imported(self, tensor: Tensor, array: np.ndarray, dtype: DType | None) -> Tensor:
        self.from_numpy.add(tensor._id)
        return tensor
