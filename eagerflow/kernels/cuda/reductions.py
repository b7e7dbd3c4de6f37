"""Reductions, softmax and its relatives, and normalisation, as formulas for `groups`.

The portable kernel of the same name says what each computes.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from eagerflow.kernels import Array, Axes, Kernel, Shape, indexing
from eagerflow.kernels.cuda import groups, loops
from eagerflow.kernels.cuda.constants import constant
from eagerflow.kernels.cuda.group_source import Formula, Group
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import FLOAT64, Expr, apply, where
from eagerflow.kernels.norms import norm_in_float64


def _reduction(function: str) -> Kernel:
    def formula(group: Group, x: Expr) -> list[Expr]:
        return group.reduce(function, x)

    def kernel(x: Array, axes: Axes, keepdims: bool) -> Array:
        (totals,) = groups.run(formula, [x], axes, [x.dtype])
        return totals if keepdims else totals.squeeze(axes)

    return kernel


add, mean, multiply, maximum, minimum = map(
    _reduction, ("add", "mean", "multiply", "maximum", "minimum")
)


@functools.cache
def _division(dtype: np.dtype) -> loops.Loop:
    return loops.Loop(lambda code, elements: [elements[0] / elements[1]], [dtype])


def divided(x: Array, count: int) -> Array:
    """`x / count`, in at least float32, since the count may be too large for a 16-bit dtype."""
    return _division(x.dtype)(x, constant(np.array(count, precision_of([x.dtype]))))[0]


def _squares(group: Group, x: Expr) -> list[Expr]:
    return group.sum(x * x)


def gradient_norm(x: Array) -> Array:
    if x.dtype == FLOAT64:  # whose squares may overflow
        return norm_in_float64(x)
    return np.sqrt(groups.run(_squares, [x], tuple(range(x.ndim)), [FLOAT64])[0].reshape(()))


def _shifted_exp(group: Group, logit: Expr) -> tuple[Expr, Expr, Expr]:
    shifted = logit - group.max(logit)[0]
    exponential = apply("exp", shifted)
    return shifted, exponential, group.sum(exponential)[0]


def _softmax(group: Group, logit: Expr) -> list[Expr]:
    _, exponential, total = _shifted_exp(group, logit)
    return [exponential / total]


def _log_softmax(group: Group, logit: Expr) -> list[Expr]:
    shifted, _, total = _shifted_exp(group, logit)
    return [shifted - apply("log", total)]


def _cross_entropy(group: Group, logit: Expr, label: Expr) -> list[Expr]:
    shifted = logit - group.max(logit)[0]
    exponential = apply("exp", shifted)
    total, weight = group.sum(exponential, label)
    is_absent = (label == 0.0) & ((logit == -math.inf) | (shifted == -math.inf))
    (loss,) = group.sum(where(is_absent, 0.0, label * (apply("log", total) - shifted)))
    return [loss, where(is_absent, 0.0, exponential * (weight / total) - label)]


def _sparse_cross_entropy(group: Group, logit: Expr, label: Expr) -> list[Expr]:
    shifted, exponential, total = _shifted_exp(group, logit)
    is_label = group.position == label
    (loss,) = group.sum(where(is_label, apply("log", total) - shifted, 0.0))
    return [loss, exponential / total - is_label.astype(logit.dtype)]


def _along_rows(formula: Formula, num_results: int, *arrays: Array) -> list[Array]:
    first = arrays[0]
    if first.ndim == 0:
        raise ValueError("the logits must have at least one dimension")
    return groups.run(formula, arrays, (first.ndim - 1,), [first.dtype] * num_results)


def _row_kernel(formula: Formula) -> Kernel:
    return lambda *arrays: _along_rows(formula, 1, *arrays)[0]


softmax, log_softmax = _row_kernel(_softmax), _row_kernel(_log_softmax)
softmax_gradient = _row_kernel(lambda group, g, y: [(g - group.sum(g * y)[0]) * y])
log_softmax_gradient = _row_kernel(lambda group, g, y: [g - apply("exp", y) * group.sum(g)[0]])


def cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    losses, slopes = _along_rows(_cross_entropy, 2, logits, labels)
    return losses.squeeze(-1), slopes


def sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    indexing.check_indices(labels, logits.shape[-1], "labels")
    losses, slopes = _along_rows(_sparse_cross_entropy, 2, logits, labels[..., None])
    return losses.squeeze(-1), slopes


def _shrinking(x: Expr) -> Expr:
    """A factor that keeps the squares of the largest floats finite."""
    return x.owner.cast(2.0 ** (-560 if x.dtype == FLOAT64 else -76), x.dtype)


def _normalize(group: Group, x: Expr, scale: Expr, offset: Expr, epsilon: Expr) -> list[Expr]:
    small = x * _shrinking(x)
    plain_mean, small_mean, magnitude = group.mean(x, small, abs(small))
    is_huge = magnitude > 2.0 ** (-80 if x.dtype == FLOAT64 else -32)
    factor, mean = where(is_huge, _shrinking(x), 1.0), where(is_huge, small_mean, plain_mean)
    centred = x * factor - mean
    (variance,) = group.mean(centred * centred)
    spread = apply("sqrt", variance + where(is_huge, float(np.finfo(x.dtype).tiny), epsilon))
    moments = mean / factor, variance / factor / factor
    return [centred / spread * scale + offset, *map(group.once, moments)]


def normalize(
    x: Array, scale: Array, offset: Array, axes: Axes, epsilon: float
) -> tuple[Array, ...]:
    dtypes = x.dtype, scale.dtype, scale.dtype
    y, *moments = groups.run(_normalize, [x, scale, offset], axes, dtypes, (epsilon,))
    for each in moments if not x.size else ():
        each.fill(np.nan)
    return y, *moments


class _Centred:
    """`x - mean`. Where the variance has overflowed, it is shrunk, and its squares stand in."""

    def __init__(self, x: Expr, mean: Expr, variance: Expr, epsilon: Expr) -> None:
        self._is_huge, self._usual = variance == math.inf, variance + epsilon
        self.factor = where(self._is_huge, _shrinking(x), 1.0)
        self.value = x * self.factor - mean * self.factor

    def inverse_spread(self, mean_square: Expr) -> Expr:
        return 1.0 / apply("sqrt", where(self._is_huge, mean_square, self._usual))


def _for_inputs(group: Group, g: Expr, x: Expr, scale: Expr, *moments: Expr) -> list[Expr]:
    centred, scaled = _Centred(x, *moments), g * scale
    c = centred.value
    level, slope, mean_square = group.mean(scaled, scaled * c, c * c)
    inverse = centred.inverse_spread(mean_square)
    dx = (scaled - level - c * inverse * (slope * inverse)) * inverse * centred.factor
    return [dx, group.once(inverse)]


def _for_weights(group: Group, g: Expr, x: Expr, inverse: Expr, *moments: Expr) -> list[Expr]:
    return group.sum(g * (_Centred(x, *moments).value * inverse), g)


def _for_both(group: Group, g: Expr, x: Expr, scale: Expr, *others: Expr) -> list[Expr]:
    """If a group has one scale, as in batch normalisation, one pass of sums serves all three."""
    *moments, count = others
    centred = _Centred(x, *moments)
    c = centred.value
    for_offset, along, squares = group.sum(g, g * c, c * c)
    inverse = centred.inverse_spread(squares / count)
    for_scale = along * inverse
    dx = (g - (for_offset + c * inverse * for_scale) / count) * scale * inverse * centred.factor
    return [dx, group.once(for_scale), for_offset]


def normalize_gradient(
    g: Array, x: Array, scale: Array, mean: Array, variance: Array, axes: Axes, epsilon: float
) -> tuple[Array, Array, Array]:
    inputs, wide = [g, x, scale, mean, variance], scale.dtype
    padded: Shape = (1,) * (x.ndim - scale.ndim) + scale.shape
    if padded == mean.shape and x.size:
        numbers = epsilon, float(x.size // mean.size)
        dx, *sums = groups.run(_for_both, inputs, axes, [x.dtype, wide, wide], numbers)
    else:
        dx, inverse = groups.run(_for_inputs, inputs, axes, [x.dtype, wide], (epsilon,))
        shared = tuple([axis for axis, size in enumerate(padded) if size == 1])
        sums = groups.run(
            _for_weights, [g, x, inverse, mean, variance], shared, [wide] * 2, (epsilon,)
        )
    return dx, sums[0].reshape(scale.shape), sums[1].reshape(scale.shape)
