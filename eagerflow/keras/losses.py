"""Losses: functions for each example, and classes that also weigh and reduce them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras import backend, loss_functions
from eagerflow.keras.lookup import by_name
from eagerflow.keras.loss_functions import (
    binary_crossentropy,
    categorical_crossentropy,
    cosine_similarity,
    hinge,
    huber,
    kl_divergence,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_error,
    mean_squared_logarithmic_error,
    sparse_categorical_crossentropy,
)
from eagerflow.math import divide_no_nan, reduce_mean, reduce_sum
from eagerflow.variables.module import snake_case

__all__ = [
    "KLD",
    "MAE",
    "MAPE",
    "MSE",
    "MSLE",
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "CosineSimilarity",
    "Hinge",
    "Huber",
    "KLDivergence",
    "Loss",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Reduction",
    "SparseCategoricalCrossentropy",
    "binary_crossentropy",
    "categorical_crossentropy",
    "cosine_similarity",
    "get",
    "hinge",
    "huber",
    "kl_divergence",
    "kld",
    "mae",
    "mape",
    "mean_absolute_error",
    "mean_absolute_percentage_error",
    "mean_squared_error",
    "mean_squared_logarithmic_error",
    "mse",
    "msle",
    "sparse_categorical_crossentropy",
]

MSE = mse = mean_squared_error
MAE = mae = mean_absolute_error
MAPE = mape = mean_absolute_percentage_error
MSLE = msle = mean_squared_logarithmic_error
KLD = kld = kl_divergence


class Reduction:
    """Keras 2's names for the values of `reduction`."""

    AUTO, NONE, SUM, SUM_OVER_BATCH_SIZE = "auto", "none", "sum", "sum_over_batch_size"


_REDUCTIONS = (
    None,
    "none",
    "sum",
    "auto",
    "sum_over_batch_size",
    "mean",
    "mean_with_sample_weight",
)


def weights_for(values: Tensor, sample_weight: TensorLike) -> Tensor:
    """Weights that broadcast to `values` from its first axis on."""
    weights = cast(sample_weight, values.dtype)
    shape = weights._array.shape
    if len(shape) == values.ndim + 1 and shape[-1] == 1:
        return reshape(weights, shape[:-1])
    return reshape(weights, shape + (1,) * (values.ndim - len(shape))) if shape else weights


class Loss:
    """The base class. A subclass defines `call(y_true, y_pred)`, the loss of each example.

    `reduction` is "sum_over_batch_size" (or "mean"), "sum", "mean_with_sample_weight" or None.
    """

    def __init__(
        self,
        name: str | None = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> None:
        if not isinstance(reduction, str | None) or not isinstance(name, str | None):
            title = type(self).__name__
            raise TypeError(f"Make the loss first, and then call it: {title}()(y_true, y_pred).")
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r:.80}.")
        self.name, self.reduction = name or snake_case(type(self).__name__), reduction
        self.dtype = dtypes.as_dtype(backend.floatx() if dtype is None else dtype).name

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The loss of each example."""
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred).")

    def _labels(self, y_true: TensorLike) -> Tensor:
        return cast(y_true, self.dtype)

    def _counted(self, y_true: Tensor, losses: Tensor) -> Tensor | None:
        """One for each loss that counts and zero for the rest, unless all count."""
        return None

    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> Tensor:
        labels = self._labels(y_true)
        losses = as_tensor(self.call(labels, cast(y_pred, self.dtype)))
        counted = self._counted(labels, losses)
        if sample_weight is not None:
            losses = losses * (weights := weights_for(losses, sample_weight))
        if self.reduction in (None, "none"):
            return losses
        if self.reduction == "sum" or not losses._array.size:
            return reduce_sum(losses)
        if self.reduction == "mean_with_sample_weight" and sample_weight is not None:
            counted = weights if counted is None else counted * weights
        return (
            reduce_mean(losses)
            if counted is None
            else divide_no_nan(reduce_sum(losses), reduce_sum(counted))
        )


def _class_for(title: str, function: Callable[..., Tensor], order: str, base: type = Loss) -> Any:
    """A loss whose constructor takes the function's options and `reduction`, in this order."""
    defaults = {k: p.default for k, p in inspect.signature(function).parameters.items()}
    name = {"Huber": "huber_loss"}.get(title, function.__name__)
    defaults |= {"reduction": "sum_over_batch_size", "name": name, "dtype": None}
    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, [*order.split(), "name", "dtype"]
    signature = inspect.Signature([inspect.Parameter(k, kind, default=defaults[k]) for k in names])
    options = [each for each in order.split() if each != "reduction"]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**defaults, **signature.bind(*args, **kwargs).arguments}
        Loss.__init__(self, given["name"], given["reduction"], given["dtype"])
        vars(self).update({option: given[option] for option in options})

    def call(self: Any, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The loss of each example."""
        return function(y_true, y_pred, **{option: getattr(self, option) for option in options})

    doc = f"`{function.__name__}`, weighted and reduced."
    members = {"__init__": __init__, "call": call, "__signature__": signature, "__doc__": doc}
    return type(title, (base,), {**members, "__module__": __name__})


class _OnClassNumbers(Loss):
    ignore_class: int | None

    def _labels(self, y_true: TensorLike) -> Tensor:
        return as_tensor(y_true)

    def _counted(self, y_true: Tensor, losses: Tensor) -> Tensor | None:
        if self.ignore_class is None:
            return None
        labels = loss_functions.class_numbers(y_true, losses.ndim + 1)
        return cast(labels != self.ignore_class, losses.dtype)


MeanSquaredError = _class_for("MeanSquaredError", mse, "reduction")
MeanAbsoluteError = _class_for("MeanAbsoluteError", mae, "reduction")
MeanAbsolutePercentageError = _class_for("MeanAbsolutePercentageError", mape, "reduction")
MeanSquaredLogarithmicError = _class_for("MeanSquaredLogarithmicError", msle, "reduction")
KLDivergence = _class_for("KLDivergence", kld, "reduction")
Hinge = _class_for("Hinge", hinge, "reduction")
Huber = _class_for("Huber", huber, "delta reduction")
CosineSimilarity = _class_for("CosineSimilarity", cosine_similarity, "axis reduction")
_SMOOTHED = "from_logits label_smoothing axis reduction"
BinaryCrossentropy = _class_for("BinaryCrossentropy", binary_crossentropy, _SMOOTHED)
CategoricalCrossentropy = _class_for("CategoricalCrossentropy", categorical_crossentropy, _SMOOTHED)
SparseCategoricalCrossentropy = _class_for(
    "SparseCategoricalCrossentropy",
    sparse_categorical_crossentropy,
    "from_logits ignore_class reduction axis label_smoothing",
    _OnClassNumbers,
)


def get(identifier: Any) -> Callable[..., Tensor] | None:
    """The loss of this name."""
    return by_name(identifier, globals(), "loss")
