import collections
import copy
import pickle
import sys

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core import devices
from eagerflow.core.interpreters import Interpreter, threads
from tests.helpers import (
    assert_close,
    assert_equal,
    gradient,
    in_threads,
    listening,
    run_python,
    wide,
)

Invalid = tf.errors.InvalidArgumentError


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, "int32"),
        (2**40, "int64"),
        (1.0, "float32"),
        (True, "bool"),
        (1j, "complex128"),
        ([], "float32"),
        ([[1, 2.5]], "float32"),
        (range(3), "int32"),
        (np.float64(1), "float64"),
        ([np.float64(1), 2], "float64"),
        ([np.ones(2, "uint8"), np.array([300, 400])], "int32"),
        ([np.ones(1, int), np.array([0.5])], "float32"),
        ([np.ones(1), np.array([1j])], "complex128"),
        (collections.deque([1.0]), "float32"),
        (tf.TensorShape([]), "int32"),
        (range(0), "int32"),
        (np.arange(2, dtype=">i2"), "int16"),
        (np.array([1, 2.5], object), "float32"),
        (tf.TensorShape([2, 3]), "int32"),
    ],
)
def test_natural_dtypes(value, dtype):
    tensor = tf.constant(value)
    assert tensor.dtype == dtype
    assert tensor.numpy().tolist() == np.array(value).tolist()


@pytest.mark.parametrize(
    ("error", "value", "dtype"),
    [
        (TypeError, 1.5, "int32"),
        (TypeError, [1j], "float32"),
        (TypeError, [np.array([1.5])], "int32"),
        (TypeError, np.array([1j]), "float32"),
        (TypeError, "text", None),
        (TypeError, np.array(["text"]), None),
        (ValueError, None, None),
        (ValueError, [[1], [1, 2]], None),
        (ValueError, {"a": 1}, None),
        (ValueError, 300, "uint8"),
        (ValueError, 2**70, None),
        (ValueError, tf.constant(1.0), "float64"),
    ],
)
def test_values_that_do_not_convert(error, value, dtype):
    with pytest.raises(error):
        tf.convert_to_tensor(value, dtype)


def test_other_operands_take_the_tensors_dtype():
    half = tf.ones([2], tf.bfloat16)
    results = [half + 1, 0.5 * half, np.ones(2) - half, np.float64(2) ** half, half / [1, 2]]
    assert all(type(each) is tf.Tensor and each.dtype == tf.bfloat16 for each in results)
    assert tf.convert_to_tensor(1.5, dtype_hint=tf.int32).dtype == tf.float32
    assert tf.cast(0.1, tf.float64).numpy() == 0.1


def test_numpy_and_dlpack_cannot_change_a_tensor():
    source = np.ones(3)
    tensors = [tf.constant(source), tf.experimental.dlpack.from_dlpack(source.__dlpack__())]
    source[:] = 0
    for tensor in tensors:
        tensor.numpy()[:] = np.array(tensor)[:] = np.from_dlpack(tensor)[:] = 7
        view = np.asarray(tensor)
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 7
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True
        assert np.shares_memory(view, np.asarray(tensor))
        assert_equal(
            tf.experimental.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor)), [1] * 3
        )
    assert np.asarray(tf.ones([2], tf.bfloat16)).dtype.name == "bfloat16"


def test_python_protocols():
    x = tf.constant([1.5, 2.0])
    assert (
        repr(x) == "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([1.5, 2. ], dtype=float32)>"
    )
    assert str(x[0]) == "tf.Tensor(1.5, shape=(), dtype=float32)"
    assert (f"{x[0]:.2f}", len(x), float(x[0]), int(x[1]), [0, 7][tf.constant(1)]) == (
        "1.50",
        2,
        1.5,
        2,
        7,
    )
    assert str(tf.constant(0.1)) == "tf.Tensor(0.1, shape=(), dtype=float32)"
    assert type(x[0].numpy()) is np.float32
    assert (x == None) is False and not x == tf.ones([3])  # noqa: E711, SIM201
    assert_equal(pickle.loads(pickle.dumps(x)), copy.deepcopy(x))
    for misuse in (hash, lambda x: len(x[0]), lambda x: iter(x[0]), lambda x: x[0.5]):
        with pytest.raises(TypeError):
            misuse(x)


@pytest.mark.parametrize(
    "escape",
    [bool, int, float, np.asarray, tf.Tensor.numpy, range, tf.zeros, lambda n: tf.ones([5])[n]],
)
def test_every_escape_to_python_tells_the_recorders(escape):
    with listening() as heard:
        escape(tf.constant(2))
    assert heard.escapes == 1


@pytest.mark.parametrize(
    ("error", "message", "function"),
    [
        (Invalid, r"AddV2\(float32\[2\], float32\[3\]\)", lambda: tf.ones([2]) + tf.ones([3])),
        (Invalid, r"Mul\(float32\[\], int32\[\]\).*dtype", lambda: tf.ones([]) * tf.constant(1)),
        (TypeError, r"Mul\(int32\[\], 1.5\)", lambda: tf.constant(1) * 1.5),
        (
            Invalid,
            r"MatMul\(float32\[2, 3\], float32\[2, 3\]\)",
            lambda: tf.ones([2, 3]) @ tf.ones([2, 3]),
        ),
        (Invalid, r"Exp\(int32\[\]\).*float32", lambda: tf.exp(1)),
        (Invalid, r"indices\[1\] = -1 is not in \[0, 2\)", lambda: tf.gather([1, 2], [0, -1])),
        (
            Invalid,
            r"labels\[0\] = 2",
            lambda: tf.nn.sparse_softmax_cross_entropy_with_logits([2], [[0.0, 0]]),
        ),
        (Invalid, "axis 1", lambda: tf.reduce_sum([1], 1)),
        (Invalid, "division by zero", lambda: tf.constant(1) // 0),
    ],
)
def test_errors_name_the_op_and_its_operands(error, message, function):
    with pytest.raises(error, match=message):
        function()


@pytest.mark.parametrize(
    "function",
    [
        lambda: tf.zeros([10**7, 10**7]),
        lambda: tf.ones([2**40, 2**40]),
        lambda: tf.fill([10**7, 10**7], 1.0),
        lambda: tf.random.normal([10**7, 10**7]),
        lambda: tf.range(10**14),
        lambda: tf.constant(range(10**15)),
        lambda: tf.zeros([10**7, 1]) + tf.zeros([10**7]),
        lambda: tf.zeros([10**7, 1]) @ tf.zeros([1, 10**7]),
        lambda: tf.broadcast_to(1.0, [10**7, 10**7]).numpy(),
    ],
)
def test_an_allocation_too_large_for_the_machine(function):
    with pytest.raises(tf.errors.ResourceExhaustedError):
        function()


def test_nan_and_overflow_are_silent_and_numpys_settings_stay():
    def compute():
        with np.errstate(all="raise"):
            results = [tf.math.log(-1.0), tf.exp(1e3), tf.constant(1.0) / 0, tf.constant(1e300)]
            results += [tf.cast(1e9, tf.float16), gradient(tf.sqrt, 0.0)]
            assert set(np.geterr().values()) == {"raise"}
        return list(map(float, results))

    for results in (compute(), *in_threads(compute)):
        assert_equal(results, [np.nan, *[np.inf] * 5])


def test_ops_work_while_a_kernel_is_interrupted():
    class Nested:  # as a signal handler would be
        def __array__(self, dtype=None, copy=None):
            return (tf.ones([2]) * 3).numpy()

    assert_equal(threads.state.quietly(tf.constant, [Nested()]), [[3, 3]])


def test_without_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert [each.device_type for each in tf.config.list_physical_devices()] == ["CPU"]
    with (
        pytest.warns(UserWarning, match=r"no device GPU:0.*CuPy.*pip install"),
        tf.device("/gpu:0"),
    ):
        assert tf.ones([]).device == "/job:localhost/replica:0/task:0/device:CPU:0"
    monkeypatch.setattr(devices.settings, "soft_placement", True)
    tf.config.set_soft_device_placement(False)
    with pytest.raises(RuntimeError, match="CuPy"), tf.device("GPU"):
        pass
    with pytest.raises(ValueError, match="device name"), tf.device("/nonsense"):
        pass


def test_an_interpreter_acts_before_the_kernel():
    class Doubling(Interpreter):
        def process(self, op, inputs, attrs):
            return op.run(tuple(x + x for x in inputs), attrs)

    x = tf.constant(3.0)
    with Doubling():
        y = tf.square(x)
    assert float(y) == 36


def test_tensor_shape():
    shape = tf.TensorShape([2, None])
    assert shape == [2, None] and shape != [2, 3] and shape[:1] + shape == [2, 2, None]
    assert shape.is_compatible_with([2, 5]) and not shape.is_compatible_with([2])
    assert shape.merge_with([None, 3]).num_elements() == 6 and shape.num_elements() is None
    assert tf.TensorShape(None).rank is None and str(shape) == "(2, None)"
    with pytest.raises(ValueError):
        tf.TensorShape([-1])


def test_dtypes():
    assert (
        tf.as_dtype(np.float32) is tf.as_dtype("float32") is pickle.loads(pickle.dumps(tf.float32))
    )
    assert (tf.complex64.real_dtype, tf.uint8.max, tf.float16.max) == (tf.float32, 255, 65504)
    assert float(tf.bfloat16.max) == (2 - 2**-7) * 2.0**127


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_accumulate_in_float32(dtype):
    ones, one = tf.ones([4096, 2], dtype), tf.ones([], dtype)
    assert_equal(tf.reduce_sum(ones, 0), [4096] * 2)
    assert_equal(tf.matmul(ones, ones, transpose_a=True), [[4096] * 2] * 2)
    assert_equal(tf.cumsum(ones)[-1], [4096] * 2)
    assert_equal(tf.reduce_mean(tf.ones([100_000], dtype)), 1)
    assert_equal(gradient(lambda x: x * ones, one), 8192)
    assert_equal(gradient(lambda x: [x * 1 for _ in range(4096)], one), 4096)
    assert_equal(
        tf.convert_to_tensor(gradient(lambda x: tf.gather(x, [0] * 4096), one[None])), [4096]
    )


@pytest.mark.parametrize("axis", [0, 1, (0, 1), None])
def test_long_float32_sums_stay_accurate(axis):
    x = tf.fill([2_000_003, 3], 0.1)
    for tensor in (x, tf.transpose(x), x[::-1, :2]):
        assert_close(tf.reduce_sum(tensor, axis), wide(tensor).sum(axis), 2e-5)


def test_import_loads_only_numpy():
    loaded = (
        "import sys, eagerflow; print({'numba', 'cupy', 'scipy', 'ml_dtypes'} & set(sys.modules))"
    )
    assert run_python(loaded) == "set()"


def test_aliases_are_importable():
    from eagerflow.keras.optimizers import Adam
    from eagerflow.keras.optimizers.schedules import CosineDecay

    assert (Adam, CosineDecay) == (tf.optimizers.Adam, tf.optimizers.schedules.CosineDecay)


def test_an_array_that_dlpack_cannot_describe_is_converted_by_numpy():
    class Sharded:
        def __dlpack_device__(self):
            raise BufferError("only for arrays in one piece")

        def __array__(self, dtype=None, copy=None):
            return np.arange(3.0)

    assert tf.constant(Sharded()).numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        (2**31 - 1, tf.int32),
        (2**31, tf.int64),
        (-(2**31), tf.int32),
        (-(2**31) - 1, tf.int64),
        (0.5, tf.float32),
        (True, tf.bool),
    ],
)
def test_a_number_alone_gets_the_dtype_that_it_has_in_a_list(number, dtype):
    alone, listed = tf.identity(number), tf.identity([number])
    assert alone.dtype is listed.dtype is dtype
    assert alone.numpy() == number
