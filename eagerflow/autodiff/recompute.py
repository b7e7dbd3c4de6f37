"""`recompute_grad`: trades a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeAlias

import numpy as np

from eagerflow import nest
from eagerflow.array.casting import identity
from eagerflow.autodiff.custom import Override, with_gradient
from eagerflow.autodiff.tape import GradientTape
from eagerflow.core.derivatives import Gradient, Joint
from eagerflow.core.interpreters import Interpreter, Recorder, active, only
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Location, Op, Output, outputs_of
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Convertible, Stateful, Tensor, ids
from eagerflow.nest import Structure

_Parameters = ParamSpec("_Parameters")
# An op that reads or draws, and the ids of its handles.
_StateKey: TypeAlias = tuple[AnyOp, tuple[int, ...]]


class _Captures(Recorder):
    """Notes the earlier tensors that one run of the function uses."""

    differentiates = True

    def __init__(self, hidden: Sequence[Interpreter] = ()) -> None:
        self._hidden = hidden  # tapes that miss the function's ops, but watch its variables
        self._start = next(ids)
        self.tensors: dict[int, Tensor] = {}
        self.size = 0  # the elements of all results

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        self.size += sum([y._array.size for y in outputs_of(output)])
        if op.hidden_size is not None:
            self.size += op.hidden_size(*op.keeps(inputs, output), *attrs)
        reads_variable = op.effect is Effect.READ and bool(op.derivatives)
        for x in inputs:  # a variable counts even if the function made it
            if x._kind.differentiable and (
                x._id < self._start or (reads_variable and is_handle(x))
            ):
                self.tensors[x._id] = x

    def variable_accessed(self, variable: Stateful) -> None:
        for interpreter in self._hidden:
            interpreter.variable_accessed(variable)


def _state_key(op: AnyOp, inputs: Inputs) -> _StateKey | None:
    """The key under which a read's or a draw's results are saved; None for any other op."""
    handles = tuple([x._id for x in inputs if is_handle(x)])
    return (op, handles) if handles and op.effect is not Effect.NONE else None


class _FirstRun(Interpreter):
    """Saves the result of each variable read and random draw, for the second run."""

    def __init__(self) -> None:
        self.results: dict[_StateKey, list[Tensor]] = defaultdict(list)
        self.effects: set[AnyOp] = set()  # such as writes and prints

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        output = op.run(inputs, attrs)
        if output is None:
            self.effects.add(op)
        elif key := _state_key(op, inputs):
            self.results[key].append(output)
        return output


@functools.cache  # there are three ops that read a variable and have a gradient
def _repeated(read: AnyOp) -> AnyOp:
    """A stand-in for a read: it has the read's derivatives, but returns an extra input."""
    assert not isinstance(read.derivatives, Joint) and read.tangent is not None
    count, tangent = len(read.derivatives), read.tangent
    return Op(
        read.name,
        lambda *args: args[count],
        (),
        [*read.derivatives, None],
        lambda inputs, output: read.keeps(inputs[:count], output),
        attrs=read.attrs,
        location=Location.LAST_INPUT,
        is_view=True,
        is_builtin=False,
        tangent=lambda tangents, *args: tangent(tangents, *args[:count], *args[count + 1 :]),
    )


class _SecondRun(Interpreter):
    """Gives each read and draw its result from the first run, and repeats no effect."""

    def __init__(self, first: _FirstRun, name: str) -> None:
        self._first, self._name = first, name
        self._queues = {key: deque(results) for key, results in first.results.items()}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op in self._first.effects:
            return None
        if (key := _state_key(op, inputs)) is None:
            return op.run(inputs, attrs)
        if not self._queues.get(key):
            raise _not_repeatable(self._name)
        earlier = self._queues[key].popleft()
        return _repeated(op).run((*inputs, earlier), attrs) if op.derivatives else earlier

    def is_shifted(self) -> bool:
        """Whether some saved results are left over, so that others went to the wrong ops.

        That happens if the first run drew numbers to initialise a variable, and this one did not.
        """
        results = self._first.results
        return any(0 < len(left) < len(results[key]) for key, left in self._queues.items())


def _not_repeatable(name: str) -> RuntimeError:
    return RuntimeError(
        f"recompute_grad: {name} used other tensors, variables or random draws when it ran again. "
        "Check what it closes over, and create its variables before the first call."
    )


class _Recomputation:
    """One call of the function: first hidden from the tapes, then again in the backward pass."""

    def __init__(self, function: Callable[[], object], name: str) -> None:
        self._function, self._name, self._first = function, name, _FirstRun()

    def _call(self) -> object:
        """Calls the function, and gives each result a new id, even one that is an argument."""
        return nest.map_structure(
            lambda y: identity(y) if isinstance(y, Convertible) else y, self._function()
        )

    def forward(self) -> object:
        captures = _Captures([each for each in active() if each.differentiates])
        with only(each for each in active() if not each.differentiates), captures, self._first:
            result = self._call()
        self._inputs = list(captures.tensors.values())
        leaves = nest.flatten(result)
        for leaf in leaves:
            if not (leaf is None or isinstance(leaf, Convertible | int | float | str | np.ndarray)):
                raise ValueError(
                    f"recompute_grad: {self._name} returned a {type(leaf).__name__}, in which no "
                    "tensor can be found. Return tensors, or lists, tuples and dicts of them."
                )
        name = f"recompute_grad({self._name})"
        override = Override(
            name, len(self._inputs), self._backward, is_recomputed=True, hidden_size=captures.size
        )
        outputs = iter(with_gradient(self._inputs, _tensors(result), override))
        leaves = [next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return nest.pack_sequence_as(result, leaves)

    def _backward(self, g: list[Tensor | None], wanted: Sequence[bool]) -> list[Gradient | None]:
        captures, second = _Captures(), _SecondRun(self._first, self._name)
        sources = [x for x, needed in zip(self._inputs, wanted, strict=True) if needed]
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            with captures, second:
                outputs = _tensors(self._call())
        is_missed = any(x._id not in captures.tensors and not is_handle(x) for x in self._inputs)
        if second.is_shifted() or is_missed or len(outputs) != len(g):
            raise _not_repeatable(self._name)
        pairs = [(y, each) for y, each in zip(outputs, g, strict=True) if each is not None]
        pairs = [(y, each) for y, each in pairs if y._kind.differentiable]
        found = iter(tape.gradient([y for y, _ in pairs], sources, [each for _, each in pairs]))
        return [next(found) if needed else None for needed in wanted]


def _tensors(result: Structure) -> list[Tensor]:
    return [leaf for leaf in nest.flatten(result) if isinstance(leaf, Tensor)]


def recompute_grad(f: Callable[_Parameters, Structure]) -> Callable[_Parameters, Structure]:
    """Wraps `f` to save memory: tapes keep none of its values, and the backward pass reruns it.

    That run gets the same random draws, and reads the values that the variables had. It does not
    repeat writes. Gradients reach every tensor and variable that `f` uses, closed over or not.
    """

    @functools.wraps(f, updated=())
    def recomputing(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Structure:
        if not any(each.differentiates for each in active()):
            return f(*args, **kwargs)
        name = getattr(f, "__name__", "the function")
        return _Recomputation(functools.partial(f, *args, **kwargs), name).forward()

    return recomputing
