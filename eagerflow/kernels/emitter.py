"""What the CPU's emitter and CUDA's share: type rules, composites, and running a scalar program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from eagerflow.kernels.expr import BOOL, FLOAT32, FLOAT64, INT64, Expr, Number
from eagerflow.kernels.functions import FUNCTIONS
from eagerflow.kernels.scalar import ScalarProgram, Statement


def precision_of(dtypes: Iterable[np.dtype]) -> np.dtype:
    """A kernel computes in float64 if one of its arrays is float64, and otherwise in float32."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def _rank(dtype: np.dtype) -> tuple[bool, bool, int, bool]:
    """As in C: floats outrank integers, wide types narrow ones, and unsigned types signed ones."""
    return dtype.kind == "f", dtype.kind != "b", dtype.itemsize, dtype.kind == "u"


class Emitter(ABC):
    """Writes the code for the operations on its `Expr`s. `real` is the kernel's precision."""

    def __init__(self, real: np.dtype) -> None:
        self.real = real

    @abstractmethod
    def constant(self, number: float, dtype: np.dtype) -> Expr:
        """A scalar that is known at compile time."""

    @abstractmethod
    def convert(self, x: Expr, dtype: np.dtype) -> Expr:
        """`x` as another dtype, which is not bool."""

    @abstractmethod
    def reinterpret(self, x: Expr, dtype: np.dtype) -> Expr:
        """See `Expr.view`."""

    @abstractmethod
    def primitive(self, function: str, operands: list[Expr], result: np.dtype) -> Expr:
        """Emits a function without a composite. All operands but its conditions have one dtype."""

    def cast(self, x: Number, dtype: np.dtype) -> Expr:
        """See `Expr.astype`."""
        if not isinstance(x, Expr):
            return self.constant(x, dtype)
        if x.dtype == dtype:
            return x
        return x != 0 if dtype == BOOL else self.convert(x, dtype)

    def apply(self, function: str, *args: Number) -> Expr:
        """A function of the table. A Python number takes the type of the other operands."""
        entry = FUNCTIONS[function]
        operands = [self.cast(arg, BOOL) for arg in args[: entry.conditions]]
        dtype = self._common_dtype(function, args[entry.conditions :])
        operands += [self.cast(arg, dtype) for arg in args[entry.conditions :]]
        if entry.composite:
            return entry.composite(*operands)
        return self.primitive(function, operands, BOOL if entry.is_predicate else dtype)

    def _common_dtype(self, function: str, args: Sequence[Number]) -> np.dtype:
        entry = FUNCTIONS[function]
        dtype = max([arg.dtype for arg in args if isinstance(arg, Expr)], key=_rank, default=BOOL)
        if dtype.kind != "f" and any(isinstance(arg, float | np.floating) for arg in args):
            dtype = self.real
        if dtype == BOOL and ("b" not in entry.llvm or any(type(arg) is int for arg in args)):
            dtype = INT64
        if entry.composite or dtype.kind in entry.llvm:
            return dtype
        if "f" not in entry.llvm and not entry.libm:
            raise TypeError(f"{function} takes integers, not {dtype}.")
        return dtype if dtype.kind == "f" else self.real

    def run_uniform_steps(self, program: ScalarProgram, given: Sequence[Expr]) -> dict[str, Expr]:
        """Emits what is the same for all elements, in float64. It belongs before the loop."""
        known = {f"u{i}": uniform for i, uniform in enumerate(given)}
        for step in program.steps:
            if step.uniform:
                known[step.name] = self._run_step(step, known, FLOAT64)
        return known

    def run_program(
        self, program: ScalarProgram, elements: Sequence[Expr], uniforms: Mapping[str, Expr]
    ) -> list[Expr]:
        """Emits the other steps, in the kernel's precision, and returns the results."""
        known = {f"x{i}": element for i, element in enumerate(elements)} | dict(uniforms)
        for step in program.steps:
            if not step.uniform:
                known[step.name] = self._run_step(step, known, self.real)
        results = [known[each] if isinstance(each, str) else each for each in program.results]
        return [self.cast(result, self.real) for result in results]

    def _run_step(self, step: Statement, known: Mapping[str, Expr], real: np.dtype) -> Expr:
        conditions, operands = FUNCTIONS[step.function].conditions, []
        for position, arg in enumerate(step.args):
            value = known[arg] if isinstance(arg, str) else self.constant(arg, real)
            is_ready = position < conditions and value.dtype == BOOL
            operands.append(value if is_ready else self.cast(value, real))
        return self.apply(step.function, *operands)
