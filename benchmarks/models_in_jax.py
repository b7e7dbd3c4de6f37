"""Whole models in plain JAX. Each is a function of `Layers`, the input and its sizes."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads import DROPOUT, VOCABULARY, initial_kernel


class Layers:
    """One forward pass, whose layers take their weights from a list, one after another.

    A pass that is given empty lists fills them, with the values that the other frameworks start
    from. `averages` are batch normalisation's. Without a `key` nothing drops out.
    """

    def __init__(self, weights: list[Any], averages: list[Any], key: Any = None) -> None:
        self.weights, self.averages, self.new_averages, self._key = weights, averages, [], key
        self._places, self._kernel_numbers = itertools.count(), itertools.count()

    def _next_weight(self, make: Callable[[], np.ndarray]) -> Any:
        place = next(self._places)
        if place == len(self.weights):
            self.weights.append(make())
        return jnp.asarray(self.weights[place])

    def kernel(self, *shape: int) -> Any:
        return self._next_weight(lambda: initial_kernel(next(self._kernel_numbers), shape))

    def vector(self, size: int, start: float = 0.0) -> Any:
        return self._next_weight(lambda: np.full(size, start, np.float32))

    def dense(self, x: Any, width: int) -> Any:
        return x @ self.kernel(x.shape[-1], width) + self.vector(width)

    def conv(self, x: Any, width: int, size: int, stride: int = 1) -> Any:
        kernel = self.kernel(size, size, x.shape[-1], width)
        return lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    def depthwise(self, x: Any, stride: int) -> Any:
        """3 x 3, as nine shifted products: on a CPU, XLA's grouped convolution is far slower."""
        _, height, width, depth = x.shape
        kernel, padded = self.kernel(3, 3, depth, 1), jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        return sum(
            padded[:, i : i + height : stride, j : j + width : stride] * kernel[i, j, :, 0]
            for i, j in itertools.product(range(3), repeat=2)
        )

    def batch_norm(self, x: Any) -> Any:
        depth, place = x.shape[-1], len(self.new_averages)
        if place == len(self.averages):
            self.averages.append(np.float32([np.zeros(depth), np.ones(depth)]))
        mean = x.mean((0, 1, 2))
        variance = jnp.square(x).mean((0, 1, 2)) - jnp.square(mean)
        self.new_averages.append(0.99 * self.averages[place] + 0.01 * jnp.stack([mean, variance]))
        scale = self.vector(depth, 1.0) * lax.rsqrt(variance + 1e-5)
        return (x - mean) * scale + self.vector(depth)

    def layer_norm(self, x: Any) -> Any:
        return jax.nn.standardize(x) * self.vector(x.shape[-1], 1.0) + self.vector(x.shape[-1])

    def dropout(self, x: Any) -> Any:
        if self._key is None:
            return x
        self._key, key = jax.random.split(self._key)
        return jnp.where(jax.random.bernoulli(key, 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0)


def resnet(layers: Layers, x: Any, widths: list[int], blocks: int) -> Any:
    def normalized(x: Any, width: int, size: int, stride: int = 1) -> Any:
        return layers.batch_norm(layers.conv(x, width, size, stride))

    x = jax.nn.relu(normalized(x, widths[0], 3))
    for i, width in enumerate(widths):
        for block in range(blocks):
            stride = 2 if i and not block else 1
            y = normalized(jax.nn.relu(normalized(x, width, 3, stride)), width, 3)
            x = jax.nn.relu(y + (normalized(x, width, 1, stride) if stride > 1 else x))
    return layers.dense(x.mean((1, 2)), 10)


def separable(layers: Layers, x: Any, widths: list[int]) -> Any:
    x = jax.nn.relu6(layers.batch_norm(layers.conv(x, widths[0], 3)))
    for i, width in enumerate(widths[1:], 1):
        x = jax.nn.relu6(layers.batch_norm(layers.depthwise(x, 1 + i % 2)))
        x = jax.nn.relu6(layers.batch_norm(layers.conv(x, width, 1)))
    return layers.dense(x.mean((1, 2)), 10)


def gpt(layers: Layers, tokens: Any, blocks: int, width: int, heads: int) -> Any:
    (batch, length), depth = tokens.shape, width // heads
    x = layers.kernel(VOCABULARY, width)[tokens] + layers.kernel(length, width)
    for _ in range(blocks):
        # `jax.nn.dot_product_attention` has no dropout.
        y = layers.layer_norm(x)
        q, k, v = [layers.dense(y, width).reshape(batch, length, heads, depth) for _ in range(3)]
        scores = jnp.einsum("bqhd,bkhd->bhqk", q * depth**-0.5, k)
        shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", layers.dropout(shares), v)
        x += layers.dropout(layers.dense(mixed.reshape(x.shape), width))
        hidden = jax.nn.gelu(layers.dense(layers.layer_norm(x), 4 * width), approximate=False)
        x += layers.dropout(layers.dense(hidden, width))
    return layers.dense(layers.layer_norm(x), VOCABULARY)


def _lstm(layers: Layers, x: Any, units: int) -> Any:
    projected, kernel = layers.dense(x, 4 * units), layers.kernel(units, 4 * units)

    def step(state: Any, projected: Any) -> Any:
        output, memory = state
        enter, forget, candidate, leave = jnp.split(projected + output @ kernel, 4, 1)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        output = jax.nn.sigmoid(leave) * jnp.tanh(memory)
        return (output, memory), output

    zeros = jnp.zeros((x.shape[1], units))
    return lax.scan(step, (zeros, zeros), projected)[1]


def _gru(layers: Layers, x: Any, units: int) -> Any:
    projected = layers.dense(x, 3 * units)
    kernel, bias = layers.kernel(units, 3 * units), layers.vector(3 * units)

    def step(state: Any, projected: Any) -> Any:
        outer, inner = jnp.split(projected, 3, 1), jnp.split(state @ kernel + bias, 3, 1)
        update, reset = jax.nn.sigmoid(outer[0] + inner[0]), jax.nn.sigmoid(outer[1] + inner[1])
        state = update * state + (1 - update) * jnp.tanh(outer[2] + reset * inner[2])
        return state, state

    return lax.scan(step, jnp.zeros((x.shape[1], units)), projected)[1]


def recurrent(layers: Layers, tokens: Any, cell: str, units: int) -> Any:
    x = layers.kernel(VOCABULARY, 64)[tokens.T]  # `scan` wants time first
    outputs = (_lstm if cell == "LSTM" else _gru)(layers, x, units)
    return layers.dense(outputs.swapaxes(0, 1), VOCABULARY)


def graph(layers: Layers, x: Any, width: int, edges: np.ndarray) -> Any:
    senders, receivers = edges
    for _ in range(3):
        x = layers.dense(x, width)
        messages = jax.ops.segment_sum(x[senders], receivers, len(x))
        x = jax.nn.relu(x + messages * (len(x) / len(senders)))
    return layers.dense(x, 10)
