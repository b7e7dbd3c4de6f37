"""`Tracer`: hears an eager call, and decides whether replaying its ops would always be right."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.journal import outputs_of
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.callers import user_line
from eagerflow.core.op import Op
from eagerflow.core.recording import Recorder, threads
from eagerflow.core.resource import Resource, is_handle
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.kernels import Array
from eagerflow.random.generators import NEXT_SEED
from eagerflow.tracing.trace import GUARD, SHAPE_GUARD, Node, Spec, Trace
from eagerflow.variables import resource_ops


def _is_unchanged(to_host: Any, expected: bytes, array: Array) -> bool:
    return to_host(array).tobytes() == expected


def _has_shape(expected: tuple[int, ...], array: Array) -> bool:
    return array.shape == expected


class Tracer(Recorder):
    """Afterwards, `obstacle` says why no such call can be replayed, `upset` why this one cannot."""

    observes = traces = True

    def __init__(self) -> None:
        self._start = next(ids)
        self._arguments: list[int] = []
        self._nodes: list[Node] = []
        self._specs: dict[int, Spec] = {}
        self._constants: dict[int, Any] = {}
        self._varying: set[int] = set()  # the values that may differ in another call
        self._first_effect = ""
        self._listeners: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.dims: dict[Resource, Any] = {}  # of each variable that is read
        self.draws = False
        self.replay_listeners: list[Callable[[], None]] = []
        self.obstacle = self.upset = ""
        self.made_variable = ""  # the name of the latest

    def argument(self, tensor: Tensor) -> Tensor:
        """A new tensor for an argument, which another argument or a closure might also be."""
        fresh = wrap(tensor._array, tensor._kind)
        self._arguments.append(self._made(fresh))
        self._varying.add(fresh._id)
        return fresh

    def _made(self, tensor: Tensor) -> int:
        self._specs[tensor._id] = Spec(tensor._array.shape, tensor._kind)
        return tensor._id

    def _used(self, tensor: Tensor) -> int:
        if tensor._id not in self._specs:
            self._constants[self._made(tensor)] = tensor._array
            if is_handle(tensor):
                self._varying.add(tensor._id)
                if tensor._id > self._start:
                    self.upset, self.made_variable = "it made a variable", tensor._array.name
        return tensor._id

    def record(
        self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: tuple[Any, ...]
    ) -> None:
        outputs, used = outputs_of(output), tuple(map(self._used, inputs))
        is_effect = output is None or op.has_effect
        made = tuple(map(self._made, outputs))
        kernel, gives_tuple = op.kernel_for(inputs), type(output) is tuple
        self._nodes.append(Node(op.name, kernel, used, made, attrs, op, is_effect, gives_tuple))
        for recorder in threads.state.recorders:
            if isinstance(recorder, GradientTape | ForwardAccumulator):
                self._listeners.add(recorder)
        if is_effect:
            self._first_effect = self._first_effect or op.name
            self.draws |= op is NEXT_SEED
        if op in (resource_ops.ZERO_INITIALIZE, resource_ops.DESTROY):
            self.upset = "it initialised or destroyed a variable"
        elif outputs and op is not resource_ops.IS_INITIALIZED:
            for resource in [x._array for x in inputs if is_handle(x)]:
                if self.dims.setdefault(resource, resource.dims) != resource.dims:
                    self.beyond_ops(f"it changes the shape of {resource.name!r}")
        if op.has_effect or not self._varying.isdisjoint(used):
            self._varying.update(made)
            if op.shape_varies:
                check = functools.partial(_has_shape, outputs[0]._array.shape)
                self._guard(SHAPE_GUARD, check, made[0], f"the shape that {op.name} gives")

    def escaped(self, tensor: Tensor) -> None:
        if tensor._id in self._varying:
            to_host = tensor._kind.device.backend.to_host
            check = functools.partial(_is_unchanged, to_host, to_host(tensor._array).tobytes())
            self._guard(GUARD, check, tensor._id, f"the value of a {tensor._describe()} in Python")

    def _guard(self, name: str, check: Any, value: int, what: str) -> None:
        what = f"{what} ({user_line()})"
        if self._first_effect:
            self.beyond_ops(
                f"it uses {what} after {self._first_effect}, which a replay could not undo"
            )
        elif not self.obstacle:
            self._nodes.append(Node(name, check, (value,), (), note=what))

    def beyond_ops(self, reason: str, is_lasting: bool = True) -> None:
        if is_lasting:
            self.obstacle = self.obstacle or reason
        else:
            self.upset = reason

    def finished(self, results: list[Tensor]) -> Trace:
        """The trace, once the call has returned these tensors."""
        used = tuple(map(self._used, results))
        if any(not getattr(each, "_spent", False) for each in self._listeners):
            self.beyond_ops("a tape or an accumulator that records in it lives on outside")
        for resource, dims in self.dims.items():
            if resource.dims != dims:
                self.beyond_ops(f"it changes the shape of {resource.name!r}")
        return Trace(tuple(self._arguments), tuple(self._nodes), used, self._specs, self._constants)

    def differentiates(self, first_id: int) -> None:
        if first_id < self._start:
            self.beyond_ops("it takes gradients from a tape that began outside it")
