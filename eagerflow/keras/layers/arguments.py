"""Reads the arguments that many layers take."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from eagerflow.keras import initializers
from eagerflow.keras.layers.base import Layer


def require_positive(**sizes: Any) -> None:
    """Checks the sizes that a layer was given."""
    for name, size in sizes.items():
        if not all(
            hasattr(n, "__index__") and n > 0
            for n in (size if isinstance(size, Sequence) else [size])
        ):
            raise ValueError(f"{name} must be a positive integer, not {size!r:.80}.")


def is_channels_first(data_format: str | None) -> bool:
    """Reads Keras's `data_format`."""
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(
            f"data_format must be channels_last or channels_first: {data_format!r:.80}."
        )
    return data_format == "channels_first"


def weight_options(
    initializer: Any, regularizer: Any = None, constraint: Any = None, **more: Any
) -> Any:
    """A function from a layer, a name and a shape to a new weight with these options."""
    options = {"initializer": initializers.get(initializer), "regularizer": regularizer}
    return functools.partial(Layer.add_weight, constraint=constraint, **options, **more)
