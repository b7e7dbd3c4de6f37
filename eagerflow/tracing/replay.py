"""Writes a trace as one Python function over arrays, with a line for each kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from eagerflow import errors
from eagerflow.core.op import as_array
from eagerflow.core.recording import quietly
from eagerflow.tracing.trace import GUARD, SHAPE_GUARD, Node, Trace
from eagerflow.variables.updates import updated_by


class EarlyError(Exception):
    """An op raised, and nothing has changed yet."""


class Replay:
    """Call it with the arguments' arrays. It returns those of the results.

    It returns None if a guard fails, and raises `EarlyError` if an op does before any effect has
    happened. The call can then still run eagerly, where the user's own code may catch that error.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._names: dict[str, Any] = {f"v{value}": x for value, x in trace.constants.items()}
        self._nodes: dict[int, Node] = {}  # by line number, those that come too late to go back
        lines = [f"def replay({', '.join(f'v{value}' for value in trace.arguments)}):"]
        has_acted = False
        last_uses = {x: i for i, node in enumerate(trace.nodes) for x in node.outputs + node.inputs}
        for position, node in enumerate(trace.nodes):
            lines += [f" {self._call(position, node)}"]
            # A write checks all before it changes anything. A collective has involved others.
            if has_acted or (node.is_effect and node.outputs):
                self._nodes[len(lines)] = node
            has_acted |= node.is_effect
            lines += [f" {line}" for line in self._after(node, position, last_uses)]
        lines.append(f" return [{', '.join(f'v{value}' for value in trace.results)}]")
        self._names["as_array"] = as_array
        exec(compile("\n".join(lines), "<replay>", "exec"), self._names)
        self._function: Callable[..., Any] = self._names.pop("replay")
        # With `use_locking`, an optimizer's whole step is under the lock of its counter.
        locking = [node.attrs for node in trace.nodes if updated_by(node.attrs) and node.attrs[2]]
        self._locked = sorted(
            {updated_by(attrs)[-1] for attrs in locking if attrs[0].counts(attrs[1])}, key=id
        )

    def _call(self, position: int, node: Node) -> str:
        self._names[f"k{position}"] = node.kernel
        self._names.update({f"a{position}_{i}": attr for i, attr in enumerate(node.attrs)})
        operands = [f"v{x}" for x in node.inputs] + [
            f"a{position}_{i}" for i in range(len(node.attrs))
        ]
        call = f"k{position}({', '.join(operands)})"
        if node.name in (GUARD, SHAPE_GUARD):
            return f"if not {call}: return None"
        targets = ", ".join(f"v{value}" for value in node.outputs) + "," * node.gives_tuple
        return f"{targets} = {call}" if node.outputs else call

    def _after(self, node: Node, position: int, last_uses: dict[int, int]) -> Iterator[str]:
        trace = self.trace
        for value in node.outputs:
            if not trace.specs[value].shape:  # NumPy gives a scalar
                yield f"v{value} = as_array(v{value})"
        # Each value goes as early as it can: a read that lived on would make a write copy.
        for value in dict.fromkeys(node.inputs + node.outputs):
            if (
                last_uses[value] == position
                and value not in trace.constants
                and value not in trace.results
            ):
                yield f"del v{value}"

    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        try:
            if not self._locked:
                return quietly(self._function, *arrays)
            with contextlib.ExitStack() as stack:
                for resource in self._locked:
                    stack.enter_context(resource.lock)
                return quietly(self._function, *arrays)
        except (*errors.KERNEL_ERRORS, errors.OpError) as error:
            place = error.__traceback__
            while place is not None and place.tb_frame.f_code is not self._function.__code__:
                place = place.tb_next
            if (node := self._nodes.get(place.tb_lineno if place else 0)) is None:
                raise EarlyError from None
            if isinstance(error, errors.OpError):
                raise
            operands = ", ".join(str(self.trace.specs[value]) for value in node.inputs[:8])
            raise errors.from_kernel_error(error, f"{node.name}({operands})") from None
