"""Where a model that is built from symbols starts."""

from __future__ import annotations

from typing import Any

from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import TensorLike
from eagerflow.keras import backend
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.symbols import Call, KerasTensor


class InputLayer(Layer):
    """Declares a model's input. `shape` leaves out the batch, and may hold None."""

    def __init__(
        self,
        shape: Any = None,
        batch_size: int | None = None,
        dtype: Any = None,
        *,
        batch_shape: Any = None,
        input_shape: Any = None,
        batch_input_shape: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        shape = input_shape if shape is None else shape
        batch_shape = batch_shape or batch_input_shape
        if (shape is None) == (batch_shape is None):
            raise ValueError("An input takes either shape or batch_shape.")
        sizes = batch_shape or (batch_size, *([shape] if isinstance(shape, int) else shape))
        symbol = KerasTensor(sizes, backend.floatx() if dtype is None else dtype, self.name)
        symbol._call = Call(self, ((), {}), [symbol])
        self._symbols, self._output_shapes, self.built = (symbol, symbol), TensorShape(sizes), True

    def call(self, inputs: TensorLike) -> TensorLike:
        return inputs


def Input(
    shape: Any = None,
    batch_size: int | None = None,
    dtype: Any = None,
    *,
    batch_shape: Any = None,
    name: str | None = None,
) -> KerasTensor:
    """A symbol for a model's input. Call layers on it, and give both ends to `Model`."""
    return InputLayer(shape, batch_size, dtype, batch_shape=batch_shape, name=name).output
