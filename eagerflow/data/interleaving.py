"""The stage that makes a dataset of each element, and yields the elements of those.

A checkpoint cannot hold such an inner dataset. It holds the element, and a restore calls the
function again. So that this gives the same dataset, it is handed the same random draws.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from eagerflow.core.conversion import as_int
from eagerflow.core.interpreters import Interpreter, Marker, find, unrecorded
from eagerflow.core.op import AnyOp, Attrs, Effect, Inputs, Output
from eagerflow.core.shapes import TensorSpec
from eagerflow.data.closures import values_used_by
from eagerflow.data.elements import DatasetBase, call, map_leaves
from eagerflow.data.ordering import nth_random
from eagerflow.data.specs import NoElementsError, first_inputs, trial, unknown_sizes
from eagerflow.data.stage import UNKNOWN_CARDINALITY, Cursor, Reading, Stage, boxed
from eagerflow.nest import Structure
from eagerflow.random import streams
from eagerflow.variables.sandbox import Sandbox

# By the name of the op, what the draws and the Python functions of one call gave.
Results: TypeAlias = dict[str, tuple[Output, ...]]
_UNREPEATABLE = (Effect.DRAW, Effect.EXTERNAL)
_MOST_TRIES = 100  # inner datasets, to find one that is not empty


class InnerCall(Marker):
    """Marks the call that makes the inner dataset for input `number` of a pass.

    It records the results of draws and Python functions, which a second call would not repeat.
    """

    def __init__(self, seed: int, number: int) -> None:
        self._seed, self._number, self._keys = seed, number, 0
        self.results: dict[str, list[Output]] = {}

    def record(self, op: AnyOp, inputs: Inputs, output: Output, attrs: Attrs) -> None:
        if op.effect in _UNREPEATABLE and output is not None:
            self.results.setdefault(op.name, []).append(output)

    def next_key(self) -> int:
        """The key for the next shuffle without a seed that this call makes."""
        self._keys += 1
        return nth_random(nth_random(self._seed, self._number), self._keys - 1)


def new_key(seed: int | None) -> int:
    """The key from which a shuffle derives its orders.

    In an inner dataset, it follows from `seed` or else from the key of the interleave. The global
    seed plays no part there, since it may differ when a saved pass is resumed.
    """
    if (inner_call := find(InnerCall)) is None:
        return streams.key_for_shuffle(seed)
    return inner_call.next_key() if seed is None else nth_random(as_int(seed) % 2**63, 0)


class _Repeating(Interpreter):
    """Gives each draw and Python function its earlier result, and prints nothing."""

    def __init__(self, results: Results) -> None:
        self._queues = {name: deque(outputs) for name, outputs in results.items()}

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        if queue := self._queues.get(op.name):
            return queue.popleft()
        return None if op.effect is Effect.EXTERNAL else op.run(inputs, attrs)


class Inner(NamedTuple):
    """An open inner dataset, and what it takes to make it again."""

    number: int
    element: Structure
    results: Results
    cursor: Cursor


def default_cycle_length(parallel_calls: int | None) -> int:
    """TensorFlow's choice, which depends on the number of cores."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    if parallel_calls is None:
        return cores
    return min(parallel_calls, cores) if parallel_calls > 0 else -(-cores // 3)


class Interleave(Stage):
    """Takes `block` elements from each of `cycle` inner datasets in turn."""

    name = "interleave"
    runs_user_code = True

    def __init__(
        self, source: Stage, function: Callable[..., Structure], cycle: int, block: int, given: int
    ) -> None:
        # A checkpoint is matched by `given`, the user's cycle length or -1, since the default
        # `cycle` depends on the machine's cores.
        super().__init__([source], given, block)
        self.function, self.cycle, self.block = function, cycle, block
        self.key, self.passes = new_key(None), 0
        self.cardinality, self.tables = UNKNOWN_CARDINALITY, ()
        self.captured = [x._stage for x in values_used_by(function, DatasetBase)]

    def read(self, cursor: Cursor, count: int) -> Reading:
        source, elements = cursor.inputs[0], list[Structure]()
        while len(elements) < count and (cursor.inners or not source.ended):
            slot, taken = divmod(cursor.phase, self.block)
            if slot not in cursor.inners:
                if len(item := (yield source, 1)):
                    self._open(cursor, slot, source.stage.elements(item)[0])
                else:
                    later = [each for each in cursor.inners if each > slot]
                    cursor.phase = min(later or cursor.inners, default=0) * self.block
                continue
            inner = cursor.inners[slot].cursor
            wanted = min(count - len(elements), self.block - taken)
            items = yield inner, wanted
            elements += inner.stage.elements(items)
            if len(items) < wanted:
                cursor.inners = {key: x for key, x in cursor.inners.items() if key != slot}
            if len(items) < wanted or taken + wanted == self.block:
                cursor.phase = (slot + 1) % self.cycle * self.block
            else:
                cursor.phase += wanted
        return boxed(elements)

    def _open(self, cursor: Cursor, slot: int, element: Structure) -> None:
        if not (number := cursor.position):
            cursor.log.repairs.append(functools.partial(setattr, self, "passes", self.passes))
            cursor.seed, self.passes = nth_random(self.key, self.passes), self.passes + 1
        cursor.position += 1
        with InnerCall(cursor.seed, number) as inner_call:
            stage = self._inner_stage(element)
        results = {name: tuple(outputs) for name, outputs in inner_call.results.items()}
        inner = Inner(number, element, results, Cursor.start(stage, cursor.log))
        cursor.inners = {**cursor.inners, slot: inner}  # a bookmark may hold the old dict

    def reopened(self, cursor: Cursor, number: int, element: Structure, results: Results) -> Inner:
        """An inner dataset of a saved pass, at its start. No variable changes."""
        with Sandbox().running(), _Repeating(results), InnerCall(cursor.seed, number):
            stage = self._inner_stage(element)
        return Inner(number, element, results, Cursor.start(stage, cursor.log))

    def _inner_stage(self, element: Structure) -> Stage:
        if not isinstance(result := call(self.function, element), DatasetBase):
            raise TypeError(
                "The function given to flat_map, interleave or group_by_window must return a "
                f"Dataset, not {result!r:.80}."
            )
        return result._stage

    def _try_first(self) -> tuple[Structure, Structure]:
        """The first input whose inner dataset has a spec, and that spec."""
        with trial(self):
            for element in first_inputs(self, _MOST_TRIES):
                with contextlib.suppress(NoElementsError):
                    return element, self._inner_stage(element).spec()
        raise NoElementsError(
            "The element_spec of a flat_map or interleave is unknown when it has no elements."
        )

    def infer_spec(self) -> Structure:
        element, specs = unrecorded(self._try_first)
        # Slicing and batching move axes, so only the size can show where an unknown one went.
        unknown = {size for _, size in unknown_sizes(self.inputs[0].spec(), element)}

        def loosened(spec: Structure) -> Structure:
            if not isinstance(spec, TensorSpec) or spec.shape.rank is None:
                return spec
            return TensorSpec([None if n in unknown else n for n in spec.shape], spec.dtype)

        return map_leaves(loosened, specs)
