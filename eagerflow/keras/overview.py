"""The table that `Model.summary` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator

from eagerflow.core.shapes import TensorShape
from eagerflow.keras.layers import Layer
from eagerflow.nest import Structure

_HEADINGS = ("Layer (type)", "Output shape", "Params", "Trainable")


def _shown(shapes: Structure) -> str:
    if shapes is None:
        return "?"
    if isinstance(shapes, TensorShape):
        return str((None, *shapes[1:]) if shapes.rank else ())
    parts = shapes.values() if isinstance(shapes, dict) else shapes
    return f"[{', '.join(map(_shown, parts))}]"


def _rows(layers: list[Layer], indent: str, expands: bool) -> Iterator[tuple[str, ...]]:
    for layer in layers:
        count = f"{layer.count_params():,}" if layer.built else "0 (unbuilt)"
        title = f"{indent}{layer.name} ({type(layer).__name__})"
        yield title, _shown(layer._output_shapes), count, "Y" if layer.trainable else "N"
        if expands and hasattr(layer, "summary") and hasattr(layer, "layers"):
            yield from _rows(layer.layers, indent + "  ", expands)


def overview(
    model: Layer, layers: list[Layer], line_length: int, expands: bool, shows_trainable: bool
) -> str:
    """A line for each layer, and the totals."""
    rows = [_HEADINGS, *_rows(layers, "", expands)]
    columns = list(zip(*rows, strict=True))[: 4 if shows_trainable else 3]
    widths = [max(max(map(len, each)) + 2, line_length // len(columns)) for each in columns]
    heading, *table = ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total, rule = model.count_params(), "-" * sum(widths)
    trainable = sum(math.prod(variable.shape) for variable in model.trainable_weights)
    counts = {"Total": total, "Trainable": trainable, "Non-trainable": total - trainable}
    totals = [f"{label} params: {count:,}" for label, count in counts.items()]
    return "\n".join([f'Model: "{model.name}"', heading, rule, *table, rule, *totals])
