"""ONNX graphs as plain Python objects, which are easy to build, prune and compare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from eagerflow.export.refusals import Origin, Refusal, Unsupported
from eagerflow.kernels import Shape

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, "bool int32 int64 float32 float64".split())
_NARROW = frozenset(map(np.dtype, "bool int8 int16 uint8 uint16 uint32".split()))
DTYPES = _NARROW | {INT32, INT64, FLOAT32, FLOAT64}
LARGEST_INDEX = 2**63 - 1
# A node type of our own, which is never written to a file. It records that Python read the value of
# its first input. Its second input is the constant that Python got.
SEEN = "Seen"

# onnxruntime's CPU kernels have these ops only for float32.
_ONLY_FLOAT32 = frozenset(
    "Acos Acosh Asin Asinh Atan Atanh Conv ConvTranspose Cosh Erf Sinh Tan".split()
)
# They lack these for narrow integers and bools, which are therefore cast to a wider type.
_ONLY_WIDE = frozenset(
    "Abs Add ArgMax ArgMin CumSum Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Min "
    "Mod Mul Neg Pad Pow ReduceMax ReduceMin ReduceProd ReduceSum ScatterElements Sign Sub TopK "
    "Where".split()
)
_PREDICATES = frozenset("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual".split())

# A number takes the dtype of the other operands. A sequence is a vector of int64.
Operand: TypeAlias = "Value | float | Sequence[int]"


@dataclass(eq=False, repr=False)
class Value:
    """An input, a constant with its `array`, or an output of a `node`."""

    builder: Builder
    dtype: np.dtype
    recorded_shape: Shape | None = None  # None for an intermediate value inside a rule
    array: np.ndarray | None = None
    node: Node | None = None
    name: str = ""  # of the variable that a constant holds

    @property
    def shape(self) -> Shape:
        assert self.recorded_shape is not None
        return self.recorded_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def cast(self, dtype: np.dtype) -> Value:
        if dtype == self.dtype:
            return self
        return self.builder.node("Cast", [self], [dtype], {"to": dtype})[0]

    def __add__(self, other: Operand) -> Value:
        return self.builder.op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.op("Sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.op("Sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """For integers, it rounds towards zero."""
        return self.builder.op("Div", self, other)

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.op("Less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.op("Greater", self, other)

    def __or__(self, other: Value) -> Value:
        return self.builder.op("Or", self, other)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def equals(self, other: Operand) -> Value:
        return self.builder.op("Equal", self, other)

    def where(self, if_true: Operand, if_false: Operand) -> Value:
        return self.builder.op("Where", self, if_true, if_false)


@dataclass(eq=False, repr=False)
class Node:
    """One ONNX operator, with the eagerflow op and the user's line that it comes from."""

    op_type: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: dict[str, object]
    origin: Origin
    other_attrs: dict[str, object] | None = None  # equivalent ones, for when `attrs` vary with size
    name: str = ""  # a runtime shows it when the node fails
    refusal: Refusal | None = None  # the node only holds the place of an op that ONNX lacks

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: attr for name, attr in self.attrs.items() if isinstance(attr, Graph)}


@dataclass(eq=False)
class Graph:
    """The body of a branch or a loop may also use the values of the graphs around it."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self, stays: Callable[[Node], bool] = lambda node: False) -> set[Value]:
        """Drops the nodes that no output needs, unless they stay. Returns the needed values."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or stays(node):
                needed.update(node.inputs, *[body.prune(stays) for body in node.bodies.values()])
                kept.append(node)
        self.nodes = kept[::-1]
        return needed

    def all_nodes(self) -> list[Node]:
        """Its nodes and those of their bodies, in order."""
        nodes = []
        for node in self.nodes:
            nodes += [inner for body in node.bodies.values() for inner in body.all_nodes()]
            nodes.append(node)
        return nodes


class Builder:
    """Appends nodes to the graph that is being built."""

    def __init__(self) -> None:
        self.origin = Origin()
        self.results: list[Value] = []  # the dtypes and shapes that the present op gives
        self._nodes: list[Node] = []
        self._checks: list[Value] = []

    def graph(self, inputs: Sequence[Value], build: Callable[[], Sequence[Value]]) -> Graph:
        """A graph of the nodes that `build` adds, whose outputs are what `build` returns."""
        outer = self._nodes, self._checks, self.origin, self.results
        self._nodes, self._checks = [], []
        try:
            outputs = [self._as_output(value) for value in build()]
            return Graph(list(inputs), self._nodes, outputs)
        finally:
            self._nodes, self._checks, self.origin, self.results = outer

    def _as_output(self, value: Value) -> Value:
        """A copy, since each output needs its own node. It depends on the checks, to keep them."""
        self.origin = Origin() if value.node is None else value.node.origin
        if self._checks:
            shape = sum(self._checks, self.op("Shape", value, dtype=INT64))
            output = self.op("Reshape", value, shape, allowzero=1)
        else:
            output = self.op("Identity", value)
        output.recorded_shape = value.recorded_shape
        return output

    def require(self, holds: Value, message: str) -> None:
        """Makes the model fail unless all of `holds` is true.

        ONNX has no assertion, so a failure becomes an index out of range, in a node that has the
        message as its name.
        """
        has_failed = self.op("ReduceSum", (~holds).cast(INT64), keepdims=0) > 0
        zero = self.op("Gather", self.constant([0], INT64), has_failed.cast(INT64))
        self._nodes[-1].name = message
        self._checks.append(zero)

    def constant(
        self, array: np.ndarray | float | Sequence[float], dtype: np.dtype | None = None
    ) -> Value:
        array = np.asarray(array, dtype)
        return Value(self, array.dtype, array.shape, array)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Value],
        dtypes: Sequence[np.dtype],
        attrs: dict[str, object],
    ) -> list[Value]:
        """Adds a node just as it is given. It has an output for each dtype."""
        node = Node(op_type, list(inputs), [], attrs, self.origin)
        node.outputs = [Value(self, dtype, node=node) for dtype in dtypes]
        self._nodes.append(node)
        return node.outputs

    def op(
        self, op_type: str, *operands: Operand, dtype: np.dtype | None = None, **attrs: object
    ) -> Value:
        """A node with one output, which by default has the dtype of the operands."""
        first = 1 if op_type == "Where" else 0
        given = next(x.dtype for x in operands[first:] if isinstance(x, Value))
        if op_type in _ONLY_FLOAT32 and given != FLOAT32:
            raise Unsupported(f"onnxruntime has no {op_type} for {given}")
        used = widened(given) if op_type in _ONLY_WIDE else given
        inputs = [self._as_value(x, given) for x in operands]
        inputs[first:] = [x.cast(used) if x.dtype == given else x for x in inputs[first:]]
        if op_type in _PREDICATES:
            dtype = BOOL
        (output,) = self.node(op_type, inputs, [used if dtype is None else dtype], attrs)
        return output.cast(given) if dtype is None else output

    def _as_value(self, operand: Operand, dtype: np.dtype) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.constant(operand, INT64 if isinstance(operand, Sequence) else dtype)

    def reshape(self, x: Value, shape: Shape) -> Value:
        result = self.op("Reshape", x, shape, allowzero=1)
        result.recorded_shape = tuple(shape)
        return result

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def range(self, count: int | Value) -> Value:
        return self.op("Range", self.constant(0, INT64), count, 1)

    def full(self, shape: Shape, number: float, dtype: np.dtype) -> Value:
        return self.op("Expand", self.constant(number, dtype), shape)

    def size_of(self, x: Value, axis: int) -> Value:
        """The length of an axis when the model runs, as a vector with one element."""
        return self.op("Shape", x, dtype=INT64, start=axis, end=axis + 1)


def widened(dtype: np.dtype) -> np.dtype:
    """A dtype with the same values, for which onnxruntime has arithmetic."""
    if dtype not in _NARROW:
        return dtype
    return INT64 if dtype.itemsize == 4 else INT32


# `rule(builder, *inputs, *attrs)` builds an op's outputs, or its first few. It must build the same
# nodes at every size: it may branch on ranks and dtypes, but a size only goes into a constant.
Rule: TypeAlias = Callable[..., Value | Sequence[Value]]
