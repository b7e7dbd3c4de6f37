"""The record that a tape keeps of an op, and `Node`, its readable form for diagnostics."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias, cast

from eagerflow.autodiff.custom import Override
from eagerflow.core.callers import Line
from eagerflow.core.interpreters import Marker, find
from eagerflow.core.op import AnyOp, Attrs
from eagerflow.kernels import Shape

# The op, its inputs' ids, and its output's id and shape (tuples, unless it has just one output).
Record: TypeAlias = tuple[AnyOp, tuple[int, ...], int | tuple[int, ...], Shape | tuple[Shape, ...]]
# What the derivatives of a record's op need, and then its attrs.
Kept: TypeAlias = tuple[object, ...]


class Node(NamedTuple):
    """One run of an op, with the ids of its tensors. Only a journal fills in the other fields."""

    op: AnyOp
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: Attrs = ()
    line: Line | None = None  # in a backward pass, that of the forward op
    gradient_of: Node | None = None  # in a backward pass, the forward op

    @classmethod
    def of(cls, record: Record) -> Node:
        """The node for a tape's record."""
        op, inputs, outputs, _ = record
        return cls(op, inputs, outputs if isinstance(outputs, tuple) else (outputs,))

    @property
    def is_custom(self) -> bool:
        """Whether this is the op that attaches a custom gradient to a function's results."""
        return self.op.overrides_gradient

    @property
    def num_arguments(self) -> int:
        """The number of inputs. For a custom gradient, the function's results do not count."""
        return len(self.inputs) - len(self.outputs) if self.is_custom else len(self.inputs)

    @property
    def override(self) -> Override | None:
        """The custom gradient, if this op has one and its attrs are known."""
        return next((each for each in self.attrs if isinstance(each, Override)), None)

    @property
    def name(self) -> str:
        """The op's name, or that of the function whose custom gradient this is."""
        return self.override.name if self.override else self.op.name

    @property
    def place(self) -> str:
        """The source line in parentheses, to follow the name in a message; empty if unknown."""
        return f" ({self.line})" if self.line else ""


def output_shapes(record: Record) -> tuple[Shape, ...]:
    """The shape of each output of a record."""
    _, _, outputs, shapes = record
    return cast(tuple[Shape, ...], shapes if isinstance(outputs, tuple) else (shapes,))


class BackwardPass(Marker):
    """Tells the other interpreters that the ops now running are derivatives, and of which op.

    Args:
        kept: The pass empties this list as it goes, so its length says how far that has come.
        first_id: The tape began just before the tensor with this id was made.
    """

    takes_programs = True

    def __init__(self, records: list[Record], kept: list[Kept], first_id: int) -> None:
        self.records, self.kept, self.first_id = records, kept, first_id


def differentiated_now() -> Node | None:
    """The op whose derivative this thread's backward pass is computing, if any."""
    current = find(BackwardPass)
    if current is None or len(current.kept) == len(current.records):
        return None
    return Node.of(current.records[len(current.kept)])
