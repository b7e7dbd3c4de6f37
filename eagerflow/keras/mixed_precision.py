"""Training in 16-bit floats."""

from __future__ import annotations

from typing import TypeAlias

from eagerflow import dtypes
from eagerflow.dtypes import DTypeLike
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

PolicyLike: TypeAlias = "DTypePolicy | DTypeLike | None"


class DTypePolicy:
    """A layer's dtypes: one name for both, or "mixed_float16" or "mixed_bfloat16"."""

    def __init__(self, name: DTypeLike) -> None:
        is_mixed = name in ("mixed_float16", "mixed_bfloat16")
        try:
            compute_dtype = str(name).removeprefix("mixed_") if is_mixed else name
            self.compute_dtype = dtypes.as_dtype(compute_dtype).name
        except TypeError:
            raise ValueError(f"Unknown dtype policy {name!r:.80}.") from None
        self.name = str(name) if is_mixed else self.compute_dtype
        self.variable_dtype = "float32" if is_mixed else self.compute_dtype

    def __repr__(self) -> str:
        return f'<DTypePolicy "{self.name}">'


def as_policy(value: PolicyLike) -> DTypePolicy:
    """Reads a layer's `dtype` argument, for which None stands for the global policy."""
    if value is None:
        return backend.settings.policy or DTypePolicy(backend.floatx())
    return value if isinstance(value, DTypePolicy) else DTypePolicy(value)


def global_policy() -> DTypePolicy:
    """The policy that new layers get. By default it follows `floatx`."""
    return as_policy(None)


def set_global_policy(policy: DTypePolicy | str | None) -> None:
    """Sets the policy of the layers that are made from now on."""
    backend.settings.policy = None if policy is None else as_policy(policy)


Policy, dtype_policy, set_dtype_policy = DTypePolicy, global_policy, set_global_policy
