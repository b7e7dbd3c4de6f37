"""Each kernel on sizes and layouts that reach all its paths, beside NumPy or the CPU."""

import numpy as np
import pytest
from scipy import special

import eagerflow as tf
from eagerflow.core.devices import gpu_backend
from eagerflow.kernels.cuda import groups, launch, loops, row_order, strides, windows
from eagerflow.nn.normalization import normalized
from tests.helpers import TOLERANCE, assert_close, assert_equal, gradient, numpy_dtype, wide


def random(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(numpy_dtype(dtype))


def assert_as_on_cpu(function, *arrays, tolerance=2e-5):
    """Its results, and its gradients for a weighted sum of them."""

    def run():
        tensors = [tf.constant(x) for x in arrays]
        floats = [x for x in tensors if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            results = tf.nest.flatten(function(*tensors))
        weights = [tf.cast(random(*y.shape), y.dtype) for y in results]
        return results + tape.gradient(results, floats, weights, "zero")

    with tf.device("/CPU:0"):
        expected = run()
    for ours, theirs in zip(run(), expected, strict=True):
        scale = max(np.abs(wide(theirs)).max(initial=0), 1)
        assert ours.dtype is theirs.dtype
        assert_close(wide(ours) / scale, wide(theirs) / scale, tolerance)


REDUCTIONS = [
    ((5000, 7), (0,)),
    ((700, 70), (0,)),
    ((3, 20000), (1,)),
    ((900, 3), (1,)),
    ((40, 300), (1,)),
    ((30, 5, 200), (0, 2)),
    ((4, 900, 5), (1,)),
    ((150000,), (0,)),
    ((2, 700), (0,)),
    ((6, 5), ()),
    ((0, 5), (0,)),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS)
def test_reductions(shape, axes):
    x = random(*shape)
    for view, axis in (tf.constant(x), axes), (tf.transpose(x[::-1].T.copy())[::-1], axes):
        count = np.prod([shape[each] for each in axes])
        assert_close(tf.reduce_sum(view, axis), wide(x).sum(axes), 1e-6 * max(count, 9) ** 0.5)
        assert_equal(tf.reduce_max(view, axis), x.max(axes, initial=-np.inf))
        if count:
            assert_close(tf.reduce_mean(view, axis), wide(x).mean(axes))
    assert_equal(
        tf.reduce_sum(x, axes), tf.reduce_sum(x, axes)
    )  # the emulator alternates its order


def test_a_long_sum_is_accurate_and_16_bit_floats_add_up_in_float32():
    assert_close(tf.reduce_mean(tf.fill([300000, 2], 0.1), 0), [0.1, 0.1], 1e-6)
    assert_equal(tf.reduce_sum(tf.ones([4096, 3], tf.bfloat16), 0), [4096] * 3)
    assert_equal(tf.reduce_mean(tf.ones([70000], tf.float16)), 1)
    assert_close(gradient(tf.reduce_mean, np.ones(70000, "float16"))[0] * 1024, 1024 / 70000, 1e-4)


@pytest.mark.parametrize("shape", [(8192, 512), (8192, 64), (32, 32, 32, 16), (1 << 22,)])
def test_a_reduction_over_leading_axes_fills_the_gpu(shape):
    steps = tuple(4 * np.cumprod((1, *shape[:0:-1]))[::-1])
    axes = tuple(range(max(len(shape) - 1, 1)))
    division = groups._divided(axes, (np.dtype("float32"), shape, steps))
    results = np.prod(shape[len(axes) :])
    assert division.parts * max(results * division.lanes // launch.THREADS, 1) >= 128


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(300, 3), (5, 7, 70), (3, 1100), (2, 9000)])
def test_softmax_and_cross_entropy(shape, dtype):
    def all_four(x, labels, classes):
        return (
            tf.nn.softmax(x),
            tf.nn.log_softmax(x, 0),
            tf.nn.softmax_cross_entropy_with_logits(labels, x),
            tf.nn.sparse_softmax_cross_entropy_with_logits(classes, x),
        )

    x = random(*shape, dtype=dtype)
    labels, classes = special.softmax(wide(x[::-1]), -1).astype(x.dtype), wide(x).argsort()[..., 1]
    assert_as_on_cpu(all_four, x, labels, classes, tolerance=TOLERANCE[dtype])


def test_classes_of_no_probability_add_nothing():
    logits = [[0.0, -np.inf, 0.0]]
    assert_close(tf.nn.softmax_cross_entropy_with_logits([[1.0, 0, 0]], logits), [np.log(2)])
    assert_close(tf.nn.sparse_softmax_cross_entropy_with_logits([2], logits), [np.log(2)])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "weights", "axes"),
    [
        ((600, 40), (40,), (1,)),
        ((2, 9000), (9000,), (1,)),
        ((20, 6, 7, 5), (5,), (0, 1, 2)),
        ((4, 3, 2500), (1, 3, 1), (0, 2)),
        ((3, 50, 4), (4,), (1,)),
    ],
)
def test_normalisation(shape, weights, axes, dtype):
    arrays = random(*shape, dtype=dtype) + np.float16(3), random(*weights), random(*weights) + 1
    assert_as_on_cpu(lambda *x: normalized(*x, axes, 1e-3), *arrays, tolerance=TOLERANCE[dtype])


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: tf.linalg.matrix_transpose(tf.linalg.matrix_transpose(x) * 1),
    "part": lambda x: tf.concat([x, x], -1)[..., : x.shape[-1]],
    "heads first": lambda x: tf.transpose(tf.transpose(x, [0, 2, 1, 3]) * 1, [0, 2, 1, 3]),
    "backwards": lambda x: (x[::-1, :, ::-1] * 1)[::-1, :, ::-1],
    "one matrix": lambda x: x[:1, :1],
    "one for each head": lambda x: x[:1],
    "repeated row": lambda x: tf.broadcast_to(x[..., :1, :], x.shape),
}


@pytest.mark.parametrize("sizes", [(4, 5, 6), (1, 5, 1), (4, 1, 6), (4, 0, 6)])
@pytest.mark.parametrize("name", VIEWS)
def test_products_of_views(name, sizes):
    a, b = tf.constant(random(2, 3, *sizes[:2])), tf.constant(random(2, 3, *sizes[1:]))
    for x, y in (VIEWS[name](a), b), (a, VIEWS[name](b) if sizes[1] else b):
        assert_close(x @ y, wide(x) @ wide(y), 1e-5)
        assert_close(tf.matmul(y, x, True, True), (wide(x) @ wide(y)).mT, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_16_bit_product_is_one_call_with_float32_sums(machine, batch, dtype):
    from tests.cuda.emulator import cublas

    x = tf.ones([*batch, 4096, 2], dtype)
    with machine.counting() as counts:
        y = tf.matmul(x, x, transpose_a=True)
    assert counts == {"library calls": 1} and cublas.products[-1] == (dtype, 68)
    assert_equal(y, np.full((*batch, 2, 2), 4096))


def test_tensor_float_32_follows_its_switch(machine):
    x, switch = (
        tf.constant([[1 + 2**-12, 0]]),
        tf.config.experimental.enable_tensor_float_32_execution,
    )
    product = tf.function(lambda x: tf.matmul(x, tf.eye(2))[0, 0], jit_compile=True)
    for is_on, expected in [(True, 1), (True, 1), (False, 1 + 2**-12)]:
        switch(is_on)
        assert tf.config.experimental.tensor_float_32_execution_enabled() is is_on
        assert product(x) == expected


def test_a_convolution_takes_a_large_batch_in_parts(monkeypatch):
    monkeypatch.setattr(windows, "_MOST_PATCH_BYTES", 7000)
    for dtype in "float32", "bfloat16":
        arrays = random(5, 9, 8, 3, dtype=dtype), random(3, 2, 3, 4, dtype=dtype)
        assert_as_on_cpu(
            lambda x, w: tf.nn.conv2d(x, w, [2, 1], "SAME"), *arrays, tolerance=TOLERANCE[dtype]
        )


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_masked_sequences_with_first_states(cell):
    def run(x, mask, *states):
        tf.random.set_seed(0)
        options = {"return_sequences": True, "return_state": True}
        layer = getattr(tf.keras.layers, cell)(4, recurrent_initializer="glorot_uniform", **options)
        return layer(x, initial_state=states[: 1 + (cell == "LSTM")], mask=mask)

    assert_as_on_cpu(run, random(3, 6, 2), random(3, 6) > -0.5, random(3, 4), random(3, 4) / 2)


@pytest.mark.parametrize("size", [0, 1, 256, 257, 9000])
def test_rows_are_sorted_stably(size):
    indices = np.random.default_rng(0).integers(-2, 90, size, np.int32)
    rows, order = row_order.sorted_with_order(gpu_backend().from_host(indices))
    assert_equal(order.get(), indices.argsort(stable=True))
    assert_equal(rows.get(), np.sort(indices))


def test_kernels_with_64_bit_indices(monkeypatch):
    def forget_plans():
        loops._plan.cache_clear()
        groups._plan.cache_clear()

    def mixed(x, w):
        return tf.nn.softmax(tf.nn.conv2d(tf.transpose(x, [0, 2, 1, 3]) + 1, w, 1, "SAME"))

    monkeypatch.setattr(launch, "LARGEST_SHORT_INDEX", 0)
    forget_plans()
    assert_as_on_cpu(mixed, random(2, 4, 5, 3), random(2, 2, 3, 4))
    forget_plans()
    assert strides.reach([strides.Axis(3, (1, -(1 << 30)))]) > 1 << 31


def test_subnormal_numbers_are_kept():
    x = np.array([1e-40, -3e-42], "float32")
    assert_close(tf.math.log(abs(tf.constant(x))), np.log(abs(x)))
    assert_equal(tf.constant(x) * 2, x * 2)
    assert_equal(tf.cast(x, tf.float64), x)
    assert_equal(tf.reduce_sum(x), x.sum())
    assert (tf.constant(x) > 0).numpy().tolist() == [True, False]


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
def test_casts_to_integers_wrap_around(source):
    x = tf.cast([-1.5, 300.0, -200.0, 40960.0], source)
    whole = np.array([-1, 300, -200, 40960])
    for target in "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split():
        assert tf.cast(x, target).numpy().tolist() == whole.astype(target).tolist()
    assert tf.cast(tf.cast([np.nan, np.inf], source), tf.int32).numpy().tolist() == [-(2**31)] * 2


def test_a_sum_of_many_16_bit_terms_rounds_once():
    assert_equal(tf.add_n([tf.ones([2], tf.bfloat16)] * 1100), [1104] * 2)


SINGULAR = np.array([[1.0, 2.0], [2.0, 4.0]])


@pytest.mark.parametrize("matrix", [SINGULAR, np.stack([np.eye(2), SINGULAR]), SINGULAR * np.nan])
@pytest.mark.parametrize("name", "inv solve cholesky det slogdet eigh eigvals svd pinv".split())
def test_faulty_matrices_give_the_cpus_errors_and_nans(name, matrix):
    def outcome():
        try:
            results = getattr(tf.linalg, name)(*[tf.constant(matrix)] * (1 + (name == "solve")))
        except tf.errors.InvalidArgumentError as error:
            return str(error)
        return np.sort(abs(wide(tf.nest.flatten(results)[0])), None)

    with tf.device("/CPU:0"):
        expected = outcome()
    if isinstance(expected, str):
        assert outcome() == expected
    else:
        assert_close(outcome(), expected)


def test_decompositions_stay_on_the_gpu(machine):
    x = tf.constant(random(40, 40) @ random(40, 40).T + np.eye(40, dtype="float32"))
    for name in "inv cholesky det eigh eig svd qr".split():
        with machine.counting() as counts:
            getattr(tf.linalg, name)(x)
        assert counts["library calls"] and counts["uploaded bytes"] < 100
