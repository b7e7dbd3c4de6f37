"""Finds where a part of a gradient is lost, though other paths may be whole."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from eagerflow.autodiff.paths import Cut, Paths
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import Node
from eagerflow.core.op import Effect
from eagerflow.core.resource import is_handle

# A gradient may stop at these: the user asked for it, or the slope is zero.
_NO_FAULT = ("stop_gradient", "outside the tape", "integer dtype", "no gradient")


class PartialCuts:
    """Finds the partial cuts on the way to some targets. The tape must have a journal."""

    def __init__(self, tape: TapeRecorder, targets: list[int]) -> None:
        assert tape.journal is not None
        self._journal, self._targets = tape.journal, targets
        self._tracked = tape.tracked
        self._paths = Paths.on_tape(tape, targets)
        self._moves = [self._moving_inputs(node) for node in self._journal.nodes]
        # What the targets have a slope for: tensors, and ops by their positions in the journal.
        self._relevant, self._relevant_nodes = set(targets), set()
        for position, node in reversed(list(enumerate(self._journal.nodes))):
            if not self._relevant.isdisjoint(self._results(node)):
                self._relevant_nodes.add(position)
                if node.op.effect is Effect.ASSIGN:  # no later read sees an earlier value
                    self._relevant.discard(node.inputs[0])
                self._relevant.update(self._moves[position])
        constants = [leaf for leaf in self._paths.leaves() if leaf._id in self._relevant]
        self._returning = self._journal.coming_back(constants)
        nodes = [self._journal.nodes[position] for position in self._relevant_nodes]
        self._is_sound = not self._returning and not any(map(self._may_lose, nodes))

    def _may_lose(self, node: Node) -> bool:
        """A quick test of whether this op could lose a part of any source's gradient."""
        is_special = not node.outputs or node.is_custom or node.op.drops_terms is not None
        return is_special or any(self._is_too_early(node, key) for key in node.inputs)

    def _is_too_early(self, node: Node, key: int) -> bool:
        """Whether the op used this input before the tape watched it."""
        return node.outputs[0] < self._journal.watched_at.get(key, -1)

    def _results(self, node: Node) -> tuple[int, ...]:
        """The ids of the op's outputs, or of the variables that it writes."""
        if node.outputs or not node.op.writes:
            return node.outputs
        return tuple([key for key in node.inputs if is_handle(self._journal.tensors[key])])

    def _moving_inputs(self, node: Node) -> list[int]:
        """The inputs that the op's results change with, whether or not a gradient follows."""
        if node.override is not None and node.override.is_recomputed:
            return list(node.inputs[node.num_arguments :])
        floats = [
            (position, key)
            for position, key in enumerate(node.inputs[: node.num_arguments])
            if self._journal.tensors[key]._kind.differentiable
        ]
        if not node.outputs:
            return [key for _, key in floats if not is_handle(self._journal.tensors[key])]
        if node.op.effect is Effect.READ and not node.op.derivatives:  # it packs hyperparameters
            return [key for _, key in floats]
        cuts = [(key, self._paths.cut(node, position)) for position, key in floats]
        return [key for key, cut in cuts if cut is None or cut.cause not in _NO_FAULT]

    def of(self, source: int, trusts_gradients: bool = True) -> list[Cut]:
        """The partial cuts for one source. The latest backward pass can rule some out."""
        if self._is_sound:
            return []
        journal, cuts = self._journal, list[Cut]()
        is_known = (
            trusts_gradients and journal.targets == self._targets and source in journal.sources
        )
        varying, was_read = {source}, False
        for position, (node, moves) in enumerate(zip(journal.nodes, self._moves, strict=True)):
            is_relevant, varies = position in self._relevant_nodes, not varying.isdisjoint(moves)
            if varies:
                varying.update(self._results(node))
            elif node.op.effect is Effect.ASSIGN and node.inputs[0] != source:
                varying.discard(node.inputs[0])
            if not is_relevant:
                continue
            if varies:
                cuts += self._at(node, varying, is_known)
                was_read |= source in moves
            elif node.is_custom and not varying.isdisjoint(node.inputs[node.num_arguments :]):
                cuts += filter(None, [self._paths.cut(node, len(node.inputs) - 1)])
            elif (
                was_read
                and node.op.effect in (Effect.ASSIGN, Effect.UPDATE)
                and source in node.inputs
            ):
                text = f"The target uses its values from before and after {node.name}{node.place}."
                cuts.append(Cut("assign", text, node))
        cuts += self._through_python(varying)
        return list({cut.text: cut for cut in cuts}.values())

    def _at(self, node: Node, varying: set[int], knows_gradients: bool) -> Iterator[Cut]:
        """The cuts at one op whose inputs depend on the source."""
        where = f"{node.name}{node.place}"
        if not node.outputs:
            text = f"What depends on it is written to a variable by {where}, and read again."
            yield Cut("assign", text, node)
            return
        if any(key in varying and self._is_too_early(node, key) for key in node.inputs):
            yield Cut("watched too late", f"{where} used it before it was watched.", node)
        if node.op.drops_terms is not None:
            values = [self._journal.tensors[key]._peek() for key in node.outputs]
            gradients = [self._gradient(key, knows_gradients) for key in node.outputs]
            if node.op.drops_terms(gradients, values):
                text = f"{where} met repeated values, where its vectors have no derivative."
                yield Cut("repeated values", text, node)

    def _gradient(self, key: int, is_known: bool) -> np.ndarray | None:
        """A tensor's gradient. If that is not known, ones stand in where the targets use it."""
        if not is_known or key not in self._tracked:
            return (
                np.ones(self._journal.tensors[key]._array.shape) if key in self._relevant else None
            )
        gradient = self._journal.gradients.get(key)
        return None if gradient is None else gradient._as_tensor()._peek()

    def _through_python(self, varying: set[int]) -> Iterator[Cut]:
        for escape in self._returning:
            if escape.tensor._id in varying:
                text = (
                    f"What depends on it went through NumPy or Python ({escape.line}), and came "
                    "back as a constant."
                )
                yield Cut("numpy", text, line=escape.line)
