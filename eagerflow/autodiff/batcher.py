"""`Batcher`: the interpreter behind `vmap`, which runs each op once for all examples.

The mapped function sees *examples*: tensors without the batch's axis. Each stands for a *whole*,
which has the values of all examples along its first axis. A *rule* says how to run an op on wholes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

from eagerflow import errors, nest
from eagerflow.array.joining import stack, unstack
from eagerflow.array.shaping import BROADCAST_TO, RESHAPE
from eagerflow.autodiff.custom import Override
from eagerflow.core.callers import is_being_shown, warn_user
from eagerflow.core.derivatives import Gradient
from eagerflow.core.examples import BatchedValueError, Example
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.interpreters import Interpreter
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output, outputs_of
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.math.reductions import reduce_sum
from eagerflow.random.stateless import split

# `rule(batcher, op, inputs, attrs)` gives the outputs for all examples, along their first axes.
Rule: TypeAlias = Callable[["Batcher", AnyOp, Inputs, Attrs], Output]
WithoutRule: TypeAlias = Literal["loop", "warn", "raise"]


class StreamSeed(Example):
    """A random seed for each example, split from `source`. A rule may draw once from `source`."""

    __slots__ = ("source",)
    source: Tensor


class Batcher(Interpreter):
    """Interpreters above it see the ops of one example. Those below see the whole batch's."""

    is_barrier = batches = True

    def __init__(self, size: int, rules: Mapping[AnyOp, Rule], without_rule: WithoutRule) -> None:
        self.size, self._rules, self._without_rule = size, rules, without_rule
        self._looped: set[str] = set()

    def example(self, whole: Tensor) -> Tensor:
        """The tensor that stands for each slice of `whole` along its first axis."""
        return wrap(Example(whole, self), whole._kind)

    def owns(self, x: Tensor) -> bool:
        """Whether `x` is an example of this batch, rather than a tensor that all examples share."""
        return isinstance(x._array, Example) and x._array.owner is self

    def whole(self, x: Tensor) -> Tensor:
        """The values of `x` for all examples, along a first axis. A shared tensor is repeated."""
        if self.owns(x):
            return x._array.whole
        return BROADCAST_TO.run((x,), ((self.size, *x._array.shape),))

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x` in a shape that broadcasts against wholes whose examples have this rank."""
        if not self.owns(x):
            return x
        whole, shape = x._array.whole, x._array.shape
        if len(shape) >= rank:
            return whole
        return RESHAPE.run((whole,), ((self.size, *[1] * (rank - len(shape)), *shape),))

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if op.effect is Effect.DRAW:
            return self._seeds(op.run(inputs, attrs))
        if not any(map(self.owns, inputs)):
            return op.run(inputs, attrs)
        if op.writes:
            raise BatchedValueError(
                f"{op.name} would write a value that differs between the examples of vmap or "
                "vectorized_map. Return it, and write its sum or mean afterwards."
            )
        output = self._rule_for(op)(self, op, inputs, attrs)
        if isinstance(output, tuple):
            return tuple(map(self.example, output))
        return output if output is None else self.example(output)

    def _rule_for(self, op: AnyOp) -> Rule:
        if op in self._rules:
            return self._rules[op]
        if op.pointwise:
            return pointwise
        if op.overrides_gradient:
            return _with_batched_gradient
        if op.composite is not None:
            return in_ops(op.composite)
        if op.effect is Effect.EXTERNAL:  # such as a print, of which each example has its own
            return in_a_loop
        return self.fallback_for(op)

    def fallback_for(self, op: AnyOp) -> Rule:
        """The loop, for an op without a rule. It warns or raises, as `without_rule` says."""
        if self._without_rule == "raise":
            raise ValueError(f"{op.name} has no batching rule, and a loop is not allowed.")
        if self._without_rule == "warn" and op.name not in self._looped:
            self._looped.add(op.name)
            warn_user(f"{op.name} has no batching rule, so it runs once for each example.")
        return in_a_loop

    def _seeds(self, seed: Tensor) -> Tensor:
        seeds = StreamSeed(split(seed, self.size), self)
        seeds.source = seed
        return wrap(seeds, seed._kind)

    def escaped(self, tensor: Tensor) -> None:
        if self.owns(tensor) and not is_being_shown():
            tensor._array.refuse()


def pointwise(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """The rule for ops whose inputs have one shape, or broadcast."""
    if not (op.broadcasts or op.elementwise):  # a user's formula broadcasts without saying so
        return op.run(tuple(map(batcher.whole, inputs)), attrs)
    rank = max([x._array.ndim for x in inputs])
    return op.run(tuple([batcher.aligned(x, rank) for x in inputs]), attrs)


def in_ops(function: Callable[..., Output]) -> Rule:
    """Makes a rule from `function(*inputs, *attrs)`, which computes one example in other ops."""

    def rule(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        with batcher:
            output = function(*inputs, *attrs)
        if isinstance(output, tuple):
            return tuple(map(batcher.whole, output))
        return output if output is None else batcher.whole(output)

    return rule


def in_a_loop(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """The rule for any op: it runs for each example in turn."""
    columns = [unstack(batcher.whole(x)) if batcher.owns(x) else [x] * batcher.size for x in inputs]
    results = [op.run(each, attrs) for each in zip(*columns, strict=True)]
    outputs = list(zip(*map(outputs_of, results), strict=True))
    if any(len({y._array.shape for y in each}) > 1 for each in outputs):
        raise errors.InvalidArgumentError(
            f"{op.name} gives shapes that differ between the examples, so they make no batch."
        )
    stacked = tuple(map(stack, outputs))
    return stacked[0] if isinstance(results[0], Tensor) else stacked or None


def _with_batched_gradient(batcher: Batcher, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
    """A custom gradient is written for one example, so a tape below runs it under the batcher."""
    (override,) = attrs
    assert isinstance(override, Override)
    arguments, results = inputs[: override.num_inputs], inputs[override.num_inputs :]
    is_batched = list(map(batcher.owns, arguments))

    def for_whole(gradient: Gradient | None, is_own: bool) -> Gradient | None:
        if gradient is None:
            return None
        if isinstance(gradient, IndexedSlices):
            with batcher:
                gradient = gradient._as_tensor()
        return batcher.whole(gradient) if is_own else reduce_sum(batcher.whole(gradient), 0)

    def backward(g: list[Tensor | None], wanted: Sequence[bool]) -> list[Gradient | None]:
        with batcher:
            found = override.backward([y if y is None else batcher.example(y) for y in g], wanted)
        return list(map(for_whole, found, is_batched))

    given = [batcher.aligned(x, 0) for x in arguments]

    def rerun(wholes: Sequence[Tensor]) -> list[Tensor]:
        assert override.rerun is not None
        pairs = zip(wholes, is_batched, strict=True)
        with batcher:
            found = override.rerun([batcher.example(x) if is_own else x for x, is_own in pairs])
        return [batcher.whole(y) for y in nest.flatten(found) if y is not None]

    size = override.hidden_size * batcher.size
    batched = override._replace(backward=backward, rerun=override.rerun and rerun, hidden_size=size)
    return op.run((*given, *map(batcher.whole, results)), (batched,))
