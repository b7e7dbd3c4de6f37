"""Trains a head on a frozen MobileNetV2, and then the base's last block too."""

import tensorflow as tf
from _shared import report, rng, seed_weights
from tensorflow import keras

labels = rng.integers(0, 3, 32)
images = (rng.normal(size=(3, 32, 32, 3))[labels] + rng.normal(size=(32, 32, 32, 3))).astype("f")
base = keras.applications.MobileNetV2((32, 32, 3), 0.35, include_top=False, weights=None)
inputs = keras.Input((32, 32, 3))
features = keras.layers.GlobalAveragePooling2D()(base(inputs, training=False))
features = keras.layers.UnitNormalization()(features)
model = keras.Model(inputs, keras.layers.Dense(3)(features))
seed_weights(model)
for layer in base.layers:  # so that the untrained base lets a signal through
    if isinstance(layer, keras.layers.DepthwiseConv2D):
        layer.kernel.assign(layer.kernel * layer.kernel.shape[2] ** 0.5)
batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(16)
loss, curves = keras.losses.SparseCategoricalCrossentropy(from_logits=True), []
for tuned, optimizer in (0, keras.optimizers.Adam(0.03)), (3, keras.optimizers.SGD(1e-3)):
    for number, layer in enumerate(reversed(base.layers)):
        layer.trainable = number < tuned
    model.compile(optimizer, loss)
    curves.append(model.fit(batches, epochs=8, verbose=0, shuffle=False).history["loss"])
report(*curves)
