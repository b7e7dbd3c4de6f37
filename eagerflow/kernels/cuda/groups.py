"""Kernels that reduce groups of elements, and may use the totals: sums, softmax, normalisation.

A group is the elements along some axes. A formula says what happens to one of them:

    def softmax(group, x):
        (highest,) = group.max(x)
        exponential = apply("exp", x - highest)
        (total,) = group.sum(exponential)
        return [exponential / total]

Each reduction is a pass over the group. If there are enough groups to fill the GPU, one launch
makes all passes. Otherwise blocks share a group: a launch finds their partial totals, and a second
joins those. Either way the order of the terms depends only on the layout, so results repeat.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import Array, Axes, Shape, ceil_divide
from eagerflow.kernels.cuda import launch, memory, strides
from eagerflow.kernels.cuda.group_source import Formula, Group, Stage, body_of, outline_of
from eagerflow.kernels.cuda.launch import THREADS
from eagerflow.kernels.cuda.strides import Layout, layout_of
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import Expr
from eagerflow.kernels.precision import MOST_IN_ONE_SUM

_ENOUGH_BLOCKS, _MOST_PARTS, _WARP = 512, 65535, 32
_LEAST_TERMS, _LEAST_TERMS_OF_A_PART = 4, 16  # of one thread


class _Division(NamedTuple):
    """How threads share the work. A block takes `THREADS / lanes` groups."""

    shape: Shape
    axes: Axes
    lanes: int  # threads of a block that share a group
    spacing: int  # the distance between the numbers of those threads
    parts: int  # blocks that share a group
    divisor: int  # what a mean divides by


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


@functools.lru_cache(maxsize=4096)
def _divided(axes: Axes, *layouts: Layout) -> _Division:
    """Divides the work so that neighbouring threads read neighbouring elements of input 0."""
    shape = np.broadcast_shapes(*[each for _, each, _ in layouts])
    size = math.prod([shape[axis] for axis in axes])
    groups = math.prod([n for axis, n in enumerate(shape) if axis not in axes])
    steps = strides.steps_in(layouts[0], len(shape))
    nearest = min([(abs(step), axis) for axis, step in enumerate(steps) if step], default=(0, 0))[1]
    lanes = min(_power_of_two_from(size // _LEAST_TERMS), THREADS)
    if nearest not in axes:
        lanes = min(lanes, THREADS // min(_power_of_two_from(groups), _WARP))
    terms, blocks = ceil_divide(size, lanes), max(ceil_divide(groups * lanes, THREADS), 1)
    to_fill = min(_ENOUGH_BLOCKS // blocks, terms // _LEAST_TERMS_OF_A_PART)
    parts = min(max(to_fill, ceil_divide(terms, MOST_IN_ONE_SUM), 1), _MOST_PARTS)
    return _Division(shape, axes, lanes, 1 if nearest in axes else THREADS // lanes, parts, size)


@functools.lru_cache(maxsize=4096)
def _plan(
    stage: Stage, division: _Division, numbers: tuple[float, ...], *layouts: Layout
) -> tuple[launch.Function, tuple[int, int], tuple[object, ...]]:
    shape, reduced, lanes, spacing, parts, divisor = division
    steps = [strides.steps_in(each, len(shape)) for each in layouts]
    outer = strides.merged_axes(shape, steps, [i for i in range(len(shape)) if i not in reduced])
    inner = strides.merged_axes(shape, steps, reduced)
    groups, size = [math.prod([axis.size for axis in axes]) for axes in (outer, inner)]
    index = launch.index_type(max(groups * max(size, parts), divisor, strides.reach(outer + inner)))
    scalars = {
        "groups": groups,
        "size": size,
        "divisor": divisor,
        "lanes": lanes,
        "spacing": spacing,
    }
    vectors = {
        "outer": launch.by_value(np.array(strides.as_numbers(outer), index)),
        "inner": launch.by_value(np.array(strides.as_numbers(inner), index)),
        "numbers": launch.by_value(np.array(numbers, np.float64)),
    }
    arrays = tuple([dtype for dtype, _, _ in layouts])
    parameters = (
        *[f"const index {name}" for name in scalars],
        *[f"const {c_type} {name}" for name, (c_type, _) in vectors.items()],
        *[f"{dtype.name}* a{i}" for i, dtype in enumerate(arrays)],
    )
    function = launch.compiled(body_of(stage, arrays, (len(outer), len(inner))), parameters, index)
    values = *map(index.type, scalars.values()), *[struct for _, struct in vectors.values()]
    return function, (ceil_divide(groups * lanes, THREADS), parts), values


def _launch(stage: Stage, division: _Division, numbers: tuple[float, ...], *arrays: Array) -> None:
    function, grid, values = _plan(stage, division, numbers, *map(layout_of, arrays))
    function(grid, launch.BLOCK, (*values, *arrays))


@functools.lru_cache(maxsize=256)
def _joining(function: str, places: tuple[int, ...]) -> Formula:
    """The formula that joins partial totals. It gives all, and then those at `places` again."""

    def formula(group: Group, *partial: Expr) -> list[Expr]:
        totals = group.reduce(function, *partial)
        return [*totals, *[totals[place] for place in places]]

    return formula


def _in_two_stages(
    stage: Stage, division: _Division, numbers: tuple[float, ...], kept: Shape, *arrays: Array
) -> None:
    inputs, results = arrays[: stage.num_inputs], arrays[stage.num_inputs :]
    outline = outline_of(stage.formula, stage.num_inputs + stage.num_numbers)
    known: list[Array] = []
    for number, (function, count) in enumerate(outline.passes):
        partial = [memory.empty((division.parts, *kept), stage.real) for _ in range(count)]
        firsts = [each[0] for each in partial]  # which broadcast as the totals do
        _launch(stage._replace(only_pass=number), division, numbers, *inputs, *known, *firsts)
        pairs = zip(outline.totals, results, strict=True)
        wanted = [(place[1], result) for place, result in pairs if place and place[0] == number]
        formula = _joining(function, tuple([place for place, _ in wanted]))
        totals = [memory.empty(kept, stage.real) for _ in range(count)]
        across = _divided((0,), layout_of(partial[0]))._replace(parts=1, divisor=division.divisor)
        outputs = *totals, *[result for _, result in wanted]
        _launch(Stage(formula, count, 0, stage.real, None), across, (), *partial, *outputs)
        known += totals
    if None in outline.totals:
        last = stage._replace(only_pass=len(outline.passes))
        _launch(last, division, numbers, *inputs, *known, *results)


def run(
    formula: Formula,
    inputs: Sequence[Array],
    axes: Axes,
    dtypes: Sequence[np.dtype],
    numbers: tuple[float, ...] = (),
) -> list[Array]:
    """The formula's results, of these dtypes, for inputs that broadcast. Totals keep their axes."""
    division = _divided(axes, *map(layout_of, inputs))
    outline = outline_of(formula, len(inputs) + len(numbers))
    kept = tuple([1 if axis in axes else size for axis, size in enumerate(division.shape)])
    results = [
        memory.empty(division.shape if is_whole else kept, dtype)
        for is_whole, dtype in zip(outline.per_element, dtypes, strict=True)
    ]
    real = precision_of([*dtypes, *[x.dtype for x in inputs]])
    stage = Stage(formula, len(inputs), len(numbers), real, None)
    if 0 in kept:
        return results
    if division.parts == 1:
        _launch(stage, division, numbers, *inputs, *results)
    else:
        _in_two_stages(stage, division, numbers, kept, *inputs, *results)
    return results
