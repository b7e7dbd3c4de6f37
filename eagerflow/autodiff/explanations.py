"""Says why a gradient is None, from what a tape recorded. It claims only what that shows."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eagerflow import nest
from eagerflow.autodiff.links import holds_floats, link_of
from eagerflow.autodiff.partial_cuts import PartialCuts
from eagerflow.autodiff.paths import Cut, Paths
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.core.derivatives import Gradient
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure
from eagerflow.variables.variable import Origin, Variable

_DEBUG = "Run it again with GradientTape(debug=True), which keeps what is needed to tell."
_IF_CONNECTED = (
    "If a connected source's gradient is NaN, debugging.enable_check_numerics() names the op. "
    "If it looks wrong, test.check_gradients does."
)
_LOSES = "loses a part of its gradient."
_INSIDE = "Compute it inside the `with` block."
_FIXES = {
    "never watched": "Call tape.watch(source) before it is used.",
    "not trainable": "Create it with trainable=True, or call tape.watch(source) before it is used.",
    "watched too late": "Move tape.watch(source) above its first use.",
    "outside the tape": _INSIDE,
    "integer dtype": "Keep these values as floats: write 3.0, not 3.",
    "stop_gradient": "If it should be trained through this path, remove the stop_gradient.",
    "assign": "Use the assigned tensor itself, not the variable that it was written to. If it is "
    "meant as a constant, say so with stop_gradient.",
    "no gradient": "Use a smooth stand-in, or give it a gradient with custom_gradient.",
    "numpy": "Compute it with ops, or make an op of the NumPy code with define_op. If it is "
    "meant as a constant, take it from stop_gradient.",
    "replaced by a tensor": "Keep the variable: write w.assign_sub(step), not w = w - step, and "
    "Variable(0.1 * start), not 0.1 * Variable(start).",
    "custom gradient": "Pass it to that function as an argument, and return a gradient for it.",
    "repeated values": "Move the matrix off that point, or use a formula without the vectors.",
    "unused": "Check that the target is computed from this very object.",
}


class Diagnosis(NamedTuple):
    """Why one source gets no gradient, or not all of it."""

    label: str
    causes: list[Cut]
    remarks: list[str]
    is_connected: bool = False

    def __str__(self) -> str:
        lines = [f"  Cause: {cut.text}\n  Fix: {_FIXES[cut.cause]}" for cut in self.causes]
        return "\n".join([self.label, *lines, *[f"  {remark}" for remark in self.remarks]])


class Explanation:
    """What `GradientTape.explain` found. Print it."""

    def __init__(self, sources: Structure, diagnoses: list[Diagnosis]) -> None:
        self._sources, self._diagnoses = sources, diagnoses

    @property
    def causes(self) -> Structure:
        """For each source, nested as they are, the set of causes that were established."""
        found = [{cut.cause for cut in diagnosis.causes} for diagnosis in self._diagnoses]
        return nest.pack_sequence_as(self._sources, found)

    def __repr__(self) -> str:
        lines = [str(diagnosis) for diagnosis in self._diagnoses]
        if lines and all(diagnosis.is_connected for diagnosis in self._diagnoses):
            lines.append(_IF_CONNECTED)  # the user asked, so something else is amiss
        return "\n".join(lines)


def explain(
    tape: TapeRecorder,
    target: Structure,
    sources: Structure,
    gradients: Sequence[Gradient | None] | None = None,
) -> Explanation:
    """See `GradientTape.explain`. Given `gradients`, it explains only those that are None."""
    flat = nest.flatten(sources)
    diagnoser = _Diagnoser(tape, nest.flatten(target), is_none=gradients is not None)
    return Explanation(
        sources,
        [
            diagnoser.diagnose(source, _title(position, len(flat)))
            for position, source in enumerate(flat)
            if gradients is None or gradients[position] is None
        ],
    )


def require_whole_gradients(
    tape: TapeRecorder, target: Structure, sources: Sequence[object], trusts_gradients: bool
) -> None:
    """For a strict tape: raises if a part of any source's gradient is lost."""
    partial = _Diagnoser(tape, nest.flatten(target), is_none=False).partial_cuts
    assert partial is not None
    diagnoses = []
    for position, source in enumerate(sources):
        link = link_of(source, "source")
        if link._id in tape.tracked and (cuts := partial.of(link._id, trusts_gradients)):
            label = f"{_title(position, len(sources))}, {_described(link)}, {_LOSES}"
            diagnoses.append(Diagnosis(label, cuts, []))
    if diagnoses:
        raise ValueError("\n".join(map(str, diagnoses)))


def _title(position: int, count: int) -> str:
    return f"Source {position}" if count > 1 else "The source"


def _described(link: Tensor) -> str:
    return link._describe() if is_handle(link) else f"tensor {link._describe()}"


def _origin_of(tensor: Tensor) -> Origin | None:
    return getattr(tensor, "_origin", None)


class _Diagnoser:
    """Diagnoses sources for one set of targets. `is_none` says that their gradients were None."""

    def __init__(self, tape: TapeRecorder, targets: Sequence[object], is_none: bool) -> None:
        self._tape, self._is_none = tape, is_none
        self._targets = [link_of(each, "target") for each in targets]
        if tape.journal is not None:  # it has not seen a target that no op made or used
            tape.journal.tensors.update({each._id: each for each in self._targets})
        self._paths = Paths.on_tape(tape, [each._id for each in self._targets])

    @functools.cached_property
    def partial_cuts(self) -> PartialCuts | None:
        """None for a tape without a journal, which cannot find them."""
        targets = [each._id for each in self._targets]
        return None if self._tape.journal is None else PartialCuts(self._tape, targets)

    def diagnose(self, source: object, title: str) -> Diagnosis:
        link = link_of(source, "source")
        label = f"{title}, {_described(link)},"
        if not holds_floats(link):
            cause = Cut("integer dtype", "It does not hold floats, so it has no gradient.")
            return Diagnosis(f"{label} gets None.", [cause], [])
        cuts = self._paths.cuts_from(link._id)
        is_followed = link._id in self._tape.tracked or any(each is link for each in self._targets)
        if cuts == [] and is_followed:
            return self._connected(link, label)
        causes = [*self._about_targets(), *self._about_source(source, link)]
        named = {cut.cause for cut in causes}
        causes += [cut for cut in cuts or () if cut.cause not in named]
        remarks: list[str] = []
        if cuts is None and not named & {"replaced by a tensor", "outside the tape"}:
            found, remarks = self._without_a_path(link, is_explained=bool(causes))
            causes += found
        return Diagnosis(f"{label} gets None.", causes, remarks)

    def _connected(self, link: Tensor, label: str) -> Diagnosis:
        """The diagnosis for a source with at least one uncut path to a target."""
        custom = self._paths.custom_gradients_between(link._id)
        if custom and self._is_none:
            cut = Cut("custom gradient", "A custom gradient on the way returned None for it.")
            return Diagnosis(f"{label} gets None.", [cut], [] if self._tape.journal else [_DEBUG])
        if self._paths.hidden_ops_between(link._id):
            remark = "The tape sees a replayed function, branch or loop as one op, and not into it."
            verdict = "gets None" if self._is_none else "may be connected to the target"
            return Diagnosis(f"{label} {verdict}.", [], [remark, _DEBUG])
        if self.partial_cuts is not None and (lost := self.partial_cuts.of(link._id)):
            return Diagnosis(f"{label} is connected to the target, but {_LOSES}", lost, [])
        remarks = ["A custom gradient is on the way, and could still return None."]
        remarks += [] if self._tape.journal else [_DEBUG]
        verdict = f"{label} is connected to the target."
        return Diagnosis(verdict, [], remarks if custom else [], is_connected=True)

    def _about_targets(self) -> Iterator[Cut]:
        floats = [target for target in self._targets if holds_floats(target)]
        if not floats:
            yield Cut("integer dtype", "The target does not hold floats, so it has no gradient.")
        elif not any(is_handle(each) or self._tape.was_recording(each._id) for each in floats):
            yield Cut(
                "outside the tape", "The target was computed while the tape was not recording."
            )

    def _about_source(self, source: object, link: Tensor) -> Iterator[Cut]:
        tape = self._tape
        if isinstance(source, Variable):
            if link._id not in tape.tracked and not source.trainable:
                yield Cut("not trainable", "It is not trainable, so tapes do not watch it unasked.")
            elif link._id not in tape.tracked and not tape.watches_variables:
                text = "It was never watched, and the tape has watch_accessed_variables=False."
                yield Cut("never watched", text)
            origins = filter(None, map(_origin_of, self._paths.leaves_from_outside()))
            if any(origin.handle_id == link._id for origin in origins):
                text = "The target uses a tensor that was computed from it outside the tape."
                yield Cut("outside the tape", text)
        elif link._id not in tape.tracked:
            origin = None if tape.was_recording(link._id) else _origin_of(link)
            if origin is not None and origin.shape.is_compatible_with(link.shape):
                text = f"It is a tensor, made by arithmetic on the variable {origin.name!r}."
                yield Cut(
                    "replaced by a tensor", f"{text} A tape follows a tensor only if told to."
                )
            else:
                yield Cut(
                    "never watched",
                    "It was never watched. A tape follows a tensor only if told to.",
                )

    def _without_a_path(self, link: Tensor, is_explained: bool) -> tuple[list[Cut], list[str]]:
        """No ops that the tape knows of lead from the source to the target."""
        paths, tape = self._paths, self._tape
        if all(not is_handle(each) and each._id < link._id for each in self._targets):
            return [Cut("unused", "It was made after the target, which cannot depend on it.")], []
        if tape.journal is None:
            ends = sorted({node.name for node in paths.dead_ends(link._id)})
            facts = ["No recorded path leads from it to the target."]
            if ends:
                facts.append(f"Its recorded paths end at: {', '.join(ends)}.")
            return [], [] if is_explained else [*facts, _DEBUG]
        certain, possible = paths.through_numpy(link._id)
        if certain:
            return certain, []
        remarks = [f"Possibly: {cut.text}" for cut in possible]
        if any(link._id < leaf._id for leaf in paths.leaves_from_outside()):
            remarks.append(
                "Possibly: the target uses tensors that were made while the tape was not "
                f"recording. If one came from this source: {_INSIDE.lower()}"
            )
        fact = "No op under the tape leads from it to the target."
        return ([], [fact, *remarks]) if remarks else ([Cut("unused", fact)], [])
