"""Training in 16-bit floats."""

from __future__ import annotations

from typing import Any

from eagerflow import dtypes
from eagerflow.keras import backend
from eagerflow.optimizers.loss_scale import LossScaleOptimizer

__all__ = [
    "DTypePolicy",
    "LossScaleOptimizer",
    "Policy",
    "dtype_policy",
    "global_policy",
    "set_dtype_policy",
    "set_global_policy",
]


class DTypePolicy:
    """A layer's dtypes: one name for both, or "mixed_float16" or "mixed_bfloat16"."""

    def __init__(self, name: str) -> None:
        is_mixed = name in ("mixed_float16", "mixed_bfloat16")
        try:
            self.compute_dtype = dtypes.as_dtype(name[6:] if is_mixed else name).name
        except TypeError:
            raise ValueError(f"Unknown dtype policy {name!r:.80}.") from None
        self.name = name if is_mixed else self.compute_dtype
        self.variable_dtype = "float32" if is_mixed else self.compute_dtype

    def __repr__(self) -> str:
        return f'<DTypePolicy "{self.name}">'


def as_policy(value: Any) -> DTypePolicy:
    """None stands for the global one."""
    if value is None:
        return backend.settings.policy or DTypePolicy(backend.floatx())
    return value if isinstance(value, DTypePolicy) else DTypePolicy(value)


def global_policy() -> DTypePolicy:
    """That of new layers. By default it follows `floatx`."""
    return as_policy(None)


def set_global_policy(policy: DTypePolicy | str | None) -> None:
    """Sets the policy of the layers that are made from now on."""
    backend.settings.policy = None if policy is None else as_policy(policy)


Policy, dtype_policy, set_dtype_policy = DTypePolicy, global_policy, set_global_policy
