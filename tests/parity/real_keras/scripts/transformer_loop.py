"""A custom loop under `tf.function`, with a subclassed model, a schedule and a checkpoint."""

import tempfile

import numpy as np
import tensorflow as tf
from _shared import report, rng, seed_weights

layers = tf.keras.layers


class Decoder(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.places = layers.Embedding(12, 16), layers.Embedding(9, 16)
        self.attention, self.norm = layers.MultiHeadAttention(2, 8), layers.LayerNormalization()
        self.head = tf.keras.Sequential([layers.Dense(24, "gelu"), layers.Dense(12)])

    def call(self, tokens):
        x = self.words(tokens) + self.places(tf.range(tf.shape(tokens)[1]))
        return self.head(self.norm(x + self.attention(x, x, use_causal_mask=True)))


text = (rng.integers(0, 12, (64, 1)) + np.arange(10) * rng.integers(1, 3, (64, 1))) % 12
model, mean = Decoder(), tf.metrics.Mean()
model(text[:, :-1])
seed_weights(model)
optimizer = tf.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.01, 80), epsilon=1e-4)


@tf.function
def step(batch):
    with tf.GradientTape() as tape:
        logits = model(batch[:, :-1])
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch[:, 1:], logits))
    weights = model.trainable_variables
    # Dense, because Adam on TensorFlow squares the repeated rows of a sparse gradient one by one.
    grads = map(tf.convert_to_tensor, tape.gradient(loss, weights))
    optimizer.apply_gradients(zip(grads, weights, strict=True))
    mean(loss)


def epoch():
    mean.reset_state()
    for batch in tf.data.Dataset.from_tensor_slices(text).batch(16):
        step(batch)
    return mean.result().numpy()


curve, checkpoint = (
    [epoch() for _ in range(8)],
    tf.train.Checkpoint(model=model, optimizer=optimizer),
)
with tempfile.TemporaryDirectory() as folder:
    path = checkpoint.save(f"{folder}/step")
    curve += [epoch() for _ in range(2)]
    checkpoint.restore(path).assert_consumed()
report(curve, [epoch() for _ in range(6)])
