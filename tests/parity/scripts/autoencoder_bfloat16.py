"""A denoising autoencoder with a skip connection, under the mixed_bfloat16 policy."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow.keras import layers, mixed_precision

mixed_precision.set_global_policy("mixed_bfloat16")
rng = np.random.default_rng(9)
clean = rng.uniform(size=(64, 2, 2)).round().repeat(3, 1).repeat(3, 2).astype(np.float32)
noisy = clean + rng.normal(scale=0.4, size=clean.shape).astype(np.float32)
pairs = tf.data.Dataset.from_tensor_slices({"noisy": noisy, "clean": clean})
pairs = pairs.filter(lambda pair: tf.reduce_max(pair["clean"]) > 0).repeat().batch(16)


# Dense layers only: TensorFlow's own CPU back ends disagree by 8% on a bfloat16 CNN's curve.
def build_denoiser():
    inputs = layers.Input((6, 6))
    skip = layers.Dense(24, activation="tanh")(layers.Flatten()(inputs))
    code = layers.Dense(8, activation="tanh")(layers.LayerNormalization()(skip))
    x = layers.Dense(36, name="logits")(layers.Concatenate(axis=-1)([code, skip]))
    outputs = layers.Activation("sigmoid", dtype="float32")(layers.Reshape((6, 6))(x))
    return tf.keras.Model(inputs, outputs)


model = build_denoiser()
seed_weights(model, rng)
assert model.get_layer("logits").compute_dtype == "bfloat16"
assert all(value.dtype == np.float32 for value in model.get_weights())
optimizer = tf.keras.optimizers.SGD(learning_rate=1.0, momentum=0.7)
error = tf.keras.metrics.MeanAbsoluteError()

curve = []
for pair in pairs.take(25):
    with tf.GradientTape() as tape:
        restored = model(pair["noisy"], training=True)
        loss = tf.reduce_mean(tf.math.squared_difference(restored, pair["clean"]))
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    error.update_state(pair["clean"], restored)
    curve.append(float(loss))
print(f"mean absolute error {error.result().numpy():.3f}")
print(json.dumps(curve))
