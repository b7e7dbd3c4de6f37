"""The default float type, and the other settings that all layers share."""

from __future__ import annotations

from collections import Counter
from typing import Any

from eagerflow import dtypes

__all__ = ["clear_session", "epsilon", "floatx", "set_floatx"]


class _Settings:
    floatx = "float32"
    policy: Any = None
    names: Counter[str] = Counter()  # noqa: RUF012 - there is one instance


settings = _Settings()


def floatx() -> str:
    """The dtype of new layers, losses and metrics."""
    return settings.floatx


def set_floatx(value: str) -> None:
    """Sets `floatx`, for those made from now on."""
    if not isinstance(value, str) or value not in [each.name for each in dtypes.FLOAT]:
        raise ValueError(f"floatx must be the name of a float type, not {value!r:.80}.")
    settings.floatx = value


def epsilon() -> float:
    """The small number that keeps losses away from `log(0)` and from dividing by 0."""
    return 1e-7


def clear_session(free_memory: bool = True) -> None:
    """Restarts the numbering of layers' names, and forgets the global policy."""
    settings.names.clear()
    settings.policy = None


def unique_name(base: str) -> str:
    """`dense`, then `dense_1`, and so on."""
    settings.names[base] += 1
    return base if settings.names[base] == 1 else f"{base}_{settings.names[base] - 1}"
