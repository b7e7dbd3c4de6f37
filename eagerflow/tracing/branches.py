"""`cond` inside `function`: one op, with a program for each branch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from eagerflow.core.derivatives import Gradient, Joint, keep_all
from eagerflow.core.op import Effect, Kernels, Op
from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor
from eagerflow.kernels import Array, Kernel
from eagerflow.nest import Structure
from eagerflow.tracing.bodies import (
    Attempt,
    Body,
    captured_by,
    effect_of,
    float_arguments,
    zeros_for,
)
from eagerflow.tracing.calls import announce
from eagerflow.tracing.native import Planner
from eagerflow.tracing.pullbacks import Pullback
from eagerflow.tracing.replay import Replay
from eagerflow.tracing.reuse import with_memory_reused
from eagerflow.tracing.values import as_results

_Result = TypeVar("_Result")


class _Backward:
    """The gradient of a branch is a branch on the same predicate."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs
        self._pullbacks = [Pullback(each, float_arguments(each)) for each in programs]
        arguments = set(programs[0].arguments)
        # The op returns the residuals of both branches. The one that does not run leaves zeros.
        self.residuals = [
            [x for x in each.residuals if x not in arguments] for each in self._pullbacks
        ]

    def __call__(
        self,
        g: Sequence[Tensor | None],
        wanted: list[bool],
        inputs: list[Tensor],
        outputs: Sequence[Tensor],
    ) -> list[Gradient | None]:
        arguments, count = self._programs[0].arguments, len(self._programs[0].results)
        given = inputs[1 : 1 + len(arguments)]  # the zeros for residuals follow
        places = [range(count, count + len(self.residuals[0]))]
        places.append(range(places[0].stop, len(outputs)))
        seeds, known = [], []
        for program, residuals, own in zip(self._programs, self.residuals, places, strict=True):
            pairs = zip(
                [*program.results, *residuals], [*g[:count], *[g[i] for i in own]], strict=True
            )
            seeds.append([(value, each) for value, each in pairs if each is not None])
            tensors = [*given, *[outputs[i] for i in own]]
            known.append(dict(zip([*arguments, *residuals], tensors, strict=True)))
        reached = set().union(
            *[x.upstream(dict(own)) for x, own in zip(self._pullbacks, seeds, strict=True)]
        )
        sources = {
            value: x
            for value, x, is_wanted in zip(arguments, given, wanted[1:], strict=False)
            if is_wanted and value in reached
        }

        def gradients(side: int) -> list[Tensor]:
            found = self._pullbacks[side].gradients(known[side], seeds[side], sources)
            return [found[x]._as_tensor() if x in found else zeros_for(sources[x]) for x in sources]

        found = branch(inputs[0], lambda: gradients(0), lambda: gradients(1)) if sources else []
        return [None, *map(dict(zip(sources, found, strict=True)).get, arguments)]

    def __repr__(self) -> str:
        return "<its gradient>"


def _gradients(
    g: Sequence[Tensor | None], wanted: list[bool], *args: Structure
) -> list[Gradient | None]:
    *inputs, outputs, _, _, backward = args
    return backward(g, wanted, inputs, outputs)


def _lower(reused: object, if_true: Program, if_false: Program, backward: object) -> Kernel:
    first, second = [Replay(with_memory_reused(each), is_body=True) for each in (if_true, if_false)]
    return lambda pred, *arrays: (first if pred else second).run(arrays)


def _plan(pred: Array, *args: Array) -> list[Array]:
    *arrays, if_true, if_false, _ = args
    planner = cast(Planner, pred.plan)
    outputs = [planner.empty(if_true.specs[value]) for value in if_true.results]
    for flag, program in (pred, if_true), (~pred, if_false):
        with planner.when(flag.place):
            given = dict(zip(program.arguments, arrays, strict=True))
            results = planner.run(with_memory_reused(program), given)
            for output, result in zip(outputs, results, strict=True):
                output[...] = result
    return outputs


@functools.cache
def _op(effect: Effect) -> Op[tuple[Tensor, ...], Program, Program, _Backward | None]:
    """The op `If`. Its inputs are the predicate, and the arguments that both programs share."""
    return Op(
        "If",
        lambda *args: tuple(_lower((), *args[-3:])(*args[:-3])),
        (),
        Joint(_gradients),
        keep_all,
        attrs=("if_true", "if_false", "backward"),
        fast=Kernels(native=_plan),
        lower=_lower,
        effect=effect,
        may_fail=True,
        hides_ops=True,
        is_builtin=False,
    )


def _as_one_op(attempt: Attempt, pred: Tensor, bodies: Sequence[Body], taken: int) -> list[Tensor]:
    results = [[x._id for x in body.result.tensors] for body in bodies]
    instructions = [body.instructions or [] for body in bodies]
    captured = list(dict.fromkeys(itertools.chain(*map(captured_by, instructions, results))))
    programs = [
        attempt.program(captured, *each) for each in zip(instructions, results, strict=True)
    ]
    backward = _Backward(programs) if attempt.is_differentiated(captured) else None
    if backward is not None:
        own = backward.residuals
        zeros = [[attempt.constant(zeros_for(attempt.tensor(x))) for x in each] for each in own]
        captured += zeros[0] + zeros[1]
        results = [results[0] + own[0] + zeros[1], results[1] + zeros[0] + own[1]]
        programs = [
            attempt.program(captured, *each) for each in zip(instructions, results, strict=True)
        ]
    outputs = tuple([attempt.new_tensor(value) for value in results[taken]])
    attempt.take_back()
    op, inputs = _op(effect_of(programs)), (pred, *map(attempt.tensor, captured))
    announce(op, inputs, outputs, (*programs, backward))
    return list(outputs)


def branch(
    pred: Tensor, true_fn: Callable[[], _Result], false_fn: Callable[[], _Result]
) -> _Result:
    """`true_fn()` if `pred`, or else `false_fn()`. A recording gets one op for both, if it can."""
    if (attempt := Attempt.begin()) is None:
        return as_results(true_fn() if pred else false_fn())
    with attempt.under_way():
        is_true = attempt.decide(pred)
        taken = attempt.run(true_fn if is_true else false_fn)
        other = taken.instructions is not None and attempt.speculate(
            false_fn if is_true else true_fn
        )
        if other:
            mine, theirs = (
                taken.result.with_blanks_as(other.result),
                other.result.with_blanks_as(taken.result),
            )
            if mine.is_like(theirs):
                for x in mine.tensors + theirs.tensors:
                    attempt.tracer.note(x)
                bodies = [taken._replace(result=mine), other._replace(result=theirs)]
                taken_side = 0 if is_true else 1
                return mine.packed(
                    _as_one_op(attempt, pred, bodies if is_true else bodies[::-1], taken_side)
                )
        attempt.give_up(())
        return attempt.handed_out(taken.result)
