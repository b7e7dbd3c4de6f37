"""Turns what `fit` is given into batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import eagerflow as tf
from eagerflow.nest import Structure
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import convert_to_numpy, is_tensor

_reused: ContextVar[tuple[Structure, private.Keras]] = ContextVar("reused", default=(None, None))


def weighted_by_class(batch: Structure, class_weight: Mapping[int, float]) -> Structure:
    x, y, sample_weight = private.unpack_x_y_sample_weight(batch)
    if sample_weight is not None:
        raise ValueError("class_weight cannot be used together with sample weights.")
    if private.is_nested(y):
        raise ValueError("class_weight is only for a model with one output.")
    return x, y, private.class_weight_to_sample_weights(y, class_weight)


class _DatasetAdapter(private.DataAdapter):
    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, dataset: tf.data.Dataset, class_weight: Mapping[int, float] | None) -> None:
        self._dataset, self._class_weight = dataset, class_weight

    def get_numpy_iterator(self) -> Iterator[Structure]:
        """The batches. They stay tensors, since the trainer would only convert arrays back."""
        if self._class_weight is None:
            return iter(self._dataset)
        return (weighted_by_class(batch, self._class_weight) for batch in self._dataset)

    @property
    def num_batches(self) -> int | None:
        count = int(self._dataset.cardinality())
        return count if count >= 0 else None


def on_host(data: Structure) -> Structure:
    """Turns tensors into NumPy arrays, since Keras slices its data by NumPy's rules."""

    def converted(x: Structure) -> Structure:
        return convert_to_numpy(x) if is_tensor(x) else x

    return private.map_structure(converted, data)


@contextlib.contextmanager
def reusing(epochs: private.Keras, x: Structure) -> Iterator[None]:
    """Inside the block, `epochs_of(x)` returns `epochs` for the generator `x`."""
    token = _reused.set((x, epochs))
    try:
        yield
    finally:
        _reused.reset(token)


def epochs_of(
    x: Structure,
    y: Structure = None,
    sample_weight: Structure = None,
    class_weight: Mapping[int, float] | None = None,
    **options: Structure,
) -> private.Keras:
    """Keras's `EpochIterator`. Each of its items has a list of batches."""
    earlier, epochs = _reused.get()
    if x is earlier and isinstance(x, Iterator):
        return epochs
    if not isinstance(x, tf.data.Dataset):
        x, y, sample_weight = on_host((x, y, sample_weight))
        return private.EpochIterator(x, y, sample_weight, class_weight=class_weight, **options)
    if y is not None or sample_weight is not None:
        raise ValueError("With a Dataset as x, it must give the targets and sample weights too.")
    return private.EpochIterator(_DatasetAdapter(x, class_weight), **options)
