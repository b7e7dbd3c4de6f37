"""Finds the sizes at which a function starts to act differently, as `x[:4096]` does at 4096.

Recordings on one side of such a limit say nothing about the other. So `probing.py` tries to pass
each limit, and `merging.py` makes the model check those that were not passed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.export.graphs import LARGEST_INDEX, SEEN, Graph, Node, Value

MOST_NUMBERS = 32  # in a constant that may hold sizes
_NEAR_LIMIT, _LEAST_BEYOND = 8, 3

# These only move numbers or make polynomials of them, which any few recordings reveal.
_STEADY = frozenset(
    "Add Cast Concat Expand Gather Identity Mul Neg ReduceProd ReduceSum Reshape Slice Split Sub "
    "Unsqueeze".split()
)


class Cut(NamedTuple):
    """A limit in a slice: a fixed number that a varying one may pass.

    Either the axis is dynamic, and the limit is a fixed start, stop or step. Or the start or the
    stop varies, and the limit is the fixed length of the axis.
    """

    axis: int
    limit: int
    reached: set[int]  # the values that the varying number had in the recordings
    moving_end: tuple[int, int] | None  # if an end varies: which input of the node, which element

    @property
    def is_passed(self) -> bool:
        """Whether enough recordings lie beyond the limit: one for a small limit, else several."""
        beyond = [x for x in self.reached if x > self.limit]
        return len(beyond) >= (_LEAST_BEYOND if self.limit > _NEAR_LIMIT else 1)


def _sources(value: Value) -> list[Value]:
    """The value and all that it is computed from. Twins give theirs in the same order."""
    found, waiting = {value: None}, [value]
    while waiting:
        node = waiting.pop().node
        for x in node.inputs if node else []:
            if x not in found:
                found[x] = None
                waiting.append(x)
    return list(found)


def may_change_course(value: Value) -> bool:
    """Whether a comparison, a minimum, a remainder or the like went into a value."""
    nodes = [x.node for x in _sources(value) if x.node is not None]
    return any(node.op_type not in _STEADY or _rounds(node) for node in nodes)


def _rounds(node: Node) -> bool:
    return node.inputs[0].dtype.kind == "f" and node.outputs[0].dtype.kind != "f"


def marks_a_limit(node: Node) -> bool:
    """Whether pruning must keep an unused node: a result may depend on the length of a slice."""
    if node.op_type != "Slice":
        return node.op_type == SEEN
    return not any(x.node and x.node.refusal for x in _sources(node.outputs[0]))


def fixed_operands(seen: Sequence[Node]) -> list[np.ndarray] | None:
    """The constants that `SEEN` twins combine with a dynamic size; None if they use no size."""
    twins = zip(*[_sources(node.inputs[0]) for node in seen], strict=False)
    constants = [[x.array for x in each if x.array is not None] for each in twins]
    constants = [arrays for arrays in constants if arrays]
    fixed = [arrays[0] for arrays in constants if are_equal(arrays)]
    return fixed if len(fixed) < len(constants) else None


def are_equal(arrays: Sequence[np.ndarray]) -> bool:
    first = arrays[0]
    return all(
        x is first or np.array_equal(x, first, equal_nan=first.dtype.kind == "f") for x in arrays
    )


def cuts(slices: Sequence[Node]) -> Iterator[Cut]:
    """The limits in the twins of a Slice node: its inputs are data, starts, stops, axes, steps."""
    if slices[0].inputs[0].recorded_shape is None or len(slices[0].inputs) < 5:
        return  # the slice is not the user's, but a part of the rule for some other op
    operands = [[np.asarray(x.array).tolist() for x in node.inputs[1:]] for node in slices]
    for element, axis in enumerate(operands[0][2]):
        lengths = {node.inputs[0].shape[axis] for node in slices}
        starts, stops, _, steps = ({abs(each[i][element]) for each in operands} for i in range(4))
        for numbers in starts, stops, steps - {1}:
            if len(numbers) == 1 < len(lengths) and max(numbers) < LARGEST_INDEX:
                yield Cut(axis, max(numbers), lengths, None)
        for position, ends in (1, starts), (2, stops):
            if len(lengths) == 1 < len(ends):
                yield Cut(axis, max(lengths), ends, (position, element))


def limits_in(graphs: Sequence[Graph], largest: int) -> set[int]:
    """The sizes at which limits may lie. The graphs are for sizes of one axis, up to `largest`."""
    limits = set()
    for twins in zip(*[graph.all_nodes() for graph in graphs], strict=True):
        if twins[0].op_type == "Slice":
            for cut in cuts(twins):
                if not cut.is_passed:  # strides before it may have made the axis shorter
                    limits.add(cut.limit * max(1, round(largest / max(cut.reached))))
        elif twins[0].op_type == SEEN:
            small = [x for x in fixed_operands(twins) or [] if x.size <= MOST_NUMBERS]
            numbers = [abs(float(x)) for array in small for x in array.flat if 0 < abs(x) < np.inf]
            limits |= {round(max(x, 1 / x)) for x in numbers}  # a fraction serves as a divisor
    return limits - {0, 1}
