"""`TapeRecorder`: the interpreter behind a `GradientTape`, and all that it has recorded."""

from __future__ import annotations

import bisect

from eagerflow.autodiff.journal import Journal
from eagerflow.autodiff.records import Kept, Record
from eagerflow.core.derivatives import keep_inputs, keep_nothing
from eagerflow.core.interpreters import Recorder
from eagerflow.core.op import AnyOp, Attrs, Inputs, Output, outputs_of
from eagerflow.core.tensor import Stateful, Tensor, ids
from eagerflow.kernels import Shape


class TapeRecorder(Recorder):
    """Records each op that has a tracked input.

    A tensor is *watched* if gradients may be asked for it from the start, and *tracked* if it is
    watched or was computed from a tracked one. Records name tensors by id, so the tape keeps alive
    only the values that derivatives need.
    """

    differentiates = takes_programs = True

    def __init__(self, watches_variables: bool = False, journal: Journal | None = None) -> None:
        self.watches_variables, self.journal = watches_variables, journal
        self.records: list[Record] = []  # in the order in which the ops ran
        self.kept: list[Kept] = []  # for each record, the values that its derivatives need
        self.tracked: dict[int, Shape] = {}  # the shape of each tracked tensor, by id
        self.watched: set[int] = set()  # the ids of the watched tensors and handles
        self.variables: dict[int, Stateful] = {}  # the watched ones, by the ids of their handles
        self.is_spent = False  # a backward pass has used up `kept`
        # Ids grow with time. These are the moments at which recording started and stopped, in turn.
        self.switches: list[int] = []

    def was_recording(self, tensor_id: int) -> bool:
        """Whether the tape was recording when the tensor with this id was made."""
        return bisect.bisect(self.switches, tensor_id) % 2 == 1

    def watch(self, tensor: Tensor) -> None:
        """Tracks a tensor of floats, or a variable's handle, from now on."""
        is_new = tensor._id not in self.tracked
        self.tracked[tensor._id] = tensor._array.shape
        self.watched.add(tensor._id)
        if self.journal is not None and is_new:
            self.journal.watched_at[tensor._id] = next(ids)

    def variable_accessed(self, variable: Stateful) -> None:
        key = variable._handle._id
        if key not in self.variables and self.watches_variables:
            self.variables[key], self.tracked[key] = variable, ()
            self.watched.add(key)

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        # This runs for every op, so the usual cases of two inputs and of one are written out.
        tracked = self.tracked
        if len(inputs) == 2:
            x, y = inputs
            if x._id not in tracked and y._id not in tracked:
                return
            input_ids: tuple[int, ...] = x._id, y._id
        elif len(inputs) == 1:
            (x,) = inputs
            if x._id not in tracked:
                return
            input_ids = (x._id,)
        else:
            input_ids = tuple([x._id for x in inputs])
            if tracked.keys().isdisjoint(input_ids):
                return
        if type(output) is Tensor:
            output_id, shape = output._id, output._array.shape
            if op.derivatives and output._kind.differentiable:
                tracked[output_id] = shape
            record: Record = op, input_ids, output_id, shape
        else:
            outputs = outputs_of(output)
            if op.derivatives:
                tracked.update({y._id: y._array.shape for y in outputs if y._kind.differentiable})
            shapes = tuple([y._array.shape for y in outputs])
            record = op, input_ids, tuple([y._id for y in outputs]), shapes
        keeps = op.keeps
        if keeps is not keep_nothing:
            attrs = (inputs if keeps is keep_inputs else keeps(inputs, output)) + attrs
        try:
            self.kept.append(attrs)
        finally:  # the two lists must stay equally long, even after Ctrl-C
            self.records.append(record)
