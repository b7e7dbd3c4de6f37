"""Differentiates recorded ops without running them again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from eagerflow.array.casting import cast
from eagerflow.array.scattering import tensor_scatter_nd_add
from eagerflow.array.selecting import MaskedGradient
from eagerflow.autodiff import masks
from eagerflow.autodiff.backward import depending_on, walk_back
from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import Kept, Node
from eagerflow.autodiff.sums import GradientSum
from eagerflow.core.derivatives import Gradient, PartialGradient
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.no_value import NoValue, twin
from eagerflow.core.op import Inputs, Output
from eagerflow.core.program import Instruction, Program
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import numpy_dtype


def with_tensors_replaced(kept: Kept, replace: Callable[[Tensor], Tensor]) -> Kept:
    """What a tape keeps for a record, with `replace(x)` for each tensor."""
    replaced = list(kept)
    for position, x in enumerate(kept):
        if isinstance(x, Tensor):
            replaced[position] = replace(x)
        elif type(x) is tuple:
            replaced[position] = with_tensors_replaced(x, replace)
    return tuple(replaced)


def let_go_of_tensors(tape: TapeRecorder, start: int) -> None:
    """From record `start` on, the tape keeps twins: a tensor that lives on is then the user's."""
    tape.kept[start:] = [with_tensors_replaced(each, twin) for each in tape.kept[start:]]


class RunningSum(GradientSum):
    """Adds each term at once, in the dtype of the first. A replay adds a slice's in place."""

    __slots__ = ("_total",)

    def __init__(self, first: Tensor) -> None:
        self._total = first

    def add(self, term: Gradient | PartialGradient) -> None:
        total = self._total
        if isinstance(term, IndexedSlices):
            rows = cast(term.values, total.dtype)
            self._total = tensor_scatter_nd_add(total, term.indices[:, None], rows)
        elif isinstance(term, PartialGradient) and (added := term.added_to(total)) is not None:
            self._total = added
        else:
            self._total = total + cast(term, total.dtype)

    def total(self) -> Tensor:
        return self._total


class Pullback:
    """The tape that would have recorded a program, had it watched some values: the `sources`.

    `residuals` lists the other values that its derivatives need, of those that the ops make or take
    as arguments.
    """

    def __init__(
        self, program: Program, sources: Iterable[int], for_tangents: bool = False
    ) -> None:
        self._program, self._tape = program, TapeRecorder()
        self._stand_ins = dict(program.constants)
        for value in sources:
            self._tape.watch(self._stand_in(value))
        self._followed: list[Instruction] = []
        needed: dict[int, None] = {}

        def note(x: Tensor) -> Tensor:
            needed[x._id] = None
            return x

        for instruction in program.instructions:
            op, inputs, _, attrs, *_ = instruction
            if self._tape.tracked.keys().isdisjoint(inputs) or not op.derivatives:
                continue
            self._tape.record(op, *_operands(instruction, self._stand_in), attrs)
            self._followed.append(instruction)
            with_tensors_replaced(self._tape.kept[-1], note)
            if for_tangents:  # a rule for tangents may use any input, and a linear op its indices
                floats = [x for x in inputs if program.specs[x].kind.differentiable]
                needed |= dict.fromkeys(inputs if op.tangent else set(inputs).difference(floats))
        self.residuals = [value for value in needed if value not in program.constants]
        self._need_masks = masks.in_need_of_masks(self._tape.records)

    def _stand_in(self, value: int) -> Tensor:
        if value not in self._stand_ins:
            shape, kind = self._program.specs[value]
            tensor = self._stand_ins[value] = Tensor()
            tensor._array = NoValue(
                shape, numpy_dtype(kind.dtype), "was not kept for a derivative."
            )
            tensor._kind, tensor._id = kind, value
        return self._stand_ins[value]

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """The values that depend on some of the sources, differentiably."""
        return depending_on(set(sources), self._tape.records, self._tape.tracked)

    def upstream(self, values: Iterable[int]) -> set[int]:
        """The tracked values that these depend on, and these themselves."""
        reached = self._tape.tracked.keys() & values
        for node in map(Node.of, reversed(self._tape.records)):
            if not reached.isdisjoint(node.outputs):
                reached |= self._tape.tracked.keys() & node.inputs
        return reached

    def gradients(
        self,
        known: Mapping[int, Tensor],
        seeds: Sequence[tuple[int, Tensor | RunningSum]],
        sources: Collection[int],
    ) -> dict[int, Gradient]:
        """Runs the backward pass, given the residuals and the gradients of some values."""
        kept = [with_tensors_replaced(x, lambda y: known.get(y._id, y)) for x in self._tape.kept]
        is_last = masks.can_infer_masks()
        given = [
            (value, _masked(g) if is_last and value in self._need_masks else g)
            for value, g in seeds
            if value in self._tape.tracked
        ]
        return walk_back(self._tape, self._tape.records, kept, given, set(sources))

    def tangents(
        self, known: Mapping[int, Tensor], given: Mapping[int, Tensor], wanted: Sequence[int]
    ) -> list[Tensor | None]:
        """Forward mode, given the residuals and the tangents of some sources."""

        def tensor_for(value: int) -> Tensor:
            return known[value] if value in known else self._stand_in(value)

        accumulator = ForwardAccumulator([], [])
        accumulator.tracked.update({tensor_for(value)._id: t for value, t in given.items()})
        for each in self._followed:
            accumulator._follow(each.op, *_operands(each, tensor_for), each.attrs)
        return accumulator.jvp(list(map(tensor_for, wanted)))


def _operands(
    instruction: Instruction, tensor_for: Callable[[int], Tensor]
) -> tuple[Inputs, Output]:
    outputs = tuple(map(tensor_for, instruction.outputs))
    output = outputs if instruction.gives_tuple else outputs[0]
    return tuple(map(tensor_for, instruction.inputs)), output


def _masked(seed: Tensor | RunningSum) -> MaskedGradient:
    return masks.inferred(seed if isinstance(seed, Tensor) else seed.total())
