"""Running averages for reports. Their state is variables, so they can be saved and traced."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from eagerflow import dtypes, math, nn
from eagerflow.array.casting import cast
from eagerflow.array.creation import zeros
from eagerflow.array.shaping import broadcast_to, reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import backend, initializers
from eagerflow.keras.initializers import InitializerLike
from eagerflow.keras.losses import (
    aligned,
    binary_crossentropy,
    categorical_crossentropy,
    class_numbers,
    mean_absolute_error,
    mean_squared_error,
    sparse_categorical_crossentropy,
    weights_for,
)
from eagerflow.variables.module import Module, snake_case
from eagerflow.variables.variable import Variable

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "BinaryCrossentropy",
    "CategoricalAccuracy",
    "CategoricalCrossentropy",
    "Mean",
    "MeanAbsoluteError",
    "MeanMetricWrapper",
    "MeanSquaredError",
    "Metric",
    "Precision",
    "Recall",
    "RootMeanSquaredError",
    "SparseCategoricalAccuracy",
    "SparseCategoricalCrossentropy",
    "SparseTopKCategoricalAccuracy",
    "Sum",
    "binary_accuracy",
    "binary_crossentropy",
    "categorical_accuracy",
    "categorical_crossentropy",
    "mean_absolute_error",
    "mean_squared_error",
    "sparse_categorical_accuracy",
    "sparse_categorical_crossentropy",
    "sparse_top_k_categorical_accuracy",
]


class Metric(Module):
    """The base class. A subclass makes its state with `add_weight`, and defines `update_state`
    and `result`. Calling a metric does both.
    """

    _holds_weights = False  # so that a model's `get_weights` leaves its variables out

    def __init__(self, dtype: DTypeLike | None = None, name: str | None = None) -> None:
        self._name = name or snake_case(type(self).__name__)
        self.dtype = backend.dtype_or_floatx(dtype).name
        self._state: list[Variable] = []

    def add_weight(
        self,
        shape: TensorLike | str = (),
        initializer: InitializerLike = None,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Variable:
        """A new variable of the state, zero by default. The name may come first."""
        if isinstance(shape, str):
            name, shape = shape, ()
        dtype = self.dtype if dtype is None else dtype
        make = initializers.get(initializer or "zeros")
        variable = Variable(make(shape, dtype=dtype), trainable=False, name=name)
        self._state.append(variable)
        return variable

    add_variable = add_weight

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """Takes one more batch into account."""
        raise NotImplementedError(f"{type(self).__name__} must define update_state.")

    def result(self) -> Tensor:
        """The value for all batches since the last reset."""
        raise NotImplementedError(f"{type(self).__name__} must define result.")

    def reset_state(self) -> None:
        """Sets the state to zeros."""
        if type(self).reset_states is not Metric.reset_states:  # a subclass written for Keras 2
            return self.reset_states()
        self._zero_state()

    def reset_states(self) -> None:
        """Keras 2's name for `reset_state`."""
        if type(self).reset_states is Metric.reset_states:
            return self.reset_state()
        self._zero_state()

    def _zero_state(self) -> None:
        for variable in self.variables:
            variable.assign(zeros(variable.shape, variable.dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self.update_state(*args, **kwargs)
        return self.result()


def _per_sample(
    values: TensorLike, sample_weight: TensorLike | None, dtype: str
) -> tuple[Tensor, Tensor | None]:
    """Weighted values, with the axes that the weights lack averaged away, and the weights."""
    x = cast(values, dtype)
    weights = None if sample_weight is None else cast(sample_weight, dtype)
    rank = 1
    if weights is not None and weights.ndim > 1:
        rank = weights.ndim - 1 if weights.shape[-1] == 1 else weights.ndim
    if x.ndim > rank:
        x = math.reduce_mean(x, list(range(rank, x.ndim)))
    if weights is None:
        return x, None
    weights = broadcast_to(weights_for(x, weights), x.shape)
    return x * weights, weights


class Sum(Metric):
    """The weighted sum of all values."""

    def __init__(self, name: str = "sum", dtype: DTypeLike | None = None) -> None:
        super().__init__(dtype, name)
        self.total = self.add_weight(name="total")

    def update_state(self, values: TensorLike, sample_weight: TensorLike | None = None) -> None:
        """Adds values."""
        x = cast(values, self.dtype)
        if sample_weight is not None:
            x = x * weights_for(x, sample_weight)
        self.total.assign_add(math.reduce_sum(x))

    def result(self) -> Tensor:
        """The sum."""
        return self.total.read_value()


class Mean(Metric):
    """The weighted mean of all values. Without weights, each row counts once, whatever its size."""

    def __init__(self, name: str = "mean", dtype: DTypeLike | None = None) -> None:
        super().__init__(dtype, name)
        self.total, self.count = self.add_weight(name="total"), self.add_weight(name="count")

    def update_state(self, values: TensorLike, sample_weight: TensorLike | None = None) -> None:
        """Adds values."""
        x, weights = _per_sample(values, sample_weight, self.dtype)
        self.total.assign_add(math.reduce_sum(x))
        self.count.assign_add(x._array.size if weights is None else math.reduce_sum(weights))

    def result(self) -> Tensor:
        """The mean, or 0 before any value."""
        return math.divide_no_nan(self.total, self.count)


class MeanMetricWrapper(Mean):
    """The mean of `fn(y_true, y_pred, **kwargs)`."""

    def __init__(
        self,
        fn: Callable[..., TensorLike],
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(name or getattr(fn, "__name__", snake_case(type(fn).__name__)), dtype)
        self._function = functools.partial(fn, **kwargs)

    def update_state(  # type: ignore[override]
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        """Adds a batch."""
        y_pred = as_tensor(y_pred)
        y_pred = cast(y_pred, self.dtype) if y_pred.dtype.is_floating else y_pred
        super().update_state(self._function(as_tensor(y_true), y_pred), sample_weight)


def _as_floats(matches: Tensor) -> Tensor:
    return cast(matches, backend.floatx())


def _accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    y_true, y_pred = aligned(y_true, cast(y_pred, dtypes.float64))
    return _as_floats(math.equal(y_true, y_pred))  # unlike `==`, it raises if the shapes do not fit


def binary_accuracy(y_true: TensorLike, y_pred: TensorLike, threshold: float = 0.5) -> Tensor:
    """1 where `y_pred > threshold` equals the label, and 0 elsewhere."""
    return _accuracy(y_true, as_tensor(y_pred) > threshold)


def _class_scores(y_pred: TensorLike) -> Tensor:
    scores = as_tensor(y_pred)
    if not scores.ndim:
        raise ValueError(
            "The predictions must have a last axis with a score for each class, but they are a "
            "scalar. For one probability, use binary_accuracy."
        )
    return scores


def sparse_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """1 where the highest prediction is that for the class number, and 0 elsewhere."""
    scores = _class_scores(y_pred)
    labels = class_numbers(y_true, scores.ndim)
    if labels.shape != scores.shape[:-1]:
        raise ValueError(
            f"Class numbers of {labels.shape} do not fit predictions of {scores.shape}."
        )
    return _as_floats(math.argmax(scores, -1, labels.dtype) == labels)


def categorical_accuracy(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """1 where the highest prediction is that for the one-hot label's class, and 0 elsewhere."""
    y_true, y_pred = as_tensor(y_true), _class_scores(y_pred)
    if y_true.ndim < y_pred.ndim:
        raise ValueError(
            f"Labels of {y_true.shape} do not fit predictions of {y_pred.shape}. For class "
            "numbers, use the sparse form."
        )
    return sparse_categorical_accuracy(math.argmax(y_true, -1), y_pred)


def sparse_top_k_categorical_accuracy(y_true: TensorLike, y_pred: TensorLike, k: int = 5) -> Tensor:
    """1 where the class number is among the `k` highest predictions."""
    scores = _class_scores(y_pred)
    labels = class_numbers(y_true, scores.ndim)
    found = nn.in_top_k(reshape(labels, [-1]), reshape(scores, [-1, scores.shape[-1]]), k)
    return _as_floats(reshape(found, labels.shape))


def _mean_of(title: str, function: Callable[..., Tensor]) -> Any:
    def __init__(
        self: MeanMetricWrapper,
        name: str = snake_case(title),
        dtype: DTypeLike | None = None,
        **options: object,
    ) -> None:
        inspect.signature(function).bind(None, None, **options)
        MeanMetricWrapper.__init__(self, function, name, dtype, **options)

    doc = f"The mean of `{function.__name__.lstrip('_')}`, whose options it takes by keyword."
    return type(
        title, (MeanMetricWrapper,), {"__init__": __init__, "__doc__": doc, "__module__": __name__}
    )


Accuracy = _mean_of("Accuracy", _accuracy)
BinaryAccuracy = _mean_of("BinaryAccuracy", binary_accuracy)
CategoricalAccuracy = _mean_of("CategoricalAccuracy", categorical_accuracy)
SparseCategoricalAccuracy = _mean_of("SparseCategoricalAccuracy", sparse_categorical_accuracy)
MeanSquaredError = _mean_of("MeanSquaredError", mean_squared_error)
MeanAbsoluteError = _mean_of("MeanAbsoluteError", mean_absolute_error)
BinaryCrossentropy = _mean_of("BinaryCrossentropy", binary_crossentropy)
CategoricalCrossentropy = _mean_of("CategoricalCrossentropy", categorical_crossentropy)


class SparseCategoricalCrossentropy(MeanMetricWrapper):
    """The mean of `sparse_categorical_crossentropy`."""

    def __init__(
        self,
        name: str = "sparse_categorical_crossentropy",
        dtype: DTypeLike | None = None,
        from_logits: bool = False,
        *,
        axis: int = -1,
    ) -> None:
        super().__init__(
            sparse_categorical_crossentropy, name, dtype, from_logits=from_logits, axis=axis
        )


class SparseTopKCategoricalAccuracy(MeanMetricWrapper):
    """The mean of `sparse_top_k_categorical_accuracy`."""

    def __init__(
        self,
        k: int = 5,
        name: str = "sparse_top_k_categorical_accuracy",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(sparse_top_k_categorical_accuracy, name, dtype, k=k)


class RootMeanSquaredError(Mean):
    """The root of the mean squared error."""

    def __init__(
        self, name: str = "root_mean_squared_error", dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(name, dtype)

    def update_state(  # type: ignore[override]
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        """Adds a batch."""
        errors = math.squared_difference(*aligned(y_true, cast(y_pred, self.dtype)))
        super().update_state(errors, sample_weight)

    def result(self) -> Tensor:
        """The root of the mean squared error since the last reset."""
        return math.sqrt(super().result())


class _TruePositiveRatio(Metric):
    _divides_by_labels: bool  # by the number of true labels, or else of positive predictions

    def __init__(
        self,
        thresholds: float | None = None,
        *,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(dtype, name)
        if not isinstance(thresholds, int | float | None):
            raise ValueError(f"thresholds must be one number, not {thresholds!r:.80}.")
        self.threshold = 0.5 if thresholds is None else thresholds
        self.total, self.count = self.add_weight(name="total"), self.add_weight(name="count")

    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        """Adds a batch."""
        y_true, y_pred = aligned(y_true, cast(y_pred, self.dtype))
        true, predicted = y_true != 0.0, y_pred > self.threshold
        weights = 1.0 if sample_weight is None else weights_for(y_pred, sample_weight)
        self.total.assign_add(math.reduce_sum(cast(true & predicted, self.dtype) * weights))
        counted = true if self._divides_by_labels else predicted
        self.count.assign_add(math.reduce_sum(cast(counted, self.dtype) * weights))

    def result(self) -> Tensor:
        """The share, or 0 if nothing has been counted."""
        return math.divide_no_nan(self.total, self.count)


class Precision(_TruePositiveRatio):
    """Of the predictions above a threshold (0.5 by default), the share whose label is true."""

    _divides_by_labels = False


class Recall(_TruePositiveRatio):
    """Of the true labels, the share whose prediction is above a threshold (0.5 by default)."""

    _divides_by_labels = True
