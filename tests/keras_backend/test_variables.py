"""A Keras variable is one of eagerflow's."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import eagerflow as tf
from tests.keras_backend.models import X, Y, assert_same_values, mlp, step


def test_a_tape_watches_what_is_trainable():
    w, frozen = keras.Variable([1.0, 2.0]), keras.Variable([3.0, 4.0])
    frozen.trainable = False
    with tf.GradientTape(persistent=True) as tape:
        y = tf.reduce_sum(w * w * frozen) + keras.ops.sum(w) + w[0]
    assert_same_values(tape.gradient(y, w), [8, 17])
    assert tape.gradient(y, frozen) is None
    assert "trainable" in str(tape.explain(y, [frozen]))
    assert isinstance(w, tf.Variable) and w.shape.as_list() == [2] and w.dtype == tf.float32


@pytest.mark.parametrize("dtype", [None, "mixed_bfloat16"])
def test_our_optimizers_take_it(dtype):
    ours, theirs = mlp(keras.layers.Identity()), mlp(keras.layers.Identity())
    for model, optimizer in (ours, tf.optimizers.Adam(0.1)), (theirs, keras.optimizers.Adam(0.1)):
        model.layers[0].dtype_policy = dtype or "float32"
        run = tf.function(step)
        for _ in range(5):
            run(model, optimizer)
    assert_same_values(ours.weights, theirs.weights, 1e-2 if dtype else 1e-4)


class Holder(tf.Module):
    def __init__(self, model):
        super().__init__()
        self.parts, self.scale = [model], tf.Variable(2.0)


def test_a_module_finds_it():
    holder = Holder(mlp(keras.layers.BatchNormalization()))
    assert (len(holder.variables), len(holder.trainable_variables)) == (9, 7)


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("kind", [keras.optimizers.Adam, tf.optimizers.Adam])
def test_a_checkpoint_resumes_training(kind, built, tmp_path):
    def fresh(built):
        model = mlp(
            keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1), built=built
        )
        return tf.train.Checkpoint(model=model, optimizer=kind(0.1))

    first = fresh(True)
    for _ in range(3):
        step(first.model, first.optimizer)
    path, second = first.save(tmp_path / "step"), fresh(built)
    status = second.restore(path)
    losses = [[step(x.model, x.optimizer) for _ in range(3)] for x in (first, second)]
    assert_same_values(*losses)
    status.assert_consumed()


def test_the_gradient_checker_takes_it():
    model = mlp(keras.layers.LayerNormalization(dtype="float64"), dtype="float64")
    assert tf.test.check_gradients(model, [X[:3].astype("float64")]) is not False


def test_batching_and_forward_mode_take_it():
    model = mlp(keras.layers.LayerNormalization())

    def gradients(example):
        with tf.GradientTape() as tape:
            y = model(example[None])
        return tape.gradient(y, model.trainable_variables)

    one_by_one = [np.stack(each) for each in zip(*map(gradients, tf.constant(X)), strict=True)]
    assert_same_values(tf.vectorized_map(gradients, X), one_by_one)
    with tf.autodiff.ForwardAccumulator(model.weights[0], tf.ones([3, 4])) as forward:
        y = tf.reduce_sum(model(X), 1)
    assert_same_values(forward.jvp(y), one_by_one[0].sum((1, 2)))


def test_stateless_calls_leave_it_alone():
    model, before = mlp(), mlp().get_weights()
    zeros = [tf.zeros_like(each) for each in model.weights]
    assert not model.stateless_call(zeros, [], X)[0].numpy().any()
    assert_same_values(model.weights, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_apart(clone):
    w, model = keras.Variable([1.0]), mlp()
    clone(w).assign([2.0])
    assert w.numpy() == 1
    model.compile("adam", "mse")
    model.train_on_batch(X, Y)
    twin = clone(model)
    assert_same_values(
        *[[x.fit(X, Y, verbose=0, shuffle=False).history["loss"]] for x in (model, twin)]
    )


def test_it_exports_to_onnx(tmp_path):
    import onnxruntime

    model, path = mlp(keras.layers.BatchNormalization()), tmp_path / "model.onnx"
    tf.export.to_onnx(model, [tf.TensorSpec([None, 3])], path)
    session = onnxruntime.InferenceSession(path)
    assert_same_values(session.run(None, {session.get_inputs()[0].name: X}), [model(X)])


JOB = """
import keras, eagerflow as tf
from tests.keras_backend.models import X, Y, assert_same_values, mlp, step
tf.distributed.init()
rank, model, whole = tf.distributed.rank(), mlp(), mlp()
model.weights[0].assign(model.weights[0] + rank)
tf.distributed.broadcast_variables(model.variables)
ours, theirs = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1)
for _ in range(3):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(X[rank::2]) - Y[rank::2]))
    grads = tf.distributed.DistributedGradientTape(tape).gradient(loss, model.weights)
    ours.apply(grads, model.weights)
    step(whole, theirs)
assert_same_values(model.weights, whole.weights, 1e-4)
print("same")
"""


def test_two_ranks_train_as_one():
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c", JOB]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("same") == 2, done.stderr
