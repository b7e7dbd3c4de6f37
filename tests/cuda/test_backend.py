"""Placement, training and faults with a GPU as the default device."""

import copy
import os
import re
from pathlib import Path

import cupy
import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import OPS, Location
from eagerflow.kernels.cuda import launch
from eagerflow.kernels.cuda.source import elementwise_source
from eagerflow.kernels.scalar import trace
from tests.helpers import FLOATS, TOLERANCE, assert_close, assert_equal, in_threads, run_python
from tests.optimizers import table
from tests.optimizers.test_optimizers import Yogi, sparse_gradients


@pytest.fixture
def stand_in():
    if os.environ["TEST_DEVICE"] != "stand-in":
        pytest.skip("only the stand-in counts transfers and limits memory")
    from tests.cuda import stand_in

    yield stand_in
    stand_in.limits["bytes"] = np.inf


def place(value):
    return value.device[-5:-2]


def test_placement():
    x = tf.ones([2])
    with tf.device("/CPU:0"):
        here, copied, variable = tf.ones([2]), tf.identity(x), tf.Variable(x)
    on_gpu = [x, x + here, here * 2 + x, tf.Variable(1), tf.random.normal([2]), tf.range(100)]
    on_gpu += [tf.one_hot([1], 9), tf.fill([99], 1)]
    with tf.device("/GPU:0"):
        on_gpu.append(tf.cast(tf.shape(x), tf.float32))
    with tf.device("/CPU:0"):
        assert place(tf.zeros_like(x)) == "CPU"
    assert place(copy.deepcopy(variable)) == "CPU"
    assert {*map(place, on_gpu)} == {"GPU"}
    assert {*map(place, [here, copied, variable, tf.shape(x), tf.shape(x) * 2])} == {"CPU"}
    assert [each.name for each in tf.config.list_logical_devices("GPU")] == ["/device:GPU:0"]
    gpu = tf.config.list_physical_devices("GPU")[0]
    tf.config.experimental.set_memory_growth(gpu, True)
    with pytest.raises(RuntimeError, match="cannot change"):
        tf.config.set_visible_devices([], "GPU")


def test_copies_are_differentiable_and_slots_stay_beside_their_variable():
    there = tf.Variable([2.0])
    with tf.device("/CPU:0"):
        here = tf.Variable([3.0])
    with tf.GradientTape() as tape:
        product = there * here
        with tf.device("/CPU:0"):
            loss = product**2
    grads, optimizer = tape.gradient(loss, [there, here]), tf.optimizers.SGD(1.0, 0.5)
    optimizer.apply(grads, [there, here])
    assert_equal(tf.concat([there, here], 0), [-34, -21])
    assert [place(optimizer.get_slot(v, "velocity")) for v in (there, here)] == ["GPU", "CPU"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="devices differ"):
        tf.raw_ops.ApplyAdagrad(var=there, accum=here, lr=1.0, grad=[1.0])


@pytest.mark.parametrize("visible", ["[]", "gpus[-1]"])
def test_visible_devices(visible):
    script = f"""
        import tests.conftest, eagerflow as tf
        gpus = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices({visible}, "GPU")
        w = tf.Variable([1.0])
        tf.optimizers.SGD(0.5).minimize(lambda: w * w, [w])
        print(w.device[-5:], w.numpy())
    """
    assert run_python(script) == ("CPU:0 [0.]" if visible == "[]" else "GPU:0 [0.]")


@pytest.mark.parametrize("option", ["plain", "clipnorm", "together"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "Nadam", "Yogi"])
def test_optimizers_match_the_cpu_on_repeated_rows(name, option):
    def train():
        options = table.OPTIONS[option]
        optimizer = Yogi(0.1, **options) if name == "Yogi" else table.make(tf, name, options)
        return table.train(tf, optimizer, "float32", sparse_gradients)

    with tf.device("/CPU:0"):
        expected = train()
    for actual, reference in zip(train(), expected, strict=True):
        assert (place(actual), place(reference)) == ("GPU", "CPU")
        assert_close(actual, reference, 1e-5)


def make_step(dtype, optimizer):
    tf.random.set_seed(0)
    masters = [tf.Variable(tf.random.normal(shape) / 3) for shape in ([8, 16], [16], [16, 3])]
    w1, b1, w2 = (tf.MixedPrecisionVariable(master, dtype) for master in masters)
    x = tf.random.normal([64, 8])
    labels, x = tf.one_hot(tf.argmax(x[:, :3], 1), 3), tf.cast(x, dtype)

    def step():
        with tf.GradientTape() as tape:
            logits = tf.cast(tf.nn.relu(x @ w1 + b1) @ w2, tf.float32)
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, masters), masters)
        return loss

    return step


def scaled_adam():
    rate = tf.optimizers.schedules.CosineDecay(0.05, 100)
    return tf.optimizers.LossScaleOptimizer(tf.optimizers.AdamW(rate, global_clipnorm=1.0), 256.0)


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_whole_training_run_matches_the_cpu(dtype):
    def losses():
        step = make_step(dtype, scaled_adam())
        return [float(step()) for _ in range(40)]

    with tf.device("/CPU:0"):
        expected = losses()
    assert_close(losses(), expected, 5 * TOLERANCE[dtype])
    assert expected[-1] < expected[0] / 5


def stepwise_sgd():
    return tf.optimizers.SGD(tf.optimizers.schedules.PiecewiseConstantDecay([1], [0.2, 0.1]))


@pytest.mark.parametrize("make_optimizer", [tf.optimizers.Adam, scaled_adam, stepwise_sgd])
def test_a_dense_step_copies_nothing_to_the_host(stand_in, make_optimizer):
    step = make_step("float16", make_optimizer())
    step()
    stand_in.counts.clear()
    step()
    assert stand_in.counts["to host"] == 0 < stand_in.counts["launches"]


@pytest.mark.parametrize("grad", [[[1.0], [1.0]], tf.IndexedSlices([[1.0], [1.0]], [1, 1])])
def test_one_launch_for_each_update(stand_in, grad):
    w, optimizer = tf.Variable([[1.0], [2.0]]), tf.optimizers.Adam(weight_decay=0.1, use_ema=True)
    stand_in.counts.clear()
    optimizer.apply([grad], [w])
    assert stand_in.counts["launches"] == 1


def test_a_grid_strides_over_more_elements_than_it_has_threads():
    w = tf.Variable(tf.ones([launch._MOST_BLOCKS * launch._THREADS * 2 + 3]))
    tf.optimizers.SGD(0.25).apply([tf.ones_like(w)], [w])
    assert set(w.numpy().tolist()) == {0.75}


def test_writes_are_in_place_unless_the_buffer_is_shared():
    w = tf.zero_initializer(tf.Variable.uninitialized([2, 2], tf.float32))

    def address():
        return w.__cuda_array_interface__["data"][0]

    before = address()
    w.assign_add(tf.ones([2, 2]))
    assert address() == before
    view = tf.transpose(w)[0]
    w.assign_add(tf.ones([2, 2]))
    assert address() != before and view.numpy().tolist() == [1, 1]


def test_out_of_memory_leaves_variables_whole(stand_in):
    small, large = tf.Variable([1.0]), tf.Variable(tf.ones([1000]))
    grads, optimizer = [tf.ones([1]), large.read_value()], tf.optimizers.SGD()
    stand_in.limits["bytes"] = 1000
    for attempt in (
        lambda: optimizer.apply(grads, [small, large]),
        lambda: tf.constant([0.0] * 999),
    ):
        with pytest.raises(tf.errors.ResourceExhaustedError):
            attempt()
    assert (small, optimizer.iterations) == (1, 0) and large.numpy().min() == 1


def test_the_launcher_checks_every_argument():
    source = elementwise_source(trace(np.negative, 1), [np.dtype("float32")] * 2)
    good, strided = cupy.zeros((4,), "float32"), cupy.zeros((8,), "float32")[::2]
    for arguments in [
        (np.zeros(4, "float32"), good),
        (good.astype("float64"), good),
        (good, strided),
    ]:
        with pytest.raises(TypeError):
            launch.prepare_launch(source, 4, *arguments)
    with pytest.raises(ValueError):
        launch.prepare_launch(source, 4, good)


def test_gpu_arrays_of_other_libraries_are_copied_in():
    foreign = cupy.asarray(np.ones(3, "float32"))
    tensor = tf.constant(foreign)
    foreign[...] = 0
    assert place(tensor) == "GPU" and tensor.__dlpack_device__()[0] == 2
    assert_equal(cupy.asnumpy(cupy.asarray(tensor)), [1, 1, 1])


def test_the_docs_list_the_ops_that_go_through_the_host():
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
    assert set(re.findall(r"`(\w+)`", page)) >= {
        name for name, op in OPS.items() if op.location is Location.HOST
    }


def test_a_bad_index_gets_the_cpus_error():
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"indices\[1\] = 3 is not in \[0, 2\)"
    ):
        tf.gather(tf.ones([2]), tf.constant([0, 3], tf.int64))


def test_threads_share_a_variable():
    w = tf.Variable(tf.zeros([8]))

    def work():
        optimizer = tf.optimizers.SGD(1.0, use_locking=True)
        for _ in range(50):
            optimizer.minimize(lambda: -w, [w])

    in_threads(work, work)
    assert_equal(w, [100] * 8)


def test_an_op_through_the_host_may_take_one_operand_and_then_two(capsys):
    for dtype, counts in [(tf.float32, (2, 1)), (tf.float64, (1, 2))]:
        for count in counts:
            tf.print(*[tf.ones([2], dtype)] * count)
            assert capsys.readouterr().err.split() == ["[1", "1]"] * count
