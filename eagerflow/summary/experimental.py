"""The step of the summaries that are given none."""

from eagerflow.core.tensor import Value
from eagerflow.summary.writers import current

__all__ = ["get_step", "set_step"]


def set_step(step: Value) -> None:
    """Sets this thread's default step. A variable is read anew for each summary."""
    current.step = step


def get_step() -> Value:
    """This thread's default step, or None."""
    return current.step
