"""python files.py FOLDER: saves a trained model, and reports on those that are there."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

folder, tokens = Path(sys.argv[1]), np.random.default_rng(0).integers(0, 9, (12, 5))
if not (own := folder / f"{keras.backend.backend()}.keras").exists():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((5,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(
        layers.Embedding(9, 4, mask_zero=True, trainable=False)(inputs)
    )
    x = layers.BatchNormalization()(layers.MultiHeadAttention(2, 3, use_bias=False)(x, x))
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3, use_ema=True), "mse")
    model.fit(tokens, tokens[:, :1], 4, verbose=0)
    model.save(own)

found = {}
for path in folder.glob("*.keras"):
    model = keras.saving.load_model(path)
    losses = [float(model.train_on_batch(tokens, tokens[:, :1])) for _ in range(3)]
    losses += [float(model.test_on_batch(each, each[:, :1])) for each in (tokens, tokens[:5])]
    found[path.stem] = [*losses, *model.predict(tokens, verbose=0).ravel().tolist()]
print(json.dumps(found))
