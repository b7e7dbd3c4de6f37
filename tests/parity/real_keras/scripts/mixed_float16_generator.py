"""Two inputs and two outputs, from a generator, with loss scaling and accumulated gradients."""

import numpy as np
from _shared import report, rng, seed_weights
from tensorflow import keras

keras.mixed_precision.set_global_policy("mixed_float16")
wide, series = keras.Input((5,), name="wide"), keras.Input((10, 1), name="series")
pooled = keras.layers.GlobalMaxPooling1D()(keras.layers.Conv1D(8, 3, activation="relu")(series))
hidden = keras.layers.Dense(16, "tanh")(keras.layers.concatenate([wide, pooled]))
outputs = {
    "amount": keras.layers.Dense(1, dtype="float32", name="amount")(hidden),
    "sign": keras.layers.Dense(1, "sigmoid", dtype="float32", name="sign")(hidden),
}
model = keras.Model({"wide": wide, "series": series}, outputs)
seed_weights(model)
optimizer = keras.optimizers.SGD(0.03, 0.8, gradient_accumulation_steps=2)
model.compile(
    optimizer, {"amount": "huber", "sign": "binary_crossentropy"}, {"amount": 1.0, "sign": 0.5}
)
a, b = rng.normal(size=(6, 16, 5)).astype("f"), rng.normal(size=(6, 16, 10, 1)).astype("f")


def batches():
    while True:
        for x, y in zip(a, b, strict=True):
            amount = x[:, :1] + y.max(1) - 1.5
            yield {"wide": x, "series": y}, {"amount": amount, "sign": np.float32(amount > 0)}


report(model.fit(batches(), steps_per_epoch=6, epochs=15, verbose=0).history["loss"])
