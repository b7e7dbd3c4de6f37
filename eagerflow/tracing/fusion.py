"""Joins elementwise ops of one shape into one kernel, which may write over a dead input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eagerflow import dtypes
from eagerflow.array.casting import CAST
from eagerflow.array.selecting import SELECT
from eagerflow.core.op import Op
from eagerflow.core.recording import function_settings
from eagerflow.kernels import SMALL
from eagerflow.kernels.scalar import ScalarProgram, Statement, program_of
from eagerflow.math.arithmetic import ADD_N
from eagerflow.tracing.trace import FUSED, Node, Trace

_MOST_OPS = 1000  # in one kernel: the time to compile grows faster than their number
_MOST_OPERANDS = 64
# 16-bit floats round after each op, which a fused kernel would not.
_DTYPES = frozenset({dtypes.bool, dtypes.float32, dtypes.float64})
# Ops whose kernels are no formulas over scalars, though on these dtypes they could be.
_FORMULAS: dict[Op | None, Callable[..., Any]] = {
    SELECT: np.where,
    CAST: lambda x: x * 1.0,
    ADD_N: lambda *terms: _in_pairs(terms),
}


def _is_true(x: Any) -> Any:
    return x != 0


def _in_pairs(terms: Any) -> Any:
    half = len(terms) // 2
    return _in_pairs(terms[:half]) + _in_pairs(terms[half:]) if half else terms[0]


def _piece(trace: Trace, node: Node) -> tuple[Any, ScalarProgram] | None:
    """If the node can be fused: which nodes with, and its program."""
    formula = node.op.kernel if node.op and node.op.elementwise else _FORMULAS.get(node.op)
    kinds = {trace.specs[value].kind for value in node.inputs + node.outputs}
    if node.op is CAST and node.attrs[0] is dtypes.bool:
        formula = _is_true
    floats = {kind.dtype for kind in kinds} - {dtypes.bool}
    is_uniform = len(floats) <= 1 and len({kind.device for kind in kinds}) == 1
    if formula is None or not is_uniform or not floats <= _DTYPES:
        return None
    shape, kind = trace.specs[node.outputs[0]]
    real, program = next(iter(floats), dtypes.float32), program_of(formula, len(node.inputs))
    if program is None or 0 in shape:
        return None
    functions = {node.name, *[step.function for step in program.steps]}
    if function_settings.rounds_exactly and not functions.isdisjoint(("AddN", "exp", "tanh")):
        return None
    supported = kind.device.backend.fusable(dtypes.numpy_dtype(real))
    if not all(step.function in supported for step in program.steps):
        return None
    return (shape, real, kind.device), program


def _joined(
    pieces: list[tuple[Node, ScalarProgram]], inputs: list[int], outputs: list[int]
) -> ScalarProgram:
    names: dict[int, str | float] = {value: f"x{i}" for i, value in enumerate(inputs)}
    steps: list[Statement] = []
    for node, program in pieces:
        local: dict[Any, Any] = {f"x{i}": names[value] for i, value in enumerate(node.inputs)}
        for step in program.steps:
            local[step.name] = f"t{len(steps)}"
            args = tuple([local.get(arg, arg) for arg in step.args])
            steps.append(Statement(local[step.name], step.function, args, False))
        names[node.outputs[0]] = local.get(program.results[0], program.results[0])
    return ScalarProgram(len(inputs), 0, tuple(steps), tuple([names[value] for value in outputs]))


def _groups(trace: Trace) -> Iterator[list[tuple[Node, Any]]]:
    """The nodes in an order that is as good, with those that can share a kernel together.

    A group stays open until something needs one of its values. No group is open across an effect:
    it might hold a read, which would make the write copy its variable.
    """
    opened: dict[Any, list[tuple[Node, ScalarProgram]]] = {}
    owners: dict[int, Any] = {}

    def closed(keys: Any) -> Iterator[list[tuple[Node, ScalarProgram]]]:
        for key in [key for key in opened if key in keys]:
            for node, _ in opened[key]:
                del owners[node.outputs[0]]
            yield opened.pop(key)

    for node in trace.nodes:
        key, program = _piece(trace, node) or (None, None)
        needed = {owners[value] for value in node.inputs if value in owners} - {key}
        is_full = len(opened.get(key, ())) >= _MOST_OPS
        yield from closed(set(opened) if node.is_effect else needed | {key} if is_full else needed)
        if program is None:
            yield [(node, None)]
        else:
            opened.setdefault(key, []).append((node, program))
            owners[node.outputs[0]] = key
    yield from closed(set(opened))


class _Fuser:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._uses_left = Counter(value for node in trace.nodes for value in node.inputs)
        self._uses_left.update(trace.results)
        self._unshared: set[int] = set()  # values whose memory no other value can be a view of

    def nodes(self) -> Iterator[Node]:
        for group in _groups(self._trace):
            yield from self._emitted(group)

    def _emitted(self, group: list[tuple[Node, Any]]) -> Iterator[Node]:
        uses = Counter(value for node, _ in group for value in node.inputs)
        made = dict.fromkeys(value for node, _ in group for value in node.outputs)
        inputs = [value for value in uses if value not in made]
        outputs = [value for value in made if self._uses_left[value] > uses[value]]
        if len(group) > 1 and len(inputs) + len(outputs) > _MOST_OPERANDS:
            yield from self._emitted(group[: len(group) // 2])
            yield from self._emitted(group[len(group) // 2 :])
            return
        self._uses_left.subtract(uses)
        fused = None if group[0][1] is None else self._fused(group, inputs, outputs)
        for node in [fused] if fused else [node for node, _ in group]:
            if node is fused or (node.op is not None and node.op.allocates):
                self._unshared.update(node.outputs)
            else:
                self._unshared.difference_update(node.inputs)
            yield node

    def _fused(
        self, group: list[tuple[Node, ScalarProgram]], inputs: list[int], outputs: list[int]
    ) -> Node | None:
        specs = self._trace.specs
        free = [x for x in inputs if x in self._unshared and not self._uses_left[x]]
        reused: list[int | None] = []
        for output in outputs:
            alike = [x for x in free if specs[x] == specs[output] and inputs.index(x) not in reused]
            reused.append(inputs.index(alike[0]) if alike else None)
        shape, kind = specs[outputs[0]]
        # One pass of NumPy is as good, unless it would allocate much.
        is_one_step = len(group) == 1 == len(group[0][1].steps)
        if is_one_step and (reused == [None] or np.prod(shape) < SMALL):
            return None
        operands = [specs[value] for value in inputs + outputs]
        kernel = kind.device.backend.fused(
            _joined(group, inputs, outputs),
            [each.shape for each in operands[: len(inputs)]],
            [dtypes.numpy_dtype(each.kind.dtype) for each in operands],
            reused,
        )
        counts = Counter(node.name for node, _ in group)
        note = ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())
        note += ", in place" * any(each is not None for each in reused)
        if kernel is None:
            return None
        return Node(FUSED, kernel, tuple(inputs), tuple(outputs), gives_tuple=True, note=note)


def fused(trace: Trace) -> Trace:
    """The pass. It needs a trace without dead ops."""
    return trace._replace(nodes=tuple(_Fuser(trace).nodes()))
