"""Where a model that is built from symbols starts."""

from __future__ import annotations

from eagerflow.core.shapes import TensorShape
from eagerflow.core.tensor import TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import backend
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.symbols import Call, InputShape, KerasTensor


class InputLayer(Layer):
    """Declares a model's input. `shape` leaves out the batch, and may hold None."""

    def __init__(
        self,
        shape: InputShape | int | None = None,
        batch_size: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        batch_shape: InputShape | None = None,
        input_shape: InputShape | None = None,
        batch_input_shape: InputShape | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        shape = input_shape if shape is None else shape
        batch_shape = batch_shape or batch_input_shape
        if shape is not None and batch_shape is None:
            batch_shape = (batch_size, shape) if isinstance(shape, int) else (batch_size, *shape)
        elif shape is not None or batch_shape is None:
            raise ValueError("An input takes either shape or batch_shape.")
        symbol = KerasTensor(batch_shape, backend.dtype_or_floatx(dtype), self.name)
        symbol._call = Call(self, ((), {}), [symbol])
        self._symbols, self._output_shapes = (symbol, symbol), TensorShape(batch_shape)
        self.built = True

    def call(self, inputs: TensorLike) -> TensorLike:
        return inputs


def Input(
    shape: InputShape | int | None = None,
    batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    batch_shape: InputShape | None = None,
    name: str | None = None,
) -> KerasTensor:
    """A symbol for a model's input. Call layers on it, and give both ends to `Model`."""
    return InputLayer(shape, batch_size, dtype, batch_shape=batch_shape, name=name).output
