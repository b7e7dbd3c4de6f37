"""A call under a tape or an accumulator, which see it as one op.

The replay also returns what the derivatives need. Those are `function`s in turn, so they are
replayed too, to any order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from eagerflow.autodiff.forward import ForwardAccumulator
from eagerflow.autodiff.recorder import TapeRecorder
from eagerflow.core.derivatives import Gradient, Joint, keep_all
from eagerflow.core.interpreters import Recorder, active, only
from eagerflow.core.op import AnyOp, Attrs, Inputs, Op, Output
from eagerflow.core.program import Program
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.nest import Structure
from eagerflow.tracing.compiling import Account, Runner
from eagerflow.tracing.guards import with_guards_first
from eagerflow.tracing.keys import Unrecordable
from eagerflow.tracing.passes import without_dead_code
from eagerflow.tracing.pullbacks import Pullback
from eagerflow.tracing.recordings import Recording
from eagerflow.tracing.tracer import Tracer

Decorator: TypeAlias = Callable[[Callable[..., Structure]], Callable[..., Structure]]
_OptionalTensors: TypeAlias = tuple[Tensor | None, ...]
_MOST_VARIANTS = 4


def announce(op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
    """Tells this thread's tapes, accumulators and tracer of an op whose work is done."""
    interpreters = active()
    for position, each in enumerate(interpreters):
        if isinstance(each, Recorder):
            each.record(op, inputs, output, attrs)
        elif isinstance(each, ForwardAccumulator):
            with only(interpreters[:position]):
                each._follow(op, inputs, output, attrs)


class _Variant:
    """The recording for one choice of the inputs that are differentiated."""

    def __init__(
        self,
        program: Program,
        sources: tuple[int, ...],
        for_tangents: bool,
        account: Account,
        as_function: Decorator,
    ) -> None:
        self._pullback = Pullback(program, sources, for_tangents)
        given = {*program.arguments, *program.results}
        residuals = [value for value in self._pullback.residuals if value not in given]
        self.captured = [program.constants[x] for x in sources if x in program.constants]
        self._inputs = (*program.arguments, *[x._id for x in self.captured])
        self._outputs = (*program.results, *residuals)
        self.kinds = [program.specs[value].kind for value in self._outputs]
        self.runner = Runner(with_guards_first(replace(program, results=self._outputs)), account)
        # The places of the residuals among the op's inputs and outputs.
        places = {value: place for place, value in enumerate(self._inputs + self._outputs)}
        self._places = [places[value] for value in self._pullback.residuals]
        self._backward, self._forward = as_function(self._gradients), as_function(self._tangents)

    def _residuals(self, tensors: Inputs) -> list[Tensor]:
        return [tensors[place] for place in self._places]

    def gradients(
        self, g: _OptionalTensors, wanted: list[bool], tensors: Inputs
    ) -> list[Gradient | None]:
        # Each choice is passed as bytes, since one value is quicker to look up than many.
        is_given, given = bytes([x is not None for x in g]), [x for x in g if x is not None]
        return self._backward(is_given, bytes(wanted), *given, *self._residuals(tensors))

    def _gradients(self, is_given: bytes, wanted: bytes, *tensors: Tensor) -> list[Gradient | None]:
        seeds = list(zip(itertools.compress(self._outputs, is_given), tensors, strict=False))
        known = dict(zip(self._pullback.residuals, tensors[len(seeds) :], strict=True))
        sources = set(itertools.compress(self._inputs, wanted))
        return list(map(self._pullback.gradients(known, seeds, sources).get, self._inputs))

    def tangents(self, given: _OptionalTensors, tensors: Inputs) -> list[Tensor | None]:
        return self._forward(given, *self._residuals(tensors))

    def _tangents(self, given: _OptionalTensors, *tensors: Tensor) -> list[Tensor | None]:
        known = dict(zip(self._pullback.residuals, tensors, strict=True))
        pairs = zip(self._inputs, given, strict=True)
        return self._pullback.tangents(
            known, {x: t for x, t in pairs if t is not None}, self._outputs
        )

    def __repr__(self) -> str:
        return "<a recording>"


def _gradients(
    g: _OptionalTensors, wanted: list[bool], *args: Structure
) -> Sequence[Gradient | None]:
    *inputs, outputs, variant = args
    return variant.gradients(g, wanted, (*inputs, *outputs))


def _tangents(given: list[Tensor | None], *args: Structure) -> Sequence[Tensor | None]:
    *inputs, outputs, variant = args
    return variant.tangents(tuple(given), (*inputs, *outputs))


CALL: Op[tuple[Tensor, ...], _Variant] = Op(
    "PartitionedCall",
    None,
    (),
    Joint(_gradients),
    keep_all,
    attrs=("recording",),
    tangents=_tangents,
    hides_ops=True,
    is_builtin=False,
)


class DifferentiatedRecording(Recording):
    """A recording that is made and replayed under tapes or accumulators."""

    def __init__(
        self,
        tracer: Tracer,
        program: Program,
        result: object,
        account: Account,
        as_function: Decorator,
    ) -> None:
        if any(each.op.overrides_gradient for each in program.instructions):
            raise Unrecordable(
                "it has a py_function or a custom or recomputed gradient, under a tape or an "
                "accumulator",
                "Move the tape into the function.",
            )
        # An accumulator has added ops for its tangents.
        super().__init__(tracer, without_dead_code(program), result, account)
        self._account, self._as_function = account, as_function
        self._variants: dict[tuple[tuple[int, ...], bool], _Variant] = {}
        self.runners = []

    def __call__(self, tensors: Sequence[Tensor]) -> object:
        program = self.program
        listeners = [x for x in active() if isinstance(x, TapeRecorder | ForwardAccumulator)]
        program.announce_variables()
        followed: set[int] = set()
        for each in listeners:
            followed |= each.tracked.keys() & program.constants.keys()
            pairs = zip(program.arguments, tensors, strict=True)
            followed.update([value for value, x in pairs if x._id in each.tracked])
        key = tuple(sorted(followed)), any(each.adds_ops for each in listeners)
        if (variant := self._variants.get(key)) is None:
            variant = _Variant(program, *key, self._account, self._as_function)
            kept = list(self._variants.items())[1 - _MOST_VARIANTS :]
            self._variants = dict([*kept, (key, variant)])
            self.runners = [each.runner for each in self._variants.values()]
        outputs = tuple(map(wrap, self._replayed(variant.runner, tensors), variant.kinds))
        announce(CALL, (*tensors, *variant.captured), outputs, (variant,))
        return self._packed(outputs)
