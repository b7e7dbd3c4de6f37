"""Each pass takes a trace and gives one with the same results, effects and errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerflow.array.casting import IDENTITY, STOP_GRADIENT
from eagerflow.array.shaping import BROADCAST_TO, RESHAPE
from eagerflow.autodiff.custom import OVERRIDE
from eagerflow.core.op import as_array
from eagerflow.core.recording import quietly
from eagerflow.tracing.trace import Node, Trace
from eagerflow.variables.updates import updated_by

_UNCHANGING = (IDENTITY, STOP_GRADIENT, RESHAPE, BROADCAST_TO)  # unless the shape changes
_MOST_BYTES_COMPARED = 4096


def _rewritten(trace: Trace, replace: Callable[[Node], Any], same: dict[int, int]) -> Trace:
    """Drops each node for which `replace` gives values that can stand for its outputs."""
    kept = []
    for node in trace.nodes:
        node = node._replace(inputs=tuple([same.get(value, value) for value in node.inputs]))
        if (others := replace(node)) is None:
            kept.append(node)
        else:
            same.update(zip(node.outputs, others, strict=True))
    results = tuple([same.get(value, value) for value in trace.results])
    return trace._replace(nodes=tuple(kept), results=results)


def without_copies(trace: Trace) -> Trace:
    """Some ops only matter to gradients, and the backward pass is part of the trace already."""

    def passed_on(node: Node) -> Any:
        if node.op is OVERRIDE:
            return node.inputs[-len(node.outputs) :]
        if node.op in _UNCHANGING and trace.specs[node.inputs[0]] == trace.specs[node.outputs[0]]:
            return node.inputs
        return None

    return _rewritten(trace, passed_on, {})


def with_constants_folded(trace: Trace) -> Trace:
    """Runs now the ops that would give the same in every call."""
    constants = dict(trace.constants)

    def folded(node: Node) -> Any:
        if (
            node.is_effect
            or not node.outputs
            or not all(x in constants and not trace.is_handle(x) for x in node.inputs)
        ):
            return None
        result = quietly(node.kernel, *map(constants.get, node.inputs), *node.attrs)
        arrays = map(as_array, result if node.gives_tuple else [result])
        constants.update(zip(node.outputs, arrays, strict=True))
        return node.outputs

    return _rewritten(trace, folded, {})._replace(constants=constants)


def with_results_shared(trace: Trace) -> Trace:
    """Equal constants become one; so do equal ops, and reads with no write between them."""
    firsts: dict[Any, Any] = {}
    same = {}
    for value, array in trace.constants.items():
        is_small = isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES_COMPARED
        key = trace.specs[value], array.tobytes() if is_small else id(array)
        same[value] = firsts.setdefault(key, value)
    writes: dict[int, int] = {}  # so far, by the id of each resource

    def earlier(node: Node) -> Any:
        resources = [id(trace.constants[x]) for x in node.inputs if trace.is_handle(x)]
        if node.is_effect:
            for resource in resources + list(map(id, updated_by(node.attrs))):
                writes[resource] = writes.get(resource, 0) + 1
        if node.is_effect or not node.outputs:
            return None
        # By `repr`, because slices have no hash, and because 1 == True == 1.0.
        key = node.name, node.inputs, repr(node.attrs), *map(writes.get, resources)
        outputs = firsts.setdefault(key, node.outputs)
        return None if outputs is node.outputs else outputs

    return _rewritten(trace, earlier, same)


def may_fail(trace: Trace, node: Node) -> bool:
    """Whether a node that ran once could raise for other values. Any may for some integers."""
    varying = [trace.specs[x].kind.dtype for x in node.inputs if x not in trace.constants]
    return (node.op is not None and node.op.may_fail) or any(dtype.is_integer for dtype in varying)


def without_dead_ops(trace: Trace) -> Trace:
    """Keeps what leads to a result, an effect or a guard, and what checks its indices."""
    needed, kept = set(trace.results), []
    for node in reversed(trace.nodes):
        if (
            node.is_effect
            or not node.outputs
            or needed.intersection(node.outputs)
            or may_fail(trace, node)
        ):
            needed.update(node.inputs)
            kept.append(node)
    constants = {value: array for value, array in trace.constants.items() if value in needed}
    return trace._replace(nodes=tuple(kept[::-1]), constants=constants)


def simplified(trace: Trace) -> Trace:
    """All of the above."""
    trace = without_dead_ops(without_copies(trace))
    return without_dead_ops(with_results_shared(with_constants_folded(trace)))
