"""A causal transformer learns to count in strides, modulo its vocabulary."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow import keras
from tensorflow.keras import layers

VOCAB, LENGTH, WIDTH = 11, 8, 16
rng = np.random.default_rng(3)
starts, strides = rng.integers(0, VOCAB, (128, 1)), rng.integers(1, 3, (128, 1))
tokens = ((starts + strides * np.arange(LENGTH + 1)) % VOCAB).astype("int32")


class Block(layers.Layer):
    def __init__(self, heads, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(num_heads=heads, key_dim=WIDTH // heads)
        self.norm1 = layers.LayerNormalization(epsilon=1e-5)
        self.mlp = keras.Sequential([layers.Dense(32, activation="gelu"), layers.Dense(WIDTH)])
        self.norm2 = layers.LayerNormalization(epsilon=1e-5)

    def call(self, x):
        x = self.norm1(x + self.attention(x, x, use_causal_mask=True))
        return self.norm2(x + self.mlp(x))


class LanguageModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.words = layers.Embedding(VOCAB, WIDTH)
        self.positions = layers.Embedding(input_dim=LENGTH, output_dim=WIDTH)
        self.blocks = [Block(heads=2), Block(heads=4)]
        self.head = layers.Dense(VOCAB)

    def call(self, ids):
        x = self.words(ids) + self.positions(tf.range(tf.shape(ids)[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


model = LanguageModel()
model(tokens[:1, :-1])
seed_weights(model, rng)
optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 40))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function(input_signature=[tf.TensorSpec([None, LENGTH + 1], tf.int32)])
def train_step(batch):
    with tf.GradientTape() as tape:
        loss = cross_entropy(batch[:, 1:], model(batch[:, :-1]))
    # Dense gradients, because Keras's Adam squares the repeats of a sparse row one by one.
    grads = [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_weights)]
    optimizer.apply_gradients(zip(grads, model.trainable_weights, strict=True))
    return loss


dataset = tf.data.Dataset.from_tensor_slices(tokens).batch(16).repeat(3)
print(json.dumps([float(train_step(batch)) for batch in dataset.prefetch(tf.data.AUTOTUNE)]))
