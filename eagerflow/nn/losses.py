"""Losses. The cross-entropies take logits, which keeps them accurate.

The softmax forms have a second output, `backprop`: the gradient of the loss for the logits, which
costs the kernel little. A first derivative just scales it. A second one differentiates it in turn.
"""

from __future__ import annotations

import numbers

import numpy as np

from eagerflow import dtypes, errors
from eagerflow.array.casting import cast
from eagerflow.array.gathering import gather
from eagerflow.array.joining import Gradients
from eagerflow.array.selecting import keep_where
from eagerflow.array.shaping import RESHAPE, broadcast_to, move_axis, reshape
from eagerflow.core.composites import in_one_pass
from eagerflow.core.conversion import as_axis, as_indices, as_tensor
from eagerflow.core.derivatives import keep_inputs
from eagerflow.core.elementwise import elementwise, operands
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.dtypes import FLOAT, INDEX
from eagerflow.kernels import cuda
from eagerflow.kernels import softmax as kernels
from eagerflow.kernels.cpu import cross_entropy, rows
from eagerflow.kernels.formulas import X
from eagerflow.math.arithmetic import divide_no_nan, maximum, product_or_zero
from eagerflow.math.clipping import L2_LOSS
from eagerflow.math.comparisons import is_finite
from eagerflow.math.exponentials import SIGMOID_TAIL_GRAD, exp, log, softplus
from eagerflow.math.reductions import reduce_all, reduce_sum
from eagerflow.nn.activations import log_softmax, softmax, softmax_gradient


def _per_class(g: Tensor) -> Tensor:
    return RESHAPE.run((g,), ((*g._array.shape, 1),))


def _plus(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _logits_gradient(
    g: Gradients, logits: Tensor, labels: Tensor, backprop: Tensor
) -> Tensor | None:
    result = None if g[0] is None else _per_class(g[0]) * backprop
    if g[1] is None:
        return result
    weighted = g[1] * reduce_sum(labels, -1, keepdims=True) if labels.dtype.is_floating else g[1]
    return _plus(result, softmax_gradient(weighted, softmax(logits)))


def _labels_gradient(
    g: Gradients, logits: Tensor, labels: Tensor, backprop: Tensor
) -> Tensor | None:
    result = None if g[0] is None else product_or_zero(_per_class(-g[0]), log_softmax(logits))
    if g[1] is None:
        return result
    return _plus(result, reduce_sum(g[1] * softmax(logits), -1, keepdims=True) - g[1])


def _keep_backprop(inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return *inputs, output[1]


SOFTMAX_CROSS_ENTROPY: Op[tuple[Tensor, Tensor]] = Op(
    "SoftmaxCrossEntropyWithLogits",
    kernels.cross_entropy,
    [FLOAT],
    [_logits_gradient, _labels_gradient],
    _keep_backprop,
    widens=True,
    fast=Kernels(cpu=rows.cross_entropy, cuda=cuda.kernel("reductions.cross_entropy")),
)
SPARSE_SOFTMAX_CROSS_ENTROPY: Op[tuple[Tensor, Tensor]] = Op(
    "SparseSoftmaxCrossEntropyWithLogits",
    kernels.sparse_cross_entropy,
    [FLOAT, INDEX],
    [_logits_gradient, None],
    _keep_backprop,
    widens=True,
    fast=Kernels(
        cpu=cross_entropy.sparse_cross_entropy, cuda=cuda.kernel("reductions.sparse_cross_entropy")
    ),
)


def _sigmoid_cross_entropy(x: X, z: X) -> X:
    weight = np.where(x > 0, 1 - z, -z)  # 0 if the label agrees, and then `x` may be infinite
    return np.where(weight == 0, 0, x * weight) + np.log1p(np.exp(-abs(x)))


def _sigmoid_error(x: X, z: X) -> X:
    """`sigmoid(x) - z`, accurate where both are nearly 1."""
    decay = np.exp(-x)
    y = 1 / (1 + decay)
    return np.where(x > 0, (1 - z) - decay * y, y - z)


SIGMOID_ERROR = elementwise(
    "SigmoidError",
    _sigmoid_error,
    FLOAT,
    [lambda g, x, z: SIGMOID_TAIL_GRAD.run((x, g)), lambda g, x, z: -g],
    keep_inputs,
)
SIGMOID_CROSS_ENTROPY = elementwise(
    "SigmoidCrossEntropyWithLogits",
    _sigmoid_cross_entropy,
    FLOAT,
    [lambda g, x, z: g * SIGMOID_ERROR.run((x, z)), lambda g, x, z: product_or_zero(-g, x)],
    keep_inputs,
)


def softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, axis: TensorLike = -1, name: str | None = None
) -> Tensor:
    """`-sum(labels * log_softmax(logits))` along `axis`. Gradients reach the labels too."""
    x = as_tensor(logits)
    z = cast(labels if isinstance(labels, Convertible) else as_tensor(labels, x.dtype), x.dtype)
    if z._array.shape != x._array.shape:
        try:
            shape = np.broadcast_shapes(x._array.shape, z._array.shape)
        except ValueError:
            raise errors.InvalidArgumentError(
                f"SoftmaxCrossEntropyWithLogits({x._describe()}, {z._describe()}): logits and "
                "labels do not broadcast. For class numbers, use the sparse form."
            ) from None
        x, z = broadcast_to(x, shape), broadcast_to(z, shape)
    axis = as_axis(axis, x._array.ndim, SOFTMAX_CROSS_ENTROPY.name)
    return SOFTMAX_CROSS_ENTROPY.run((move_axis(x, axis, -1), move_axis(z, axis, -1)))[0]


def sparse_softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, name: str | None = None
) -> Tensor:
    """The negative log-probability that `softmax(logits)` gives to each class number."""
    x, classes = as_tensor(logits), as_indices(labels)
    if not x._array.ndim or classes._array.shape != x._array.shape[:-1]:
        raise ValueError(
            f"SparseSoftmaxCrossEntropyWithLogits({x._describe()}, {classes._describe()}): the "
            "labels must have the shape of the logits without its last axis."
        )
    return SPARSE_SOFTMAX_CROSS_ENTROPY.run((x, classes))[0]


def sigmoid_cross_entropy_with_logits(
    labels: TensorLike | None = None, logits: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The cross-entropy of each `sigmoid(logit)` against its label between 0 and 1."""
    if labels is None or logits is None:
        raise ValueError("sigmoid_cross_entropy_with_logits needs both labels and logits.")
    return SIGMOID_CROSS_ENTROPY.run(_alike(SIGMOID_CROSS_ENTROPY.name, logits, labels))


def _alike(op_name: str, logits: TensorLike, labels: TensorLike) -> tuple[Tensor, Tensor]:
    x, z = operands(op_name, (logits, labels))
    if x._array.shape != z._array.shape:
        raise ValueError(f"{op_name}({x._describe()}, {z._describe()}): the shapes must be equal.")
    return x, z


@in_one_pass("WeightedCrossEntropy")
def _weighted_cross_entropy(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    return product_or_zero(1.0 - z, softplus(x)) + product_or_zero(z * weight, softplus(-x))


def weighted_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, pos_weight: TensorLike, name: str | None = None
) -> Tensor:
    """The sigmoid cross-entropy, with the term for the label 1 weighted."""
    x, z = _alike("WeightedCrossEntropy", logits, labels)
    return _weighted_cross_entropy(x, z, as_tensor(pos_weight, x.dtype))


_log_poisson = in_one_pass("LogPoissonLoss")(lambda x, z: exp(x) - product_or_zero(x, z))


@in_one_pass("FullLogPoissonLoss")
def _full_log_poisson(x: Tensor, z: Tensor) -> Tensor:
    count = maximum(z, 1.0)
    stirling = count * log(count) - count + 0.5 * log(2 * np.pi * count)
    return _log_poisson(x, z) + keep_where(z > 1.0, stirling)


def log_poisson_loss(
    targets: TensorLike,
    log_input: TensorLike,
    compute_full_loss: bool = False,
    name: str | None = None,
) -> Tensor:
    """The negative log-likelihood of counts; if full, with Stirling's `log(targets!)`."""
    x, z = _alike("LogPoissonLoss", log_input, targets)
    return _full_log_poisson(x, z) if compute_full_loss else _log_poisson(x, z)


def l2_loss(t: TensorLike, name: str | None = None) -> Tensor:
    """`sum(t ** 2) / 2`."""
    return L2_LOSS.run((as_tensor(t),))


def compute_average_loss(
    per_example_loss: TensorLike,
    sample_weight: TensorLike | None = None,
    global_batch_size: TensorLike | None = None,
) -> Tensor:
    """The sum of the weighted losses, divided by `global_batch_size` or else by the batch size."""
    losses = as_tensor(per_example_loss)
    if sample_weight is not None:
        weights = cast(sample_weight, losses.dtype)
        losses = losses * reshape(weights, (*weights.shape, *[1] * (losses.ndim - weights.ndim)))
    size = cast(len(losses) if global_batch_size is None else global_batch_size, losses.dtype)
    if size.ndim or (isinstance(global_batch_size, numbers.Real) and global_batch_size < 0):
        raise errors.InvalidArgumentError(
            f"global_batch_size must be a scalar that is not negative, not {global_batch_size}."
        )
    return divide_no_nan(reduce_sum(losses), size)


def scale_regularization_loss(regularization_loss: TensorLike) -> Tensor:
    """The sum of the losses, divided by the number of replicas, which is 1 in each process."""
    return reduce_sum(regularization_loss) / 1  # the division makes floats of integers


def in_top_k(
    targets: TensorLike, predictions: TensorLike, k: TensorLike, name: str | None = None
) -> Tensor:
    """Whether each row's target class is among its `k` best. Ties count; NaN does not."""
    scores, classes = as_tensor(predictions), as_indices(targets)
    if scores.ndim != 2 or classes.shape != scores.shape[:1]:
        raise errors.InvalidArgumentError(
            f"InTopKV2({scores._describe()}, {classes._describe()}): each row needs one target."
        )
    exists = (classes >= 0) & (classes < scores.shape[1])
    own = gather(scores, keep_where(exists, classes), batch_dims=1)
    better = reduce_sum(cast(scores > own[:, None], dtypes.int64), 1)
    return exists & (better < cast(k, dtypes.int64)) & reduce_all(is_finite(scores), 1)
