"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

import eagerflow as tf
from eagerflow.array.casting import widened
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src.ops.conversion import as_float, convert_to_tensor

_IMPOSSIBLE = -1e30  # a logarithm. Minus infinity would give NaN gradients.


def _moved_right(x: Tensor, places: int, filler: float) -> Tensor:
    return tf.pad(x, [[0, 0], [places, 0]], constant_values=filler)[:, : x.shape[1]]


def ctc_loss(
    target: TensorLike,
    output: TensorLike,
    target_length: TensorLike,
    output_length: TensorLike,
    mask_index: int = 0,
) -> Tensor:
    """The states are the labels, with a blank before, between and after them."""
    labels, logits = convert_to_tensor(target, tf.int32), widened(as_float(output))
    counts, lengths = [
        convert_to_tensor(x, tf.int32)[:, None] for x in (target_length, output_length)
    ]
    blanks = tf.fill(labels.shape, mask_index)
    labels = tf.where(tf.range(labels.shape[1]) < counts, labels, blanks)
    states = tf.reshape(tf.stack([blanks, labels], -1), [len(labels), -1])
    states = tf.pad(states, [[0, 0], [0, 1]], constant_values=mask_index)
    # A path may skip the blank between two labels, unless they are equal.
    may_skip = states != _moved_right(states, 2, mask_index)
    emissions = tf.gather(tf.nn.log_softmax(logits), states, axis=2, batch_dims=1)
    impossible = tf.constant(_IMPOSSIBLE, logits.dtype)
    paths = tf.where(
        tf.range(states.shape[1]) == 0, tf.zeros_like(states, logits.dtype), impossible
    )
    for time, emitted in enumerate(tf.unstack(emissions, axis=1)):
        skipping = tf.where(may_skip, _moved_right(paths, 2, _IMPOSSIBLE), impossible)
        arriving = tf.reduce_logsumexp([paths, _moved_right(paths, 1, _IMPOSSIBLE), skipping], 0)
        paths = tf.where(time < lengths, arriving + emitted, paths)
    from_the_end = 2 * counts - tf.range(states.shape[1])
    is_last = (from_the_end == 0) | (from_the_end == 1)
    return -tf.reduce_logsumexp(tf.where(is_last, paths, impossible), 1)


def _greedy(
    logits: Tensor, lengths: Tensor, merge_repeated: bool, blank: int
) -> tuple[Tensor, Tensor]:
    is_inside = tf.range(logits.shape[1]) < lengths[:, None]
    best = tf.argmax(logits, -1, tf.int32)
    is_kept = is_inside & (best != blank)
    if merge_repeated:
        is_kept &= best != _moved_right(best, 1, -1)
    kept_first = tf.argsort(tf.cast(~is_kept, tf.int32), stable=True)
    decoded = tf.gather(tf.where(is_kept, best, -1), kept_first, batch_dims=1)
    highest = tf.reduce_max(logits, -1) * tf.cast(is_inside, logits.dtype)
    return decoded[None], -tf.reduce_sum(highest, 1, True)


def _beam(log_chances: np.ndarray, width: int, blank: int) -> list[tuple[tuple[int, ...], float]]:
    """Label sequences and their log-probabilities, the best first."""
    # For each prefix: the log-probability of its paths that end in a blank, and of the others.
    beam: dict[tuple[int, ...], np.ndarray] = {(): np.array([0.0, -np.inf])}
    for now in log_chances:
        grown: dict[tuple[int, ...], np.ndarray] = defaultdict(lambda: np.full(2, -np.inf))
        for prefix, (after_blank, after_label) in beam.items():
            total = np.logaddexp(after_blank, after_label)
            staying = total + now[blank], after_label + now[prefix[-1]] if prefix else -np.inf
            grown[prefix] = np.logaddexp(grown[prefix], staying)
            for label in set(range(len(now))) - {blank}:
                before, longer = after_blank if prefix[-1:] == (label,) else total, (*prefix, label)
                grown[longer][1] = np.logaddexp(grown[longer][1], before + now[label])
        beam = dict(sorted(grown.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    return [(prefix, np.logaddexp(*parts)) for prefix, parts in beam.items()]


def ctc_decode(
    inputs: TensorLike,
    sequence_lengths: TensorLike,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """The beam search runs in Python, and always merges repeated labels."""
    logits, lengths = widened(as_float(inputs)), convert_to_tensor(sequence_lengths, tf.int32)
    blank = (-1 if mask_index is None else mask_index) % logits.shape[2]
    if strategy == "greedy":
        return _greedy(logits, lengths, merge_repeated, blank)
    if strategy != "beam_search":
        raise ValueError(f"The strategy must be 'greedy' or 'beam_search', not {strategy!r}.")
    decoded = np.full((top_paths, *logits.shape[:2]), -1, np.int32)
    scores = np.full((len(logits), top_paths), -np.inf)
    for row, (steps, length) in enumerate(
        zip(tf.nn.log_softmax(logits).numpy(), lengths.numpy(), strict=True)
    ):
        for rank, (labels, score) in enumerate(
            _beam(steps[:length], beam_width, blank)[:top_paths]
        ):
            decoded[rank, row, : len(labels)], scores[row, rank] = labels, score
    return tf.constant(decoded), tf.constant(scores, logits.dtype)
