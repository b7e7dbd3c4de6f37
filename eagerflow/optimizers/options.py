"""The types of the options that optimizers share, and tests of their values."""

from __future__ import annotations

from typing import TypedDict

import numpy as np

from eagerflow.core.tensor import Operand, TensorLike

NUMBERS = (int, float, np.integer, np.floating)


class CommonOptions(TypedDict, total=False):
    """The keywords that every built-in optimizer passes on to `Optimizer`."""

    clipnorm: TensorLike | None
    clipvalue: TensorLike | None
    global_clipnorm: TensorLike | None
    use_ema: bool
    ema_momentum: TensorLike
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | Operand | None
    gradient_accumulation_steps: int | None
    name: str | None
    use_locking: bool
    lazy: bool


class Options(CommonOptions, total=False):
    """`CommonOptions` and `weight_decay`, for all optimizers but AdamW, which names that itself."""

    weight_decay: TensorLike | None


def is_clipping(limit: TensorLike) -> bool:
    """Numbers up to zero turn clipping off. A tensor's value is not looked at."""
    return not (isinstance(limit, NUMBERS) and limit <= 0)


def is_zero(value: TensorLike) -> bool:
    return isinstance(value, NUMBERS) and value == 0


def require_within(name: str, value: TensorLike, low: float, high: float) -> None:
    """Checks a hyperparameter that is a Python number. A tensor's value is not looked at."""
    if isinstance(value, NUMBERS) and not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}.")
