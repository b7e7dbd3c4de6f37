"""One time step of an LSTM's or a GRU's unit, for the kernels of both devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from eagerflow.kernels.expr import Expr, apply, where

_Values: TypeAlias = Sequence[Expr]
SAVED = 4  # how many values `step` keeps for the backward pass, for each unit and time step


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + apply("exp", -x))


def step(projected: _Values, inner: _Values, states: _Values) -> tuple[_Values, _Values]:
    """The new states, and what the backward pass needs. An LSTM has two states, and a GRU one."""
    if len(states) == 2:
        sums = [a + b for a, b in zip(projected, inner, strict=True)]
        enter, forget, leave = [_sigmoid(sums[i]) for i in (0, 1, 3)]
        candidate = apply("tanh", sums[2])
        cell = forget * states[1] + enter * candidate
        return (leave * apply("tanh", cell), cell), (enter, forget, candidate, leave)
    update, reset = [_sigmoid(projected[i] + inner[i]) for i in (0, 1)]
    candidate = apply("tanh", projected[2] + reset * inner[2])
    return (update * states[0] + (1.0 - update) * candidate,), (update, reset, candidate, inner[2])


def step_back(g: _Values, saved: _Values, states: _Values) -> tuple[_Values, _Values, _Values]:
    """The gradients for the three arguments of `step`, from those for its new states."""
    if len(states) == 2:
        enter, forget, candidate, leave = saved
        squashed = apply("tanh", forget * states[1] + enter * candidate)
        for_cell = g[1] + g[0] * leave * (1.0 - squashed * squashed)
        for_sums = (
            for_cell * candidate * enter * (1.0 - enter),
            for_cell * states[1] * forget * (1.0 - forget),
            for_cell * enter * (1.0 - candidate * candidate),
            g[0] * squashed * leave * (1.0 - leave),
        )
        # The previous output acts only through `inner`. So it gets a zero, with the type of `g`.
        return for_sums, for_sums, (where(g[0] == g[0], 0.0, g[0]), for_cell * forget)
    update, reset, candidate, recurrent = saved
    for_update = g[0] * (states[0] - candidate) * update * (1.0 - update)
    for_candidate = g[0] * (1.0 - update) * (1.0 - candidate * candidate)
    for_reset = for_candidate * recurrent * reset * (1.0 - reset)
    for_inner = for_update, for_reset, for_candidate * reset
    return (for_update, for_reset, for_candidate), for_inner, (g[0] * update,)
