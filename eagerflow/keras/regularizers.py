"""Penalties on weights or activations, which a layer lists in its `losses`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras.lookup import by_name
from eagerflow.math import abs, add_n, reduce_sum, square

__all__ = ["L1", "L1L2", "L2", "Regularizer", "get", "l1", "l1_l2", "l2"]

Penalty: TypeAlias = Callable[..., Tensor]
RegularizerLike: TypeAlias = "str | Penalty | type[Regularizer] | None"


class Regularizer:
    """The base class. A subclass defines `__call__(x)`, which returns a scalar."""

    def __call__(self, x: TensorLike) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(x).")


class _NormPenalty(Regularizer):
    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        if not all(0 <= factor < math.inf for factor in (l1, l2)):
            raise ValueError(f"A penalty's factors must be finite and not negative: {l1}, {l2}.")
        self.l1, self.l2 = l1, l2

    def __call__(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        terms = []
        if self.l1:
            terms.append(self.l1 * reduce_sum(abs(x)))
        if self.l2:
            terms.append(self.l2 * reduce_sum(square(x)))
        return add_n(terms) if terms else as_tensor(0, x.dtype)


class L1L2(_NormPenalty):
    """`l1 * sum(abs(x)) + l2 * sum(x ** 2)`."""


class L1(_NormPenalty):
    """`l1 * sum(abs(x))`."""

    def __init__(self, l1: float = 0.01) -> None:
        super().__init__(l1=l1)


class L2(_NormPenalty):
    """`l2 * sum(x ** 2)`."""

    def __init__(self, l2: float = 0.01) -> None:
        super().__init__(l2=l2)


l1, l2, l1_l2 = L1, L2, L1L2


def get(identifier: RegularizerLike) -> Penalty | None:
    """The regularizer of this name."""
    return by_name(identifier, globals(), "regularizer")
