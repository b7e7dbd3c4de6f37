"""Two stacked LSTMs forecast a wave. Halfway, new objects resume from a checkpoint."""

import json
import tempfile

import numpy as np
import tensorflow as tf
from _weights import seed_weights

rng = np.random.default_rng(2)
series = np.sin(0.5 * np.arange(400)) + 0.1 * rng.normal(size=400)
windows = np.lib.stride_tricks.sliding_window_view(series, 9)[..., None].astype(np.float32)
dataset = tf.data.Dataset.from_tensor_slices(windows).map(lambda w: (w[:-1], w[-1]))
dataset = dataset.batch(16, drop_remainder=True)


class Forecaster(tf.keras.Model):
    def __init__(self, units):
        super().__init__()
        self.lower = tf.keras.layers.LSTM(units, return_sequences=True)
        self.upper = tf.keras.layers.LSTM(units, return_state=True)
        self.head = tf.keras.layers.Dense(1)

    def call(self, inputs):
        _, hidden, cell = self.upper(self.lower(inputs))
        return self.head(tf.concat([hidden, cell], axis=-1))


def train(directory, steps):
    model = Forecaster(10)
    model(tf.zeros([1, 8, 1]))
    optimizer = tf.keras.optimizers.Adam(learning_rate=0.01)
    optimizer.build(model.trainable_variables)
    mse = tf.keras.losses.MeanSquaredError()
    ckpt = tf.train.Checkpoint(step=tf.Variable(0), model=model, optimizer=optimizer)
    manager = tf.train.CheckpointManager(ckpt, directory, max_to_keep=2)
    if manager.latest_checkpoint:
        ckpt.restore(manager.latest_checkpoint)
        print("resumed at step", int(ckpt.step))
    else:
        seed_weights(model, rng)

    losses = []
    for x, y in dataset.skip(int(ckpt.step)).take(steps):
        with tf.GradientTape() as tape:
            loss = mse(y, model(x))
        grads, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_variables), 1.0)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
        losses.append(float(loss))
        ckpt.step.assign_add(1)
        if int(ckpt.step) % 3 == 0:
            manager.save()
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(train(directory, 9) + train(directory, 9)))
