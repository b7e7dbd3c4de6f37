"""The step of the summaries that are given none."""

from __future__ import annotations

from eagerflow.core.tensor import TensorLike
from eagerflow.summary.writers import current

__all__ = ["get_step", "set_step"]


def set_step(step: TensorLike | None) -> None:
    """Sets this thread's default step. A variable is read anew for each summary."""
    current.step = step


def get_step() -> TensorLike | None:
    """This thread's default step, or None."""
    return current.step
