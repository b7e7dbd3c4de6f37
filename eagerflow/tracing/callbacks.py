"""The op that calls the user's Python in every replay, and what happens if a call does not fit.

A recording fits only the shapes that such a callback returned, and knows nothing of the variables
that it writes. A guard cannot check either beforehand, since the callback must run once, and in
its place. So the replay stops right after a callback that does not fit. The function's Python then
catches up: it runs from the start, with no effects and with the results of the callbacks so far,
and from that point on it runs as any eager call does.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from eagerflow import errors
from eagerflow.core.interpreters import Interpreter, active, only, threads
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Location, Op, Output
from eagerflow.core.program import Program, Spec
from eagerflow.core.resource import Resource, is_handle, resource_of
from eagerflow.core.tensor import Tensor, ids, wrap
from eagerflow.interrupts import block
from eagerflow.kernels import Array
from eagerflow.tracing.guards import GuardFailed
from eagerflow.tracing.keys import Unrecordable
from eagerflow.tracing.replay import Run
from eagerflow.variables.sandbox import copy_of


class Memo(Protocol):
    """What a callback keeps for its gradient."""

    captured: dict[int, Tensor]  # by id, what gets a gradient besides the inputs


class Outcome(NamedTuple):
    """One run of a callback."""

    arrays: tuple[np.ndarray, ...]
    memo: Memo | None
    used: list[Tensor]  # the handles, and the tensors from outside, that it touched


@dataclass(frozen=True)
class Callback:
    """The attr of the op. `function` takes host arrays, and gives at least one, and a memo."""

    name: str
    function: Callable[..., tuple[tuple[np.ndarray, ...], Memo | None]]
    outcomes: list[Outcome] | None  # where each run leaves its own; None in a recording
    captured: tuple[int, ...] = ()  # in a recording, the ids that its gradient covers

    def __repr__(self) -> str:
        return self.name


def _for_program(callback: Callback) -> tuple[Callback]:
    captured = _captured_by(callback.outcomes[-1]) if callback.outcomes else callback.captured
    return (Callback(callback.name, callback.function, None, captured),)


def _captured_by(outcome: Outcome) -> tuple[int, ...]:
    return () if outcome.memo is None else tuple(sorted(outcome.memo.captured))


class _Watcher(Interpreter):
    """Notes what a callback touches, and the old value of each of `resources` that it writes."""

    def __init__(self, resources: Collection[Resource]) -> None:
        self._start, self._resources = next(ids), resources
        self.used: dict[int, Tensor] = {}
        self.overwritten: dict[Resource, Array] = {}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        for x in inputs:
            self.escaped(x)
        for resource in map(resource_of, filter(is_handle, inputs) if op.writes else ()):
            if resource in self._resources and resource not in self.overwritten:
                self.overwritten[resource] = resource.read()
        return op.run(inputs, attrs)

    def escaped(self, tensor: Tensor) -> None:
        if tensor._id < self._start:
            self.used[tensor._id] = tensor


def _run(callback: Callback, arrays: Sequence[np.ndarray], watcher: _Watcher) -> Outcome:
    threads.state.renew_context()  # the present one is in use, by this kernel
    with only([watcher]):
        results, memo = callback.function(*arrays)
    outcome = Outcome(results, memo, list(watcher.used.values()))
    if callback.outcomes is not None:
        callback.outcomes.append(outcome)
    return outcome


def _stateless_kernel(*args: Array) -> tuple[np.ndarray, ...]:
    return _run(args[-1], args[:-1], _Watcher(())).arrays


def _kernel(*args: Array) -> tuple[np.ndarray, ...]:
    *arrays, callback = args
    if callback.outcomes is not None or (progress := _replaying.progress) is None:
        return _stateless_kernel(*args)
    outcome = _run(callback, arrays, watcher := _Watcher(progress.plan.resources))
    progress.go_on(callback, outcome, watcher.overwritten)
    return outcome.arrays


def _op(name: str, kernel: Callable[..., object], effect: Effect) -> Op[Inputs, Callback]:
    return Op(
        name,
        kernel,
        (),
        attrs=("function",),
        location=Location.HOST,
        for_program=_for_program,
        effect=effect,
        shape_varies=effect is Effect.NONE,  # without an effect, it can run ahead for a guard
        is_builtin=False,
    )


CALLBACK = _op("PyFunc", _kernel, Effect.EXTERNAL)
STATELESS_CALLBACK = _op("PyFuncStateless", _stateless_kernel, Effect.NONE)


class Callbacks:
    """What a program expects of its callbacks. None is inside a branch or a loop."""

    def __init__(self, program: Program, last: int) -> None:
        steps = program.instructions[: last + 1]
        for op, _, outputs, *_ in steps:
            if op.effect is Effect.EXTERNAL and outputs and op is not CALLBACK:
                fix = "Call the Python function first, or outside."
                raise Unrecordable(f"a numpy_function or py_function follows {op.name}", fix)
        self.specs = [[program.specs[y] for y in x.outputs] for x in steps if x.op is CALLBACK]
        self.resources = {r for each in program.instructions for r in program.resources_of(each)}
        self.written = {r for each in steps if each.op.writes for r in program.resources_of(each)}

    @classmethod
    def of(cls, program: Program) -> Callbacks | None:
        """What the program's callbacks are expected to do; None if it has none."""
        positions = [i for i, each in enumerate(program.instructions) if each.op is CALLBACK]
        return cls(program, positions[-1]) if positions else None

    def replay(self, run: Run, arrays: Sequence[Array]) -> list[Array]:
        """`run(arrays)`, which may raise `Diverged`."""
        outer = _replaying.progress
        try:
            _replaying.progress = _Progress(self)
            return run(arrays)
        finally:
            _replaying.progress = outer


class _Progress:
    """What one replay has done, as far as catching up needs it."""

    def __init__(self, plan: Callbacks) -> None:
        self.plan = plan
        self.done: list[tuple[str, Outcome, list[Spec]]] = []
        self.first_values = {each: each.read() for each in plan.written}

    def go_on(self, callback: Callback, outcome: Outcome, written: dict[Resource, Array]) -> None:
        """Notes a callback's outcome, and raises `Diverged` if the recording does not fit it."""
        specs = self.plan.specs[len(self.done)]
        self.done.append((callback.name, outcome, specs))
        self.first_values = written | self.first_values
        if written:
            raise Diverged(f"{callback} wrote a variable that the function uses", self)
        if [x.shape for x in outcome.arrays] != [spec.shape for spec in specs]:
            raise Diverged(f"{callback} returned other shapes", self)
        # Fewer count as a difference too, since gradients are matched to them by position.
        if _captured_by(outcome) != callback.captured:
            raise Diverged(f"{callback} used other variables or tensors", self)
        if len(self.done) == len(self.plan.specs):
            self.first_values = {}  # or later writes would have to copy these


class _Replaying(threading.local):
    progress: _Progress | None = None


_replaying = _Replaying()


class Diverged(GuardFailed):
    """A replay stopped after a callback, and after the effects before that."""

    def __init__(self, reason: str, progress: _Progress) -> None:
        super().__init__(reason)
        self._progress = progress

    @block
    def catching_up(self) -> Iterator[None]:
        """Run the function's Python inside the block."""
        catch_up = CatchUp(self._progress)
        with only([catch_up, *active()]):
            yield
        if catch_up.pending:
            raise _other_way()


def _other_way() -> errors.OpError:
    return errors.FailedPreconditionError(
        "A replay stopped at a numpy_function or py_function, and the function's Python then took "
        "another way than when it was recorded. Pass the Python values that it branches on as "
        "arguments."
    )


class CatchUp(Interpreter):
    """The lowest interpreter while Python catches up: it mutes effects up to the last callback."""

    def __init__(self, progress: _Progress) -> None:
        self._progress, self._start = progress, next(ids)
        self.pending = deque(progress.done)
        self._copies: dict[int, Tensor] = {}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if not self.pending:
            return op.run(inputs, attrs)
        if op is CALLBACK:
            return self._earlier_results(*attrs)
        if op.effect is Effect.EXTERNAL:
            return None
        return op.run(tuple(map(self._as_it_was, inputs)), attrs)

    def _earlier_results(self, callback: object) -> Inputs:
        name, outcome, specs = self.pending.popleft()
        assert isinstance(callback, Callback) and callback.outcomes is not None
        if callback.name != name:
            raise _other_way()
        callback.outcomes.append(outcome)
        if not self.pending:
            self._copies, self._progress.first_values = {}, {}
        pairs = zip(outcome.arrays, specs, strict=True)
        return tuple([wrap(kind.device.backend.from_host(x), kind) for x, (_, kind) in pairs])

    def _as_it_was(self, x: Tensor) -> Tensor:
        """For a variable's handle, that of a copy with its value from before the replay."""
        if not is_handle(x) or x._id > self._start:
            return x
        if x._id not in self._copies:
            copy = resource_of(self._copies.setdefault(x._id, copy_of(x)))
            copy.buffer = self._progress.first_values.get(resource_of(x), copy.buffer)
        return self._copies[x._id]
