"""Joins a fused kernel with the product before it, or with the reduction or the write after it.

That saves a pass over a large array, and changes no bit of the results.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from eagerflow import dtypes
from eagerflow.core.composites import scalar_program
from eagerflow.core.devices import CPU
from eagerflow.core.op import AnyOp, Effect, Op
from eagerflow.core.program import Instruction, Program, Spec
from eagerflow.core.resource import Resource, write
from eagerflow.kernels import SMALL, Array, Kernel, Shape
from eagerflow.kernels.cpu import products, reductions
from eagerflow.kernels.cpu.fused import loop_for_any_layout
from eagerflow.kernels.cpu.inner_formulas import can_be_seen_as, seen_as
from eagerflow.kernels.scalar import Statement
from eagerflow.tracing.fusion import is_fused

_MOST_STEPS = 64  # a longer formula outweighs its pass, and a reduction has several copies of it
_Reused = Sequence[int | None]


def _room_for(
    body: Program, values: Sequence[int], reused: _Reused, given: Sequence[Array]
) -> list[Array]:
    """An array for each value: an input that it may write over, or a new one."""
    like = next(x for x in given if not isinstance(x, Resource))
    arrays = []
    for value, position in zip(values, reused, strict=False):
        shape, kind = body.specs[value]
        if position is not None and given[position].flags.c_contiguous:
            arrays.append(given[position])
        else:
            arrays.append(np.empty(shape, dtypes.numpy_dtype(kind.dtype), like=like))
    return arrays


def _as_three_axes(program: Program, reduction: Instruction) -> Shape | None:
    """Its input as `[outer, length, inner]`, if it reduces adjacent axes."""
    shape, axes = program.specs[reduction.inputs[0]].shape, reduction.attrs[0]
    assert isinstance(axes, tuple)
    if not axes or len(axes) != axes[-1] + 1 - axes[0]:
        return None
    parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    return tuple(map(math.prod, parts))


def _formula_before(body: Program, stored: Sequence[int]) -> Program:
    """The body of the first instruction. It returns `stored`, and then what the second takes."""
    return replace(
        body.instructions[0].bodies[0], results=(*stored, body.instructions[1].inputs[-1])
    )


def _lower_reduction(reused: _Reused, body: Program) -> Kernel:
    *stored, result = body.results
    reduction, formula = body.instructions[-1], _formula_before(body, stored)
    shape, kind = body.specs[formula.results[-1]]
    program, view = scalar_program(formula), _as_three_axes(body, reduction)
    function, dtype = reduction.op.combines, dtypes.numpy_dtype(kind.dtype)
    assert view is not None

    def kernel(*given: Array) -> list[Array]:
        made = _room_for(body, stored, reused, given)
        rows = view[:2] if view[2] == 1 else view
        arrays = [seen_as(x, shape, rows) for x in (*given, *made)]
        total = reductions.of_formula(
            "add" if function == "mean" else function, program, arrays, dtype
        )
        total = total / view[1] if function == "mean" else total
        return [*made, total.reshape(body.specs[result].shape)]

    return kernel


def _lower_write(reused: _Reused, body: Program) -> Kernel:
    program = scalar_program(_formula_before(body, body.results))
    function = body.instructions[-1].op.combines
    if function != "replace":  # the old value is one more element
        *stored, change = program.results
        step = Statement("updated", function, (f"x{program.num_elements}", change), False)
        program = program._replace(
            num_elements=program.num_elements + 1,
            steps=(*program.steps, step),
            results=(*stored, step.name),
        )
    loop = loop_for_any_layout(program)

    def change_in_place(buffers: list[Array], given: Sequence[Array]) -> list[Array]:
        made = _room_for(body, body.results, reused, given)
        loop(*given, *([] if function == "replace" else buffers), *made, *buffers)
        return made

    return lambda *given: write(given[-1:], True, change_in_place, given[:-1])


def _lower_product(reused: _Reused, body: Program) -> Kernel:
    product, fused = body.instructions[0], body.instructions[-1]
    program, count = scalar_program(fused.bodies[0]), len(product.inputs)
    spec, view = body.specs[fused.outputs[0]], body.specs[product.outputs[0]].shape
    place = fused.inputs.index(body.instructions[-2].outputs[0])
    # The product is stored where a result will be, if one has its dtype.
    kinds = [body.specs[value].kind for value in (*fused.outputs, product.outputs[0])]
    shared = kinds.index(kinds[-1])
    wanted = [*fused.outputs, product.outputs[0]][: max(len(fused.outputs), shared + 1)]

    def kernel(*given: Array) -> list[Array]:
        assert product.op.factors is not None
        made = _room_for(body, wanted, [None] * len(wanted), given)
        results = [x.reshape(view) for x in made]
        elements = [seen_as(x, spec.shape, view) for x in given[count:]]
        elements.insert(place, results[shared])
        factors = product.op.factors(*given[:count], *product.attrs)
        products.then_formula(
            factors, results[shared], program, elements + results[: len(fused.outputs)]
        )
        return made[: len(fused.outputs)]

    return kernel


def _joined(
    name: str, lower: Callable[[_Reused, Program], Kernel], effect: Effect = Effect.NONE
) -> AnyOp:
    return Op(
        name,
        None,
        (),
        attrs=("body",),
        lower=lower,
        allocates=True,
        effect=effect,
        pointwise=effect is Effect.WRITE,
        is_builtin=False,
    )


_PRODUCT = _joined("fused_product", _lower_product)
_REDUCTION = _joined("fused_reduction", _lower_reduction)
_WRITE = _joined("fused_write", _lower_write, Effect.WRITE)


class _Joiner:
    """Looks at the neighbours of each fused kernel, by their positions in the program."""

    def __init__(self, program: Program) -> None:
        self._program, self._steps = program, program.instructions
        self.changes: dict[int, Instruction | None] = {}
        self._makers = {x: i for i, each in enumerate(self._steps) for x in each.outputs}
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        for position, inputs in enumerate([*[x.inputs for x in self._steps], program.results]):
            for value in inputs:
                self._users[value].append(position)

    def join(self, position: int) -> None:
        fused = self._steps[position]
        if not is_fused(fused):
            return
        shape, kind = self._program.specs[fused.outputs[0]]
        if kind.device is CPU and math.prod(shape) >= SMALL:
            if len(scalar_program(fused.bodies[0]).steps) > _MOST_STEPS:
                return
            for attempt in (self._with_write, self._with_product, self._with_reduction):
                if position not in self.changes:
                    attempt(position, fused)

    def _is_reshape(self, position: int) -> bool:
        op, inputs, outputs, *_ = self._steps[position]
        sizes = {math.prod(self._program.specs[x].shape) for x in inputs + outputs}
        return op.is_view and len(inputs) == len(sizes) == 1

    def _has_effect_between(self, start: int, stop: int) -> bool:
        return any(each.op.has_effect for each in self._steps[start + 1 : stop])

    def _fits(self, fused: Instruction, view: Shape) -> bool:
        specs = self._program.specs
        shape = specs[fused.outputs[0]].shape
        return all(can_be_seen_as(specs[x].shape, shape, view) for x in fused.inputs)

    def _still_needed(self, fused: Instruction, by_other_than: int) -> list[int]:
        return [x for x in fused.outputs if set(self._users[x]) != {by_other_than}]

    def _put(
        self,
        op: AnyOp,
        position: int,
        parts: Sequence[int],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        """Replaces the instructions at `parts` with one `op`, at `position`."""
        program = self._program
        handles = {x: program.constants[x] for x in inputs if program.is_handle(x)}
        steps = tuple([self._steps[i] for i in parts])
        body = Program(tuple(inputs), steps, tuple(outputs), program.specs, handles)
        self.changes |= dict.fromkeys(parts)
        self.changes[position] = Instruction(op, body.arguments, body.results, (body,), True)

    def _with_product(self, position: int, fused: Instruction) -> None:
        specs = self._program.specs
        for value in fused.inputs:
            chain, source = [position], value
            while self._users[source] == chain[:1] and source in self._makers:
                chain.insert(0, self._makers[source])
                if not self._is_reshape(chain[0]):
                    break
                source = self._steps[chain[0]].inputs[0]
            product = self._steps[chain[0]]
            if (
                product.op.factors is not None
                and specs[value].shape == specs[fused.outputs[0]].shape
                and products.goes_in_tiles(
                    product.op.factors(*[_blank(specs[x]) for x in product.inputs], *product.attrs)
                )
                and self._fits(fused, specs[source].shape)
                and not self._has_effect_between(chain[0], position)
            ):
                others = [x for x in fused.inputs if x != value]
                self._put(_PRODUCT, position, chain, [*product.inputs, *others], fused.outputs)
                return

    def _with_reduction(self, position: int, fused: Instruction) -> None:
        for value in fused.outputs:
            for user in self._later_users(value):
                is_reshaped = (
                    self._is_reshape(user) and len(self._users[self._steps[user].outputs[0]]) == 1
                )
                chain = (
                    [user, *self._later_users(self._steps[user].outputs[0])]
                    if is_reshaped
                    else [user]
                )
                reduction = self._steps[chain[-1]]
                if (
                    reduction.op.combines
                    and not reduction.op.has_effect
                    and self._program.specs[value].kind.dtype.is_floating
                ):
                    view = _as_three_axes(self._program, reduction)
                    if view and reductions.takes_formulas(view) and self._fits(fused, view):
                        outputs = [*self._still_needed(fused, user), *reduction.outputs]
                        self._put(_REDUCTION, position, [position, *chain], fused.inputs, outputs)
                        return

    def _with_write(self, position: int, fused: Instruction) -> None:
        """Joins a kernel with a write. It moves there, so no earlier op may need its results."""
        first = min([user for value in fused.outputs for user in self._users[value]])
        if first < len(self._steps) and not self._has_effect_between(position, first):
            op, inputs, *_ = self._steps[first]
            if op.combines and op.has_effect:
                stored = self._still_needed(fused, first)
                self._put(_WRITE, first, [position, first], [*fused.inputs, inputs[0]], stored)

    def _later_users(self, value: int) -> list[int]:
        return [i for i in self._users[value] if i < len(self._steps) and i not in self.changes]


def _blank(spec: Spec) -> np.ndarray:
    return np.empty(spec.shape, dtypes.numpy_dtype(spec.kind.dtype))


def with_neighbours_joined(program: Program) -> Program:
    """The fused program with its kernels joined, in the bodies of branches and loops too."""
    steps = [
        x if is_fused(x) else x.with_bodies(with_neighbours_joined) for x in program.instructions
    ]
    joiner = _Joiner(replace(program, instructions=tuple(steps)))
    for position in range(len(steps)):
        joiner.join(position)
    joined = [joiner.changes.get(position, each) for position, each in enumerate(steps)]
    return replace(program, instructions=tuple([each for each in joined if each is not None]))
