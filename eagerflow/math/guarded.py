"""Products that are zero where one operand is, even if the other is infinite or NaN.

The other operand is replaced only where it would spoil that zero, so everywhere else the
derivatives are those of the plain formula, to any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from eagerflow.array.casting import stop_gradient
from eagerflow.array.selecting import where
from eagerflow.core.callers import expects_infinity
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.elementwise import operands
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.math.arithmetic import abs, divide_no_nan, reciprocal
from eagerflow.math.comparisons import is_finite
from eagerflow.math.exponentials import log, log1p


@expects_infinity
def _harmless(x: Tensor, y: Tensor, factor: Callable[[Tensor], Tensor], root: float) -> Tensor:
    """Replaces `y` where `x` is 0 and `factor(y)` is not finite. `factor(root)` must be 0."""
    return where((x == 0.0) & ~is_finite(abs(factor(stop_gradient(y)))), root, y)


_xlogy = in_one_pass("Xlogy")(lambda x, y: x * log(_harmless(x, y, log, 1.0)))
_xlog1py = in_one_pass("Xlog1py")(lambda x, y: x * log1p(_harmless(x, y, log1p, 0.0)))
_xdivy = in_one_pass("Xdivy")(lambda x, y: x / _harmless(x, y, reciprocal, math.inf))
_multiply_no_nan = in_one_pass("MulNoNan")(lambda x, y: _harmless(y, x, as_tensor, 0.0) * y)


def xlogy(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * log(y)`, or 0 where `x` is 0."""
    return _xlogy(*operands("Xlogy", (x, y)))


def xlog1py(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * log1p(y)`, or 0 where `x` is 0."""
    return _xlog1py(*operands("Xlog1py", (x, y)))


def xdivy(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x / y`, or 0 where `x` is 0."""
    return _xdivy(*operands("Xdivy", (x, y)))


def multiply_no_nan(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * y`, or 0 where `y` is 0."""
    return _multiply_no_nan(*operands("MulNoNan", (x, y)))


def reciprocal_no_nan(x: TensorLike, name: str | None = None) -> Tensor:
    """`1 / x`, or 0 where `x` is 0."""
    return divide_no_nan(1, as_tensor(x))
