"""Reads the arguments that many layers take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from eagerflow.keras import initializers
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.regularizers import RegularizerLike
from eagerflow.variables.variable import Constraint, Variable

Sizes: TypeAlias = int | Sequence[int]


def require_positive(**sizes: Sizes) -> None:
    """Checks the sizes that a layer was given."""
    for name, size in sizes.items():
        numbers = size if isinstance(size, Sequence) else [size]
        if not all(hasattr(n, "__index__") and n > 0 for n in numbers):
            raise ValueError(f"{name} must be a positive integer, not {size!r:.80}.")


def is_channels_first(data_format: str | None) -> bool:
    """Reads Keras's `data_format`."""
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(
            f"data_format must be channels_last or channels_first: {data_format!r:.80}."
        )
    return data_format == "channels_first"


def weight_options(
    initializer: InitializerLike,
    regularizer: RegularizerLike = None,
    constraint: Constraint | None = None,
    *,
    trainable: bool = True,
    autocast: bool = True,
) -> Callable[[Layer, str, Sequence[int | None]], Variable]:
    """A function from a layer, a name and a shape to a new weight with these options."""
    return functools.partial(
        Layer.add_weight,
        initializer=initializers.get(initializer),
        regularizer=regularizer,
        constraint=constraint,
        trainable=trainable,
        autocast=autocast,
    )
