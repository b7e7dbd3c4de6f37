"""`Journal`: all that ran, tracked or not, with values and source lines, for diagnostics."""

from __future__ import annotations

from typing import Any, NamedTuple

from eagerflow.autodiff.backward import Record
from eagerflow.core.callers import Line, is_being_shown, user_line
from eagerflow.core.op import Op
from eagerflow.core.recording import Recorder, threads
from eagerflow.core.tensor import Tensor, ids


class Node(NamedTuple):
    """One run of an op, between the ids of its tensors. A plain tape knows only that much."""

    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: tuple[Any, ...] | None = None
    line: Line | None = None  # in a backward pass, that of the forward op
    gradient_of: Node | None = None

    @classmethod
    def of(cls, record: Record) -> Node:
        """The node for a tape's record."""
        op, inputs, outputs, _ = record
        return cls(op, inputs, outputs if type(outputs) is tuple else (outputs,))

    @property
    def name(self) -> str:
        """The op's name, or that of the function whose custom gradient this is."""
        return self.attrs[1].name if self.attrs and self.is_custom else self.op.name

    @property
    def is_custom(self) -> bool:
        """Whether this gives a function its own gradient."""
        return self.op.name == "CustomGradient"

    @property
    def place(self) -> str:
        """For a sentence: the line, if it is known."""
        return f" ({self.line})" if self.line else ""


class Escape(NamedTuple):
    """A value that went to Python. Tensors with a higher id than `time` are younger."""

    tensor: Tensor
    line: Line | None
    time: int


def differentiated_now() -> Node | None:
    """The op whose derivative this thread's backward pass is computing, if any."""
    records, kept = threads.state.backward_pass
    return Node.of(records[len(kept)]) if len(kept) < len(records) else None


def outputs_of(output: Any) -> tuple[Tensor, ...]:
    """What an op returned, as a tuple."""
    return (output,) if isinstance(output, Tensor) else output or ()


class Journal(Recorder):
    """Keeps every op that its thread runs, and every tensor."""

    observes = True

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
        self.gradients: dict[int, Any] = {}

    def record(
        self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: tuple[Any, ...]
    ) -> None:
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

    def imported(self, tensor: Tensor) -> None:
        self.from_numpy.add(tensor._id)
