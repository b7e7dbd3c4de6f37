"""Sparse tensors: the compiled kernels, the kept row orders, replays, batches and SciPy."""

import copy
import gc
import pickle
import types

import numpy as np
import pytest
import scipy.sparse

import eagerflow as tf
from eagerflow.autodiff import vmap
from eagerflow.kernels import SMALL
from eagerflow.kernels.cpu import pool, row_order
from tests.helpers import TOLERANCE, assert_close, assert_equal, numpy_dtype, peak_bytes

matmul = tf.sparse.sparse_dense_matmul
SHAPE = (300, 200)


def entries(count=SMALL + 500, seed=0):
    """Out of order and with repeats. The first row is long, and the last is empty."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, SHAPE[0] - 1, count) * (rng.random(count) < 0.9)
    return np.stack([rows, rng.integers(0, SHAPE[1], count)], 1), rng.normal(size=count) / 8


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def as_dense(indices, values):
    return scipy.sparse.coo_array((values, tuple(indices.T)), SHAPE).toarray()


def with_gradients(matrix, x, g):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch([matrix.values, x])
        y = matmul(matrix, x)
    return [y, *tape.gradient(y, [matrix.values, x], tf.convert_to_tensor(g))]


def assert_all_right(results, indices, values, x, g, tolerance=1e-10):
    whole = as_dense(indices, values)
    expected = whole @ x, (g @ x.conj().T)[tuple(indices.T)], whole.conj().T @ g
    for actual, each in zip(results, expected, strict=True):
        assert_close(actual, each, tolerance)


@pytest.fixture
def sorts(monkeypatch):
    """The axis of each sort of some indices."""
    axes, sort = [], row_order._sorted
    monkeypatch.setattr(row_order, "_sorted", lambda *args: axes.append(args[2]) or sort(*args))
    return axes


@pytest.mark.parametrize(
    ("dtype", "width"),
    [
        *[("float32", width) for width in (0, 1, 3, 7, 21, 50, 149)],
        *[("float64", width) for width in (1, 67)],
        ("bfloat16", 7),
        ("complex128", 2),
    ],
)
def test_large_products(dtype, width):
    indices, values = entries()
    arrays = [values, normal(SHAPE[1], width), normal(SHAPE[0], width)]
    arrays = [x + 1j * np.cos(x) if "complex" in dtype else x for x in arrays]
    values, x, g = arrays = [x.astype(numpy_dtype(dtype)) for x in arrays]
    results = with_gradients(tf.SparseTensor(indices, values, SHAPE), x, g)
    assert {y.dtype.name for y in results} == {dtype}
    exact = [x.astype(complex if "complex" in dtype else float) for x in arrays]
    assert_all_right(results, indices, *exact, TOLERANCE.get(dtype, 1e-10))


def test_integers_strided_operands_and_few_entries():
    for count in (0, 2000, SMALL + 1):
        indices, values = entries(count)
        x, g = normal(SHAPE[1], 67), normal(SHAPE[0], 67)
        views = [tf.transpose(tf.constant(each.T)) for each in (indices, x, g)]
        matrix = tf.SparseTensor(views[0], tf.constant(values[::-1])[::-1], SHAPE)
        assert_all_right(with_gradients(matrix, *views[1:]), indices, values, x, g)
        values, x = np.int32(100 * values), np.int32(9 * x)
        y = matmul(matrix.with_values(values), x)
        assert y.dtype == tf.int32 and np.array_equal(y, as_dense(indices, values) @ x)


def test_a_long_row_stays_accurate():
    count = 2_000_000
    matrix = tf.SparseTensor(np.zeros((count, 2), int), np.full(count, 0.1, np.float32), [1, 1])
    assert_close(matmul(matrix, [[1.0]]) / count, [[0.1]], 1e-6)


def test_threads_do_not_change_the_bits(monkeypatch):
    indices, values = entries()
    matrix = tf.SparseTensor(indices, np.float32(values), SHAPE)
    operands = [np.float32(normal(size, 149)) for size in SHAPE[::-1]]
    shared = with_gradients(matrix, *operands)
    monkeypatch.setattr(pool, "split", lambda length, elements: pool.alone(length))
    for actual, expected in zip(with_gradients(matrix, *operands), shared, strict=True):
        assert_equal(actual, expected)


@pytest.mark.parametrize("count", [5, SMALL + 500])
@pytest.mark.parametrize("bad", [(300, 0), (0, 200), (-1, 0), (0, -1), (0, 1 << 32)])
def test_a_bad_index_raises(count, bad):
    indices, values = entries(count)
    indices[3] = bad
    matrix = tf.SparseTensor(indices, values, SHAPE)
    for call in (
        lambda: matmul(matrix, normal(200, 1)),
        lambda: matmul(normal(1, 300), matrix),
        lambda: tf.sparse.to_dense(matrix, validate_indices=False),
        lambda: tf.sparse.reduce_sum(matrix),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices\[3\] = .* is not in"):
            call()


def test_indices_are_sorted_once_and_freed_with_their_tensor(sorts):
    gc.collect()
    before, (indices, values) = len(row_order._KEPT), entries(50)
    tensor = tf.constant(indices)
    for scale in (1.0, 2.0, 3.0):
        with_gradients(
            tf.SparseTensor(tensor, values, SHAPE) * scale, normal(200, 2), normal(300, 2)
        )
    assert sorts == [0, 1] and len(row_order._KEPT) == before + 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        matmul(tf.SparseTensor(tensor, values, [300, 10]), normal(10, 2))
    assert matmul(tf.SparseTensor(tensor, values, [400, 200]), normal(200, 2)).shape == (400, 2)
    del tensor
    gc.collect()
    assert len(row_order._KEPT) == before


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_variables_of_indices_and_values_are_never_stale(wrap):
    variables, x = list(map(tf.Variable, entries(50))), normal(200, 2)
    product = wrap(lambda: matmul(tf.SparseTensor(*variables, SHAPE), x))
    for seed in range(4):
        for variable, value in zip(variables, entries(50, seed), strict=True):
            variable.assign(value)
        assert_close(product(), as_dense(*entries(50, seed)) @ x)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_captures_one(jit_compile, sorts):
    indices, values = entries()
    matrix, g = tf.SparseTensor(indices, values, SHAPE), normal(300, 1)
    step = tf.function(lambda x: with_gradients(matrix, x, g), jit_compile=jit_compile)
    for scale in range(3):
        assert_all_right(step(x := scale * normal(200, 1)), indices, values, x, g)
    assert step.experimental_get_tracing_count() == 1 and sorts == [0, 1]
    assert ("one native call" in step.explain()) == jit_compile and "Python" not in step.explain()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_takes_one(jit_compile, sorts):
    @tf.function(jit_compile=jit_compile)
    def layers(matrix, x):
        for _ in range(3):
            x = tf.tanh(matmul(matrix, tf.sin(matmul(matrix, x)), adjoint_a=True))
        return x

    def expected(whole, x):
        for _ in range(3):
            x = np.tanh(whole.T @ np.sin(whole @ x))
        return x

    matrices, x = [tf.SparseTensor(*entries(500, seed), SHAPE) for seed in range(2)], normal(200, 1)
    for step in range(6):
        matrix, (indices, values) = matrices[step % 2] * float(step), entries(500, step % 2)
        assert_close(layers(matrix, x), expected(as_dense(indices, step * values), x))
    assert layers.experimental_get_tracing_count() == 1 and sorts == [0, 1, 0, 1]
    assert ("one native call" in layers.explain()) == jit_compile
    assert "SparseTensor of shape (300, 200) with (float64[500], int64[500, 2])" in layers.explain()
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        layers(tf.SparseTensor(indices + 1, values, SHAPE), x)
    assert_close(layers(tf.SparseTensor(indices, values, [301, 200]), x), layers(matrices[1], x))


def test_a_function_returns_one():
    doubled = tf.function(lambda x: {"sum": tf.sparse.add(x, tf.sparse.reorder(x))})
    for seed in (0, 1, 2, 0):
        result = doubled(tf.SparseTensor(*entries(400, seed), SHAPE))["sum"]
        assert_close(tf.sparse.to_dense(result), 2 * as_dense(*entries(400, seed)))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_replay_returns_one(jit_compile):
    scaled = tf.function(lambda x, scale: [tf.sparse.transpose(x) * scale], jit_compile=jit_compile)
    results = [scaled(tf.SparseTensor(*entries(50, i), SHAPE), np.float64(i)) for i in range(4)]
    for i, (result,) in enumerate(results):
        assert_close(matmul(result, np.eye(300)), i * as_dense(*entries(50, i)).T)
    assert "replayed 3 times" in scaled.explain()


def test_ops_that_keep_it_sparse():
    matrix = tf.sparse.eye(2, 3)
    assert tf.shape(matrix).numpy().tolist() == [2, 3] and tf.rank(matrix) == 2
    assert tf.cast(matrix, tf.int32).dtype == tf.int32
    for other in (tf.cast(matrix, tf.int32), tf.identity(matrix), tf.stop_gradient(matrix)):
        assert_equal(tf.sparse.to_dense(other), np.eye(2, 3))


def test_an_argument_whose_attribute_changes():
    class Graph(types.SimpleNamespace):
        pass

    graph, x = Graph(), normal(200, 1)
    product = tf.function(lambda graph: matmul(graph.edges, x))
    for seed in range(3):
        graph.edges = tf.SparseTensor(*entries(50, seed), SHAPE)
        assert_close(product(graph), as_dense(*entries(50, seed)) @ x)


def test_gradients_through_a_replayed_call_and_a_loop():
    @tf.function
    def iterated(matrix, x):
        def turn(i, x):
            return i + 1, tf.tanh(matmul(matrix, matmul(matrix, x), adjoint_a=True))

        return tf.while_loop(lambda i, x: i < 3, turn, (tf.constant(0), x))[1]

    def gradients(function, seed):
        matrix, x = tf.SparseTensor(*entries(500, seed), SHAPE), tf.constant(normal(200, 1))
        with tf.GradientTape() as tape:
            tape.watch([matrix.values, x])
            y = function(matrix, x)
        return tape.gradient(y, [matrix.values, x])

    for seed in range(3):
        pairs = zip(
            gradients(iterated, seed), gradients(iterated.python_function, seed), strict=True
        )
        for actual, expected in pairs:
            assert_close(actual, expected, 1e-9)
    assert iterated.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_batches_of_large_products(axes):
    (indices, values), x, g = entries(), normal(200, 1), normal(300, 1)
    given = [
        y if axis is None else np.stack([y, -2 * y])
        for y, axis in zip((values, x), axes, strict=True)
    ]
    mapped = vmap(
        lambda values, x: with_gradients(tf.SparseTensor(indices, values, SHAPE), x, g), axes
    )
    results = mapped(*given)
    for i in range(2):
        example = [y if axis is None else y[i] for y, axis in zip(given, axes, strict=True)]
        assert_all_right([y[i] for y in results], indices, *example, g)


def test_vmap_shares_a_sparse_argument():
    matrix, xs = tf.SparseTensor(*entries(50), SHAPE), normal(3, 200, 2)
    assert_close(vmap(matmul, (None, 0))(matrix, xs), as_dense(*entries(50)) @ xs)


def test_second_derivatives_through_all_ops():
    def function(values, x, scales):
        matrix = tf.SparseTensor([[1, 0], [0, 1], [1, 0]], values, [2, 2])
        total = tf.sparse.add(matrix * scales, tf.sparse.transpose(matrix) / scales[:, None])
        return matmul(tf.sin(matmul(total, x)), matrix) * tf.sparse.reduce_sum(total, 1)

    assert tf.test.check_gradients(function, (normal(3), normal(2, 2), normal(2) + 3), order=2)


@pytest.mark.parametrize("form", ["coo_array", "csr_matrix", "csc_array", "lil_array", "dok_array"])
def test_to_and_from_scipy(form):
    indices, values = entries(400)
    given = getattr(scipy.sparse, form)(scipy.sparse.coo_array((values, tuple(indices.T)), SHAPE))
    count, matrix = given.nnz, tf.sparse.from_scipy(given)
    assert given.nnz == count and matrix.dtype == tf.float64
    assert_close(tf.sparse.to_dense(matrix), as_dense(indices, values))
    back = tf.sparse.to_scipy(matrix)
    assert_close(back.toarray(), as_dense(indices, values))
    back.data[:] = 0
    assert np.all(matrix.values)


def test_scipy_with_other_ranks_and_dtypes():
    for whole in (np.array([0, 2, 0]), np.arange(8).reshape(2, 2, 2) % 3, np.zeros((2, 3))):
        matrix = tf.sparse.from_scipy(scipy.sparse.coo_array(whole), tf.float16)
        assert matrix.dtype == tf.float16 and np.array_equal(tf.sparse.to_dense(matrix), whole)
        assert np.array_equal(tf.sparse.to_scipy(matrix).toarray(), whole)


def test_a_huge_matrix_is_never_dense():
    size = 100_000
    matrix, scales = tf.sparse.eye(size), tf.range(1.0, size + 1)

    def degrees():
        scaled = tf.sparse.transpose(scales.numpy() * matrix / scales[:, None])
        assert_equal(tf.sparse.reduce_sum(tf.sparse.add(scaled, -matrix * 3.0), 1), [-2] * size)

    degrees()
    assert peak_bytes(degrees) < 500 * size


def test_copies():
    matrix = tf.SparseTensor(*entries(5), SHAPE)
    packed = tf.nest.map_structure(tf.identity, matrix, expand_composites=True)
    for other in (pickle.loads(pickle.dumps(matrix)), copy.deepcopy(matrix), packed):
        assert_equal(tf.sparse.to_dense(other, validate_indices=False), as_dense(*entries(5)))


def test_clear_errors():
    matrix, x = tf.sparse.eye(2), tf.ones([2, 2])
    for call in (
        tf.exp,
        tf.constant,
        tf.reduce_sum,
        x.__matmul__,
        x.__mul__,
    ):
        with pytest.raises(ValueError, match=r"not a SparseTensor.*tf\.sparse\.to_dense"):
            call(matrix)
    for error, words, call in [
        (TypeError, "no array", lambda: np.asarray(matrix)),
        (TypeError, "one SparseTensor and one dense", lambda: matmul(matrix, matrix)),
        (TypeError, "SciPy", lambda: tf.sparse.from_scipy(np.eye(2))),
        (ValueError, "negative", lambda: tf.sparse.eye(-1)),
        (ValueError, "threshold", lambda: tf.sparse.add(matrix, x, 0.5)),
        (
            tf.errors.InvalidArgumentError,
            "permutation",
            lambda: tf.sparse.transpose(matrix, [0, 0]),
        ),
        (
            tf.errors.InvalidArgumentError,
            "int64",
            lambda: tf.sparse.reorder(tf.SparseTensor([[0, 0]], [1.0], [1 << 40, 1 << 40])),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_watching_a_sparse_tensor_watches_its_values():
    x = tf.SparseTensor([[0, 1], [1, 0]], [2.0, 3.0], [2, 2])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.sparse.sparse_dense_matmul(x, [[5.0], [7.0]])
    assert tape.gradient(y, x.values).numpy().tolist() == [7, 5]
