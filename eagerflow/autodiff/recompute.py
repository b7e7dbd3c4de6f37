"""`recompute_grad`: trades a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerflow import nest
from eagerflow.array.casting import IDENTITY, identity
from eagerflow.autodiff.custom import OVERRIDE, Override, with_gradient
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.op import Op
from eagerflow.core.recording import Recorder, threads
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Convertible, Tensor, ids, wrap


class _Pass(Recorder):
    """One run of the function: notes the earlier tensors that it uses, and takes over its state."""

    def __init__(self, listeners: tuple[Recorder, ...] = ()) -> None:
        self._listeners = listeners
        self._start = next(ids)
        self._outer_mode = threads.state.mode
        self.used: dict[int, Tensor] = {}

    def record(self, op: Op, inputs: tuple[Tensor, ...], output: Any, attrs: Any) -> None:
        self.used.update(
            {x._id: x for x in inputs if x._id < self._start and x._kind.differentiable}
        )

    def variable_accessed(self, variable: Any) -> None:
        for listener in self._listeners:
            listener.variable_accessed(variable)

    def escaped(self, tensor: Tensor) -> None:
        for listener in self._listeners:
            listener.escaped(tensor)

    def run_op(self, op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
        return (self._outer_mode or Op.run)(op, inputs, attrs)

    def call(self, function: Callable[[], Any], mode: Any, others: tuple[Recorder, ...]) -> Any:
        thread = threads.state
        before = thread.recorders, thread.mode
        thread.recorders, thread.mode = (self, *others), mode
        try:
            return nest.map_structure(
                lambda y: identity(y) if isinstance(y, Convertible) else y, function()
            )
        finally:
            thread.recorders, thread.mode = before


def _state_key(op: Op, inputs: tuple[Tensor, ...]) -> tuple[Op, int] | None:
    return (op, inputs[0]._id) if is_handle(inputs[0]) and op is not OVERRIDE else None


def _not_repeatable(name: str) -> RuntimeError:
    return RuntimeError(
        f"recompute_grad: {name} used other tensors, variables or random draws when it ran again. "
        "Check what it closes over, and create its variables before the first call."
    )


class _Recomputation:
    def __init__(self, function: Callable[[], Any], name: str) -> None:
        self._function, self._name = function, name
        # What each read and draw gave. Holding a read keeps its value, whatever is assigned later.
        self._results: dict[Any, list[Tensor]] = defaultdict(list)
        self._effects: set[Op] = set()

    def forward(self) -> Any:
        observers = tuple([each for each in threads.state.recorders if each.observes])
        first = _Pass(tuple([each for each in threads.state.recorders if not each.observes]))

        def noting(op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
            output = first.run_op(op, inputs, attrs)
            if output is None:
                self._effects.add(op)
            elif key := _state_key(op, inputs):
                self._results[key].append(output)
                if op.derivatives:  # a variable that was created in the function counts too
                    first.used[inputs[0]._id] = inputs[0]
            return output

        result = first.call(self._function, noting, observers)
        self._inputs = list(first.used.values())
        leaves = nest.flatten(result)
        for leaf in leaves:
            if not (leaf is None or isinstance(leaf, Convertible | int | float | str | np.ndarray)):
                raise ValueError(
                    f"recompute_grad: {self._name} returned a {type(leaf).__name__}, in which no "
                    "tensor can be found. Return tensors, or lists, tuples and dicts of them."
                )
        override = Override(f"recompute_grad({self._name})", self._backward)
        outputs = iter(with_gradient(self._inputs, _tensors(result), override))
        leaves = [next(outputs) if isinstance(leaf, Convertible) else leaf for leaf in leaves]
        return nest.pack_sequence_as(result, leaves)

    def _backward(self, g: list[Any], wanted: Sequence[bool]) -> list[Any]:
        second, queues = _Pass(), {key: deque(results) for key, results in self._results.items()}

        def replaying(op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
            if op in self._effects:  # writes and prints have happened once already
                return None
            if (key := _state_key(op, inputs)) is None:
                return second.run_op(op, inputs, attrs)
            if not queues.get(key):
                raise _not_repeatable(self._name)
            earlier = queues[key].popleft()
            output = wrap(earlier._array, earlier._kind)
            for recorder in threads.state.recorders:
                if recorder.observes:  # it heard of the real read, in the first run
                    recorder.record(IDENTITY, (earlier,), output, ())
                else:
                    recorder.record(op, inputs, output, attrs)
            return output

        sources = [x for x, needed in zip(self._inputs, wanted, strict=True) if needed]
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            outputs = _tensors(second.call(self._function, replaying, threads.state.recorders))
        # The draws that made a new variable are not repeated, so the later ones would be shifted.
        is_shifted = any(0 < len(queues[key]) < len(self._results[key]) for key in queues)
        is_missed = any(x._id not in second.used and not is_handle(x) for x in self._inputs)
        if is_shifted or is_missed or len(outputs) != len(g):
            raise _not_repeatable(self._name)
        pairs = [(y, each) for y, each in zip(outputs, g, strict=True) if each is not None]
        pairs = [(y, each) for y, each in pairs if y._kind.differentiable]
        found = iter(tape.gradient([y for y, _ in pairs], sources, [each for _, each in pairs]))
        return [next(found) if needed else None for needed in wanted]


def _tensors(result: Any) -> list[Any]:
    return [leaf for leaf in nest.flatten(result) if isinstance(leaf, Convertible)]


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, but tapes keep none of its intermediate values: the backward pass runs it again.

    That run gets the same random draws, and reads the values that the variables had. It does not
    repeat writes. Gradients reach every tensor and variable that `f` uses, closed over or not.
    """

    @functools.wraps(f, updated=())
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        if not threads.state.recorders:
            return f(*args, **kwargs)
        name = getattr(f, "__name__", "the function")
        return _Recomputation(functools.partial(f, *args, **kwargs), name).forward()

    return recomputing
