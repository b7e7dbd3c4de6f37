"""Arrays in, arrays out. Nothing here knows of tensors, and nothing else imports Numba."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import starmap
from typing import Any, Protocol, TypeAlias

import numpy as np

from eagerflow.kernels.rule import Loop, Rule
from eagerflow.kernels.scalar import ScalarFormula, ScalarProgram

# An array of some device: NumPy's, or one that NumPy's functions dispatch to.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
Kernel: TypeAlias = Callable[..., Any]
# A call that writes a variable's memory, and that is safe against Ctrl-C: either it runs no Python,
# and so cannot be interrupted, or calling it again finishes it without writing twice.
Write: TypeAlias = Callable[[], object]
# `prepare(scalars, states, grad, indices or None)` allocates what an update needs, and returns the
# call that writes, which cannot fail. Shapes and indices have been checked; `scalars` is float64.
Prepare: TypeAlias = Callable[[Array, list[Array], Array, Array], Write]

# Below this many elements NumPy's passes stay in the cache, and a script need not load Numba.
SMALL = 1 << 13


def ceil_divide(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def is_planned(x: Array) -> bool:
    """Whether this array has no values yet: see `kernels.native`."""
    return hasattr(x, "plan_launch")


def usually(holds: Array) -> bool:
    """Whether no element is false or zero, for a condition that nearly always holds.

    A planned array has no values yet. Its plan assumes that the answer is yes, checks that in each
    run, and falls back on Python if it is not.
    """
    return holds.assume_true() if is_planned(holds) else bool(holds.all())


def frozen(table: np.ndarray) -> np.ndarray:
    """The array, made read-only. A plan takes only read-only arrays as a kernel's constants."""
    table.flags.writeable = False
    return table


def at_most_once(function: Callable[..., object], *args: object) -> Write:
    """A call of `function(*args)` that runs no Python of its own, and does nothing if repeated."""
    return partial(next, starmap(function, [args]), None)


class Backend(Protocol):
    """What a device provides."""

    dlpack_type: int
    ordinal: int
    fuses_halves: bool  # `fused` takes 16-bit floats too

    def from_host(self, array: np.ndarray) -> Array:
        """The array on this device. May return `array` itself."""

    def constant(self, array: np.ndarray) -> Array:
        """`from_host` for a value that is never written, so that callers may share one array."""

    def to_host(self, array: Array) -> np.ndarray:
        """The array in host memory. May return `array` itself."""

    def copy_of(self, foreign: Array) -> Array:
        """A copy of another library's array that is on this device."""

    def zeros(self, shape: Shape, dtype: np.dtype) -> Array:
        """A new C-contiguous array of zeros."""

    def on_device(self, kernel: Kernel) -> Kernel:
        """`kernel`, made to run on this device from any thread."""

    def elementwise(self, formula: ScalarFormula, operands: tuple[np.dtype, ...]) -> Kernel:
        """A kernel that applies a scalar formula to broadcast arrays of these dtypes."""

    def fusable(self, exactly: bool = False) -> Container[str]:
        """The functions that `fused` computes well.

        With `exactly`, only those whose results have the bits of the eager op's.
        """

    def fused(
        self,
        program: ScalarProgram,
        shapes: Sequence[Shape],
        dtypes: Sequence[np.dtype],
        reused: Sequence[int | None],
    ) -> Kernel:
        """A kernel from arrays of these shapes to a list of results.

        `dtypes` has the elements' and then the results'. For each result, `reused` may give an
        element that nobody needs afterwards, and whose memory it can take.
        """

    def updater(self, rule: Rule, loop: Loop, dtypes: tuple[np.dtype, ...]) -> Prepare:
        """Compiles a rule for states, and then a gradient, of these dtypes."""

    def prepare_count(
        self, scalars: Array, states: list[Array], increment: Array, _: None
    ) -> Write:
        """The `Prepare` that adds to an integer scalar."""


class Gpu(Backend, Protocol):
    """A device that runs asynchronously, so that its costs are launches and waits for results."""

    def joined(self, writes: list[Write]) -> list[Write]:
        """Does `finish_checks`, and gives the same writes in as few launches as it can."""

    def packed(self, numbers: np.ndarray, scalars: dict[int, Array]) -> Array:
        """The host's float64 numbers, with scalars of this device at some positions."""

    def deferring(self, kernel: Kernel, place: int) -> Kernel:
        """`kernel`, without the wait for its index checks. `place` is its position in a replay."""

    def finish_checks(self) -> None:
        """Waits for the deferred checks. The first that failed raises a `LateIndexError`."""
