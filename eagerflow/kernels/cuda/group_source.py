"""Writes the CUDA C for the formulas that `groups` runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.kernels.cuda import launch, strides
from eagerflow.kernels.cuda.source import CudaCode
from eagerflow.kernels.expr import FLOAT64, INT64, Expr, apply

# `formula(group, *elements, *numbers)` returns values for each element, or totals as they came.
Formula: TypeAlias = Callable[..., Sequence[Expr]]
_NEUTRAL = {"add": 0.0, "mean": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}


class Group:
    """What a formula reduces with. The terms of one call share a pass, and each gets a total."""

    def __init__(self, position: Expr, known: Sequence[list[Expr]]) -> None:
        self.position = position  # of the element in its group
        self.passes: list[tuple[str, Sequence[Expr]]] = []
        self.totals = list(known)
        self.shared: list[Expr] = []

    def reduce(self, function: str, *terms: Expr) -> list[Expr]:
        self.passes.append((function, terms))
        if len(self.totals) < len(
            self.passes
        ):  # a later pass: placeholders, whose uses NVRTC drops
            self.totals.append([term + 0 for term in terms])
        return self.totals[len(self.passes) - 1]

    def once(self, value: Expr) -> Expr:
        """Marks a result that is the same for the whole group, and so has the shape of a total."""
        self.shared.append(value)
        return value

    sum = functools.partialmethod(reduce, "add")
    mean = functools.partialmethod(reduce, "mean")
    max = functools.partialmethod(reduce, "maximum")


class Outline(NamedTuple):
    """The reductions and the results of a formula, found by running it once on placeholders."""

    passes: list[tuple[str, int]]  # the function of each, and its number of terms
    totals: list[tuple[int, int] | None]  # for each result that is a total: its pass and place
    per_element: list[bool]  # for each result


@functools.lru_cache(maxsize=256)
def outline_of(formula: Formula, num_arguments: int) -> Outline:
    anything = Expr(CudaCode(FLOAT64), "anything", FLOAT64)
    results = formula(group := Group(anything, []), *[anything] * num_arguments)
    places = {id(x): (i, j) for i, totals in enumerate(group.totals) for j, x in enumerate(totals)}
    passes = [(function, len(terms)) for function, terms in group.passes]
    per_group = {*places, *map(id, group.shared)}
    ids = list(map(id, results))
    return Outline(passes, list(map(places.get, ids)), [each not in per_group for each in ids])


class Stage(NamedTuple):
    """What one launch does. Its arrays are the inputs, earlier passes' totals, and the outputs."""

    formula: Formula
    num_inputs: int
    num_numbers: int
    real: np.dtype
    # None for all passes and the results. One past the last pass stands for the results alone.
    only_pass: int | None


class _Writer:
    """Writes the kernel for a stage."""

    def __init__(self, stage: Stage, arrays: Sequence[np.dtype], ranks: tuple[int, int]) -> None:
        self._stage, self._dtypes, self._inner_rank = stage, arrays, ranks[1]
        self._outline = outline_of(stage.formula, stage.num_inputs + stage.num_numbers)
        self.code = code = CudaCode(stage.real)
        code.write(
            "const int lane = threadIdx.x / spacing % lanes, slots = THREADS / lanes;",
            "const int slot = spacing == 1 ? threadIdx.x / lanes : threadIdx.x % slots;",
            "const index number = (index)blockIdx.x * slots + slot;",
            # The threads of a group that does not exist must still take part in shuffles.
            "const bool exists = number < groups;",
        )
        position = "exists ? number : 0"
        self._starts = strides.write_offsets(code, "outer", position, ranks[0], len(arrays))
        self._known: list[list[Expr]] = []
        self._next_array = stage.num_inputs
        for _, count in self._outline.passes[: stage.only_pass or 0]:
            self._known.append([self._load_total() for _ in range(count)])
        if stage.only_pass is None:
            for _ in self._outline.passes:
                self._known.append(self._write_pass(is_whole=True))
        if len(self._known) == len(self._outline.passes):
            self._write_results()
        else:
            self._write_partial_totals()

    def _load_total(self) -> Expr:
        array, self._next_array = self._next_array, self._next_array + 1
        return self.code.load(f"a{array}[{self._starts[array]}]", self._stage.real)

    def _each_element(self, use: Callable[[Group, Sequence[Expr], list[str]], None]) -> None:
        code, stage = self.code, self._stage
        loop = (
            "for (index j = blockIdx.y * lanes + lane; exists && j < size; j += gridDim.y * lanes)"
        )
        with code.block(loop):
            offsets = strides.write_offsets(code, "inner", "j", self._inner_rank, len(self._dtypes))
            places = [f"a{i}[{self._starts[i]} + {offset}]" for i, offset in enumerate(offsets)]
            inputs = [code.load(places[i], self._dtypes[i]) for i in range(stage.num_inputs)]
            inputs += [code.local(f"numbers[{i}]", stage.real) for i in range(stage.num_numbers)]
            arguments = [x.astype(stage.real) if x.dtype.kind == "f" else x for x in inputs]
            group = Group(code.local("j", INT64), self._known)
            use(group, stage.formula(group, *arguments), places[self._next_array :])

    def _write_pass(self, is_whole: bool) -> list[Expr]:
        code, real, number = self.code, self._stage.real, len(self._known)
        function, count = self._outline.passes[number]
        totals = [
            code.local(code.constant(_NEUTRAL[function], real).name, real) for _ in range(count)
        ]

        def add(terms: Sequence[Expr]) -> None:
            for total, term in zip(totals, terms, strict=True):
                joined = apply("add" if function == "mean" else function, total, term)
                code.store(total.name, joined, real)

        self._each_element(lambda group, *_: add(group.passes[number][1]))
        with code.block("for (int bit = spacing; bit < spacing * lanes; bit *= 2)"):
            add([code.local(f"partner({total.name}, bit)", real) for total in totals])
        if function == "mean" and is_whole:
            return [total / code.local("divisor", real) for total in totals]
        return totals

    def _write_partial_totals(self) -> None:
        totals = self._write_pass(is_whole=False)
        with self.code.block("if (exists && lane == 0)"):
            for array, total in enumerate(totals, self._next_array):
                self.code.store(f"a{array}[blockIdx.y * groups + number]", total, self._stage.real)

    def _write_results(self) -> None:
        code, first = self.code, self._next_array
        if self._stage.only_pass is None:
            with code.block("if (exists && lane == 0)"):
                for array, place in enumerate(self._outline.totals, first):
                    if place is not None:
                        element, total = f"a{array}[{self._starts[array]}]", self._known[place[0]]
                        code.store(element, total[place[1]], self._dtypes[array])

        def store(group: Group, results: Sequence[Expr], places: list[str]) -> None:
            for i, place in enumerate(self._outline.totals):
                if place is None:
                    with code.block("" if self._outline.per_element[i] else "if (j == 0)"):
                        code.store(places[i], results[i], self._dtypes[first + i])

        if None in self._outline.totals:
            self._each_element(store)


@functools.lru_cache(maxsize=1024)
def body_of(stage: Stage, arrays: tuple[np.dtype, ...], ranks: tuple[int, int]) -> launch.Body:
    return launch.Body(str(_Writer(stage, arrays, ranks).code))
