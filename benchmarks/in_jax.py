"""The programs under `jax.jit`, with their state donated so that it is updated in place."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models_in_jax
from benchmarks.workloads import EPSILON, LEARNING_RATE


def adam_state(weights: Any) -> Any:
    fresh = [jax.tree.map(make, weights) for make in (jnp.array, jnp.zeros_like, jnp.zeros_like)]
    return *fresh, jnp.zeros(())


def adam_update(state: Any, grads: Any) -> Any:
    weights, m, v, t = state
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1))
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + EPSILON), weights, m, v)
    return weights, m, v, t + 1


def stepper(update: Any, state: Any, inputs: Any) -> Any:
    """Runs `state, result = update(state, *input)` on each input in turn."""
    update, inputs = jax.jit(update, donate_argnums=0), itertools.cycle(jax.device_put(inputs))

    def step() -> Any:
        nonlocal state
        state, result = update(state, *next(inputs))
        return state, result.block_until_ready()

    return step


def tanh_network(weights: Any, x: Any) -> Any:
    for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = jnp.tanh(x @ w + b)
    return x @ weights[-2] + weights[-1]


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


class Programs:
    def chain(self, length: int, x: Any, w: Any, c: Any) -> Any:
        @jax.jit
        @partial(jax.grad, argnums=(1, 2))
        def gradient(y: Any, w: Any, c: Any) -> Any:
            for _ in range(length):
                y = jnp.tanh(y * w + c)
            return y.sum()

        args = jax.device_put((x, w, c))
        return lambda: jax.block_until_ready(gradient(*args)), lambda grads: np.abs(grads).sum()

    def mlp(self, weights: Any, batches: Any) -> Any:
        def loss_of(weights: Any, x: Any, labels: Any) -> Any:
            for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                x = jax.nn.relu(x @ w + b)
            return _cross_entropy(x @ weights[-2] + weights[-1], labels)

        def update(state: Any, x: Any, labels: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_of)(state[0], x, labels)
            return adam_update(state, grads), loss

        return stepper(update, adam_state(weights), batches), lambda result: result[1]

    def model(self, name: str, sizes: list[Any], batches: Any) -> Any:
        model, first = getattr(models_in_jax, name), models_in_jax.Layers([], [])
        jax.eval_shape(lambda x: model(first, x, *sizes), batches[0][0])  # makes the weights

        def loss_of(weights: Any, averages: Any, key: Any, x: Any, labels: Any) -> Any:
            layers = models_in_jax.Layers(weights, averages, key)
            return _cross_entropy(model(layers, x, *sizes), labels), layers.new_averages

        def update(state: Any, x: Any, labels: Any) -> Any:
            adam, averages, key = state
            key, for_dropout = jax.random.split(key)
            gradient = jax.value_and_grad(loss_of, has_aux=True)
            (loss, averages), grads = gradient(adam[0], averages, for_dropout, x, labels)
            return (adam_update(adam, grads), averages, key), loss

        state = adam_state(first.weights), jax.device_put(first.averages), jax.random.key(0)
        step = stepper(update, state, batches)
        if name == "gpt":  # dropout's draws differ, so the loss is compared before training
            loss, _ = jax.jit(loss_of)(first.weights, first.averages, None, *batches[0])
            return step, lambda _: loss
        return step, lambda result: result[1]

    def per_example(self, weights: Any, batches: Any) -> Any:
        def loss(weights: Any, x: Any, label: Any) -> Any:
            return _cross_entropy(tanh_network(weights, x), label)

        gradients = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))
        args = jax.device_put((weights, *batches[0]))
        return lambda: jax.block_until_ready(gradients(*args)), lambda found: sum(
            np.abs(each).sum() for each in found
        )

    def hessian(self, weights: Any, batches: Any) -> Any:
        # Twice in reverse mode is a little faster here than `jax.hessian`.
        hessian = jax.jit(jax.jacrev(jax.grad(lambda x, weights: tanh_network(weights, x).sum())))
        args = jax.device_put((batches[0][0], weights))
        return lambda: hessian(*args).block_until_ready(), lambda found: np.abs(found).sum()

    def adam(self, start: Any, grad: Any) -> Any:
        step = stepper(lambda s, g: (adam_update(s, g), s[3]), adam_state(start), [(grad,)])
        return step, lambda result: np.abs(np.asarray(result[0][0]) - start).sum(dtype=np.float64)
