"""The op for a loop, and its kernels.

Its inputs are whether to begin, and the arguments of its body: the state, and what the body takes
from around it. The body returns whether to go on, the next state, and a row for each stack. The
outputs are the last state and the stacks. The first value of the state counts the turns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NoReturn, Protocol, cast

from eagerflow.core.derivatives import Gradient, Joint, keep_all
from eagerflow.core.op import Effect, Kernels, Op
from eagerflow.core.program import Program, Spec
from eagerflow.core.tensor import Tensor
from eagerflow.dtypes import numpy_dtype
from eagerflow.interrupts import let_overdue_interrupt_in
from eagerflow.kernels import Array, Kernel
from eagerflow.nest import Structure
from eagerflow.tracing.guards import GuardFailed
from eagerflow.tracing.native import Planner
from eagerflow.tracing.replay import Replay
from eagerflow.tracing.reuse import with_state_reused


class Backward(Protocol):
    def __call__(
        self,
        g: Sequence[Tensor | None],
        wanted: list[bool],
        inputs: list[Tensor],
        outputs: Sequence[Tensor],
    ) -> list[Gradient | None]: ...


def room_for(turns: int, rows: int) -> int:
    """The length of the stacks: `rows`, or a power of two with room to spare if that is too few.

    `rows` is 0 for a loop that always takes the same number of turns.
    """
    if not rows:
        return max(turns, 1)
    return rows if turns <= rows else 1 << (turns + turns // 2).bit_length()


class Turns:
    """Runs a loop's body from Python."""

    def __init__(self, body: Program, carried: int, rows: int) -> None:
        reusing, self._owned = with_state_reused(body, carried)
        self._replay, self._carried, self._rows = Replay(reusing, is_body=True), carried, rows
        self._specs = [body.specs[value] for value in body.results[1 + carried :]]

    def __call__(
        self, goes_on: Array, *arrays: Array, done: Sequence[list[Array]] = ()
    ) -> list[Array]:
        """`done` has the rows of the turns that have run already."""
        carried, rows = self._carried, list(done)
        state, captured = list(arrays[:carried]), list(arrays[carried:])
        for position in self._owned:
            state[position] = state[position].copy()
        while goes_on:
            let_overdue_interrupt_in()
            goes_on, *results = self._replay.run(state + captured)
            state = results[:carried]
            if self._specs:
                rows.append(results[carried:])
        stacks = []
        for column, (shape, kind) in enumerate(self._specs):
            length = room_for(len(rows), self._rows)
            stacks.append(kind.device.backend.zeros((length, *shape), numpy_dtype(kind.dtype)))
            for turn, row in enumerate(rows):
                stacks[-1][turn] = row[column]
        return state + stacks


def _lower(reused: object, body: Program, carried: int, rows: int, *others: object) -> Kernel:
    return Turns(body, carried, rows)


def _outgrown() -> NoReturn:
    raise GuardFailed("the number of turns of a loop")


def _plan(goes_on: Array, *args: Array) -> list[Array]:
    *arrays, body, carried, rows, _, _ = args
    planner, body = cast(Planner, goes_on.plan), with_state_reused(body, carried)[0]
    state = [x.copy() for x in (goes_on, *arrays[:carried])]
    specs = [body.specs[value] for value in body.results[1 + carried :]]
    stacks = [planner.empty(Spec((rows, *shape), kind)) for shape, kind in specs]
    for stack in stacks:
        stack[...] = 0
    with planner.repeat_while(state[0].place):
        results = planner.run(
            body, dict(zip(body.arguments, state[1:] + arrays[carried:], strict=True))
        )
        start = len(planner.commands)
        for stack, row in zip(stacks, results[1 + carried :], strict=True):
            stack[state[1]] = row
        planner.or_in_python(start, _outgrown, (), ())
        # A result may be another part of the old state, which must be read before it is replaced.
        news = [
            new.copy() if new.place != old.place and any(map(new.overlaps, state)) else new
            for old, new in zip(state, results, strict=False)
        ]
        for old, new in zip(state, news, strict=True):
            old[...] = new
    return state[1:] + stacks


def _gradients(
    g: Sequence[Tensor | None], wanted: list[bool], *args: Structure
) -> list[Gradient | None]:
    *inputs, outputs, _, _, _, _, backward = args
    return backward(g, wanted, inputs, outputs)


@functools.cache
def loop_op(
    effect: Effect, may_outgrow: bool
) -> Op[tuple[Tensor, ...], Program, int, int, int, Backward | None]:
    """The op `While`. `carried` is the length of the state, and `turns` the recorded call's."""
    return Op(
        "While",
        lambda *args: tuple(_lower((), *args[-5:])(*args[:-5])),
        (),
        Joint(_gradients),
        keep_all,
        attrs=("body", "carried", "rows", "turns", "backward"),
        fast=Kernels(native=_plan),
        lower=_lower,
        effect=effect,
        shape_varies=may_outgrow,
        may_fail=True,
        hides_ops=True,
        is_builtin=False,
    )
