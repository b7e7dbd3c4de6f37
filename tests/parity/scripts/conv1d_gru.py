"""Conv1D and a GRU name the frequency of a signal, and log to TensorBoard."""

import json
import tempfile

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow import keras

rng = np.random.default_rng(5)


def recordings():
    source = np.random.default_rng(50)
    while True:
        kind = source.integers(3)
        angle = (0.2 + 0.6 * kind) * np.arange(24) + source.uniform(0, 2 * np.pi)
        signal = np.stack([np.sin(angle), np.cos(angle)], axis=-1)
        yield signal + 0.2 * source.normal(size=signal.shape), kind


signature = (tf.TensorSpec((24, 2), tf.float32), tf.TensorSpec((), tf.int32))
dataset = tf.data.Dataset.from_generator(recordings, output_signature=signature)
dataset = dataset.map(lambda x, y: (x, tf.one_hot(y, depth=3))).batch(24).take(24)

inputs = keras.Input(shape=(24, 2))
x = keras.layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="tanh")(inputs)
x = keras.layers.Conv1D(8, 3, strides=2, padding="same", activation="swish")(x)
x = keras.layers.AveragePooling1D(pool_size=2)(x)
x = keras.layers.GRU(12)(x)
model = keras.Model(inputs, keras.layers.Dense(3)(x))
seed_weights(model, rng)
model.summary()

schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 8, 0.7, staircase=True)
optimizer = keras.optimizers.RMSprop(learning_rate=schedule)
loss_fn = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_fn(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


curve = []
with tempfile.TemporaryDirectory() as logdir:
    writer = tf.summary.create_file_writer(logdir)
    for step, (x, y) in dataset.enumerate():
        loss = train_step(x, y)
        with writer.as_default():
            tf.summary.scalar("loss", loss, step=step)
        curve.append(float(loss))
    writer.close()
print(json.dumps(curve))
