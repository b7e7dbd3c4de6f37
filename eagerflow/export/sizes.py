"""Explains a number that differs between recordings as an expression of the dynamic sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np

from eagerflow.export.graphs import FLOAT64, INT64, Builder, Value
from eagerflow.kernels import Shape

_LEAST_POINTS = 3  # two fix a line, and the others confirm it
_ROUNDINGS = 8  # how far a float may be from its expression, in units of the last place

# One for each recording. None says that any number would do there.
Numbers: TypeAlias = Sequence[float | None]
_Lengths: TypeAlias = tuple[int, ...]


class _Term(NamedTuple):
    """An integer: what it was in each recording, and how the model computes it."""

    seen: np.ndarray
    build: Callable[[], Value]


class Sizes:
    """The varying integers that a node can use: lengths of axes, and numbers that Python read.

    Every value that this builds is a vector with one element.
    """

    def __init__(self, g: Builder) -> None:
        self.g = g
        self._axes: dict[_Lengths, Callable[[], Value]] = {}
        self._built: dict[_Lengths, Value] = {}

    def for_body(self) -> Sizes:
        """A copy for the body of a branch or a loop, whose values are not visible outside it."""
        inner = Sizes(self.g)
        inner._axes, inner._built = dict(self._axes), dict(self._built)
        return inner

    def note(self, value: Value, shapes: Sequence[Shape]) -> None:
        """Notes the value's axes that vary. Of axes that were always equal, the first is used."""
        for axis, lengths in enumerate(zip(*shapes, strict=True)):
            if len(set(lengths)) > 1:
                self._axes.setdefault(lengths, partial(self.g.size_of, value, axis))

    def note_number(self, value: Value, numbers: _Lengths) -> None:
        """Notes an integer that expressions can use just as they use the length of an axis."""
        self._axes.setdefault(numbers, lambda: value)

    def _length(self, lengths: _Lengths) -> Value:
        if lengths not in self._built:
            self._built[lengths] = self._axes[lengths]()
        return self._built[lengths]

    def _terms(self) -> Iterator[_Term]:
        """The candidates to explain a number with, the simplest first."""
        g, axes = self.g, [_Term(np.array(x, float), partial(self._length, x)) for x in self._axes]

        def product(factors: Sequence[_Term]) -> Value:
            return reduce(mul, [factor.build() for factor in factors])

        def combined(a: _Term, b: _Term, op_type: str) -> Value:
            return g.op(op_type, a.build(), b.build())

        def divided(axis: _Term, op_type: str, shift: int, divisor: int) -> Value:
            return g.op(op_type, axis.build() + shift, divisor)

        yield from axes
        for count in 2, 3:
            for factors in itertools.combinations_with_replacement(axes, count):
                yield _Term(reduce(mul, [x.seen for x in factors]), partial(product, factors))
        for a, b in itertools.combinations(axes, 2):
            yield _Term(a.seen + b.seen, partial(combined, a, b, "Add"))
            yield _Term(a.seen - b.seen, partial(combined, a, b, "Sub"))
        for axis in [each for each in axes if each.seen.min() >= 0]:  # Div rounds towards zero
            # Below a divisor's square, the next divisor may give the same quotients.
            for divisor in range(2, math.isqrt(int(axis.seen.max())) + 1):
                for shift in 0, divisor - 1:  # rounded down, and up
                    quotient, rest = divmod(axis.seen + shift, divisor)
                    yield _Term(quotient, partial(divided, axis, "Div", shift, divisor))
                    yield _Term(rest, partial(divided, axis, "Mod", shift, divisor))

    def explain(self, numbers: Numbers, dtype: np.dtype) -> Value | None:
        """Nodes that compute each recording's number, or None if no simple expression fits."""
        known = [number for number in numbers if number is not None] or [0]
        if all(number == known[0] for number in known):
            return self.g.constant(known[:1], dtype)
        if not all(map(math.isfinite, known)):
            return None
        is_known, target = np.array([x is not None for x in numbers]), np.array(known, float)
        if (lengths := tuple(numbers)) in self._axes:
            return self._length(lengths).cast(dtype)  # type: ignore[arg-type]
        tolerance = _ROUNDINGS * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
        if np.allclose(target, np.median(target), tolerance, 0):
            return self.g.constant([np.median(target)], dtype)
        for seen, build in self._terms():
            if len(set(seen[is_known])) >= _LEAST_POINTS:
                term = _Term(seen[is_known], build)
                found = _whole_line(term, target)
                if found is None and tolerance:
                    found = _curve(self.g, term, target, tolerance)
                if found is not None:
                    return found.cast(dtype)
        return None

    def explain_all(self, columns: Sequence[Numbers], dtype: np.dtype = INT64) -> Value | None:
        """A vector with an element for each column."""
        parts = [part for each in columns if (part := self.explain(each, dtype)) is not None]
        return self.g.op("Concat", *parts, axis=0) if len(parts) == len(columns) else None


def _line_through(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    low, high = x.argmin(), x.argmax()
    slope = (y[high] - y[low]) / (x[high] - x[low])
    return slope, y[low] - slope * x[low]


def _whole_line(term: _Term, target: np.ndarray) -> Value | None:
    """`slope * term + offset`, if integer coefficients give the target exactly."""
    slope, offset = map(round, _line_through(term.seen, target))
    if max(abs(slope), abs(offset)) >= 2**31 or (slope * term.seen + offset != target).any():
        return None
    value = term.build() if slope == 1 else term.build() * slope
    return value + offset if offset else value


def _curve(g: Builder, term: _Term, target: np.ndarray, tolerance: float) -> Value | None:
    """A multiple of a power of the term, as `1 / (n - 1)` or `sqrt(n)` are; or any line."""
    for power, shift in itertools.product((1.0, -1.0, 0.5, -0.5), (0, -1, 1)):
        least = int(power < 0)
        curve = np.maximum(term.seen + shift, least) ** power
        factor = np.median(target[curve > 0] / curve[curve > 0]) if curve.any() else 0.0
        if np.allclose(factor * curve, target, tolerance, 0):
            base = g.op("Max", term.build() + shift, least).cast(FLOAT64)
            return g.op("Pow", base, power) * factor
    slope, offset = _line_through(term.seen, target)
    if np.allclose(slope * term.seen + offset, target, tolerance, 0):
        return term.build().cast(FLOAT64) * slope + offset
    return None
