"""An update rule, and the loops that can run it."""

from __future__ import annotations

import enum
import inspect
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from eagerflow.kernels.complex_scalars import in_parts
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram, trace


class Loop(enum.IntEnum):
    """Which elements an update visits, and with what gradient."""

    DENSE = 0  # every element, with a dense gradient
    ROWS = 1  # the given rows, one after another
    MERGED_ROWS = 2  # the given rows, once each, with the sum of their gradients
    ALL_ROWS = 3  # every row, with that sum, or zero: the dense result without the dense gradient


class Parameters(NamedTuple):
    """The names in `formula(*states, grad, *scalars, **flags)`, and their defaults."""

    states: tuple[str, ...]
    scalars: tuple[str, ...]
    flags: tuple[str, ...]
    defaults: dict[str, float]


@lru_cache(maxsize=1024)
def parameters_of(formula: ScalarFormula) -> Parameters:
    """Reads an update formula's signature."""
    parameters = inspect.signature(formula).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    flags = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if "grad" not in positional[1:] or len(positional) + len(flags) < len(parameters):
        raise TypeError(
            "An update rule takes the variable, its slots, `grad`, and then its hyperparameters, "
            f"each by name, but {formula.__name__} takes {inspect.signature(formula)}."
        )
    split = positional.index("grad")
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return Parameters(
        tuple(positional[:split]), tuple(positional[split + 1 :]), tuple(flags), defaults
    )


class Rule:
    """`formula(*states, grad, *scalars)` returns the new states, the variable first.

    `are_complex` has a bool for each state and for the gradient. The program has two elements for a
    complex one, and two results: the real part, and then the imaginary part.
    """

    __slots__ = ("are_complex", "program")

    def __init__(
        self, formula: ScalarFormula, num_states: int, num_scalars: int, is_complex: bool = False
    ) -> None:
        self.are_complex = (False,) * (num_states + 1)
        if is_complex:
            formula, self.are_complex = in_parts(formula, num_states, num_scalars)
        num_elements = num_states + 1 + sum(self.are_complex)
        self.program: ScalarProgram = trace(formula, num_elements, num_scalars)
        if len(self.program.results) != num_states + sum(self.are_complex[:-1]):
            raise ValueError(
                f"An update rule must return the variable and each of its slots: {num_states} "
                f"values, not {len(self.program.results)}."
            )

    def rests_without_gradient(self) -> bool:
        """Whether a real gradient of zero provably changes nothing: absent rows can be skipped."""
        num_states = len(self.program.results)
        known: dict[str | float, str | float] = {f"x{num_states}": 0.0}
        for name, function, raw_args, _ in self.program.steps:
            args = [known.get(arg, arg) for arg in raw_args]
            if (function == "multiply" and 0.0 in args) or (
                function in ("divide", "negative", "absolute", "square", "sign") and args[0] == 0.0
            ):
                known[name] = 0.0
            elif function in ("add", "subtract") and args[1] == 0.0:
                known[name] = args[0]
        results = [known.get(result, result) for result in self.program.results]
        return results == [f"x{state}" for state in range(num_states)]


@lru_cache(maxsize=16)
def scatter_rule(ufunc: np.ufunc | None) -> Rule:
    """The rule that sets an element to `ufunc(old, new)`, or to `new` if there is no ufunc."""
    return Rule(ufunc or (lambda old, new: new), 1, 0)
