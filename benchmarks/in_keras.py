"""One Keras program for all back ends: an epoch of `fit`, with its defaults."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers


def _mlp(*widths: int) -> list[keras.Layer]:
    return [layers.Dense(width, "relu") for width in widths]


def _cnn(*widths: int) -> list[keras.Layer]:
    def block(width: int) -> list[keras.Layer]:
        convolution = layers.Conv2D(width, 3, padding="same", use_bias=False)
        return [convolution, layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]

    return [*[layer for width in widths for layer in block(width)], layers.Flatten()]


def _lstm(depth: int, units: int) -> list[keras.Layer]:
    return [layers.Embedding(2000, depth), layers.LSTM(units)]


MODELS = {"mlp": _mlp, "cnn": _cnn, "lstm": _lstm}


class Programs:
    def fit(
        self, kind: str, sizes: list[int], shape: list[int], batch: int, steps: int
    ) -> tuple[Callable[[], Any], Callable[[Any], float]]:
        random, examples = np.random.default_rng(0), (batch * steps, *shape)
        x = random.integers(0, 2000, examples) if kind == "lstm" else random.normal(size=examples)
        x, y = x.astype("int32" if kind == "lstm" else "float32"), random.integers(0, 10, len(x))
        inputs = keras.Input(shape, dtype=x.dtype.name)
        model = keras.Sequential([inputs, *MODELS[kind](*sizes), layers.Dense(10, "softmax")])
        for weight in model.weights:
            if weight.ndim > 1:
                weight.assign(random.normal(size=weight.shape) / np.prod(weight.shape[:-1]) ** 0.5)
        # At so low a rate, the losses can be compared however the batches are shuffled.
        optimizer = keras.optimizers.Adam(1e-8)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return lambda: model.fit(x, y, batch, verbose=0), lambda result: result.history["loss"][0]
