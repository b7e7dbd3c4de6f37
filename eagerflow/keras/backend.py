"""The default float type, and the other settings that all layers share."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from eagerflow import dtypes
from eagerflow.dtypes import DTypeLike

if TYPE_CHECKING:
    from eagerflow.keras.mixed_precision import DTypePolicy

__all__ = ["clear_session", "epsilon", "floatx", "set_floatx"]


class _Settings:
    floatx = "float32"
    policy: DTypePolicy | None = None
    names: Counter[str] = Counter()  # noqa: RUF012 - there is one instance


settings = _Settings()


def floatx() -> str:
    """The dtype of new layers, losses and metrics."""
    return settings.floatx


def dtype_or_floatx(dtype: DTypeLike | None) -> dtypes.DType:
    """Reads a `dtype` argument, for which None stands for `floatx`."""
    return dtypes.as_dtype(settings.floatx if dtype is None else dtype)


def set_floatx(value: str) -> None:
    """Sets the dtype of the layers, losses and metrics that are made from now on."""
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
    earlier = settings.names[base]
    settings.names[base] += 1
    return f"{base}_{earlier}" if earlier else base
