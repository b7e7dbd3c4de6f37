"""The programs for TensorFlow, which are also those for eagerflow: `tf` is either one.

Each returns `step` and `check`. `check(result of the last step)` is a number to compare.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import models_in_tensorflow
from benchmarks.workloads import EPSILON, LEARNING_RATE, RAW_OPS


class Programs:
    def __init__(self, tf: Any, wrap: Callable[[Any], Any] = lambda step: step) -> None:
        """`wrap` decorates each step. It is a form of `tf.function`, or else steps run eagerly."""
        self.tf, self.wrap = tf, wrap

    def chain(self, length: int, x: Any, w: Any, c: Any) -> Any:
        tf = self.tf
        x, w, c = tf.constant(x), tf.Variable(w), tf.Variable(c)

        @self.wrap
        def step(y: Any) -> Any:
            with tf.GradientTape() as tape:
                for _ in range(length):
                    y = tf.tanh(y * w + c)
                total = tf.reduce_sum(y)
            return tape.gradient(total, [w, c])

        return lambda: step(x), lambda grads: np.abs(grads).sum()

    def mlp(self, weights: Any, batches: Any) -> Any:
        tf = self.tf
        weights = [tf.Variable(each) for each in weights]
        batches = itertools.cycle([(tf.constant(x), tf.constant(y)) for x, y in batches])
        optimizer = tf.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON)

        @self.wrap
        def step(x: Any, labels: Any) -> Any:
            with tf.GradientTape() as tape:
                for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                    x = tf.nn.relu(x @ w + b)
                logits = x @ weights[-2] + weights[-1]
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_mean(losses)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        return lambda: step(*next(batches)), float

    def _training(self, model: Any, batches: Any, **options: bool) -> Any:
        tf = self.tf
        batches = itertools.cycle([(tf.constant(x), tf.constant(y)) for x, y in batches])
        optimizer = tf.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON)

        @self.wrap
        def step(x: Any, labels: Any) -> Any:
            with tf.GradientTape() as tape:
                logits = tf.cast(model(x, **options), tf.float32)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_mean(losses)
            grads = tape.gradient(loss, model.trainable_variables)
            optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
            return loss

        return lambda: step(*next(batches)), float

    def model(self, name: str, sizes: list[Any], batches: Any) -> Any:
        x, labels = map(self.tf.constant, batches[0])
        model = getattr(models_in_tensorflow, name)(self.tf, *sizes, x)
        step, check = self._training(model, batches, training=True)
        if name == "gpt":  # dropout's draws differ, so the loss is compared before training
            logits = self.tf.cast(model(x), self.tf.float32)
            loss = np.mean(self.tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            return step, lambda _: loss
        return step, check

    def lora(self, folder: str, downs: Any, batches: Any) -> Any:
        """The tutorials' model, which is for eagerflow alone."""
        from tutorials.gpt2 import GPT2

        model = GPT2(folder, rank=downs[0].shape[1])
        layers = [each for b in model.blocks for each in (b.attention_in, b.attention_out)]
        for layer, down in zip(layers, downs, strict=True):
            layer.down.assign(down)
        return self._training(model, batches)

    def _sequential(self, stack: list[Any], weights: Any, batches: Any) -> Any:
        model = self.tf.keras.Sequential([self.tf.keras.Input(batches[0][0].shape[1:]), *stack])
        model.set_weights(weights)
        return self._training(model, batches)

    def mlp_of_layers(self, weights: Any, batches: Any) -> Any:
        dense, sizes = self.tf.keras.layers.Dense, [len(bias) for bias in weights[1::2]]
        return self._sequential(
            [*[dense(n, "relu") for n in sizes[:-1]], dense(sizes[-1])], weights, batches
        )

    def cnn(self, weights: Any, batches: Any) -> Any:
        layers, stack = self.tf.keras.layers, []
        for bias in weights[1:-2:2]:
            stack += [layers.Conv2D(len(bias), 3, activation="relu"), layers.MaxPool2D()]
        return self._sequential([*stack, layers.Flatten(), layers.Dense(10)], weights, batches)

    def transformer(self, heads: int, table: Any, places: Any, kernels: Any, batches: Any) -> Any:
        keras, width = self.tf.keras, table.shape[1]
        layers = keras.layers

        class Block(layers.Layer):
            def __init__(self) -> None:
                super().__init__()
                self.attention = layers.MultiHeadAttention(heads, width // heads)
                self.up, self.down = layers.Dense(4 * width, "relu"), layers.Dense(width)
                self.norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]

            def call(self, x: Any) -> Any:
                x = self.norms[0](x + self.attention(x, x, use_causal_mask=True))
                return self.norms[1](x + self.down(self.up(x)))

        class LanguageModel(keras.Model):
            def __init__(self) -> None:
                super().__init__()
                self.places = self.add_weight(shape=places.shape)
                self.table = self.add_weight(shape=table.shape)
                blocks = [Block() for _ in range(len(kernels) // 6)]
                self.stack = keras.Sequential([*blocks, layers.Dense(len(table))])

            def call(self, tokens: Any) -> Any:
                # Dense, as in PyTorch. Keras's Adam mishandles repeated sparse rows.
                return self.stack(gather(self.table * 1.0, tokens) + self.places)

        gather, model = self.tf.gather, LanguageModel()
        model(batches[0][0])
        matrices = [each for each in model.weights if "kernel" in each.path]
        for variable, value in zip(
            [model.places, model.table, *matrices], [places, table, *kernels], strict=True
        ):
            variable.assign(value.reshape(variable.shape))
        return self._training(model, batches)

    def _tanh_network(self, weights: Any, x: Any) -> Any:
        for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            x = self.tf.tanh(x @ w + b)
        return x @ weights[-2] + weights[-1]

    def physics(self, weights: Any, batches: Any) -> Any:
        """A step on the residual of Burgers' equation, u_t + u u_x = 0.01 u_xx, and on u itself."""
        tf = self.tf
        weights = [tf.Variable(each) for each in weights]
        points = itertools.cycle(
            [(tf.constant(p[:, :1]), tf.constant(p[:, 1:])) for p, _ in batches]
        )
        optimizer = tf.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON)

        @self.wrap
        def step(x: Any, t: Any) -> Any:
            with tf.GradientTape() as tape:
                with tf.GradientTape() as second:
                    second.watch(x)
                    with tf.GradientTape() as first:
                        first.watch([x, t])
                        u = self._tanh_network(weights, tf.concat([x, t], 1))
                    u_x, u_t = first.gradient(u, [x, t])
                u_xx = second.gradient(u_x, x)
                loss = tf.reduce_mean((u_t + u * u_x - 0.01 * u_xx) ** 2 + (u - x) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return loss

        return lambda: step(*next(points)), float

    def jacobian(self, weights: Any, batches: Any) -> Any:
        tf = self.tf
        weights, point = [tf.Variable(each) for each in weights], tf.constant(batches[0][0])

        @self.wrap
        def step(x: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = self._tanh_network(weights, x)
            return tape.jacobian(y, x)

        return lambda: step(point), lambda jacobian: np.abs(jacobian).sum()

    def per_example(self, weights: Any, batches: Any) -> Any:
        tf = self.tf
        weights, examples = (
            [tf.Variable(each) for each in weights],
            tuple(map(tf.constant, batches[0])),
        )

        def gradients(example: Any) -> Any:
            with tf.GradientTape() as tape:
                logits = self._tanh_network(weights, example[0][None])
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(example[1][None], logits)
            return tape.gradient(loss, weights)

        step = self.wrap(lambda examples: tf.vectorized_map(gradients, examples))
        return lambda: step(examples), lambda found: sum(np.abs(each).sum() for each in found)

    def hessian(self, weights: Any, batches: Any) -> Any:
        tf = self.tf
        weights, point = [tf.Variable(each) for each in weights], tf.constant(batches[0][0])

        @self.wrap
        def step(x: Any) -> Any:
            with tf.GradientTape(watch_accessed_variables=False) as outer:
                outer.watch(x)
                with tf.GradientTape(watch_accessed_variables=False) as inner:
                    inner.watch(x)
                    y = self._tanh_network(weights, x)
                slopes = inner.gradient(y, x)
            return outer.jacobian(slopes, x)

        return lambda: step(point), lambda hessian: np.abs(hessian).sum()

    def _updating(self, optimizer: Any, start: np.ndarray) -> Any:
        variable = self.tf.Variable(start)

        @self.wrap
        def step(grad: Any) -> None:
            optimizer.apply_gradients([(grad, variable)])

        return step, lambda _: np.abs(variable.numpy() - start).sum(dtype=np.float64)

    def adam(self, start: Any, grad: Any) -> Any:
        step, check = self._updating(self.tf.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON), start)
        grad = self.tf.constant(grad)
        return lambda: step(grad), check

    def sparse_adagrad(self, table: Any, rows: Any, values: Any) -> Any:
        return self._on_rows(self.tf.optimizers.Adagrad(0.1), table, rows, values)

    def lazy_adam(self, table: Any, rows: Any, values: Any) -> Any:
        return self._on_rows(self.tf.optimizers.Adam(lazy=True), table, rows, values)

    def _on_rows(self, optimizer: Any, table: Any, rows: Any, values: Any) -> Any:
        tf = self.tf
        step, check = self._updating(optimizer, table)
        values, shape = tf.constant(values), tf.constant(table.shape)
        grads = itertools.cycle([tf.IndexedSlices(values, tf.constant(r), shape) for r in rows])
        return lambda: step(next(grads)), check

    def addition(self, x: Any, y: Any) -> Any:
        x, y = self.tf.constant(x), self.tf.constant(y)
        return lambda: x + y, lambda total: total[0]

    def raw_op(self, kind: str, start: Any, grad: Any, batches: Any) -> Any:
        tf, sparse = self.tf, batches[0] is not None
        op = getattr(tf.raw_ops, f"Resource{'Sparse' * sparse}Apply{kind}")
        slots, numbers = RAW_OPS[kind]
        variables = {name: tf.Variable(np.full_like(start, 0.1)) for name in slots.split()}
        variables["var"] = tf.Variable(start)
        arguments = {name: variable.handle for name, variable in variables.items()}
        for name, number in numbers.items():
            arguments[name] = tf.constant(number, tf.int64 if name == "global_step" else tf.float32)
        arguments["delta" if "Descent" in kind and not sparse else "grad"] = tf.constant(grad)
        calls = itertools.cycle(
            [
                arguments | {"indices": tf.constant(each)} if sparse else arguments
                for each in batches
            ]
        )

        def check(_: Any) -> float:
            return np.abs(variables["var"].numpy() - start).sum(dtype=np.float64)

        # `variables` must outlive the steps: a handle alone does not keep TensorFlow's alive.
        return lambda: (op(**next(calls)), variables), check
