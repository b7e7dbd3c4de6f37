"""Losses: functions for each example, and classes that also weigh and reduce them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from eagerflow import dtypes, math, nn
from eagerflow.array.casting import cast
from eagerflow.array.selecting import keep_where, one_hot, where
from eagerflow.array.shaping import move_axis, reshape, squeeze
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_tensor
from eagerflow.core.elementwise import operands
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.keras import backend
from eagerflow.keras.activations import logits_of
from eagerflow.keras.backend import epsilon
from eagerflow.keras.lookup import by_name
from eagerflow.math.clipping import clip_by_value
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


def aligned(y_true: TensorLike, y_pred: TensorLike) -> tuple[Tensor, Tensor]:
    """Labels and predictions in one float dtype. A spare last axis of size 1 is evened out."""
    y_pred = as_tensor(y_pred)
    y_pred = y_pred if y_pred.dtype.is_floating else cast(y_pred, backend.floatx())
    labels: Tensor = cast(y_true, y_pred.dtype)
    if labels.ndim == y_pred.ndim + 1 and labels.shape[-1] == 1:
        return (labels, y_pred[..., None]) if y_pred.ndim == 1 else (labels[..., 0], y_pred)
    if y_pred.ndim == labels.ndim + 1 and y_pred.shape[-1] == 1:
        return (labels[..., None], y_pred) if labels.ndim == 1 else (labels, y_pred[..., 0])
    return labels, y_pred


def _mean_of_last_axis(x: Tensor) -> Tensor:
    return math.reduce_mean(x, -1) if x.ndim else x


def _clipped(x: Tensor) -> Tensor:
    return clip_by_value(x, epsilon(), 1 - epsilon())


# The elementwise part of each loss is one op.
@in_one_pass("SquaredError")
def _squared_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return math.square(y_pred - y_true)


@in_one_pass("AbsoluteError")
def _absolute_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return math.abs(y_pred - y_true)


@in_one_pass("RelativeError")
def _relative_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    return math.abs(y_pred - y_true) / math.maximum(math.abs(y_true), epsilon())


@in_one_pass("SquaredLogarithmicError")
def _squared_logarithmic_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    log_true, log_pred = (math.log1p(math.maximum(y, epsilon())) for y in (y_true, y_pred))
    return math.square(log_pred - log_true)


@in_one_pass("HuberLoss")
def _huber(y_true: Tensor, y_pred: Tensor, delta: Tensor) -> Tensor:
    size = math.abs(y_pred - y_true)
    return where(size <= delta, 0.5 * math.square(size), delta * (size - 0.5 * delta))


@in_one_pass("HingeLoss", dtypes.BOOL, dtypes.FLOAT, dtypes.FLOAT)
def _hinge(are_binary: Tensor, y_true: Tensor, y_pred: Tensor) -> Tensor:
    signs = where(are_binary, 2.0 * y_true - 1.0, y_true)
    return math.maximum(1.0 - signs * y_pred, 0.0)


@in_one_pass("RelativeEntropy")
def _relative_entropy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    y_true, y_pred = (clip_by_value(y, epsilon(), 1.0) for y in (y_true, y_pred))
    return y_true * math.log(y_true / y_pred)


@in_one_pass("BinaryCrossEntropy")
def _binary_cross_entropy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    p = _clipped(y_pred)
    return -(y_true * math.log(p) + (1.0 - y_true) * math.log(1.0 - p))


@in_one_pass("CategoricalLogLikelihood")
def _log_likelihood(y_true: Tensor, y_pred: Tensor, total: Tensor) -> Tensor:
    return y_true * math.log(_clipped(y_pred / total))


@in_one_pass("ClippedLog")
def _clipped_log(y_pred: Tensor) -> Tensor:
    return math.log(_clipped(y_pred))


def mean_squared_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `(y_true - y_pred) ** 2` over the last axis."""
    return _mean_of_last_axis(_squared_error(*aligned(y_true, y_pred)))


def mean_absolute_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `abs(y_true - y_pred)` over the last axis."""
    return _mean_of_last_axis(_absolute_error(*aligned(y_true, y_pred)))


def mean_absolute_percentage_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `100 * abs(y_true - y_pred) / abs(y_true)` over the last axis."""
    return 100.0 * _mean_of_last_axis(_relative_error(*aligned(y_true, y_pred)))


def mean_squared_logarithmic_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean_squared_error` of `log(1 + y)`."""
    return _mean_of_last_axis(_squared_logarithmic_error(*aligned(y_true, y_pred)))


def huber(y_true: TensorLike, y_pred: TensorLike, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond: the mean over the last axis."""
    return _mean_of_last_axis(_huber(*operands("HuberLoss", (*aligned(y_true, y_pred), delta))))


def hinge(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `max(1 - y_true * y_pred, 0)`, for labels of -1 and 1, or of 0 and 1."""
    y_true, y_pred = aligned(y_true, y_pred)
    are_binary = math.reduce_all((y_true == 0.0) | (y_true == 1.0))
    return _mean_of_last_axis(_hinge(are_binary, y_true, y_pred))


def kl_divergence(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The sum of `y_true * log(y_true / y_pred)` over the last axis."""
    return math.reduce_sum(_relative_entropy(*aligned(y_true, y_pred)), -1)


def cosine_similarity(y_true: TensorLike, y_pred: TensorLike, axis: int = -1) -> Tensor:
    """Minus the cosine of the angle between the two, so that less is better."""
    y_true, y_pred = (math.l2_normalize(y, axis, epsilon() ** 2) for y in aligned(y_true, y_pred))
    return -math.reduce_sum(y_true * y_pred, axis)


def binary_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """The mean over `axis` of the cross-entropy between labels from 0 to 1 and predictions."""
    logits = y_pred if from_logits else logits_of(y_pred, "sigmoid")
    y_true, y_pred = aligned(y_true, y_pred if logits is None else logits)
    if y_true.shape != y_pred.shape:
        raise ValueError(f"Labels of {y_true.shape} do not fit predictions of {y_pred.shape}.")
    if label_smoothing:
        y_true = y_true * (1.0 - label_smoothing) + 0.5 * label_smoothing
    if logits is None:
        losses = _binary_cross_entropy(y_true, y_pred)
    else:
        losses = nn.sigmoid_cross_entropy_with_logits(y_true, y_pred)
    return math.reduce_mean(losses, axis) if losses.ndim else losses


def _class_logits(y_pred: TensorLike, from_logits: bool, axis: int) -> tuple[Tensor, bool]:
    """The predictions with their classes last, as logits where known; and whether they are."""
    x = as_tensor(y_pred)
    if not x.ndim:
        raise ValueError("The predictions need an axis for the classes.")
    logits = x if from_logits else logits_of(x, axis % x.ndim)
    return move_axis(x if logits is None else logits, axis, -1), logits is not None


def categorical_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """The cross-entropy between one-hot labels and predictions, whose classes are along `axis`."""
    x, are_logits = _class_logits(y_pred, from_logits, axis)
    labels = cast(y_true, x.dtype)
    if labels.ndim == x.ndim:
        labels = move_axis(labels, axis, -1)
    if labels.shape != x.shape:
        raise ValueError(
            f"Labels of {labels.shape} do not fit predictions of {x.shape}. For class numbers, "
            "use the sparse form."
        )
    if label_smoothing:
        labels = labels * (1.0 - label_smoothing) + label_smoothing / x.shape[-1]
    if are_logits:
        return nn.softmax_cross_entropy_with_logits(labels, x)
    return -math.reduce_sum(_log_likelihood(labels, x, math.reduce_sum(x, -1, keepdims=True)), -1)


def class_numbers(y_true: TensorLike, rank: int) -> Tensor:
    """Labels as integers, for predictions of this rank."""
    labels = as_tensor(y_true)
    labels = squeeze(labels, -1) if labels.ndim == rank and labels.shape[-1] == 1 else labels
    return labels if labels.dtype in dtypes.INDEX else cast(labels, dtypes.int64)


def sparse_categorical_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    from_logits: bool = False,
    ignore_class: int | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy between class numbers and predictions, whose classes are along `axis`.

    Labels that equal `ignore_class` have a loss of 0.
    """
    x, are_logits = _class_logits(y_pred, from_logits, axis)
    given = class_numbers(y_true, x.ndim)
    labels = given if ignore_class is None else keep_where(given != ignore_class, given)
    if label_smoothing:
        hot = one_hot(labels, x.shape[-1], dtype=x.dtype)
        losses = categorical_crossentropy(hot, x, are_logits, label_smoothing)
    else:
        logits = x if are_logits else _clipped_log(x)
        losses = nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    return losses if ignore_class is None else keep_where(given != ignore_class, losses)


MSE = mse = mean_squared_error
MAE = mae = mean_absolute_error
MAPE = mape = mean_absolute_percentage_error
MSLE = msle = mean_squared_logarithmic_error
KLD = kld = kl_divergence


class Reduction:
    """Keras 2's names for the values of `reduction`."""

    AUTO, NONE, SUM, SUM_OVER_BATCH_SIZE = "auto", "none", "sum", "sum_over_batch_size"


_DEFAULT = Reduction.SUM_OVER_BATCH_SIZE
_REDUCTIONS = (None, "none", "sum", "auto", _DEFAULT, "mean", "mean_with_sample_weight")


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
        reduction: str | None = _DEFAULT,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not isinstance(reduction, str | None) or not isinstance(name, str | None):
            title = type(self).__name__
            raise TypeError(f"Make the loss first, and then call it: {title}()(y_true, y_pred).")
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r:.80}.")
        self.name, self.reduction = name or snake_case(type(self).__name__), reduction
        self.dtype = backend.dtype_or_floatx(dtype).name

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The loss of each example."""
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred).")

    def _labels(self, y_true: TensorLike) -> Tensor:
        return cast(y_true, self.dtype)

    def _counted(self, y_true: Tensor, losses: Tensor) -> Tensor | None:
        """A mask of the losses that count towards the mean, or None if all do."""
        return None

    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> Tensor:
        labels = self._labels(y_true)
        losses = as_tensor(self.call(labels, cast(y_pred, self.dtype)))
        counted = self._counted(labels, losses)
        if sample_weight is not None:
            weights = weights_for(losses, sample_weight)
            losses = losses * weights
        if self.reduction in (None, "none"):
            return losses
        if self.reduction == "sum" or not losses._array.size:
            return math.reduce_sum(losses)
        if self.reduction == "mean_with_sample_weight" and sample_weight is not None:
            counted = weights if counted is None else counted * weights
        if counted is None:
            return math.reduce_mean(losses)
        return math.divide_no_nan(math.reduce_sum(losses), math.reduce_sum(counted))


def _class_for(title: str, function: Callable[..., Tensor], order: str, base: type = Loss) -> Any:
    """A loss whose constructor takes the function's options and `reduction`, in this order."""
    defaults = {k: p.default for k, p in inspect.signature(function).parameters.items()}
    name = {"Huber": "huber_loss"}.get(title, function.__name__)
    defaults |= {"reduction": _DEFAULT, "name": name, "dtype": None}
    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, [*order.split(), "name", "dtype"]
    signature = inspect.Signature([inspect.Parameter(k, kind, default=defaults[k]) for k in names])
    options = [each for each in order.split() if each != "reduction"]

    def __init__(self: Loss, *args: object, **kwargs: object) -> None:
        given = {**defaults, **signature.bind(*args, **kwargs).arguments}
        Loss.__init__(self, given["name"], given["reduction"], given["dtype"])
        vars(self).update({option: given[option] for option in options})

    def call(self: Loss, y_true: Tensor, y_pred: Tensor) -> Tensor:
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
        labels = class_numbers(y_true, losses.ndim + 1)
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


def get(
    identifier: str | Callable[..., Tensor] | type[Loss] | None,
) -> Callable[..., Tensor] | None:
    """The loss of this name."""
    return by_name(identifier, globals(), "loss")
