"""The loss of each example, as plain functions of `(y_true, y_pred)`."""

from __future__ import annotations

from eagerflow import dtypes, nn
from eagerflow.array.casting import cast
from eagerflow.array.selecting import keep_where, one_hot, where
from eagerflow.array.shaping import move_axis, squeeze
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.keras.activations import logits_of
from eagerflow.keras.backend import epsilon, floatx
from eagerflow.math import (
    abs,
    l2_normalize,
    log,
    log1p,
    maximum,
    reduce_all,
    reduce_mean,
    reduce_sum,
    square,
)
from eagerflow.math.clipping import clip_by_value


def alike(y_true: TensorLike, y_pred: TensorLike) -> tuple[Tensor, Tensor]:
    """Both in the predictions' dtype. An extra last axis of size 1 does not broadcast."""
    y_pred = as_tensor(y_pred)
    y_pred = y_pred if y_pred.dtype.is_floating else cast(y_pred, floatx())
    y_true = cast(y_true, y_pred.dtype)
    if y_true.ndim == y_pred.ndim + 1 and y_true.shape[-1] == 1:
        return (y_true, y_pred[..., None]) if y_pred.ndim == 1 else (y_true[..., 0], y_pred)
    if y_pred.ndim == y_true.ndim + 1 and y_pred.shape[-1] == 1:
        return (y_true[..., None], y_pred) if y_true.ndim == 1 else (y_true, y_pred[..., 0])
    return y_true, y_pred


def _last_mean(x: Tensor) -> Tensor:
    return reduce_mean(x, -1) if x.ndim else x


def _probabilities(x: Tensor) -> Tensor:
    return clip_by_value(x, epsilon(), 1 - epsilon())


def mean_squared_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `(y_true - y_pred) ** 2` over the last axis."""
    y_true, y_pred = alike(y_true, y_pred)
    return _last_mean(square(y_pred - y_true))


def mean_absolute_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `abs(y_true - y_pred)` over the last axis."""
    y_true, y_pred = alike(y_true, y_pred)
    return _last_mean(abs(y_pred - y_true))


def mean_absolute_percentage_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `100 * abs(y_true - y_pred) / abs(y_true)` over the last axis."""
    y_true, y_pred = alike(y_true, y_pred)
    return 100.0 * _last_mean(abs(y_pred - y_true) / maximum(abs(y_true), epsilon()))


def mean_squared_logarithmic_error(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """`mean_squared_error` of `log(1 + y)`."""
    return mean_squared_error(*[log1p(maximum(y, epsilon())) for y in alike(y_true, y_pred)])


def huber(y_true: TensorLike, y_pred: TensorLike, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond: the mean over the last axis."""
    y_true, y_pred = alike(y_true, y_pred)
    size = abs(y_pred - y_true)
    return _last_mean(where(size <= delta, 0.5 * square(size), delta * (size - 0.5 * delta)))


def hinge(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The mean of `max(1 - y_true * y_pred, 0)`, for labels of -1 and 1, or of 0 and 1."""
    y_true, y_pred = alike(y_true, y_pred)
    signs = where(reduce_all((y_true == 0.0) | (y_true == 1.0)), 2.0 * y_true - 1.0, y_true)
    return _last_mean(maximum(1.0 - signs * y_pred, 0.0))


def kl_divergence(y_true: TensorLike, y_pred: TensorLike) -> Tensor:
    """The sum of `y_true * log(y_true / y_pred)` over the last axis."""
    y_true, y_pred = (clip_by_value(y, epsilon(), 1.0) for y in alike(y_true, y_pred))
    return reduce_sum(y_true * log(y_true / y_pred), -1)


def cosine_similarity(y_true: TensorLike, y_pred: TensorLike, axis: int = -1) -> Tensor:
    """Minus the cosine of the angle between the two, so that less is better."""
    y_true, y_pred = (l2_normalize(y, axis, epsilon() ** 2) for y in alike(y_true, y_pred))
    return -reduce_sum(y_true * y_pred, axis)


def binary_crossentropy(
    y_true: TensorLike,
    y_pred: TensorLike,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """The mean over `axis` of the cross-entropy between labels from 0 to 1 and predictions."""
    logits = y_pred if from_logits else logits_of(y_pred, "sigmoid")
    y_true, y_pred = alike(y_true, y_pred if logits is None else logits)
    if y_true.shape != y_pred.shape:
        raise ValueError(f"Labels of {y_true.shape} do not fit predictions of {y_pred.shape}.")
    y_true = y_true * (1.0 - label_smoothing) + 0.5 * label_smoothing if label_smoothing else y_true
    if logits is None:
        p = _probabilities(y_pred)
        losses = -(y_true * log(p) + (1.0 - y_true) * log(1.0 - p))
    else:
        losses = nn.sigmoid_cross_entropy_with_logits(y_true, y_pred)
    return reduce_mean(losses, axis) if losses.ndim else losses


def _class_logits(y_pred: TensorLike, from_logits: bool, axis: int) -> tuple[Tensor, bool]:
    """With the classes last: the logits if there are any, and otherwise the probabilities."""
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
    if labels.ndim != x.ndim or (labels := move_axis(labels, axis, -1)).shape != x.shape:
        raise ValueError(
            f"Labels of {labels.shape} do not fit predictions of {x.shape}. For class numbers, "
            "use the sparse form."
        )
    if label_smoothing:
        labels = labels * (1.0 - label_smoothing) + label_smoothing / x.shape[-1]
    if are_logits:
        return nn.softmax_cross_entropy_with_logits(labels, x)
    return -reduce_sum(labels * log(_probabilities(x / reduce_sum(x, -1, keepdims=True))), -1)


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
    """The same for class numbers. Labels that equal `ignore_class` have a loss of 0."""
    x, are_logits = _class_logits(y_pred, from_logits, axis)
    given = class_numbers(y_true, x.ndim)
    labels = given if ignore_class is None else keep_where(given != ignore_class, given)
    if label_smoothing:
        hot = one_hot(labels, x.shape[-1], dtype=x.dtype)
        losses = categorical_crossentropy(hot, x, are_logits, label_smoothing)
    else:
        logits = x if are_logits else log(_probabilities(x))
        losses = nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    return losses if ignore_class is None else keep_where(given != ignore_class, losses)
