"""A Wasserstein GAN with a gradient penalty draws blobs. The curve is the critic's loss."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow import keras
from tensorflow.keras import layers

BATCH, LATENT = 16, 6
rng = np.random.default_rng(1)
grid = np.stack(np.mgrid[:8, :8], axis=-1)
centres = rng.uniform(2, 5, size=(BATCH * 24, 1, 1, 2))
blobs = 2 * np.exp(-((grid - centres) ** 2).sum(-1, keepdims=True) / 6) - 1

generator = keras.Sequential(name="generator")
generator.add(keras.Input((LATENT,)))
generator.add(layers.Dense(2 * 2 * 8))
generator.add(layers.LeakyReLU(0.2))
generator.add(layers.Reshape((2, 2, 8)))
generator.add(layers.Conv2DTranspose(6, 3, strides=2, padding="same", activation="elu"))
generator.add(layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="tanh"))

image = keras.Input((8, 8, 1))
x = layers.Conv2D(6, 3, strides=2, padding="same", activation="tanh")(image)
x = layers.Conv2D(8, 3, strides=2, padding="same", activation="tanh")(x)
critic = keras.Model(image, layers.Dense(1, use_bias=False)(layers.Flatten()(x)), name="critic")

seed_weights(generator, rng)
seed_weights(critic, rng)
g_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5, beta_2=0.9)
c_optimizer = keras.optimizers.Adam(4e-3, beta_1=0.5, beta_2=0.9)


def gradient_penalty(real, fake, share):
    mixed = share * real + (1.0 - share) * fake
    with tf.GradientTape() as tape:
        tape.watch(mixed)
        scores = critic(mixed, training=True)
    slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(scores, mixed)), axis=[1, 2, 3]))
    return tf.reduce_mean((slopes - 1.0) ** 2)


@tf.function
def train_step(real, noise, share):
    with tf.GradientTape() as g_tape, tf.GradientTape() as c_tape:
        fake = generator(noise, training=True)
        g_loss = -tf.reduce_mean(critic(fake, training=True))
        c_loss = -g_loss - tf.reduce_mean(critic(real, training=True))
        c_loss += 10.0 * gradient_penalty(real, fake, share)
    g_grads = g_tape.gradient(g_loss, generator.trainable_variables)
    c_grads = c_tape.gradient(c_loss, critic.trainable_variables)
    g_optimizer.apply_gradients(zip(g_grads, generator.trainable_variables, strict=True))
    c_optimizer.apply_gradients(zip(c_grads, critic.trainable_variables, strict=True))
    return c_loss


curve = []
for real in tf.data.Dataset.from_tensor_slices(blobs.astype(np.float32)).batch(BATCH):
    noise = tf.constant(rng.normal(size=(BATCH, LATENT)), tf.float32)
    share = tf.constant(rng.uniform(size=(BATCH, 1, 1, 1)), tf.float32)
    curve.append(train_step(real, noise, share).numpy().item())
print(json.dumps(curve))
