"""In float64: pretrain, load the saved backbone, train a head on it frozen, then thaw it."""

import json
import os
import tempfile

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow import keras
from tensorflow.keras import layers

keras.backend.set_floatx("float64")
keras.mixed_precision.set_global_policy("float64")
rng = np.random.default_rng(8)
x = rng.normal(size=(96, 5))
factors = np.tanh(x @ rng.normal(size=(5, 3)))
source_targets, targets = factors @ rng.normal(size=(3, 4)), factors @ rng.normal(size=(3, 1))


def make_backbone():
    inputs = keras.Input((5,))
    hidden = layers.Dense(16, kernel_regularizer=keras.regularizers.L1L2(1e-4, 1e-3))(inputs)
    hidden = layers.LeakyReLU()(layers.BatchNormalization(momentum=0.5)(hidden))
    return keras.Model(inputs, hidden + layers.Dense(16, activation="tanh")(hidden))


def train(model, x, y, optimizer, steps):
    huber = keras.losses.Huber(delta=0.5)
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = huber(y, model(x, training=True)) + sum(model.losses)
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
        assert loss.dtype == tf.float64
        yield float(loss)


pretrained = keras.Sequential([make_backbone(), layers.Dense(4)])
pretrained.build((None, 5))
seed_weights(pretrained, rng)
curve = list(train(pretrained, x, source_targets, keras.optimizers.Adam(0.02), 12))

backbone = make_backbone()
with tempfile.TemporaryDirectory() as folder:
    path = os.path.join(folder, "backbone.weights.h5")
    pretrained.layers[0].save_weights(path)
    backbone.load_weights(path)

head = layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.01))
model = keras.Sequential([keras.Input((5,)), backbone, head])
shifted = x + 0.3  # frozen batch normalisation must keep the old statistics

backbone.trainable = False
assert len(model.trainable_variables) == 2
curve += train(model, shifted, targets, keras.optimizers.SGD(0.03, 0.8, nesterov=True), 12)

backbone.trainable = True
curve += train(model, shifted, targets, keras.optimizers.Adagrad(0.05), 12)
print(json.dumps(curve))
