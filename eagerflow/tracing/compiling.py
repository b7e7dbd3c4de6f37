"""Decides when a recording is compiled: once its replays have saved about the time that takes.

The times are estimates from counts. A clock, or a look into the disk cache, would make the last
bits of a result depend on chance.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace

from eagerflow.core.float_errors import quietly
from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Array
from eagerflow.kernels.native.memory import Arenas
from eagerflow.kernels.native.plan import NotNative
from eagerflow.tracing import fusion, passes
from eagerflow.tracing.joining import with_neighbours_joined
from eagerflow.tracing.native import NativeReplay, can_be_native
from eagerflow.tracing.replay import Replay
from eagerflow.tracing.reuse import with_memory_reused

# In seconds.
_SAVED_BY_OP, _SAVED_BY_ELEMENT = 2e-6, 1e-10  # in each replay
_TO_PLAN_OP, _TO_COMPILE_KERNEL, _TO_COMPILE_FUSED_OP = 3e-4, 0.1, 0.004
_STEADY_REPLAYS = 20


def _saving(program: Program) -> float:
    """The estimated seconds that compiling saves in one replay."""
    total = 0.0
    for each in program.instructions:
        elements = sum([math.prod(program.specs[value].shape) for value in each.outputs])
        total += _SAVED_BY_OP + _SAVED_BY_ELEMENT * elements
        turns = each.op.named(each.attrs).get("turns", 1)
        assert isinstance(turns, int)
        total += turns * sum(map(_saving, each.bodies))
    return total


def _num_ops(program: Program) -> int:
    return sum([1 + sum(map(_num_ops, each.bodies)) for each in program.instructions])


def _kernel_costs(program: Program) -> dict[Hashable, float]:
    """The estimated seconds to compile each kernel of a program, whatever its shapes."""
    costs: dict[Hashable, float] = {}
    for each in program.instructions:
        if (formula := fusion.formula_of(each)) is not None:
            costs[formula] = _TO_COMPILE_KERNEL + _TO_COMPILE_FUSED_OP * len(formula.steps)
            continue
        costs[each.op] = _TO_COMPILE_KERNEL
        for body in each.bodies:
            costs |= _kernel_costs(body)
    return costs


def optimised(program: Program) -> Program:
    """The program and its bodies, simplified and fused. Memory reuse comes later."""
    instructions = tuple([each.with_bodies(optimised) for each in program.instructions])
    return fusion.fused(passes.simplified(replace(program, instructions=instructions)))


class Account:
    """What the recordings of one function share, such as the time that pays for compiling."""

    def __init__(self, compiles_at_once: bool) -> None:
        self.compiles_at_once = compiles_at_once
        self.is_steady = True  # the function has had only one kind of arguments
        self.savings = 0.0  # in seconds
        self.kernels: set[Hashable] = set()  # those whose compile time has been paid for
        self.arenas = Arenas()
        self.kept_by_python: list[weakref.ref[Tensor]] = []  # the next replay makes these stale


class Runner:
    """Replays a program op by op at first, and compiled when that has become worth it."""

    def __init__(self, program: Program, account: Account) -> None:
        self.recorded, self._account = program, account
        self.replays, self.is_compiled, self.is_native = 0, False, False
        self.replay: Replay | NativeReplay | None = None

    @functools.cached_property
    def _saving(self) -> float:
        return _saving(self.recorded)

    @functools.cached_property
    def _planning(self) -> float:
        return _TO_PLAN_OP * _num_ops(self.recorded)

    @functools.cached_property
    def _optimised(self) -> tuple[Program, dict[Hashable, float]]:
        program = optimised(self.recorded)
        return program, _kernel_costs(program)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The results' arrays, for those of the arguments. It may raise as `Replay` does."""
        if not self.is_compiled:
            if self._pays_to_compile():
                self.replay = quietly(self._compiled)
                self.is_compiled, self.is_native = True, isinstance(self.replay, NativeReplay)
            elif self.replay is None:
                self.replay = Replay(with_memory_reused(self.recorded))
        assert self.replay is not None
        results = quietly(self.replay.run, arrays)
        self.replays += 1
        self._account.savings += self._saving
        return results

    def _pays_to_compile(self) -> bool:
        account = self._account
        if account.compiles_at_once or (account.is_steady and self.replays >= _STEADY_REPLAYS):
            return True
        # The recorded call counts too: one long loop may show that compiling will pay.
        if (self.replays + 1) * self._saving < self._planning:
            return False
        cost = self._planning + sum(
            [x for k, x in self._optimised[1].items() if k not in account.kernels]
        )
        if account.savings + self._saving < cost:
            return False
        account.savings -= cost
        return True

    def _compiled(self) -> Replay | NativeReplay:
        program, costs = self._optimised
        self._account.kernels.update(costs)
        if can_be_native(program) and not fusion.rounds_as_eagerly():
            joined = with_memory_reused(with_neighbours_joined(program))
            with contextlib.suppress(NotNative):  # as for the copy of a complex128 variable
                if (native := NativeReplay(joined, self._account.arenas)).pays:
                    return native
        return Replay(with_memory_reused(program))

    def __str__(self) -> str:
        program = self.recorded if self.replay is None else self.replay.program
        how = f"{len(self.recorded.instructions)} ops, not compiled yet"
        if self.is_compiled:
            how = f"{len(self.recorded.instructions)} ops became {len(program.instructions)} steps"
        if isinstance(self.replay, NativeReplay):
            how += f" in one native call of {self.replay.num_launches} kernels"
            if names := self.replay.in_python:
                how += f", which stops for {', '.join(names)} in Python"
        lines = [f"  {line}" for line in str(program).splitlines()]
        return "\n".join([f"{how}, replayed {self.replays} times:", *lines])
