"""A variational autoencoder whose sampling layer adds the KL term with `add_loss`."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow.keras import layers

PIXELS, LATENT, BATCH = 36, 3, 32
rng = np.random.default_rng(6)
prototypes = rng.random((4, PIXELS)) < 0.4
data = (prototypes[rng.integers(0, 4, 192)] ^ (rng.random((192, PIXELS)) < 0.03)).astype("f")


class Bottleneck(layers.Layer):
    def build(self, input_shape):
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], 2 * LATENT))
        self.bias = self.add_weight(name="bias", shape=(2 * LATENT,), initializer="zeros")

    def call(self, hidden, noise, training=False):
        mean, log_var = tf.split(hidden @ self.kernel + self.bias, 2, axis=1)
        kl = 0.5 * tf.reduce_sum(tf.square(mean) + tf.exp(log_var) - log_var - 1, axis=1)
        self.add_loss(tf.reduce_mean(kl))
        return mean + tf.exp(0.5 * log_var) * noise if training else mean


class VAE(tf.keras.Model):
    def __init__(self):
        super().__init__(name="vae")
        self.encoder = layers.Dense(24, activation=tf.nn.softplus)
        self.bottleneck = Bottleneck()
        self.decoder = tf.keras.Sequential([layers.Dense(24, "tanh"), layers.Dense(PIXELS)])

    def call(self, inputs):
        x, noise = inputs
        # The bottleneck gets `training` from the model's own call.
        return self.decoder(self.bottleneck(self.encoder(x), noise))


def negative_elbo(x, training):
    noise = rng.standard_normal((len(x), LATENT), dtype=np.float32)
    logits = vae((x, tf.convert_to_tensor(noise)), training=training)
    errors = tf.nn.sigmoid_cross_entropy_with_logits(labels=x, logits=logits)
    return tf.reduce_mean(tf.reduce_sum(errors, axis=-1)) + sum(vae.losses)


vae = VAE()
vae((tf.zeros((1, PIXELS)), tf.zeros((1, LATENT))))
seed_weights(vae, rng)
optimizer = tf.optimizers.Adam(0.015, clipnorm=5.0)

curve = []
for _ in range(5):
    for batch in tf.data.Dataset.from_tensor_slices(data).batch(BATCH):
        with tf.GradientTape() as tape:
            loss = negative_elbo(batch, training=True)
        grads = tape.gradient(loss, vae.trainable_weights)
        optimizer.apply_gradients(zip(grads, vae.trainable_weights, strict=True))
        curve.append(float(loss))
    curve.append(float(negative_elbo(tf.constant(data), training=False)))
print(json.dumps(curve))
