"""`function`."""

from typing import Any


def function(func: Any = None, input_signature: Any = None, **hints: Any) -> Any:
    """Returns `func`, which runs eagerly."""
    return (lambda func: func) if func is None else func
