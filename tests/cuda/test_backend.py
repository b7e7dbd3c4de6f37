"""Placement, training and faults with a GPU as the default device."""

import copy
import re
import types
from pathlib import Path

import cupy
import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import OPS, Location
from eagerflow.kernels.cuda import launch
from tests.cuda.models import mlp_step, scaled_adam
from tests.helpers import (
    FLOATS,
    TOLERANCE,
    assert_close,
    assert_equal,
    gradient,
    in_threads,
    run_python,
)
from tests.optimizers import table
from tests.optimizers.test_optimizers import Yogi, sparse_gradients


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


@pytest.mark.parametrize("visible", ["[]", "gpus[0]", "gpus[-1]"])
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


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_a_whole_training_run_matches_the_cpu(dtype):
    def losses():
        step = mlp_step(dtype, scaled_adam())
        return [float(step()) for _ in range(40)]

    with tf.device("/CPU:0"):
        expected = losses()
    assert_close(losses(), expected, 5 * TOLERANCE[dtype])
    assert expected[-1] < expected[0] / 5


def test_a_grid_strides_over_more_elements_than_it_has_threads():
    w = tf.Variable(tf.ones([launch.MOST_BLOCKS * launch.THREADS * 2 + 3]))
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


def test_out_of_memory_leaves_variables_whole(machine):
    small, large = tf.Variable([1.0]), tf.Variable(tf.ones([1 << 20]))
    grads, optimizer = [tf.ones([1]), large.read_value()], tf.optimizers.SGD()
    cupy.get_default_memory_pool().free_all_blocks()
    machine.most_bytes = 1000
    for attempt in (
        lambda: optimizer.apply(grads, [small, large]),
        lambda: tf.constant(np.zeros(1 << 20)),
    ):
        with pytest.raises(tf.errors.ResourceExhaustedError):
            attempt()
    assert (small, optimizer.iterations) == (1, 0) and large.numpy().min() == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.random.uniform([2**31, 2**31]),
        lambda: tf.random.normal([2**32, 2**32]),
        lambda: tf.broadcast_to(1.0, [2**31, 1]) + tf.broadcast_to(1.0, [1, 2**31]),
    ],
)
def test_a_result_whose_bytes_cannot_be_counted_is_refused(make):
    with pytest.raises(tf.errors.ResourceExhaustedError):
        make()


def test_gpu_arrays_of_other_libraries_are_copied_in():
    foreign = cupy.asarray(np.ones(3, "float32"))  # on the first GPU, which may not be ours
    tensor = tf.constant(foreign)
    with foreign.device:
        foreign[...] = 0
    assert place(tensor) == "GPU" and tensor.__dlpack_device__()[0] == 2
    assert_equal(cupy.asnumpy(cupy.asarray(tensor)), [1, 1, 1])


class TorchLike:
    """As for a bfloat16 tensor of PyTorch, only DLPack gives its dtype."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    @property
    def __cuda_array_interface__(self):
        raise KeyError("bfloat16")


def test_bfloat16_passes_through_dlpack_both_ways():
    foreign = TorchLike(cupy.asarray(np.array([1.5, -2], tf.bfloat16.as_numpy_dtype)))
    for tensor in tf.constant(foreign), tf.experimental.dlpack.from_dlpack(foreign):
        assert tensor.dtype is tf.bfloat16
        assert_equal(cupy.from_dlpack(tensor).get(), [1.5, -2])


def test_an_array_without_dlpack_is_copied_in():
    array = cupy.asarray(np.ones(3, "float32"))
    foreign = types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    assert_equal(tf.constant(foreign), [1, 1, 1])


def jacobian_in_chunks(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x * x
    return tape.jacobian(y, x, parallel_iterations=1)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: tf.ones([2]), [1, 1]),
        (lambda x: tf.eye(2), np.eye(2)),
        (lambda x: gradient(tf.square, x), [2, 4]),
        (jacobian_in_chunks, np.diag([2, 4])),
        (lambda x: tf.Variable(x).assign_add(x), [2, 4]),
        (lambda x: tf.experimental.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(x)), [1, 2]),
        (lambda x: x, [1, 2]),
    ],
)
def test_a_new_thread_uses_the_chosen_gpu(compute, expected):
    x, results = tf.constant([1.0, 2.0]), []
    in_threads(lambda: results.append(cupy.from_dlpack(compute(x))))
    assert results[0].device.id == x.__dlpack_device__()[1]
    assert_equal(results[0].get(), expected)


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


def test_nothing_writes_to_a_shared_scalar():
    step = tf.function(
        lambda x: tf.while_loop(lambda y: y < 9, lambda y: y * 2 + 1, [x]), jit_compile=True
    )
    for _ in range(3):
        tf.Variable(1.0).assign_add(1.0)
        assert_equal(step(tf.constant(1.0)), [15])
    assert_equal(tf.constant(1.0) + 0, 1)


def test_the_launcher_refuses_what_it_would_misread():
    strided = cupy.asarray(tf.zeros([8]))[::2]
    with pytest.raises(TypeError, match="must be contiguous"):
        launch.for_each("x[i] = 1;", 4, x=strided)
