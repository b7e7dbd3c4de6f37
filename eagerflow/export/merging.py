"""Makes one graph for all sizes out of the graphs for several.

They must have the same nodes. A constant that differs is replaced by nodes that compute it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from eagerflow.export import limits, patterns
from eagerflow.export.graphs import INT64, SEEN, Builder, Graph, Node, Value
from eagerflow.export.refusals import Refusal
from eagerflow.export.sizes import Sizes

_FIX = (
    "Give that axis a size in the signature; or compute with ops on tf.shape(x) and tf.range(n), "
    "and branch and loop with tf.cond, tf.while_loop or tf.scan."
)


def first_difference(
    ours: Graph, theirs: Graph, twins: dict[Value, Value] | None = None
) -> list[Node] | None:
    """The first nodes at which two graphs differ in more than their constants and attributes."""
    twins = {} if twins is None else twins
    twins.update(zip(ours.inputs, theirs.inputs, strict=False))

    def are_alike(x: Value, y: Value) -> bool:
        if x.array is None or y.array is None:
            return twins.get(x) is y
        return (x.dtype, x.array.ndim) == (y.dtype, y.array.ndim)

    def outline(node: Node) -> object:
        outputs = [y.dtype for y in node.outputs]
        return node.op_type, len(node.inputs), outputs, node.bodies.keys()

    for a, b in zip(ours.nodes, theirs.nodes, strict=False):
        if outline(a) != outline(b) or not all(map(are_alike, a.inputs, b.inputs)):
            return [a, b]
        for x, y in zip(a.outputs, b.outputs, strict=True):
            if None not in (x.recorded_shape, y.recorded_shape) and x.rank != y.rank:
                return [a, b]
            twins[x] = y
        for name, body in a.bodies.items():
            if (inner := first_difference(body, b.bodies[name], twins)) is not None:
                return inner
    common = min(len(ours.nodes), len(theirs.nodes))
    return (ours.nodes[common:] + theirs.nodes[common:])[:1] or None


def other_ops_refusal(nodes: Sequence[Node], where: str) -> Refusal:
    """The refusal for graphs that differ at these nodes, which `first_difference` has found."""
    reason = f"Python depends on a dynamic size, or on earlier calls: it runs other ops {where}"
    return Refusal(reason, _FIX, *[node.origin.line for node in nodes])


def merged(graphs: Sequence[Graph], check_inputs: Callable[[Builder, list[Value]], None]) -> Graph:
    """One graph for all sizes. The graphs must have no `first_difference`.

    `check_inputs` may add checks of the inputs, with `Builder.require`.
    """
    g = Builder()
    graph = _Merger(Sizes(g), {}).graph(graphs, check_inputs)
    graph.prune()
    return graph


class _Merger:
    """Merges one graph or body. Its methods take twins: the same node or value of each graph."""

    def __init__(self, sizes: Sizes, values: dict[Value, Value]) -> None:
        self._g, self._sizes = sizes.g, sizes
        self._values = values  # from each value of the first graph to the merged one

    def graph(
        self,
        graphs: Sequence[Graph],
        check_inputs: Callable[[Builder, list[Value]], None] | None = None,
    ) -> Graph:
        inputs = [Value(self._g, x.dtype) for x in graphs[0].inputs]
        self._note(inputs, [graph.inputs for graph in graphs])

        def build() -> list[Value]:
            if check_inputs is not None:
                check_inputs(self._g, inputs)
            for nodes in zip(*[graph.nodes for graph in graphs], strict=True):
                self._node(nodes)
            return [self._values[y] for y in graphs[0].outputs]

        return self._g.graph(inputs, build)

    def _note(self, news: list[Value], olds: Sequence[list[Value]]) -> None:
        for new, twins in zip(news, zip(*olds, strict=True), strict=True):
            self._values[twins[0]] = new
            if all(x.recorded_shape is not None for x in twins):
                new.recorded_shape = twins[0].shape
                self._sizes.note(new, [x.shape for x in twins])

    def _node(self, nodes: Sequence[Node]) -> None:
        g, first = self._g, nodes[0]
        g.origin = first.origin
        if first.op_type == SEEN:
            self._seen(nodes)
            return
        inputs = [
            self._input(first, position, twins)
            for position, twins in enumerate(zip(*[node.inputs for node in nodes], strict=True))
        ]
        attrs = dict(self._attrs(nodes))
        for name in first.bodies:
            inner = _Merger(self._sizes.for_body(), dict(self._values))
            attrs[name] = inner.graph([node.bodies[name] for node in nodes])
        outputs = g.node(first.op_type, inputs, [y.dtype for y in first.outputs], attrs)
        assert outputs[0].node is not None
        outputs[0].node.name = first.name
        self._note(outputs, [node.outputs for node in nodes])
        if first.op_type == "Slice":
            for cut in limits.cuts(nodes):
                if not cut.is_passed:
                    self._require_within(cut, inputs)

    def _element(self, x: Value, position: int) -> Value:
        return self._g.op("Gather", self._g.op("Reshape", x, [-1]), [position]).cast(INT64)

    def _require_as_recorded(self, holds: Value) -> None:
        line = self._g.origin.line
        place = f"line {line.number} of {Path(line.file).name}" if line else "the function"
        self._g.require(holds, f"At this size, {place} passes a limit that the export did not try")

    def _require_within(self, cut: limits.Cut, inputs: list[Value]) -> None:
        """Makes the model fail beyond a limit that no recording passed.

        Below it, the slice was as long as the axis, so a later constant could follow either length.
        """
        if cut.moving_end is None:
            moving = self._g.size_of(inputs[0], cut.axis)
        else:
            position, element = cut.moving_end
            moving = abs(self._element(inputs[position], element))
        self._require_as_recorded(~(moving > max(cut.limit, *cut.reached)))

    def _seen(self, nodes: Sequence[Node]) -> None:
        """Lets later constants follow a number that Python read, such as `tf.minimum(n, 128)`."""
        arrays = [x for node in nodes if (x := node.inputs[1].array) is not None]
        is_small = all(x.shape == arrays[0].shape and x.size <= limits.MOST_NUMBERS for x in arrays)
        if not is_small or limits.fixed_operands(nodes) is None:
            return
        value = self._input(nodes[0], 0, [node.inputs[0] for node in nodes])
        rows = [x.astype(INT64).ravel().tolist() for x in arrays]
        for position, numbers in enumerate(zip(*rows, strict=True)):
            element = self._element(value, position)
            lookalike = self._sizes.explain(numbers, INT64)
            if lookalike is None:
                self._sizes.note_number(element, numbers)
            else:  # later constants will follow the lookalike, so check that the two stay equal
                self._require_as_recorded(element.equals(lookalike))

    def _attrs(self, nodes: Sequence[Node]) -> dict[str, object]:
        plain = [{k: v for k, v in x.attrs.items() if k not in x.bodies} for x in nodes]
        for choices in plain, [node.other_attrs for node in nodes]:
            first = choices[0]
            if first is not None and all(each == first for each in choices):
                return first
        name, line = nodes[0].origin
        raise Refusal(f"the options of {name} depend on a dynamic size", _FIX, line)

    def _input(self, node: Node, position: int, twins: Sequence[Value]) -> Value:
        first = twins[0]
        if first.array is None:
            return self._values[first]
        arrays = [x.array for x in twins if x.array is not None]
        if limits.are_equal(arrays):
            return Value(self._g, first.dtype, first.shape, first.array, name=first.name)
        if (node.op_type, position) == ("Reshape", 1):
            value = self._new_shape(arrays)
        else:
            value = patterns.explain(self._sizes, arrays)
        if value is None:
            other = next(x for x in arrays if not limits.are_equal([arrays[0], x]))
            raise Refusal(
                f"{node.origin.op_name} needs a constant that follows from a dynamic size in a way "
                "that the export cannot express, or that is made "
                f"anew in each call: it is {_shown(arrays[0])} in one call, and {_shown(other)} "
                "in another",
                _FIX,
                node.origin.line,
            )
        return value

    def _new_shape(self, shapes: Sequence[np.ndarray]) -> Value | None:
        """The shape for a Reshape. One varying size needs no expression: -1 can stand for it."""
        if len({len(shape) for shape in shapes}) > 1:
            return None
        columns = patterns.columns_of(shapes)
        varying = [axis for axis, column in enumerate(columns) if len(set(column)) > 1]
        if len(varying) == 1 and np.delete(shapes[0], varying).all():
            return self._g.constant(np.where(np.arange(len(columns)) == varying[0], -1, shapes[0]))
        for unknown in None, *varying:
            tried = [[-1] if axis == unknown else each for axis, each in enumerate(columns)]
            if (shape := self._sizes.explain_all(tried, INT64)) is not None:
                return shape
        return None


def _shown(array: np.ndarray) -> str:
    return str(array.tolist()) if array.size <= 6 else f"a {array.dtype}{list(array.shape)}"
