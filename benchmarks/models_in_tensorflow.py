"""Whole models for TensorFlow, which are also those for eagerflow, as their users write them."""

from typing import Any

import numpy as np

from benchmarks.workloads import DROPOUT, VOCABULARY, initial_kernel


def _with_shared_weights(model: Any, example: Any) -> Any:
    """Each kernel and table gets the values that PyTorch's has. Biases and norms start alike."""
    model(example)
    matrices = [w for w in model.trainable_variables if "kernel" in w.path or "embed" in w.path]
    for number, weight in enumerate(matrices):
        shape = tuple(weight.shape)
        if "attention" in weight.path:
            shape = (round(np.prod(shape) ** 0.5),) * 2
        weight.assign(initial_kernel(number, shape).reshape(weight.shape))
    return model


def _in_order(tf: Any, layers: list[Any], forward: Any, example: Any) -> Any:
    """A model whose `forward` takes its layers one after another, with `next`."""

    class Model(tf.keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.parts = layers

        def call(self, x: Any, training: bool = False) -> Any:
            return forward(x, iter(self.parts))

    return _with_shared_weights(Model(), example)


def resnet(tf: Any, widths: list[int], blocks: int, example: Any) -> Any:
    keras, plan = (
        tf.keras.layers,
        [(w, 2 if i and not b else 1) for i, w in enumerate(widths) for b in range(blocks)],
    )

    def conv(width: int, size: int, stride: int) -> list[Any]:
        convolution = keras.Conv2D(width, size, stride, "same", use_bias=False)
        return [convolution, keras.BatchNormalization(epsilon=1e-5)]

    layers = conv(widths[0], 3, 1)
    for width, stride in plan:
        layers += conv(width, 3, stride) + conv(width, 3, 1)
        layers += conv(width, 1, stride) if stride > 1 else []

    def forward(x: Any, layer: Any) -> Any:
        def normalized(x: Any) -> Any:
            convolution, norm = next(layer), next(layer)
            return norm(convolution(x))

        x = tf.nn.relu(normalized(x))
        for _, stride in plan:
            y = normalized(tf.nn.relu(normalized(x)))
            x = tf.nn.relu(y + (normalized(x) if stride > 1 else x))
        return next(layer)(tf.reduce_mean(x, (1, 2)))

    return _in_order(tf, [*layers, keras.Dense(10)], forward, example)


def separable(tf: Any, widths: list[int], example: Any) -> Any:
    keras, layers = tf.keras.layers, []

    class Depthwise(keras.Layer):
        def __init__(self, stride: int) -> None:
            super().__init__()
            self.strides = [1, stride, stride, 1]

        def build(self, shape: Any) -> None:
            self.kernel = self.add_weight(shape=(3, 3, shape[3], 1), name="kernel")

        def call(self, x: Any) -> Any:
            return tf.nn.depthwise_conv2d(x, self.kernel, self.strides, "SAME")

    for i, width in enumerate(widths):
        spatial = Depthwise(1 + i % 2)
        first = keras.Conv2D(width, 3, 1, "same", use_bias=False)
        for each in [spatial, keras.Conv2D(width, 1, use_bias=False)] if i else [first]:
            layers += [each, keras.BatchNormalization(epsilon=1e-5), keras.Activation("relu6")]
    model = tf.keras.Sequential([*layers, keras.GlobalAveragePooling2D(), keras.Dense(10)])
    return _with_shared_weights(model, example)


def gpt(tf: Any, blocks: int, width: int, heads: int, example: Any) -> Any:
    keras, length = tf.keras.layers, example.shape[1]
    layers = [keras.Embedding(VOCABULARY, width), keras.Embedding(length, width)]
    for _ in range(blocks):
        attention = keras.MultiHeadAttention(heads, width // heads, dropout=DROPOUT)
        layers += [keras.LayerNormalization(epsilon=1e-5), attention, keras.Dropout(DROPOUT)]
        layers += [keras.LayerNormalization(epsilon=1e-5), keras.Dense(4 * width, "gelu")]
        layers += [keras.Dense(width), keras.Dropout(DROPOUT)]

    def forward(tokens: Any, layer: Any) -> Any:
        x = next(layer)(tokens) + next(layer)(tf.range(length))
        for _ in range(blocks):
            y = next(layer)(x)
            y = next(layer)(y, y, use_causal_mask=True)
            y = x = x + next(layer)(y)
            for _ in range(4):
                y = next(layer)(y)
            x = x + y
        x = next(layer)(x)
        return next(layer)(x)

    layers += [keras.LayerNormalization(epsilon=1e-5), keras.Dense(VOCABULARY)]
    return _in_order(tf, layers, forward, example)


def recurrent(tf: Any, cell: str, units: int, example: Any) -> Any:
    keras, options = tf.keras.layers, {"unit_forget_bias": False} if cell == "LSTM" else {}
    layers = [
        keras.Embedding(VOCABULARY, 64),
        getattr(keras, cell)(units, return_sequences=True, **options),
    ]
    return _with_shared_weights(tf.keras.Sequential([*layers, keras.Dense(VOCABULARY)]), example)


def unrolled(tf: Any, units: int, example: Any) -> Any:
    """A GRU as a Python loop over a cell, so that each length makes another program."""
    keras = tf.keras.layers

    class GRUCell(keras.Layer):  # eagerflow has no `keras.layers.GRUCell`
        def __init__(self) -> None:
            super().__init__()
            self.of_input, self.of_state = keras.Dense(3 * units), keras.Dense(3 * units)

        def call(self, x: Any, state: Any) -> Any:
            outer, inner = tf.split(self.of_input(x), 3, 1), tf.split(self.of_state(state), 3, 1)
            update, reset = tf.sigmoid(outer[0] + inner[0]), tf.sigmoid(outer[1] + inner[1])
            return update * state + (1 - update) * tf.tanh(outer[2] + reset * inner[2])

    def forward(tokens: Any, layer: Any) -> Any:
        embedding, cell, head = layer
        state, states = tf.zeros((tokens.shape[0], units)), []
        for x in tf.unstack(embedding(tokens), axis=1):
            state = cell(x, state)
            states.append(state)
        return head(tf.stack(states, 1))

    layers = [keras.Embedding(VOCABULARY, 64), GRUCell(), keras.Dense(VOCABULARY)]
    return _in_order(tf, layers, forward, example)


def graph(tf: Any, width: int, edges: np.ndarray, example: Any) -> Any:
    senders, receivers = map(tf.constant, edges)
    scale = example.shape[0] / edges.shape[1]

    def forward(x: Any, layer: Any) -> Any:
        for _ in range(3):
            x = next(layer)(x)
            messages = tf.math.unsorted_segment_sum(tf.gather(x, senders), receivers, x.shape[0])
            x = tf.nn.relu(x + messages * scale)
        return next(layer)(x)

    layers = [tf.keras.layers.Dense(size) for size in (width, width, width, 10)]
    return _in_order(tf, layers, forward, example)
