"""The programs with loops and branches, for TensorFlow and eagerflow. See `in_tensorflow`."""

import itertools
from typing import Any

import numpy as np

from benchmarks import in_tensorflow
from benchmarks.workloads import EPSILON, LEARNING_RATE


class Programs(in_tensorflow.Programs):
    def neural_ode(self, steps: int, weights: Any, batches: Any) -> Any:
        tf, h = self.tf, 1 / steps
        weights = [tf.Variable(each) for each in weights]
        batches = itertools.cycle([(tf.constant(x), tf.constant(y)) for x, y in batches])
        optimizer = tf.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON)

        def runge_kutta(i: Any, y: Any) -> Any:
            k1 = self._tanh_network(weights, y)
            k2 = self._tanh_network(weights, y + h / 2 * k1)
            k3 = self._tanh_network(weights, y + h / 2 * k2)
            k4 = self._tanh_network(weights, y + h * k3)
            return i + 1, y + h / 6 * (k1 + 2 * (k2 + k3) + k4)

        @self.wrap
        def step(start: Any, goal: Any) -> Any:
            with tf.GradientTape() as tape:
                _, end = tf.while_loop(lambda i, _: i < steps, runge_kutta, (0, start))
                loss = tf.reduce_mean(tf.square(end - goal))
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        return lambda: step(*next(batches)), float

    def hmc(self, x: Any, labels: Any, leaps: int, stride: float, start: Any, push: Any) -> Any:
        tf = self.tf
        x, labels, start, push = map(tf.constant, (x, labels, start, push))
        position, accepted = tf.Variable(start), tf.Variable(0)

        def potential(q: Any) -> Any:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, tf.linalg.matvec(x, q))
            return tf.reduce_sum(losses) + tf.nn.l2_loss(q)

        def energy(q: Any, p: Any) -> Any:
            return potential(q) + tf.nn.l2_loss(p)

        def leap(i: Any, q: Any, p: Any) -> Any:
            q += stride / 2 * p
            with tf.GradientTape() as tape:
                tape.watch(q)
                height = potential(q)
            p -= stride * tape.gradient(height, q)
            return i + 1, q + stride / 2 * p, p

        def trajectory(q: Any, p: Any) -> Any:
            return tf.while_loop(lambda i, *_: i < leaps, leap, (0, q, p))[1:]

        @self.wrap
        def step() -> Any:
            q, p = position.read_value(), tf.random.normal(start.shape)
            new_q, new_p = trajectory(q, p)

            def accept() -> Any:
                position.assign(new_q)
                accepted.assign_add(1)
                return new_q

            gain = energy(q, p) - energy(new_q, new_p)
            return tf.cond(tf.math.log(tf.random.uniform(())) < gain, accept, lambda: q)

        def check(sample: Any) -> Any:
            assert int(accepted) > 0 and np.array_equal(sample, position.numpy())
            travel = self.wrap(trajectory)
            end, _ = [travel(start, push) for _ in range(3)][-1]  # the last is a replay
            return np.abs(end - start).sum()

        return step, check

    def decoding(self, heads: int, weights: Any, firsts: Any) -> Any:
        tf = self.tf
        table, places, blocks, head = tf.nest.map_structure(tf.Variable, weights)
        (length, width), batch = places.shape, len(firsts[0])
        rows, depth = batch * heads, width // heads  # a row for each head of each sequence
        caches = [[tf.Variable(tf.zeros((rows, length, depth))) for _ in "kv"] for _ in blocks]
        firsts = itertools.cycle([tf.constant(each) for each in firsts])

        def norm(x: Any) -> Any:
            x -= tf.reduce_mean(x, -1, keepdims=True)
            return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-5)

        def next_token(i: Any, token: Any, text: Any) -> Any:
            x, is_past = tf.gather(table, token) + places[i], tf.range(length) <= i
            for (inward, outward, up, down), (keys, values) in zip(blocks, caches, strict=True):
                q, k, v = [tf.reshape(a, (rows, depth)) for a in tf.split(norm(x) @ inward, 3, 1)]
                keys[:, i].assign(k)
                values[:, i].assign(v)
                scores = tf.matmul(q[:, None], keys, transpose_b=True) * depth**-0.5
                mixed = tf.nn.softmax(tf.where(is_past, scores, -1e9)) @ values
                x += tf.reshape(mixed, (batch, width)) @ outward
                x += tf.nn.relu(norm(x) @ up) @ down
            token = tf.argmax(norm(x) @ head, -1, output_type=tf.int32)
            return i + 1, token, text.write(i, token)

        @self.wrap
        def step(first: Any) -> Any:
            state = tf.constant(0), first, tf.TensorArray(tf.int32, length)
            return tf.while_loop(lambda i, *_: i < length, next_token, state)[2].stack()

        return lambda: step(next(firsts)), np.sum
