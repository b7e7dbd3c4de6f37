"""A GAN with a gradient penalty, in an overridden `train_step`."""

import tensorflow as tf
from _shared import report, rng, seed_weights
from tensorflow import keras
from tensorflow.keras.layers import Dense, Input, LeakyReLU


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([Input((4,)), Dense(16, "tanh"), Dense(2)])
        self.critic = keras.Sequential(
            [Input((2,)), Dense(16, "tanh"), Dense(8), LeakyReLU(), Dense(1)]
        )
        self.trackers = [keras.metrics.Mean(name=name) for name in ("gap", "critic")]

    def compile(self, for_generator, for_critic):
        super().compile()
        self.for_generator, self.for_critic = for_generator, for_critic

    def train_step(self, data):
        real, noise = data
        entropy = tf.losses.BinaryCrossentropy(from_logits=True)
        ones = tf.ones((tf.shape(real)[0], 1))
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(real)
                scores = self.critic(real)
            penalty = tf.reduce_mean(tf.square(inner.gradient(scores, real)))
            loss = entropy(ones, scores) + entropy(0 * ones, self.critic(self.generator(noise)))
            loss += penalty
        weights = self.critic.trainable_weights
        self.for_critic.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            fake = self.generator(noise)
            fooling = entropy(ones, self.critic(fake))
        weights = self.generator.trainable_weights
        self.for_generator.apply(tape.gradient(fooling, weights), weights)
        self.trackers[0].update_state(tf.reduce_mean(tf.square(fake - 3)))
        self.trackers[1].update_state(loss)
        return {each.name: each.result() for each in self.trackers}


gan = GAN()
seed_weights(gan)
gan.compile(keras.optimizers.Adam(0.004, 0.5), keras.optimizers.Nadam(0.004))
real, noise = rng.normal(3, 0.3, (128, 2)).astype("f"), rng.normal(size=(128, 4)).astype("f")
history = gan.fit(real, noise, epochs=10, verbose=0, shuffle=False).history
report(history["gap"], history["critic"])
