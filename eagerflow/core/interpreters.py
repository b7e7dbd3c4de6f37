"""Each thread's stack of interpreters: the one way to see an op, or to change what it does.

An op goes to the interpreter on top. While that one works, the stack holds only those below it, so
every op that it runs goes on to them. Below the last one is the kernel.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar, TypeVarTuple, cast

import numpy as np

from eagerflow.core.float_errors import QUIET
from eagerflow.dtypes import DType
from eagerflow.interrupts import Block, block

if TYPE_CHECKING:
    from eagerflow.core.devices import Device
    from eagerflow.core.op import AnyOp, Attrs, Inputs, Output
    from eagerflow.core.tensor import Stateful, Tensor

_Wanted = TypeVar("_Wanted")
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Interpreter(Block):
    """Gets every op that its thread runs inside its `with` block."""

    adds_ops = False  # it runs further ops beside each one, which recorders must see too
    differentiates = False  # `unrecorded` hides ops from it
    # It changes what ops mean, so interpreters entered later stay above it, except for markers.
    is_barrier = False
    batches = False  # it runs ops for many examples
    takes_programs = False  # it need not see the ops inside a branch, a loop or a `function`
    for_any_size = False  # the ops that it sees will also serve tensors of other sizes

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        """Returns the op's output. `op.run` passes it on to the interpreters below."""
        return op.run(inputs, attrs)

    def goes_below(self, other: Interpreter) -> bool:
        """Whether to take a place below one that was entered earlier, and not on top of it."""
        return False

    def __enter__(self) -> Self:
        threads.state.push(self)
        return self

    def _is_open(self) -> bool:
        return self in threads.state.stack.members

    def _close(self, error: BaseException | None) -> None:
        threads.state.remove(self)

    # The rest are events that are not ops. Every interpreter on the stack is told of them.

    def entered(self, other: Interpreter) -> None:
        """Another interpreter is about to join the stack."""

    def variable_accessed(self, variable: Stateful) -> None:
        """A trainable variable is about to be read."""

    def escaped(self, tensor: Tensor) -> None:
        """The value of `tensor` went to Python, where no op can follow it."""

    def imported(self, tensor: Tensor, array: np.ndarray, dtype: DType | None) -> Tensor:
        """`array` was converted to `tensor`, for a requested `dtype`. Returns the tensor to use."""
        return tensor

    def varies(self, tensor: Tensor) -> bool:
        """Whether the ops that it sees will run again with other values of `tensor`."""
        return False

    def about_to_change(self, made_at: int) -> None:
        """Python state, such as a layer or a tape, is about to change without an op.

        `made_at` tells how old that state is, as the id of a tensor from the same time. For state
        that counts as older than any recording, it is -1.
        """

    def beyond_ops(self, reason: str, fix: str | None) -> None:
        """Something happens that a replay of the ops would not repeat.

        `reason` says what, and `fix` how the user can avoid it. Without a `fix` it is a one-time
        event, such as initialising a variable, so that a later call can be recorded.
        """


class Recorder(Interpreter):
    """An interpreter that only takes note of ops, as a tape does. It runs none of its own."""

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        """`op` has run."""

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        output = op.run(inputs, attrs)
        self.record(op, inputs, output, attrs)
        return output

    def goes_below(self, other: Interpreter) -> bool:
        return other.adds_ops


class Marker(Recorder):
    """Tells other interpreters what is under way, such as a backward pass.

    It goes to the bottom of the stack. An interpreter at work sees only those below it, so that is
    the one place where all of them can `find` it.
    """

    def goes_below(self, other: Interpreter) -> bool:
        return True


class Stack:
    """Interpreters, from the lowest to the top. A stack never changes: a thread gets a new one.

    If all of them are recorders, `below` is None, and `Op.run` calls the kernel and then each of
    `recorders` in a flat loop. That has the same result as passing the op down, and is faster.
    """

    __slots__ = ("below", "members", "recorders")

    def __init__(self, members: tuple[Interpreter, ...]) -> None:
        self.members = members
        self.recorders = cast("tuple[Recorder, ...]", members)
        self.below: Stack | None = None
        for each in members:
            if not isinstance(each, Recorder):
                self.recorders, self.below = (), Stack(members[:-1])
                break


EMPTY = Stack(())


class ThreadState:
    """One thread's interpreters, and where its new tensors and variables go."""

    __slots__ = ("device", "is_in_function", "name_scope", "quietly", "stack")

    def __init__(self) -> None:
        self.stack = EMPTY
        self.device: Device | None = None
        self.name_scope = ""
        # Inside a `function`, whether it is recording or running eagerly.
        self.is_in_function = False
        self.renew_context()

    def renew_context(self) -> None:
        """Gives the thread a fresh context in which NumPy does not warn.

        `self.quietly` runs a kernel in it. That saves the copy that `float_errors.quietly` makes,
        but a context cannot be entered twice, so a nested call needs a fresh one.
        """
        self.quietly = QUIET.copy().run

    def push(self, new: Interpreter, under: Interpreter | None = None) -> None:
        """Puts an interpreter on top, or below the lowest one that its `goes_below` names.

        In any case it stays below `under`, a barrier that it lay below before a pause.
        """
        members = self.stack.members
        if not members:
            self.stack = Stack((new,))
            return
        for each in members:
            each.entered(new)
        top = members.index(under) if under in members else len(members)
        barriers = [position + 1 for position in range(top) if members[position].is_barrier]
        position = barriers[-1] if barriers and not isinstance(new, Marker) else 0
        while position < top and not new.goes_below(members[position]):
            position += 1
        self.stack = Stack((*members[:position], new, *members[position:]))

    def remove(self, old: Interpreter) -> None:
        """Undoes `push`, in any order."""
        members = self.stack.members
        if members == (old,):
            self.stack = EMPTY
        elif old in members:
            position = len(members) - 1 - members[::-1].index(old)  # it may have entered twice
            self.stack = Stack(members[:position] + members[position + 1 :])


class _Threads(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


threads = _Threads()


def active() -> tuple[Interpreter, ...]:
    """The interpreters that an op of this thread would reach now, from the lowest."""
    return threads.state.stack.members


def find(cls: type[_Wanted]) -> _Wanted | None:
    """The lowest active interpreter of a class. Of several markers, that is the innermost."""
    for each in threads.state.stack.members:
        if isinstance(each, cls):
            return each
    return None


def barrier_above(lower: Interpreter) -> Interpreter | None:
    """The first barrier that lies above an active interpreter."""
    members = active()
    above = members[members.index(lower) + 1 :] if lower in members else ()
    return next((each for each in above if each.is_barrier), None)


@block
def only(members: Iterable[Interpreter]) -> Iterator[None]:
    """Inside the block, these interpreters replace this thread's stack."""
    thread = threads.state
    outer, thread.stack = thread.stack, Stack(tuple(members))
    try:
        yield
    finally:
        thread.stack = outer


def unrecorded(function: Callable[[*_Arguments], _Result], *args: *_Arguments) -> _Result:
    """Calls a function whose ops no tape or accumulator sees."""
    if not active():
        return function(*args)
    with only(each for each in active() if not each.differentiates):
        return function(*args)


def unbatched(function: Callable[[*_Arguments], _Result], *args: *_Arguments) -> _Result:
    """Calls a function once for all examples of `vmap`, which share its draws."""
    if not any(each.batches for each in active()):
        return function(*args)
    with only(each for each in active() if not each.batches):
        return function(*args)


def note_beyond_ops(reason: str, fix: str | None) -> None:
    """Tells this thread's interpreters: see `Interpreter.beyond_ops`."""
    for each in active():
        each.beyond_ops(reason, fix)


def note_change(made_at: int = -1) -> None:
    """Tells this thread's interpreters: see `Interpreter.about_to_change`."""
    for each in active():
        each.about_to_change(made_at)


def is_varying(tensor: Tensor) -> bool:
    """Whether a replay may have another value for `tensor`, so that Python should not read it."""
    return any(each.varies(tensor) for each in active())


def is_for_any_size() -> bool:
    """Whether to use ops that suit all sizes, and not the fastest for the present ones."""
    return any(each.for_any_size for each in active())


def executing_eagerly() -> bool:
    """Returns True: ops always run at once, also while a `function` records."""
    return True
