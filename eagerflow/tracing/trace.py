"""`Trace`: what a call did, as ops between numbered values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from eagerflow import dtypes
from eagerflow.core.devices import Kind
from eagerflow.core.op import Op
from eagerflow.kernels import Kernel

GUARD, SHAPE_GUARD, FUSED = "guard", "shape guard", "fused"


class Spec(NamedTuple):
    """What is fixed about a value."""

    shape: tuple[int, ...]
    kind: Kind

    def __str__(self) -> str:
        return f"{self.kind.dtype.name}{list(self.shape)}"


class Node(NamedTuple):
    """`outputs = kernel(*inputs, *attrs)`. A guard's kernel says whether to go on."""

    name: str
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    attrs: tuple[Any, ...] = ()
    op: Op | None = None
    is_effect: bool = False  # it writes, draws, prints or asserts
    gives_tuple: bool = False
    note: str = ""


class Trace(NamedTuple):
    """A value is an argument, a constant, or the output of a node. A handle is a constant."""

    arguments: tuple[int, ...]
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    specs: Mapping[int, Spec]
    constants: Mapping[int, Any]

    def is_handle(self, value: int) -> bool:
        return self.specs[value].kind.dtype is dtypes.resource

    def _shown(self, constant: int) -> str:
        array, spec = self.constants[constant], self.specs[constant]
        if self.is_handle(constant):
            return repr(array.name)
        if array.ndim:
            return f"constant {spec}"
        number = complex(spec.kind.device.backend.to_host(array))
        return f"{number if number.imag else number.real:.6g}"

    def listing(self) -> list[str]:
        """A line for each node."""
        names = {value: f"arg{i}" for i, value in enumerate(self.arguments)}
        names |= {value: self._shown(value) for value in self.constants}
        lines, count = [], 0
        for node in self.nodes:
            for value in node.outputs:
                names[value], count = f"v{count}", count + 1
            operands = [names[value] for value in node.inputs]
            operands = operands if len(operands) <= 14 else [*operands[:13], "..."]
            targets = ", ".join(f"{names[y]}: {self.specs[y]}" for y in node.outputs[:6])
            call = f"{node.name}({', '.join(operands)})" + f"  # {node.note}" * bool(node.note)
            lines.append(f"{targets} = {call}" if targets else call)
        return [*lines, f"return {', '.join(names[value] for value in self.results)}".strip()]
