"""Training steps, whose first weights are the same on every device."""

import numpy as np

import eagerflow as tf

layers = tf.keras.layers
VOCABULARY = 50


def scaled_adam():
    rate = tf.optimizers.schedules.CosineDecay(0.05, 100)
    return tf.optimizers.LossScaleOptimizer(tf.optimizers.AdamW(rate, global_clipnorm=1.0), 256.0)


def mlp_step(dtype, optimizer):
    tf.random.set_seed(0)
    masters = [tf.Variable(tf.random.uniform(x, -0.5, 0.5)) for x in ([8, 16], [16], [16, 3])]
    w1, b1, w2 = (tf.MixedPrecisionVariable(master, dtype) for master in masters)
    x = tf.random.uniform([64, 8], -2, 2)
    labels, x = tf.one_hot(tf.argmax(x[:, :3], 1), 3), tf.cast(x, dtype)

    def step():
        with tf.GradientTape() as tape:
            logits = tf.cast(tf.nn.relu(x @ w1 + b1) @ w2, tf.float32)
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, masters), masters)
        return loss

    return step


class Block(layers.Layer):
    def __init__(self, width, heads, dtype):
        super().__init__(dtype=dtype)
        self.norms = [layers.LayerNormalization(dtype=dtype) for _ in range(2)]
        self.attention = layers.MultiHeadAttention(heads, width // heads, dropout=0.1, dtype=dtype)
        self.widen = layers.Dense(4 * width, "gelu", dtype=dtype)
        self.narrow = layers.Dense(width, dtype=dtype)
        self.dropout = layers.Dropout(0.1, dtype=dtype)

    def call(self, x):
        y = self.norms[0](x)
        x += self.dropout(self.attention(y, y, use_causal_mask=True))
        return x + self.dropout(self.narrow(self.widen(self.norms[1](x))))


class Transformer(tf.keras.Model):
    def __init__(self, length, width=32, heads=4, blocks=4, dtype="float32"):
        super().__init__(dtype=dtype)
        self.words = layers.Embedding(VOCABULARY, width, dtype=dtype)
        self.places = layers.Embedding(length, width, dtype=dtype)
        self.blocks = [Block(width, heads, dtype) for _ in range(blocks)]
        self.norm = layers.LayerNormalization(dtype=dtype)
        self.head = layers.Dense(VOCABULARY, dtype=dtype)

    def call(self, tokens):
        x = self.words(tokens) + self.places(tf.range(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def residual_network(dtype):
    x = inputs = tf.keras.Input((9, 11, 3))
    x = layers.Conv2D(6, 5, 2, "same", dtype=dtype)(x)
    y = layers.Activation("relu", dtype=dtype)(layers.BatchNormalization(dtype=dtype)(x))
    y = layers.Conv2D(6, 3, padding="same", dilation_rate=2, dtype=dtype)(y)
    x = layers.MaxPooling2D(3, 2, "same", dtype=dtype)(layers.Add(dtype=dtype)([x, y]))
    x = layers.GlobalAveragePooling2D(dtype=dtype)(x)
    return tf.keras.Model(inputs, layers.Dense(VOCABULARY, dtype=dtype)(x))


def recurrent_network(dtype):
    options = {"return_sequences": True, "recurrent_initializer": "glorot_uniform", "dtype": dtype}
    cells = layers.LSTM(10, **options), layers.GRU(7, go_backwards=True, **options)
    words, head = (
        layers.Embedding(VOCABULARY, 8, dtype=dtype),
        layers.Dense(VOCABULARY, dtype=dtype),
    )
    return tf.keras.Sequential([words, *cells, head])


def training_step(model, optimizer):
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            logits = tf.cast(model(inputs, training=True), tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def tokens(*shape):
    return np.random.default_rng(0).integers(0, VOCABULARY, shape, np.int32)
