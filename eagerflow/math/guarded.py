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


def xlogy(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * log(y)`, or 0 where `x` is 0."""
    x, y = operands("Xlogy", (x, y))
    return x * log(_harmless(x, y, log, 1.0))


def xlog1py(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * log1p(y)`, or 0 where `x` is 0."""
    x, y = operands("Xlog1py", (x, y))
    return x * log1p(_harmless(x, y, log1p, 0.0))


def xdivy(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x / y`, or 0 where `x` is 0."""
    x, y = operands("Xdivy", (x, y))
    return x / _harmless(x, y, reciprocal, math.inf)


def multiply_no_nan(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """`x * y`, or 0 where `y` is 0."""
    x, y = operands("MulNoNan", (x, y))
    return _harmless(y, x, as_tensor, 0.0) * y


def reciprocal_no_nan(x: TensorLike, name: str | None = None) -> Tensor:
    """`1 / x`, or 0 where `x` is 0."""
    return divide_no_nan(1, as_tensor(x))
