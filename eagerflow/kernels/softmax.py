"""Portable softmax and cross-entropy kernels, along the last axis."""

from __future__ import annotations

import math

import numpy as np

from eagerflow.kernels import Array
from eagerflow.kernels.indexing import check_indices
from eagerflow.kernels.precision import accurate_sum


def _shifted_exp(logits: Array) -> tuple[Array, Array, Array]:
    """The logits less their maximum, so that nothing overflows; their exponentials; the sums."""
    if logits.ndim == 0:
        raise ValueError("the logits must have at least one dimension")
    logits = logits.ravel().reshape(logits.shape)  # sums are accurate only along memory
    shifted = logits - logits.max(-1, keepdims=True) if logits.size else logits.copy()
    exponentials = np.exp(shifted)
    return shifted, exponentials, exponentials.sum(-1, keepdims=True)


def softmax(logits: Array) -> Array:
    _, exponentials, total = _shifted_exp(logits)
    exponentials /= total
    return exponentials


def log_softmax(logits: Array) -> Array:
    shifted, _, total = _shifted_exp(logits)
    shifted -= np.log(total)
    return shifted


def softmax_gradient(g: Array, y: Array) -> Array:
    """The gradient for the logits, from the gradient `g` for their softmax `y`."""
    return (g - accurate_sum(g * y, (g.ndim - 1,), True)) * y


def log_softmax_gradient(g: Array, y: Array) -> Array:
    """The gradient for the logits, from the gradient `g` for their log-softmax `y`."""
    return g - np.exp(y) * accurate_sum(g, (g.ndim - 1,), True)


def cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The loss for distributions `labels`, and its gradient for the logits."""
    shifted, slopes, total = _shifted_exp(logits)
    slopes *= labels.sum(-1, keepdims=True) / total
    slopes -= labels
    terms = labels * (np.log(total) - shifted)
    losses = terms.sum(-1)
    if type(logits) is np.ndarray and not math.isnan(losses.sum()):
        return losses, slopes
    # A class with neither a label nor any probability adds nothing, though `0 * inf` is NaN.
    is_absent = (labels == 0) & ((logits == -np.inf) | (shifted == -np.inf))
    return np.where(is_absent, 0, terms).sum(-1), np.where(is_absent, 0, slopes)


def sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The loss for class numbers `labels`, and its gradient for the logits."""
    shifted, slopes, total = _shifted_exp(logits)
    classes = logits.shape[-1]
    check_indices(labels, classes, "labels")
    chosen = np.arange(0, logits.size, classes or 1, like=labels) + labels.ravel()
    slopes /= total
    slopes.ravel()[chosen] -= 1
    return (np.log(total.ravel()) - shifted.take(chosen)).reshape(labels.shape), slopes
