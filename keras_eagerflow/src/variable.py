"""A Keras variable that is one of eagerflow's too."""

from __future__ import annotations

from contextlib import nullcontext

import eagerflow as tf
from eagerflow.core.op import AnyOp, Attrs, Inputs
from eagerflow.core.shapes import ShapeLike
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.variables.variable import Constraint, Origin
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import convert_to_tensor


class DTypeName(str):
    """A dtype that is a string, for Keras, and has the attributes of a `DType`, for eagerflow."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(tf.as_dtype(self), name)

    def __reduce__(self) -> tuple[object, ...]:
        return str, (str.__str__(self),)


class Variable(private.VariableHooks, private.Variable, tf.Variable):
    """Keeps its data in `master`, a plain variable. Where the bases differ, it acts as Keras's."""

    def make_master(self, value: Tensor) -> tf.Variable:
        # Draws read their seeds on the host.
        with tf.device("/CPU:0") if self.name == "seed_generator_state" else nullcontext():
            start = convert_to_tensor(value, self.stored_dtype)
            return tf.Variable(start, self._trainable, name=self.path, constraint=self._constraint)

    def converted(self, value: TensorLike, dtype: str | None) -> Tensor:
        return convert_to_tensor(value, dtype)

    def _master_copy(self) -> tf.Variable:
        if self.master is None:
            raise tf.errors.FailedPreconditionError(
                f"{self.path} was made in a StatelessScope, and has no value until that ends."
            )
        return self.master

    @property
    def _handle(self) -> Tensor:
        return self._master_copy()._handle

    @property
    def _origin(self) -> Origin:  # type: ignore[override]
        return self._master_copy()._origin

    def __setattr__(self, name: str, value: bool | Constraint | ShapeLike) -> None:
        """Keeps the attributes that both base classes use in a form that suits eagerflow's."""
        if name == "_shape" and value is not None:
            value = tf.TensorShape(value)  # type: ignore[arg-type]
        elif name in ("_trainable", "_constraint") and self.master is not None:
            setattr(self.master, name, value)
        super().__setattr__(name, value)

    @property
    def dtype(self) -> DTypeName:  # type: ignore[override]
        return DTypeName(super().dtype)

    @property
    def read_dtype(self) -> tf.DType:
        return tf.as_dtype(super().dtype)

    def _as_tensor(self) -> Tensor:
        return self.current._as_tensor()

    def _is_direct(self) -> bool:
        """Whether reads and writes go to `master`, and not to a value of a `StatelessScope`."""
        return self.master is not None and not private.in_stateless_scope()

    def _read_part(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Tensor:
        return self.autocast(self.master._read_part(op, inputs, attrs))

    def _gather(self, indices: Tensor, axis: int, batch_dims: int) -> Tensor:
        if self._is_direct():  # so only those rows are cast, and the gradient stays sparse
            return super()._gather(indices, axis, batch_dims)
        return tf.gather(self.current, indices, axis=axis, batch_dims=batch_dims)

    def _dims(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def _operand(self, op: AnyOp, value: TensorLike) -> Tensor:
        return convert_to_tensor(value, self.stored_dtype)

    def assign_add(self, value: TensorLike) -> TensorLike:  # type: ignore[override]
        delta = convert_to_tensor(value, self.stored_dtype)
        if self._is_direct() and delta.shape == self.shape:  # in place, and in the stored dtype
            return self.master.assign_add(delta)
        return super().assign_add(delta)

    # In Keras, `x += y` rebinds the name.
    __iadd__, __isub__ = private.Variable.__add__, private.Variable.__sub__
    __imul__, __itruediv__ = private.Variable.__mul__, private.Variable.__truediv__
    __ipow__ = private.Variable.__pow__

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
