"""Follows values from a source to the targets, and finds where gradients cannot follow them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from eagerflow.autodiff.journal import Journal
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.autodiff.records import Node
from eagerflow.core.callers import Line
from eagerflow.core.derivatives import Joint
from eagerflow.core.op import Effect
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor


class Cut(NamedTuple):
    """A place at which a gradient stops: a short `cause` for programs, and a `text` for people."""

    cause: str
    text: str
    node: Node | None = None
    line: Line | None = None  # for a cut that is not an op


def cut_at(node: Node, position: int, gives_floats: bool) -> Cut | None:
    """Why no gradient reaches this input of an op, whatever the tape."""
    op, where = node.op, f"{node.name}{node.place}"
    if not ends_of(node):
        return None
    if not node.outputs:
        return Cut("assign", f"Its value is written to a variable by {where}.", node)
    if op.stops_gradient:
        return Cut("stop_gradient", f"Its path is cut by stop_gradient{node.place}.", node)
    if op.linear and not gives_floats:
        return Cut("integer dtype", f"It is cast to integers or bools{node.place}.", node)
    if position >= node.num_arguments:
        text = f"It is used inside {where}, whose own gradient covers only its arguments."
        return Cut("custom gradient", text, node)
    slopes = op.derivatives
    if not gives_floats or not (isinstance(slopes, Joint) or (slopes and slopes[position])):
        return Cut("no gradient", f"Its path is cut by {where}, which has no gradient.", node)
    return None


def ends_of(node: Node) -> tuple[int, ...]:
    """Where an op's result goes: its outputs, or the variable that it writes.

    A step of training is not followed: which gradient goes to which variable is not recorded.
    """
    writes_first_input = node.op.writes and node.op.effect is not Effect.UPDATE
    return node.outputs or (node.inputs[:1] if writes_first_input else ())


class Paths:
    """The ops that lead to some targets.

    Args:
        nodes: In the order in which they ran.
        floats: The ids that can have gradients.
        journal: That of the nodes, if they come from one.
        tape: Where it recorded less than the nodes, paths are cut too.
    """

    def __init__(
        self,
        nodes: list[Node],
        targets: list[int],
        floats: Container[int],
        journal: Journal | None,
        tape: TapeRecorder | None = None,
    ) -> None:
        self.all_nodes, self._targets, self._floats = nodes, targets, floats
        self._journal, self._tape = journal, tape
        self._made = {key for node in nodes for key in node.outputs}
        self._recorded = {Node.of(record).outputs for record in tape.records} if tape else set()
        self._ancestors = set(targets)
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            if not self._ancestors.isdisjoint(ends_of(node)):
                self._ancestors.update(node.inputs)
                self.nodes.append(node)
        self.nodes.reverse()

    @classmethod
    def in_journal(
        cls, journal: Journal, targets: list[int], tape: TapeRecorder | None = None
    ) -> Paths:
        """The paths among all ops in a journal."""
        floats = {key for key, tensor in journal.tensors.items() if tensor._kind.differentiable}
        return cls(journal.nodes, targets, floats, journal, tape)

    @classmethod
    def on_tape(cls, tape: TapeRecorder, targets: list[int]) -> Paths:
        """The paths among the ops that a tape knows: its journal's, or else its records."""
        if tape.journal is not None:
            return cls.in_journal(tape.journal, targets, tape)
        return cls(list(map(Node.of, tape.records)), targets, tape.tracked, None, tape)

    def cut(self, node: Node, position: int) -> Cut | None:
        """Why no gradient reaches this input of an op, also counting when the tape was on."""
        gives_floats = any(key in self._floats for key in node.outputs)
        found, tape, key = cut_at(node, position, gives_floats), self._tape, node.inputs[position]
        if found or tape is None or not node.outputs:
            return found
        if node.outputs not in self._recorded or key not in tape.tracked:
            where = f"{node.name}{node.place}"
            if not tape.was_recording(node.outputs[0]):
                return Cut("outside the tape", f"{where} ran while the tape was stopped.", node)
            if key in tape.watched:
                return Cut("watched too late", f"{where} used it before it was watched.", node)
        return self._withheld(node, key) if node.op.has_user_gradient else None

    def _withheld(self, node: Node, key: int) -> Cut | None:
        """The cut at a user's gradient function that returned None for this input."""
        journal = self._journal
        if journal is None or journal.targets != self._targets or key not in journal.sources:
            return None
        if key in journal.gradients or journal.gradients.keys().isdisjoint(node.outputs):
            return None
        text = f"The gradient function of {node.name}{node.place} returned None for it."
        return Cut("custom gradient", text, node)

    def _spread(self, source: int, nodes: list[Node]) -> dict[int, dict[str, Cut]]:
        """Each id that depends on the source, with the cuts on the way: none if a path is whole."""
        reached: dict[int, dict[str, Cut]] = {source: {}}
        for node in nodes:
            ways = []
            for position, key in enumerate(node.inputs):
                if key in reached and (node.outputs or position):
                    # What follows a cut is a cut of its own only if it would stop floats.
                    is_open = key in self._floats or not reached[key]
                    cut = self.cut(node, position) if is_open else None
                    ways.append({**reached[key], cut.text: cut} if cut else reached[key])
            arguments = [key for key in node.inputs[: node.num_arguments] if key in reached]
            if node.is_custom and arguments:  # what happens inside the function does not count
                ways = ways[: len(arguments)]
            if node.op.effect is Effect.ASSIGN and not ways and node.inputs[0] != source:
                reached.pop(node.inputs[0], None)  # what was written before is gone
            if ways and source not in ends_of(node):
                merged = {text: cut for way in ways for text, cut in way.items()}
                reached.update(dict.fromkeys(ends_of(node), merged if all(ways) else {}))
        return reached

    def cuts_from(self, source: int) -> list[Cut] | None:
        """The cuts between a source and the targets: empty if a path is whole, None without one."""
        reached = self._spread(source, self.nodes)
        ways = [reached[key] for key in self._targets if key in reached]
        if not ways:
            return None
        if not all(ways):
            return []
        return list({text: cut for way in ways for text, cut in way.items()}.values())

    def custom_gradients_between(self, source: int) -> bool:
        """Whether a whole path passes through a custom gradient that has not answered yet."""
        if self._journal is not None and source in self._journal.gradients:
            return False
        reached = self._spread(source, self.nodes)
        return any(
            node.op.has_user_gradient and reached.get(node.outputs[0]) == {} for node in self.nodes
        )

    def hidden_ops_between(self, source: int) -> bool:
        """Whether a whole path passes through an op that stands for many."""
        reached = self._spread(source, self.nodes)
        hiding = [node for node in self.nodes if node.op.hides_ops]
        return any(reached.get(output) == {} for node in hiding for output in node.outputs)

    def dead_ends(self, source: int) -> Iterator[Node]:
        """The ops at which paths from a source are cut, wherever they lead."""
        for cuts in self._spread(source, self.all_nodes).values():
            yield from [cut.node for cut in cuts.values() if cut.node]

    def leaves(self) -> list[Tensor]:
        """The floats that the targets use, and that no op made."""
        tensors = self._journal.tensors if self._journal else {}
        leaves = [tensors[key] for key in sorted(self._ancestors - self._made) if key in tensors]
        return [leaf for leaf in leaves if leaf._kind.differentiable and not is_handle(leaf)]

    def leaves_from_outside(self) -> list[Tensor]:
        """The floats that the targets use, and that were made while the tape was not recording."""
        tape = self._tape
        return [leaf for leaf in self.leaves() if tape and not tape.was_recording(leaf._id)]

    def through_numpy(self, source: int) -> tuple[list[Cut], list[Cut]]:
        """The places where a value that depends on the source escaped before a constant was made.

        Returns two lists: where the constant was made from that value, and where it only may have
        been.
        """
        reached, leaves = self._spread(source, self.all_nodes), self.leaves()
        likely: dict[str, Cut] = {}
        possible: dict[str, Cut] = {}
        journal = self._journal or Journal()
        returning = {escape.time for escape in journal.coming_back(leaves)}
        for escape in journal.escapes:
            later = leaves and leaves[-1]._id > escape.time
            if escape.tensor._id in reached and escape.tensor._kind.differentiable and later:
                text = (
                    f"Its value was taken out through NumPy or Python ({escape.line}), and the "
                    "target uses a constant that was made afterwards."
                )
                found = likely if escape.time in returning else possible
                found[text] = Cut("numpy", text, line=escape.line)
        return list(likely.values()), [cut for text, cut in possible.items() if text not in likely]
