"""The programs under `jax.jit`, with their state donated so that it is updated in place."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import EPSILON, LEARNING_RATE


def _adam_state(weights: Any) -> Any:
    fresh = [jax.tree.map(make, weights) for make in (jnp.array, jnp.zeros_like, jnp.zeros_like)]
    return *fresh, jnp.zeros(())


def _adam(state: Any, grads: Any) -> Any:
    weights, m, v, t = state
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.999 ** (t + 1)) / (1 - 0.9 ** (t + 1))
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + EPSILON), weights, m, v)
    return weights, m, v, t + 1


def _stepper(update: Any, state: Any, inputs: Any) -> Any:
    """Runs `state, result = update(state, *input)` on each input in turn."""
    update, inputs = jax.jit(update, donate_argnums=0), itertools.cycle(jax.device_put(inputs))

    def step() -> Any:
        nonlocal state
        state, result = update(state, *next(inputs))
        return state, result.block_until_ready()

    return step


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
            log_p = jax.nn.log_softmax(x @ weights[-2] + weights[-1])
            return -jnp.take_along_axis(log_p, labels[:, None], 1).mean()

        def update(state: Any, x: Any, labels: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_of)(state[0], x, labels)
            return _adam(state, grads), loss

        return _stepper(update, _adam_state(weights), batches), lambda result: result[1]

    def adam(self, start: Any, grad: Any) -> Any:
        step = _stepper(lambda s, g: (_adam(s, g), s[3]), _adam_state(start), [(grad,)])
        return step, lambda result: np.abs(np.asarray(result[0][0]) - start).sum(dtype=np.float64)
