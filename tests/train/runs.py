"""A training run with every kind of state. The version 1 fixture is `Run()` after five steps."""

import numpy as np

import eagerflow as tf
from eagerflow.keras import layers


class Run:
    def __init__(self, seed=3):
        tf.random.set_seed(seed)
        rng = np.random.default_rng(0)
        rows = rng.integers(0, 9, (14, 4)), rng.normal(size=(14, 1)).astype("f")
        self.batches = iter(tf.data.Dataset.from_tensor_slices(rows).shuffle(5).repeat().batch(4))
        stack = [layers.Embedding(9, 2), layers.GRU(3), layers.BatchNormalization()]
        self.model = tf.keras.Sequential([*stack, layers.Dropout(0.2), layers.Dense(1)])
        inner = tf.optimizers.Nadam(tf.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5))
        self.optimizer = tf.keras.mixed_precision.LossScaleOptimizer(inner, 8.0, 3)
        self.mean, self.noise = tf.metrics.Mean(), tf.random.Generator.from_seed(1)
        self.checkpoint = tf.train.Checkpoint(**vars(self))

    def steps(self, count):
        for _ in range(count):
            x, y = next(self.batches)
            y += 0.1 * (self.noise.normal([]) + tf.random.normal([]) + tf.random.normal([], seed=2))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.model(x, training=True) - y) ** 2)
                scaled = self.optimizer.scale_loss(loss)
            weights = self.model.trainable_variables
            self.optimizer.apply(tape.gradient(scaled, weights), weights)
            self.mean(loss)
        return self

    def state(self):
        variables = [*self.model.weights, *self.optimizer.variables, *self.mean.variables]
        return [variable.numpy() for variable in variables]
