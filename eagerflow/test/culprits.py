"""Finds the op at fault: checks each one alone, on the values and gradients that it really met."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eagerflow.autodiff.backward import backward, depending_on
from eagerflow.autodiff.journal import Journal
from eagerflow.autodiff.paths import Cut, Paths
from eagerflow.autodiff.records import Node
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.callers import Line
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor
from eagerflow.test.double_precision import DoublePrecision, wide_value
from eagerflow.test.probes import Finding, Prober, gravest
from eagerflow.test.problems import Problem, floats_in, joined


class Culprit(NamedTuple):
    """An op, or a function with a custom gradient, and where your code uses it."""

    name: str
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return self.name if self.file is None else f"{self.name} at {self.file}:{self.line}"


class Suspect(NamedTuple):
    """An op that may be at fault. The evidence is the finding for it alone, or a sentence."""

    name: str
    line: Line | None
    evidence: Finding | str
    matters: bool = True  # a gradient passes through it

    @property
    def culprit(self) -> Culprit:
        return Culprit(self.name, *(self.line[:2] if self.line else (None, None)))


def _title(node: Node) -> str:
    return node.name + (f" in the gradient of {node.gradient_of.name}" if node.gradient_of else "")


class Inquiry:
    """One more run of a problem, with every op, value and gradient kept."""

    def __init__(self, prober: Prober, rtol: float, rng: np.random.Generator) -> None:
        self._prober, self._problem, self._rtol, self._rng = prober, prober.problem, rtol, rng
        self._journal = Journal()
        self._values: dict[int, np.ndarray] = {}
        self._gradients: dict[int, np.ndarray] = {}
        self._problem.run(self._run, self._problem.point)

    def _run(self, sandbox: DoublePrecision, inputs: list[Tensor]) -> list[Tensor]:
        problem, journal = self._problem, self._journal
        with GradientTape(watch_accessed_variables=False) as tape, journal:
            tape.watch(inputs)
            outputs = problem.function(inputs)
        journal.tensors.update({y._id: y for y in outputs})
        self._sources = [x._id for x in inputs]
        self._paths = Paths.in_journal(journal, [y._id for y in outputs])
        self._values = {
            key: wide_value(x) for key, x in journal.tensors.items() if not is_handle(x)
        }
        self._values.update(zip(self._sources, problem.point, strict=True))
        if "reverse" in self._prober.modes:
            weights = map(sandbox.tensor, problem.split(self._prober.weights), outputs)
            seeds = [(y._id, weight) for y, weight in zip(outputs, weights, strict=True)]
            recorder = tape._recorder
            wanted = depending_on(set(self._sources), recorder.records, recorder.tracked)
            found = backward(recorder, recorder.records, recorder.kept, seeds, wanted)
            self._gradients = {key: wide_value(g._as_tensor()) for key, g in found.items()}
        return []

    def cuts(self) -> list[Cut]:
        """The places on the way from an input to an output that gradients do not pass."""
        found = []
        for node, varying in self._on_the_way():
            if not node.is_custom or self._closes_over_an_input(node):
                found += [cut for position in varying if (cut := self._paths.cut(node, position))]
        return list({cut.text: cut for cut in found}.values())

    def _closes_over_an_input(self, custom: Node) -> bool:
        """Whether its results depend on an input of the problem other than through arguments."""
        count = custom.num_arguments
        reached = set(self._sources).difference(custom.inputs[:count])
        for node in self._paths.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(set(node.outputs).difference(custom.inputs[:count]))
        return not reached.isdisjoint(custom.inputs[count:])

    def _on_the_way(self) -> Iterator[tuple[Node, list[int]]]:
        """The ops between inputs and outputs, with the positions of the floats that vary."""
        reached = set(self._sources)
        for node in self._paths.nodes:
            tensors = map(self._journal.tensors.__getitem__, node.inputs)
            varying = [
                i for i, x in enumerate(tensors) if x._id in reached and x._kind.differentiable
            ]
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs or node.inputs[:1])
            if varying:
                yield node, varying

    def suspects(self) -> Iterator[Suspect]:
        """Each op that is not correct by itself, from the outputs back."""
        nodes = list(self._on_the_way())[::-1]
        # Those without a gradient are inside a function that has its own, or behind a cut.
        nodes.sort(key=lambda pair: self._gradients.keys().isdisjoint(pair[0].outputs))
        # An op that reads one triangle has a gradient for both, so alone it always looks wrong.
        nodes.sort(key=lambda pair: pair[0].op.reads_one_triangle)
        for node, varying in nodes:
            is_in_custom = node.gradient_of is not None and node.gradient_of.is_custom
            is_held = node.op.stops_gradient and self._problem.holds and not is_in_custom
            if node.outputs and not is_held and (prober := self._alone(node, varying)):
                finding = gravest([Finding("correct"), *prober.findings()])
                if finding.verdict not in ("correct", "inconclusive"):
                    matters = any(
                        self._gradients.get(key, np.zeros(1)).any() for key in node.outputs
                    )
                    matters &= not node.op.reads_one_triangle
                    if node.is_custom and finding.verdict == "wrong" and not prober.is_linear():
                        finding = finding._replace(what="", mode="reverse")
                    yield Suspect(_title(node), node.line, finding, matters)

    def _alone(self, node: Node, varying: list[int]) -> Prober | None:
        """A prober for this op by itself, on the values and upstream gradients that it met."""
        tensors, override = [self._journal.tensors[key] for key in node.inputs], node.override
        if override is not None:
            tensors = tensors[: override.num_inputs]
        elif node.op.is_view and len(tensors) > 1:
            return None  # a read that `recompute_grad` repeats: its value comes from the first run
        varying = [i for i in varying if i < len(tensors) and node.inputs[i] in self._values]
        if not varying or (override is not None and override.rerun is None):
            return None
        still = DoublePrecision({}, None)

        def as_it_was(x: Tensor) -> Tensor:
            return x if is_handle(x) else still.tensor(self._values[x._id], x)

        def function(links: list[Tensor]) -> list[Tensor]:
            given = dict(zip(varying, links, strict=True))
            operands = [given[i] if i in given else as_it_was(x) for i, x in enumerate(tensors)]
            if override is not None and override.rerun is not None:
                return floats_in(override.rerun(operands))
            return floats_in(node.op.run(tuple(operands), node.attrs))

        links = [tensors[i] for i in varying]
        point = [self._values[node.inputs[i]] for i in varying]
        names = [f"input {i}" for i in varying]
        problem = Problem(function, links, point, names, holds=False)
        outputs = [key for key in node.outputs if self._journal.tensors[key]._kind.differentiable]
        weights = joined([self._gradients.get(key, 0 * self._values[key]) for key in outputs])
        is_usable = weights.shape == problem.value.shape and np.isfinite(weights).all()
        real = weights if is_usable and weights.any() else None
        return Prober(problem, self._prober.modes, self._rtol, self._rng, real)

    def without_a_faulty_op(self) -> Iterator[Suspect]:
        """What else can make a gradient wrong: a NaN, a value that left the ops, a write."""
        for node, varying in list(self._on_the_way())[::-1]:
            arriving = [self._gradients[key] for key in node.outputs if key in self._gradients]
            leaving = [self._gradients.get(node.inputs[i], np.zeros(1)) for i in varying]
            values = [self._values[key] for key in node.outputs]
            if arriving and np.isfinite(joined(arriving)).all():
                is_spoilt = not np.isfinite(joined(leaving)).all()
                if is_spoilt and (self._is_steep(node) or not np.isfinite(joined(values)).all()):
                    text = "Its slope is not finite. debugging.enable_check_numerics() says more."
                    yield Suspect(_title(node), node.line, text)
        escapes = [self._paths.through_numpy(source) for source in self._sources]
        cuts = [
            cut
            for cut in self.cuts()
            if cut.cause in ("assign", "custom gradient") or (cut.node and cut.node.op.reads_bits)
        ]
        likely, possible = ([cut for pair in escapes for cut in pair[i]] for i in (0, 1))
        for cut in (*likely, *cuts, *possible):
            if cut.node is None:
                yield Suspect("NumPy", cut.line, cut.text)
            else:
                yield Suspect(_title(cut.node), cut.node.line, cut.text)

    def _is_steep(self, node: Node) -> bool:
        """Whether this op's own derivative is not finite here."""
        tensors = [self._journal.tensors[key] for key in node.inputs]
        if node.is_custom or any(map(is_handle, tensors)):
            return node.is_custom
        with GradientTape(watch_accessed_variables=False) as tape:
            floats = [x for x in tensors if x._kind.differentiable]
            tape.watch(floats)
            outputs = floats_in(node.op.run(tuple(tensors), node.attrs))
        gradients = floats_in(tape.gradient(outputs, floats))
        return not np.isfinite(joined(list(map(wide_value, gradients)))).all()
