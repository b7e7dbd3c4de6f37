"""Changes to Keras's own layers, where the functions of a back end do not reach."""

from __future__ import annotations

import functools
from collections.abc import Callable

from eagerflow.core.tensor import Tensor
from keras_eagerflow.src import private, rnn
from keras_eagerflow.src.ops.conversion import decline
from keras_eagerflow.src.ops.core import cast
from keras_eagerflow.src.ops.nn.layers import batch_normalized

_OF_TENSORFLOW = "HashedCrossing Hashing IntegerLookup StringLookup TextVectorization".split()


def _declining(name: str) -> Callable[..., None]:
    def __init__(self: object, *args: object, **kwargs: object) -> None:
        decline(f"{name}, which runs on TensorFlow")

    return __init__


def _without_float8(quantize: Callable[..., None]) -> Callable[..., None]:
    """Makes `quantize` refuse float8 before it changes the layer, and not at the next call."""

    @functools.wraps(quantize)
    def checked(self: object, mode: str | None = None, *args: object, **kwargs: object) -> None:
        if "float8" in (mode, getattr(kwargs.get("config"), "mode", None)):
            decline("float8 tensors")
        quantize(self, mode, *args, **kwargs)

    return checked


def _in_one_op(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes batch normalisation one op in training. Keras's two ops have a slower gradient."""

    @functools.wraps(call)
    def fused(
        self: private.Keras,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        is_usual = private.is_builtin(type(self), "BatchNormalization")
        if (
            not (is_usual and training and self.trainable and mask is None)
            or self.renorm
            or self.synchronized
        ):
            return call(self, inputs, training, mask)
        y, *moments = batch_normalized(
            inputs,
            self.axis,
            self.gamma if self.scale else None,
            self.beta if self.center else None,
            self.epsilon,
        )
        for average, latest in zip((self.moving_mean, self.moving_variance), moments, strict=True):
            average.assign(
                cast(average, latest.dtype) * self.momentum + latest * (1 - self.momentum)
            )
        return cast(y, self.compute_dtype)

    return fused


def amend(cls: private.Keras) -> None:
    """Applies the changes that concern this class of layer. It runs when the class is defined."""
    if private.is_builtin(cls, "LSTM", "GRU"):
        cls.inner_loop = rnn.with_zeros_for_masks(cls.inner_loop)
    elif private.is_builtin(cls, "BatchNormalization"):
        cls.call = _in_one_op(cls.call)
    elif private.is_builtin(cls, *_OF_TENSORFLOW):
        cls.__init__ = _declining(cls.__name__)
    if "quantize" in vars(cls):
        cls.quantize = _without_float8(cls.quantize)
