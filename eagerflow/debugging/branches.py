"""Recognises a NaN that comes from the branch that a `where` does not use."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Sequence

import numpy as np

from eagerflow.autodiff.records import Node, Record
from eagerflow.core.callers import Line
from eagerflow.core.tensor import Tensor

_SAFE_INPUT = """\
    safe = tf.where(ok, x, 1.0)
    y = tf.where(ok, f(safe), other)"""
_IN_BACKWARD = f"""\
The mask of a `where` goes back through elementwise ops only. Beyond any other op, the unused slope
is multiplied by 0, which gives NaN if it is not finite. Give that branch a harmless input:
{_SAFE_INPUT}"""
_IN_FORWARD = f"""\
Where that branch is not used, it does no harm, if only elementwise ops lie between. To check on,
give it a harmless input:
{_SAFE_INPUT}"""


def in_backward(
    forward: Node, records: Sequence[Record], conditions: dict[int, Tensor], bad: np.ndarray
) -> list[str]:
    """Advice, if a `where` discards the op's result at every place whose gradient is `bad`."""
    reached = set(forward.outputs)  # what the op feeds other than through such a `where`
    beyond: set[int] = set()  # what it feeds through one
    for node in map(Node.of, records):
        inputs = set(node.inputs)
        if node.op.selects and (condition := conditions.get(node.outputs[0])) is not None:
            chosen = condition._peek()
            for key, unused in zip(node.inputs[1:], (~chosen, chosen), strict=True):
                if key in reached and _covers(unused, bad):
                    inputs.discard(key)
                    beyond.update(node.outputs)
        for followed in (reached, beyond):
            if not followed.isdisjoint(inputs):
                followed.update(node.outputs)
    is_only_way = beyond and reached.isdisjoint(beyond)
    return ["This is the unused branch of a `where`.", _IN_BACKWARD] if is_only_way else []


def _covers(unused: np.ndarray, bad: np.ndarray) -> bool:
    if unused.size == bad.size:
        return bool((unused.ravel() | ~bad.ravel()).all())
    try:
        return bool((unused | ~bad).all())
    except ValueError:  # the shape changes on the way, so elements cannot be matched
        return False


def in_source(line: Line) -> list[str]:
    """Advice for a forward NaN, if the source shows it going into a branch of a `where`.

    In the forward pass that `where` has not run yet, so only the source can tell.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(line.file)))
    except (SyntaxError, ValueError):
        return []
    around = line.nodes_around(tree)
    scopes = [tree, *[node for node in around if isinstance(node, ast.FunctionDef | ast.Lambda)]]
    assigned = [each for node in around if isinstance(node, ast.Assign) for each in node.targets]
    names = {target.id for target in assigned if isinstance(target, ast.Name)}
    calls = [node for node in ast.walk(scopes[-1]) if isinstance(node, ast.Call)]
    for call in [call for call in calls if ast.unparse(call.func).split(".")[-1] == "where"]:
        for branch in call.args[1:3] + [k.value for k in call.keywords if k.arg in ("x", "y")]:
            is_later = call.lineno > line.number
            used = {node.id for node in ast.walk(branch) if isinstance(node, ast.Name)}
            if branch in around or (is_later and names & used):
                finding = f"This value goes into a branch of the `where` on line {call.lineno}."
                return [finding, _IN_FORWARD]
    return []
