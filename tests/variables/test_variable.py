import copy
import pickle

import numpy as np
import pytest

import eagerflow as tf
from tests.helpers import address, assert_close, assert_equal, in_threads, listening, peak_bytes

Invalid = tf.errors.InvalidArgumentError
START = np.arange(6, dtype="float32").reshape(3, 2) + 1
ROW = tf.IndexedSlices([[5.0, 0.5]], [1])
WRITES = {
    "assign": lambda v: v.assign(-START),
    "assign_add": lambda v: v.assign_add(START),
    "assign_sub": lambda v: v.assign_sub(START),
    "slice": lambda v: v[1:].assign(0.0),
    **{
        how: lambda v, how=how: getattr(v, f"scatter_{how}")(ROW)
        for how in ("update", "add", "sub", "mul", "div", "min", "max")
    },
    **{
        f"nd_{how}": lambda v, how=how: getattr(v, f"scatter_nd_{how}")([[1]], [[5.0, 0.5]])
        for how in ("update", "add", "sub", "min", "max")
    },
    "raw assign": lambda v: tf.raw_ops.AssignVariableOp(resource=v.handle, value=-START),
    "raw add": lambda v: tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=START),
    "raw sub": lambda v: tf.raw_ops.AssignSubVariableOp(resource=v.handle, value=START),
    "dense step": lambda v: tf.optimizers.Adam(0.1).apply([START], [v]),
    "sparse step": lambda v: tf.optimizers.SGD(0.1).apply([ROW], [v]),
}
READS = {
    "read_value": lambda v: v.read_value(),
    "identity": tf.identity,
    "stop_gradient": tf.stop_gradient,
    "reshape": lambda v: tf.reshape(v, [-1]),
    "transpose": tf.transpose,
    "slice of a read": lambda v: v.read_value()[1],
    "slice": lambda v: v[1],
    "gather": lambda v: tf.gather(v, [1]),
    "broadcast": lambda v: tf.broadcast_to(v, [5000, 3, 2]),
    "iteration": lambda v: list(v)[1],
    "numpy": lambda v: v.numpy(),
    "asarray": np.asarray,
    "view of asarray": lambda v: np.asarray(v).T[0],
    "dlpack": lambda v: np.from_dlpack(v, device="cpu"),
    "variable": tf.Variable,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_no_write_changes_an_earlier_read(read, write):
    variable = tf.Variable(START)
    earlier = READS[read](variable)
    expected = np.array(earlier)
    WRITES[write](variable)
    assert_equal(earlier, expected)
    assert not np.array_equal(variable, START)


@pytest.mark.parametrize("write", WRITES)
def test_no_write_changes_a_gradient_or_the_initial_value(write):
    start = tf.constant(START)
    variable = tf.Variable(start)
    with tf.GradientTape() as tape:
        loss = variable * variable
        WRITES[write](variable)
    assert_equal(tape.gradient(loss, variable), 2 * START)
    assert_equal(start, START)


@pytest.mark.host_memory
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_in_place_when_nothing_shares_the_buffer(write):
    variable = tf.Variable(START)
    before, copies = address(variable), [variable[0], variable.sparse_read([0]), variable.numpy()]
    WRITES[write](variable)
    assert address(variable) == before
    assert len(copies) == 3


@pytest.mark.parametrize(
    ("error", "write"),
    [
        (ValueError, lambda v: v.assign([1.0])),
        (ValueError, lambda v: v.assign(tf.ones([3, 2], tf.float64))),
        (ValueError, lambda v: v.assign([[1.0], [1.0, 2.0]])),
        (Invalid, lambda v: v.assign_add(1.0)),
        (Invalid, lambda v: v.assign_sub([1.0, 2.0])),
        (Invalid, lambda v: v[0].assign([1.0, 2.0, 3.0])),
        (Invalid, lambda v: v[3].assign(0.0)),
        (Invalid, lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([3, 2]), [0, 3, 1]))),
        (Invalid, lambda v: v.scatter_update(tf.IndexedSlices(tf.ones([3, 2]), [0, -1, 1]))),
        (Invalid, lambda v: v.scatter_add(tf.IndexedSlices(tf.ones([2]), [0]))),
        (TypeError, lambda v: v.scatter_add(tf.ones([3, 2]))),
        (Invalid, lambda v: v.scatter_nd_add([[0, 0], [0, 2]], [1.0, 1.0])),
        (Invalid, lambda v: v.scatter_nd_update([[0, 0, 0]], [1.0])),
        (
            Invalid,
            lambda v: tf.raw_ops.AssignVariableOp(
                resource=v.handle, value=tf.ones([3, 2], "int32")
            ),
        ),
        (
            Invalid,
            lambda v: tf.raw_ops.AssignVariableOp(
                resource=v.handle, value=1.0, validate_shape=True
            ),
        ),
        (RuntimeError, lambda v: v.__iadd__(1.0)),
        (TypeError, lambda v: v.__setitem__(0, 1.0)),
    ],
)
def test_a_failed_write_changes_nothing(error, write):
    variable = tf.Variable(START)
    with pytest.raises(error):
        write(variable)
    assert_equal(variable, START)


def test_attributes():
    variable = tf.ResourceVariable(lambda: [1, 2], name="w", dtype=tf.float64, use_resource=True)
    assert type(variable) is tf.Variable
    assert (variable.name, variable.dtype, variable.shape) == ("w:0", tf.float64, [2])
    assert variable.trainable and variable.device == tf.ones([]).device
    assert variable.handle.dtype == tf.resource and variable.handle.shape == []
    assert tf.is_resource_variable(variable) and not tf.is_resource_variable(variable + 1)
    assert repr(variable) == "<tf.Variable 'w:0' shape=(2,) dtype=float64, numpy=array([1., 2.])>"
    assert {variable.ref(): 1}[variable.ref()] == 1 and variable.ref().deref() is variable
    assert variable.assign([3, 4], read_value=False) is None
    with pytest.raises(TypeError, match="ref"):
        hash(variable)
    with pytest.raises(tf.errors.UnimplementedError, match="caching_device"):
        tf.Variable(1.0, caching_device="/CPU:0")


def test_a_partly_known_shape_lets_assign_change_it():
    variable = tf.Variable([1.0], shape=[None])
    assert_equal(variable.assign([1.0, 2.0]).assign_add([1.0, 1.0]), [2, 3])
    assert_equal(tf.shape(variable), [2])
    with pytest.raises(ValueError, match="shape"):
        variable.assign(1.0)


def test_integer_scatter_div_rounds_towards_zero():
    variable = tf.Variable([7, -7])
    assert_equal(variable.scatter_div(tf.IndexedSlices([2, 2], [0, 1])), [3, -3])
    with pytest.raises(Invalid, match="zero"):
        variable.scatter_div(tf.IndexedSlices([3, 0], [0, 1]))
    assert_equal(variable, [3, -3])


def test_a_pickled_variable_is_a_new_one():
    variable = tf.Variable(START, name="w", trainable=False)
    twin = pickle.loads(pickle.dumps(variable))
    twin.assign_add(START)
    assert (twin.name, twin.trainable) == ("w:0", False)
    assert_equal(twin, 2 * variable)


@pytest.mark.host_memory
def test_gather_copies_only_its_rows():
    variable = tf.Variable(tf.ones([100_000, 16]))
    assert peak_bytes(lambda: tf.gather(variable, [5, 7])) < 20_000


def test_concurrent_assign_add_loses_nothing():
    variable = tf.Variable(tf.zeros([5000]))
    in_threads(
        *[lambda: [variable.assign_add(tf.ones([5000])).read_value() for _ in range(300)]] * 4
    )
    assert_equal(variable, np.full(5000, 1200))


def test_shared_names_mean_one_resource():
    def handle(**options):
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="count", **options)

    tf.raw_ops.AssignVariableOp(resource=handle(), value=4)
    assert tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.int32) == 4
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle(container="other"))
    with pytest.raises(Invalid, match="float32"):
        tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.float32)
    tf.raw_ops.DestroyResourceOp(resource=handle())
    with pytest.raises(tf.errors.NotFoundError):
        tf.raw_ops.DestroyResourceOp(resource=handle(), ignore_lookup_error=False)


class TestUninitialized:
    def test_allocates_nothing_and_cannot_be_read(self):
        assert peak_bytes(lambda: tf.Variable.uninitialized([10**6, 10**6], tf.float32)) < 20_000
        variable = tf.Variable.uninitialized([2], tf.float32, name="late")
        assert variable.is_initialized().dtype == tf.bool and not variable.is_initialized()
        assert "uninitialized" in repr(variable)
        for use in (
            tf.identity,
            lambda v: v[0],
            lambda v: v.sparse_read([0]),
            lambda v: v.assign_add([1, 1]),
        ):
            with pytest.raises(
                tf.errors.FailedPreconditionError,
                match="Error while reading resource variable 'late:0'",
            ):
                use(variable)
        assert variable.assign([1, 2]).is_initialized()

    def test_initialize_runs_the_initializer(self):
        assert_equal(tf.Variable.uninitialized([2], tf.int64, tf.ones).initialize(), [1, 1])
        with pytest.raises(tf.errors.FailedPreconditionError, match="no initializer"):
            tf.Variable.uninitialized([2], tf.int64).initialize()

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float64"])
    @pytest.mark.host_memory
    def test_zero_initializer(self, dtype):
        variable = tf.Variable.uninitialized([1000, 100], dtype, lambda *_: pytest.fail("it ran"))
        size = 100_000 * np.dtype(variable.dtype.as_numpy_dtype).itemsize  # loads bfloat16 first
        assert size <= peak_bytes(lambda: tf.zero_initializer(variable)) < 1.5 * size
        assert variable.read_value().dtype == dtype
        assert_equal(variable, np.zeros((1000, 100)))

    def test_zero_initializer_refuses_an_initialized_variable(self):
        variable = tf.Variable([1.0])
        with pytest.raises(Invalid, match="input is already initialized"):
            tf.zero_initializer(variable)
        with pytest.raises(Invalid, match="input is already initialized"):
            tf.raw_ops.ZeroVarInitializer(variable.handle, tf.float32, [1])
        assert_equal(variable, [1])

    def test_exactly_one_racing_zero_initializer_wins(self):
        variables = [tf.Variable.uninitialized([1000], tf.float32) for _ in range(300)]

        def wins(variable):
            try:
                return tf.zero_initializer(variable) is variable
            except Invalid:
                return False

        results = in_threads(*[lambda: list(map(wins, variables))] * 4)
        assert_equal(np.sum(results, 0), np.ones(300))

    def test_too_large_for_the_machine(self):
        variable = tf.Variable.uninitialized([10**7, 10**7], tf.float32)
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf.zero_initializer(variable)
        assert not variable.is_initialized()


class TestMixedPrecision:
    def test_reads_are_cast_and_writes_go_to_the_master(self):
        master = tf.Variable([1.0, 2.0], name="w")
        view = tf.MixedPrecisionVariable(master, tf.float16)
        assert view.handle is master.handle
        assert (view.name, view.shape, view.dtype, view.read_dtype) == (
            "w:0",
            [2],
            "float32",
            "float16",
        )
        reads = [view + 1, 2 * view, view[0], tf.gather(view, [0]), view.value(), view.numpy()]
        assert all(read.dtype == np.float16 for read in reads)
        view.assign_add([1e-5, 0])
        view[1].assign(3.00001)
        assert_close(master, [1.00001, 3.00001], 1e-7)
        assert tf.convert_to_tensor(view, tf.float16).dtype == tf.float16
        with pytest.raises(ValueError, match="float32"):
            tf.convert_to_tensor(view, tf.float32)

    def test_no_cast_where_the_dtypes_agree(self):
        view = tf.MixedPrecisionVariable(tf.Variable(1.0), tf.float32)
        with listening() as heard:
            view.read_value()
        assert heard.names == ["ReadVariableOp"]

    def test_gradients_arrive_in_the_master_dtype(self):
        master = tf.Variable([1.0, 2.0])
        view = tf.MixedPrecisionVariable(master, tf.bfloat16)
        with tf.GradientTape(persistent=True) as tape:
            dense, sparse = view * view, tf.gather(view, [1, 1])
        for source in (view, master):
            assert (
                tape.gradient(dense, source).dtype
                == tape.gradient(sparse, source).dtype
                == "float32"
            )
            assert_equal(tape.gradient(dense, source), [2, 4])
            assert_equal(tape.gradient(sparse, source).values, [1, 1])

    @pytest.mark.parametrize(
        ("var", "dtype"),
        [(tf.ones([1]), "float16"), (tf.Variable(1.0), 16), (tf.Variable(1), "half")],
    )
    def test_wrong_arguments(self, var, dtype):
        with pytest.raises(ValueError):
            tf.MixedPrecisionVariable(var, dtype)


def test_errors_of_writes_name_the_op_and_both_operands():
    with pytest.raises(
        ValueError, match=r"AssignAddVariableOp\(variable 'w:0' float32\[1\]\).*int32\[1\]"
    ):
        tf.Variable([1.0], name="w").assign_add(tf.constant([1]))


def test_a_shallow_copy_shares_the_resource():
    variable = tf.Variable(1.0)
    copy.copy(variable).assign(2.0)
    assert variable == 2


@pytest.mark.parametrize("changed", range(3))
def test_a_variable_and_its_views_are_frozen_and_thawed_together(changed):
    master = tf.Variable(1.0)
    all_three = [master, *[tf.MixedPrecisionVariable(master, x) for x in (tf.float16, tf.float64)]]
    for trainable in (False, True):
        all_three[changed].trainable = trainable
        for each in all_three:
            with tf.GradientTape() as tape:
                tf.square(each)
            assert each.trainable == bool(tape.watched_variables()) == trainable


@pytest.mark.parametrize("on_read", [tf.VariableSynchronization.ON_READ, 3])
def test_a_variable_that_is_synchronised_on_read_is_not_trainable(on_read):
    assert not tf.Variable(1.0, synchronization=on_read).trainable
