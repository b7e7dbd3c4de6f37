"""Turns a graph into the messages of the `onnx` package."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eagerflow import errors
from eagerflow.export.graphs import Graph, Node, Value
from eagerflow.export.signatures import unique
from eagerflow.interrupts import imported

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # of weights: Protocol Buffers end at 2 GiB, and the nodes need room
_MOST_BYTES_COMPARED = 256


class Port(NamedTuple):
    """An input or output. Each axis has a size, a name, or neither."""

    name: str
    shape: Sequence[int | str | None]


def onnx_package() -> ModuleType:
    """The package `onnx`, which is optional and so is imported only at the first export."""
    try:
        return imported("onnx")
    except ModuleNotFoundError as error:
        message = "tf.export.to_onnx needs the package onnx, of the extra `onnx`: pip install onnx"
        raise ModuleNotFoundError(message, name="onnx") from error


def _key(array: np.ndarray) -> Hashable:
    """A key that is equal for constants that can share an initializer."""
    is_small = array.nbytes <= _MOST_BYTES_COMPARED
    return (array.dtype, array.shape, array.tobytes()) if is_small else id(array)


def model_of(graph: Graph, inputs: Sequence[Port], outputs: Sequence[Port]) -> ModelProto:
    """The model, with each constant as an initializer."""
    ports = dict(zip(graph.inputs + graph.outputs, [*inputs, *outputs], strict=True))
    writer, helper = _Writer(ports), onnx_package().helper
    message = writer.graph(graph, "eagerflow")
    size = sum(array.nbytes for _, array in writer.initializers.values())
    if size > MOST_BYTES:
        raise errors.ResourceExhaustedError(
            f"The weights take {size / 2**30:.2f} GiB, and an ONNX file holds at most 2 GiB. "
            "Export the model in parts, or take the largest weights as inputs."
        )
    model = helper.make_model(
        message,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="eagerflow",
    )
    for name, array in writer.initializers.values():
        tensor: TensorProto = onnx_package().numpy_helper.from_array(array, name)
        model.graph.initializer.append(tensor)
    return model


class _Writer:
    def __init__(self, ports: dict[Value, Port]) -> None:
        self._helper, self._ports = onnx_package().helper, ports
        self._names = {value: port.name for value, port in ports.items()}
        self._taken = set(self._names.values())
        self.initializers: dict[Hashable, tuple[str, np.ndarray]] = {}

    def _new_name(self, stem: str) -> str:
        return unique(f"{stem}_{len(self._taken)}", self._taken)

    def _name(self, value: Value) -> str:
        if value.array is not None:
            key = (value.name, id(value.array)) if value.name else _key(value.array)
            if key not in self.initializers:
                name = unique(value.name, self._taken) if value.name else self._new_name("constant")
                self.initializers[key] = name, value.array
            return self.initializers[key][0]
        if value not in self._names:
            self._names[value] = self._new_name(value.node.op_type if value.node else "argument")
        return self._names[value]

    def _info(self, value: Value) -> ValueInfoProto:
        shape = self._ports[value].shape if value in self._ports else [None] * value.rank
        element = self._helper.np_dtype_to_tensor_dtype(value.dtype)
        return self._helper.make_tensor_value_info(self._name(value), element, shape)

    def _attribute(self, name: str, attr: object) -> object:
        if isinstance(attr, Graph):
            return self.graph(attr, name)
        return self._helper.np_dtype_to_tensor_dtype(attr) if isinstance(attr, np.dtype) else attr

    def _node(self, node: Node) -> NodeProto:
        return self._helper.make_node(
            node.op_type,
            list(map(self._name, node.inputs)),
            list(map(self._name, node.outputs)),
            self._new_name(node.name or node.origin.op_name),
            **{name: self._attribute(name, attr) for name, attr in node.attrs.items()},
        )

    def graph(self, graph: Graph, name: str) -> GraphProto:
        inputs, nodes = list(map(self._info, graph.inputs)), list(map(self._node, graph.nodes))
        return self._helper.make_graph(nodes, name, inputs, list(map(self._info, graph.outputs)))
