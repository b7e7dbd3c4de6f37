"""Finds the numbers at which what follows from a size changes course, as `x[:4096]` does at 4096.

Recordings on one side of such a limit say nothing about the other. So `probing.py` tries to pass
each limit, and `merging.py` makes the model check those that were not passed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.export.graphs import LARGEST_INDEX, SEEN, Graph, Node, Value

MOST_NUMBERS = 32  # in a constant that may hold sizes

# These only move numbers or make polynomials of them, which any few recordings reveal.
_STEADY = frozenset(
    "Add Cast Concat Expand Gather Identity Mul Neg ReduceProd ReduceSum Reshape Slice Split Sub "
    "Unsqueeze".split()
)


class Cut(NamedTuple):
    """One end of a slice. Either that end or the length of the axis is fixed, at `limit`."""

    axis: int
    limit: int
    is_passed: bool  # by the other of the two, in some recording
    moving_end: tuple[int, int] | None  # which input of the node, and which element of that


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
    return any(x.node is not None and x.node.op_type not in _STEADY for x in _sources(value))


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
    """For the twins of a Slice node."""
    operands = [[x.array for x in node.inputs[1:4] if x.array is not None] for node in slices]
    if slices[0].inputs[0].recorded_shape is None or len(operands[0]) < 3:
        return  # it is not the user's, but a step of some other op
    for element, axis in enumerate(operands[0][2].tolist()):
        lengths = {node.inputs[0].shape[axis] for node in slices}
        for side in 0, 1:
            ends = {abs(int(each[side][element])) for each in operands}
            if len(ends) == 1 < len(lengths) and (end := max(ends)) < LARGEST_INDEX:
                yield Cut(axis, end, max(lengths) > end, None)
            elif len(lengths) == 1 < len(ends):
                yield Cut(axis, max(lengths), max(ends) > max(lengths), (1 + side, element))


def limits_in(graphs: Sequence[Graph]) -> set[int]:
    """For graphs with the same nodes."""
    limits = set()
    for twins in zip(*[graph.all_nodes() for graph in graphs], strict=True):
        if twins[0].op_type == "Slice":
            limits |= {cut.limit for cut in cuts(twins) if not cut.is_passed}
        elif twins[0].op_type == SEEN:
            for array in fixed_operands(twins) or []:
                if array.size <= MOST_NUMBERS:
                    limits |= {abs(int(x)) for x in array[np.isfinite(array)]}
    return limits - {0, 1}
