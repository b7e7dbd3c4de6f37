"""Interrupts a piece of work at random moments: `python -m tests.interrupts.storms NAME COUNT`.

Each scenario gives the work, and a check for after each interrupt.
"""

import atexit
import copy
import functools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time

import numpy as np

import eagerflow as tf
from eagerflow.core.interpreters import threads


def training(make_optimizer, replays=False, size=3, **options):
    """All weights have the same gradient, so after whole steps they are all alike."""
    weights = [tf.Variable(np.ones(n, "f"), **options) for n in (2, size, 5, size, 1)]
    optimizer, tape = make_optimizer(), tf.GradientTape()
    twin, twin_optimizer = tf.Variable([1.0], **options), make_optimizer()
    optimizer.build(weights)

    def step_of(variables, optimizer, tape):
        with tape:
            loss = optimizer.scale_loss(tf.add_n([tf.reduce_sum(w) for w in variables]))
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    def check():
        while twin_optimizer.iterations < optimizer.iterations:
            step_of([twin], twin_optimizer, tf.GradientTape())
        for w in weights:
            np.testing.assert_allclose(w.numpy(), twin.numpy()[0], 1e-6, err_msg="a torn step")
        for ours, expected in zip(optimizer.variables, twin_optimizer.variables, strict=False):
            assert ours.ndim or ours == expected, ours.name
        assert is_free([*weights, *optimizer.variables])
        snapshots = [w.read_value() for w in weights]
        before = [each.numpy() for each in snapshots]
        work()
        assert all(map(np.array_equal, snapshots, before)), "a snapshot was overwritten"

    def step():  # a tape that is used again keeps what it recorded before an interrupt
        step_of(weights, optimizer, tf.GradientTape() if replays else tape)

    work = tf.function(step) if replays else step
    return work, check


def is_free(variables):
    """Whether another thread can take their locks, and sees no writer."""
    found = []

    def try_all():
        for resource in [each._resource for each in variables]:
            found.append(resource.lock.acquire(timeout=1) and not any(resource.writers))
            resource.lock.release()

    thread = threading.Thread(target=try_all)
    thread.start()
    thread.join()
    return len(found) == len(variables) and all(found)


def derivatives():
    x = tf.Variable([0.0, 2.0])

    @tf.custom_gradient
    def cube(x):
        return x**3, lambda g: 3 * g * x * x

    def work():
        with tf.name_scope("a"), tf.device("/CPU:0"), tf.GradientTape(debug=True) as outer:
            with tf.autodiff.ForwardAccumulator(x, [1.0, 1.0]) as accumulator:
                with outer.stop_recording():
                    tf.keras.activations.sigmoid(tf.random.normal([2]))
                y = tf.where(x > 0, tf.recompute_grad(cube)(x), 0.0)
            slopes = accumulator.jvp(y)
        return outer.gradient(slopes, x)

    def check():
        assert work().numpy().tolist() == [0, 12]

    return work, check


def recording():
    v = tf.Variable(0.0)

    def work():
        add = tf.function(lambda x: v.assign_add(x + 1.0))
        return [add(tf.zeros([])) for _ in range(2)]

    def check():
        first, second = work()
        assert second == first + 1 == v and is_free([v])

    return work, check


def assigning():
    layer = tf.keras.layers.Dense(2)
    layer.build([None, 2])

    def work():
        value = random.random()
        layer.set_weights([np.full((2, 2), value), np.full(2, value)])

    def check():
        assert layer.kernel[0, 0] == layer.bias[0] and is_free(layer.weights)

    return work, check


def new_folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return folder


def saving():
    folder, v = new_folder(), tf.Variable(1.0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=v), folder, 1)

    def check():
        name = f"ckpt-{int(manager.checkpoint.save_counter)}"
        assert sorted(os.listdir(folder)) == ["checkpoints.json", f"{name}.safetensors"]
        assert manager.checkpoints == [tf.train.latest_checkpoint(folder)]

    return manager.save, check


def restoring():
    folder, paths = new_folder(), []
    variables, elements = [tf.Variable(0) for _ in range(3)], iter(tf.data.Dataset.range(9))
    checkpoint = tf.train.Checkpoint(v=variables, elements=elements)
    for number in range(2):
        paths.append(checkpoint.write(f"{folder}/{number}"))
        for v in variables:
            v.assign_add(1)
        next(elements)

    def work():
        for path in paths:
            checkpoint.restore(path)

    def check():
        position = next(copy.deepcopy(elements))
        assert [int(v) for v in variables] == [position] * 3 and is_free(variables)

    return work, check


def restoring_late():
    def new_model():
        return tf.keras.Sequential([tf.keras.layers.Dense(2), tf.keras.layers.Dense(1)])

    path, x, models = f"{new_folder()}/weights", tf.ones([1, 2]), [new_model()]
    expected = models[0](x)
    models[0].save_weights(path)

    def work():
        model = new_model()
        model.load_weights(path)
        models[0] = model
        model(x)

    def check():
        assert models[0](x) == expected and len(models[0].weights) == 4

    return work, check


def iterating():
    """It gives the elements of a pass that is not interrupted, but for one at each interrupt."""

    def new_iterator():
        features = tf.data.Dataset.range(50).shuffle(8, seed=0).map(lambda x: x + 1)
        pairs = tf.data.Dataset.zip(tf.data.Dataset.range(50), features)
        return iter(pairs.shuffle(6, seed=1).repeat().batch(4).map(lambda i, x: 100 * i + x))

    ours, twin, taken = new_iterator(), new_iterator(), []

    def check():
        for batch in taken:
            assert np.array_equal(batch, next(twin))
        taken.clear()
        following = next(ours)
        assert any(np.array_equal(following, next(twin)) for _ in range(2))

    return lambda: taken.append(next(ours)), check


def building():
    layers, x = [], tf.ones([1, 2, 3])

    def work():
        layers[:] = [tf.keras.Sequential([tf.keras.layers.LSTM(2), tf.keras.layers.Dense(1)])]
        layers[0](x)

    def check():
        assert np.isnan(tf.sqrt(-1.0))  # the orthogonal initializer changes NumPy's settings
        assert layers[0](x).shape == [1, 1] and len(layers[0].weights) == 5

    return work, check


def loss_scaling():
    return tf.optimizers.LossScaleOptimizer(ADAM(), 1.0, dynamic_growth_steps=5000)


ADAM = functools.partial(tf.optimizers.Adam, 1e-3)
LOCKING = functools.partial(ADAM, use_locking=True)
SCENARIOS = {
    "eager": lambda: training(ADAM),
    "replayed": lambda: training(ADAM, replays=True),
    "locking": lambda: training(LOCKING),
    "locking, replayed": lambda: training(LOCKING, replays=True),
    "threaded kernels": lambda: training(ADAM, size=70_000),
    "constraint": lambda: training(ADAM, constraint=lambda w: w + 0.5),
    "constraint, replayed": lambda: training(ADAM, replays=True, constraint=lambda w: w + 0.5),
    "loss scale": lambda: training(loss_scaling),
    "loss scale, replayed": lambda: training(loss_scaling, replays=True),
    **{f.__name__: f for f in (derivatives, recording, assigning, building, iterating)},
    **{f.__name__.replace("_", " "): f for f in (saving, restoring, restoring_late)},
}


def interrupted(work, delay):
    """Repeats the work until Ctrl-C comes. The exception is returned, as a notebook keeps it."""
    deadline = time.monotonic() + delay + 20
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while time.monotonic() < deadline:
            work()
    except KeyboardInterrupt as interrupt:
        return interrupt
    raise AssertionError("The interrupt was swallowed.")


def storm(work, check, count):
    for _ in range(4):
        work()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    for _ in range(count):
        kept = interrupted(work, 1e-6 + random.random() * 2 * seconds)
        state = threads.state
        assert (state.stack.members, state.device, state.name_scope) == ((), None, ""), kept
        check()


def first_uses():
    """Each turn is interrupted a little later, through the imports and the compiles."""
    w, optimizer, count = tf.Variable(np.ones(10_000, "f")), tf.optimizers.SGD(0.5), 0

    def work():
        optimizer.apply([tf.exp(w - w) + tf.math.lgamma(1.0)], [w])

    while optimizer.iterations < 3:
        count += 1
        interrupted(work, 0.01 * count * random.random() + 1e-6)
    assert count > 2 and np.all(w == 1 - 0.5 * int(optimizer.iterations))


def first_save():
    """The same, through the imports of `train` and of safetensors."""
    folder, v, count = new_folder(), tf.Variable(3.0), 0
    while not os.listdir(folder):
        count += 1
        interrupted(lambda: tf.train.Checkpoint(v=v).write(f"{folder}/c"), 3e-4 * count)
    assert os.listdir(folder) == ["c.safetensors"]
    assert tf.train.load_variable(f"{folder}/c", "v") == 3


if __name__ == "__main__":
    random.seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    if sys.argv[1] == "first uses":
        first_uses()
        first_save()
    else:
        storm(*SCENARIOS[sys.argv[1]](), int(sys.argv[2]))
