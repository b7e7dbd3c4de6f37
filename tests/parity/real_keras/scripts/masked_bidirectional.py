"""Tags the words of padded sentences."""

import numpy as np
import tensorflow as tf
from _shared import report, rng, seed_weights
from tensorflow.keras import layers

words = rng.integers(1, 30, (160, 12)) * (np.arange(12) < rng.integers(3, 13, (160, 1)))
tags = (words + np.roll(words, 1, 1) > 30).astype(int) + (words % 2)
model = tf.keras.Sequential(
    [
        layers.Input((None,), dtype="int32"),
        layers.Embedding(30, 8, mask_zero=True),
        layers.Bidirectional(layers.LSTM(12, return_sequences=True)),
        layers.Bidirectional(layers.GRU(6, return_sequences=True), merge_mode="sum"),
        layers.TimeDistributed(layers.Dense(3, activation="softmax")),
    ]
)
seed_weights(model)
# Not Adam: on TensorFlow, that squares the repeated rows of a sparse gradient one by one.
model.compile(tf.optimizers.SGD(0.3, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(words, tags, 16, 8, 0, validation_split=0.2, shuffle=False).history
report(history["loss"], history["val_loss"])
