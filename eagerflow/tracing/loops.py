"""Loops inside `function`: the first turn runs in Python, and its ops become the body of one op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from eagerflow import dtypes, nest
from eagerflow.array.casting import cast, identity, widened
from eagerflow.array.joining import stack
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient
from eagerflow.core.float_errors import quietly
from eagerflow.core.interpreters import note_beyond_ops
from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.kernels.precision import MOST_IN_ONE_SUM
from eagerflow.nest import Structure
from eagerflow.tensor_array import TensorArray
from eagerflow.tracing.bodies import (
    Attempt,
    Body,
    captured_by,
    effect_of,
    float_arguments,
    varying_through,
    zeros_for,
)
from eagerflow.tracing.calls import announce
from eagerflow.tracing.loop_op import Turns, loop_op
from eagerflow.tracing.pullbacks import Pullback, RunningSum
from eagerflow.tracing.values import Flat, as_results, flattened

# From the number of a turn and the state: whether to go on, the next state, and a row to stack.
Step: TypeAlias = Callable[[Tensor, Structure], tuple[Tensor, Structure, Structure]]
_LEAST_ROWS = 16


class Ended(NamedTuple):
    """A finished loop: its last state, and its rows stacked, or None if it took no turn."""

    state: Structure
    stacks: Structure


def loop(goes_on: Tensor, step: Step, state: Structure, most_turns: int | None = None) -> Ended:
    """Repeats `step` while `goes_on`. A recording gets one op for the loop, if it can.

    If `step` gives rows to stack, the loop must take exactly `most_turns` turns.
    """
    turn, rows = as_tensor(0), []
    if (attempt := Attempt.begin()) is not None:
        with attempt.under_way():
            outcome = _Loop(attempt, step, most_turns).run(goes_on, state)
        if isinstance(outcome, Ended):
            return outcome
        if outcome is not None:
            goes_on, (turn, state), row = outcome
            rows.append(row)
    while goes_on:
        goes_on, state, row = step(turn, state)
        turn, state = turn + 1, as_results(state)
        rows.append(row)
    return Ended(state, stacked(rows))


def stacked(rows: Sequence[Structure]) -> Structure:
    """Each leaf, stacked over the rows. Without rows, it is None."""
    return (
        nest.map_structure(lambda *column: stack(column), *rows, check_types=False)
        if rows
        else None
    )


class _Loop:
    def __init__(self, attempt: Attempt, step: Step, most_turns: int | None) -> None:
        self._attempt, self._step, self._most_turns = attempt, step, most_turns

    def run(self, goes_on: Tensor, state: Structure) -> Ended | Structure:
        """Records the loop as one op. Failing that, returns the first turn's result, if it ran."""
        attempt, tracer, first = self._attempt, self._attempt.tracer, flattened((0, state))
        if not all(_can_be_carried(leaf) for leaf in first.leaves):
            return None
        attempt.restart()
        begins = attempt.decide(goes_on)
        # New tensors, since the body may also use the first values under other names.
        given = flattened(first.packed([identity(x) for x in first.tensors]))
        constants = [x._id for x in given.tensors if not tracer.varies(x)]
        tracer.varying.update(constants)
        leaves = [x._holding(None) if isinstance(x, TensorArray) else x for x in given.leaves]
        given = given._replace(leaves=leaves)

        def first_turn() -> Structure:
            turn, state = attempt.handed_out(given)
            goes_on, state, row = self._step(turn, state)
            return goes_on, (turn + 1, state), row

        body = attempt.run(first_turn) if begins else attempt.speculate(first_turn)
        if body is not None and body.instructions is not None:
            _, new, row = map(flattened, body.result.value())
            known = flattened(given.value())  # a blank array has now made its zeros
            if known.is_like(new) and all(isinstance(leaf, Tensor) for leaf in row.leaves):
                starts = [
                    x if isinstance(x, Tensor) else y
                    for x, y in zip(first.leaves, known.leaves, strict=True)
                ]
                arguments = _Arguments(goes_on, Flat(first.frame, starts).tensors, known.tensors)
                outputs = self._as_one_op(arguments, body, begins)
                count = len(new.tensors)
                return Ended(new.packed(outputs[:count])[1], row.packed(outputs[count:]))
        attempt.give_up(constants)
        return attempt.handed_out(body.result) if begins and body is not None else None

    def _as_one_op(self, arguments: _Arguments, body: Body, begins: bool) -> list[Tensor]:
        attempt, (goes_on, starts, given) = self._attempt, arguments
        for x in [*starts, *given]:
            attempt.tracer.note(x)
        state, results = [x._id for x in given], [x._id for x in body.result.tensors]
        attempt.take_back()
        instructions = attempt.hoist(body.instructions or [], state, begins)
        captured = [x for x in captured_by(instructions, results) if x not in state]
        program, backward = attempt.program(state + captured, instructions, results), None
        inputs = (goes_on, *starts, *map(attempt.tensor, captured))
        if attempt.is_differentiated([x._id for x in inputs]):
            backward = _Backward(program, len(state))
            program = backward.body
        has_stacks = len(program.results) > 1 + len(state)
        is_bounded = self._most_turns is not None or not self._turns_vary(
            program, inputs, len(state)
        )

        turns = Turns(program, len(state), self._most_turns or (0 if is_bounded else _LEAST_ROWS))
        others = [x._array for x in inputs[1 + len(state) :]]
        if begins:
            more, *made = [attempt.tensor(value)._array for value in program.results]
            more = more if not attempt.is_speculating else False  # only the shapes matter there
            done = [made[len(state) :]] if has_stacks else []
            try:
                arrays = quietly(turns, more, *made[: len(state)], *others, done=done)
            except Exception:  # if the user's code goes on, its recording would lack the loop
                note_beyond_ops("it caught an error of a loop", "Test for the case with tf.cond.")
                raise
        else:
            arrays = quietly(turns, False, *[x._array for x in starts], *others)
        outputs = [
            wrap(x, program.specs[value].kind)
            for x, value in zip(arrays, program.results[1:], strict=True)
        ]
        rows = len(arrays[-1]) if has_stacks else 0
        op = loop_op(effect_of([program]), has_stacks and not is_bounded)
        announce(op, inputs, tuple(outputs), (program, len(state), rows, int(arrays[0]), backward))
        if attempt.is_speculating:  # the values are those after one turn, so nothing may use them
            for each in outputs:
                attempt.tracer.let_vary(each)
        return outputs

    def _turns_vary(self, body: Program, inputs: Sequence[Tensor], carried: int) -> bool:
        """Whether another call could take another number of turns."""
        varies = self._attempt.tracer.varies
        varying = {value for value, x in zip(body.arguments, inputs[1:], strict=True) if varies(x)}
        for _ in range(carried + 1):
            varying_through(body.instructions, body, varying)
            pairs = zip(body.arguments, body.results[1 : 1 + carried], strict=False)
            varying.update([old for old, new in pairs if new in varying])
        return varies(inputs[0]) or body.results[0] in varying or self._attempt.is_speculating


class _Arguments(NamedTuple):
    goes_on: Tensor
    starts: list[Tensor]  # the state before the loop
    given: list[Tensor]  # what stood for that in the first turn


def _can_be_carried(leaf: object) -> bool:
    return (
        leaf is None
        or isinstance(leaf, Tensor)
        or (isinstance(leaf, TensorArray) and leaf._is_blank())
    )


class _Backward:
    """The gradient of a loop is a loop through its turns, from the last to the first."""

    def __init__(self, body: Program, carried: int) -> None:
        self._carried, self._pullback = carried, Pullback(body, float_arguments(body))
        known = {*body.arguments[carried:], *body.results[1 + carried :]}
        residuals = [value for value in self._pullback.residuals if value not in known]
        self.body = replace(body, results=(*body.results, *residuals))  # each gets a stack

    def _active_state(self, sources: set[int], seeded: set[int]) -> tuple[list[int], set[int]]:
        """Which places of the state lie between sources and seeds, and all that leads to a seed."""
        pairs = list(
            zip(self.body.arguments, self.body.results[1 : 1 + self._carried], strict=False)
        )
        after, before = set(sources), set(seeded)
        for _ in pairs:
            after = self._pullback.downstream(after)
            before |= self._pullback.upstream(before)
            sizes = len(after), len(before)
            after.update([old for old, new in pairs if new in after])
            before.update([new for old, new in pairs if old in before])
            if sizes == (len(after), len(before)):
                break
        return [i for i, (old, new) in enumerate(pairs) if old in after and new in before], before

    def __call__(
        self,
        g: Sequence[Tensor | None],
        wanted: list[bool],
        inputs: list[Tensor],
        outputs: Sequence[Tensor],
    ) -> list[Gradient | None]:
        body, carried = self.body, self._carried
        given = dict(zip(body.arguments, inputs[1:], strict=True))
        sources = {x for x, is_wanted in zip(body.arguments, wanted[1:], strict=True) if is_wanted}
        seeded = {
            value for value, each in zip(body.results[1:], g, strict=True) if each is not None
        }
        places, leading = self._active_state(sources, seeded)
        olds, news = [body.arguments[i] for i in places], [body.results[1 + i] for i in places]
        captured = [x for x in body.arguments[carried:] if x in sources and x in leading]
        if not olds + captured:
            return []
        stacked = list(
            zip(body.results[1 + carried :], outputs[carried:], g[carried:], strict=True)
        )
        count, rows = outputs[0], len(outputs[-1]) if stacked else None
        needed = set(self._pullback.residuals)

        def step(turn: Tensor, state: Structure) -> tuple[Tensor, Structure, Structure]:
            back = count - 1 - turn
            known = given | {value: x[back] for value, x, _ in stacked if value in needed}
            seeds: list[tuple[int, Tensor | RunningSum]] = [
                *zip(captured + news, map(RunningSum, state[1] + state[0]), strict=True),
                *[(value, each[back]) for value, _, each in stacked if each is not None],
            ]
            found = self._pullback.gradients(known, seeds, olds + captured)
            before = [found[x]._as_tensor() if x in found else zeros_for(given[x]) for x in olds]
            return back > 0, (before, [found[x] for x in captured]), ()

        last = [zeros_for(outputs[i]) if g[i] is None else g[i] for i in places]
        starts = [zeros_for(given[x]) for x in captured]
        sums = [_for_long_sums(x, rows) for x in starts]
        firsts, sums = loop(count > 0, step, (last, sums), rows).state
        totals = [cast(total, like.dtype) for total, like in zip(sums, starts, strict=True)]
        return [
            None,
            *map(dict(zip(olds + captured, firsts + totals, strict=True)).get, body.arguments),
        ]

    def __repr__(self) -> str:
        return "<its gradient>"


def _for_long_sums(zeros: Tensor, terms: int | None) -> Tensor:
    """Zeros of a dtype in which so many terms add up accurately."""
    if zeros.dtype is dtypes.float32 and (terms is None or terms > MOST_IN_ONE_SUM):
        return cast(zeros, dtypes.float64)
    return widened(zeros)
