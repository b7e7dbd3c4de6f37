"""The programs with loops and branches, under `jax.jit`."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import in_jax
from benchmarks.in_jax import adam_state, adam_update, stepper, tanh_network


class Programs(in_jax.Programs):
    def neural_ode(self, steps: int, weights: Any, batches: Any) -> Any:
        h = 1 / steps

        def loss_of(weights: Any, start: Any, goal: Any) -> Any:
            def runge_kutta(_: Any, y: Any) -> Any:
                k1 = tanh_network(weights, y)
                k2 = tanh_network(weights, y + h / 2 * k1)
                k3 = tanh_network(weights, y + h / 2 * k2)
                k4 = tanh_network(weights, y + h * k3)
                return y + h / 6 * (k1 + 2 * (k2 + k3) + k4)

            return jnp.square(lax.fori_loop(0, steps, runge_kutta, start) - goal).mean()

        def update(state: Any, start: Any, goal: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_of)(state[0], start, goal)
            return adam_update(state, grads), loss

        return stepper(update, adam_state(weights), batches), lambda result: result[1]

    def hmc(self, x: Any, labels: Any, leaps: int, stride: float, start: Any, push: Any) -> Any:
        def potential(q: Any) -> Any:
            logits = x @ q
            return (jax.nn.softplus(logits) - labels * logits).sum() + q @ q / 2

        def energy(q: Any, p: Any) -> Any:
            return potential(q) + p @ p / 2

        def leap(_: Any, state: Any) -> Any:
            q, p = state
            q += stride / 2 * p
            p -= stride * jax.grad(potential)(q)
            return q + stride / 2 * p, p

        def trajectory(q: Any, p: Any) -> Any:
            return lax.fori_loop(0, leaps, leap, (q, p))

        def update(state: Any) -> Any:
            q, accepted, key = state
            key, for_momentum, for_choice = jax.random.split(key, 3)
            p = jax.random.normal(for_momentum, q.shape)
            new_q, new_p = trajectory(q, p)
            accepts = jnp.log(jax.random.uniform(for_choice)) < energy(q, p) - energy(new_q, new_p)
            q = jnp.where(accepts, new_q, q)
            return (q, accepted + accepts, key), q

        def check(result: Any) -> Any:
            (_, accepted, _), _ = result
            assert accepted > 0
            return np.abs(trajectory(start, push)[0] - start).sum()

        return stepper(update, (jnp.array(start), jnp.int32(0), jax.random.key(0)), [()]), check

    def decoding(self, heads: int, weights: Any, firsts: Any) -> Any:
        (length, width), batch = weights[1].shape, len(firsts[0])
        rows, depth = batch * heads, width // heads  # a row for each head of each sequence

        @jax.jit
        def decode(weights: Any, first: Any) -> Any:
            table, places, blocks, head = weights

            def next_token(state: Any, i: Any) -> Any:
                (token, caches), new_caches = state, []
                x, is_past = table[token] + places[i], jnp.arange(length) <= i
                for (inward, outward, up, down), (keys, values) in zip(blocks, caches, strict=True):
                    parts = jnp.split(jax.nn.standardize(x) @ inward, 3, 1)
                    q, k, v = [each.reshape(rows, depth) for each in parts]
                    keys = lax.dynamic_update_index_in_dim(keys, k, i, 1)
                    values = lax.dynamic_update_index_in_dim(values, v, i, 1)
                    new_caches.append((keys, values))
                    scores = jnp.einsum("rd,rtd->rt", q, keys) * depth**-0.5
                    shares = jax.nn.softmax(jnp.where(is_past, scores, -1e9))
                    x += jnp.einsum("rt,rtd->rd", shares, values).reshape(batch, width) @ outward
                    x += jax.nn.relu(jax.nn.standardize(x) @ up) @ down
                token = (jax.nn.standardize(x) @ head).argmax(-1)
                return (token, new_caches), token

            # The caches are the loop's state, which XLA updates in place.
            empty = jnp.zeros((rows, length, depth))
            caches = [(empty, empty)] * len(blocks)
            return lax.scan(next_token, (first, caches), jnp.arange(length))[1]

        weights, firsts = jax.device_put(weights), itertools.cycle(jax.device_put(firsts))
        return lambda: decode(weights, next(firsts)).block_until_ready(), np.sum
