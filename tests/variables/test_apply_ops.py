import numpy as np
import pytest

import eagerflow as tf
from eagerflow.kernels.cpu.compiler import compile_kernel
from tests.helpers import FLOATS, TOLERANCE, assert_close, assert_equal, in_threads, peak_bytes
from tests.variables import apply_table as table
from tests.variables.apply_table import FORMS, SHAPE

Invalid = tf.errors.InvalidArgumentError


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kind", "sparse"), FORMS)
def test_against_float64_formulas(kind, sparse, dtype):
    for number, settings in enumerate(table.settings_of(kind)):
        rows = np.array([3, 0, 3, 3], ["int32", "int64"][number % 2]) if sparse else None
        actual = table.run(tf, kind, dtype, rows, {**settings, "use_locking": bool(number % 2)})
        for name, expected in table.expected(kind, dtype, rows, settings).items():
            assert actual[name].dtype == dtype
            assert_close(actual[name], expected, TOLERANCE[dtype])


def test_the_table_has_every_op():
    listed = {name for name in tf.raw_ops.__all__ if name.startswith("Resource")}
    assert listed == {f"Resource{'Sparse' * sparse}Apply{kind}" for kind, sparse in FORMS}
    assert len(listed) == 18 + 12


@pytest.mark.parametrize(
    ("kind", "sparse"),
    [form for form in FORMS if form[0] not in ("KerasMomentum", "AdamWithAmsgrad")],
)
def test_older_forms_take_and_return_variables(kind, sparse):
    rows, settings = [3, 0, 3] if sparse else None, table.settings_of(kind)[-1]
    variables = table.run(tf, kind, "float32", rows, settings, prefix="")
    assert_equal(variables["var"], table.run(tf, kind, "float32", rows, settings)["var"])
    grad = table.steps_of("float32", rows)[0]
    assert table.call(tf, kind, variables, grad, rows, settings, prefix="") is variables["var"]


def faults(kind, sparse):
    settings, slots = table.settings_of(kind)[0], table.APPLY_OPS[kind][1].split()
    grad = "delta" if "Descent" in kind and not sparse else "grad"
    yield Invalid, {grad: np.ones((3, 2), "float32")}
    yield Invalid, {grad: tf.ones((3 if sparse else 5, 19), tf.float64)}
    for name, value in settings.items():
        if type(value) is float:
            yield Invalid, {name: [value, value]}
            yield Invalid, {name: tf.constant(value, tf.float64)}
    for slot in slots:
        yield Invalid, {slot: tf.Variable(tf.ones([19, 5])).handle}
        yield Invalid, {slot: tf.Variable(tf.ones(SHAPE, tf.float64)).handle}
        yield Invalid, {slot: tf.ones(SHAPE)}
        yield (
            tf.errors.FailedPreconditionError,
            {slot: tf.Variable.uninitialized(SHAPE, "float32").handle},
        )
    if sparse:
        for indices in ([0, 5, 1], [0, -1, 1], [[0, 1, 2]], [0.0, 1.0, 2.0], [0, 1], [0, 2**40, 1]):
            yield Invalid, {"indices": indices}
    if ("Ftrl" in kind and sparse) or kind == "ProximalAdagrad":
        yield from [(Invalid, {name: -1.0}) for name in ("lr", "l1", "l2")]
    yield TypeError, {"unknown": 1}


@pytest.mark.parametrize(("kind", "sparse"), FORMS)
def test_a_fault_writes_nothing_and_holds_no_lock(kind, sparse):
    start, rows = table.start_of(kind, "float32"), [0, 1, 2] if sparse else None
    variables = {name: tf.Variable(value) for name, value in start.items()}
    grad, settings = table.steps_of("float32", rows)[0], table.settings_of(kind)[0]
    for error, change in faults(kind, sparse):
        with pytest.raises(error):
            table.call(tf, kind, variables, grad, rows, {**settings, **change, "use_locking": True})
    for name, variable in variables.items():
        assert_equal(in_threads(lambda v=variable: v.assign_add(tf.zeros(SHAPE)))[0], start[name])


def descend(variable, delta, alpha=1.0, **options):
    tf.raw_ops.ResourceApplyGradientDescent(
        var=variable.handle, alpha=alpha, delta=delta, **options
    )


def test_errors_name_the_op_and_the_operands():
    with pytest.raises(
        Invalid, match=r"ResourceApplyGradientDescent.*'w:0' float32\[2\].*float32\[3\]"
    ):
        descend(tf.Variable([1.0, 2.0], name="w"), tf.ones([3]))
    with pytest.raises(tf.errors.FailedPreconditionError, match="'late:0'"):
        descend(tf.Variable.uninitialized([2], tf.float32, name="late"), tf.ones([2]))
    with pytest.raises(Invalid, match=r"complex128.*real float"):
        descend(tf.Variable([1j]), [1j])


def test_sparse_ftrl_at_all_zeros_gives_zero():
    var, accum, linear = (tf.Variable(tf.zeros([2, 1])) for _ in range(3))
    tf.raw_ops.SparseApplyFtrl(
        var=var,
        accum=accum,
        linear=linear,
        grad=[[0.0]],
        indices=[1],
        lr=0.1,
        l1=0,
        l2=0,
        lr_power=-0.5,
    )
    assert_equal(var, [[0], [0]])


def test_hyperparameters_of_any_kind_compile_nothing():
    variable, rate = tf.Variable([10.0]), tf.Variable(1.0)
    descend(variable, [1.0], 0.5)
    compiled = compile_kernel.cache_info().misses
    for alpha in (2, np.float64(0.25), tf.constant(0.25), rate, rate.assign(1.0)):
        descend(variable, [1.0], alpha)
    assert_equal(variable, [5])
    assert compile_kernel.cache_info().misses == compiled


def test_the_gradient_may_be_a_view_of_the_variable_itself():
    start = np.arange(1600, dtype="float32").reshape(40, 40)
    variable = tf.Variable(start)
    descend(variable, tf.transpose(variable))
    assert_equal(variable, start - start.T)
    variable.assign(start)
    descend(variable, variable, 0.5)
    assert_equal(variable, start / 2)
    descend(variable, tf.broadcast_to(1.0, [40, 40]))
    assert_equal(variable, start / 2 - 1)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1 << 19 | 7,)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_size(shape, dtype):
    variable = tf.Variable(tf.ones(shape, dtype))
    descend(variable, tf.ones(shape, dtype), 0.25)
    assert_equal(variable, np.full(shape, 0.75))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.host_memory
def test_an_update_allocates_nothing_of_the_variables_size(dtype):
    variable, delta = tf.Variable(tf.ones([1 << 20], dtype)), tf.ones([1 << 20], dtype)
    descend(variable, delta)
    assert peak_bytes(lambda: descend(variable, delta)) < 50_000


def test_locking_loses_no_update_in_any_order_of_variables():
    a, b, ones = tf.Variable(tf.zeros([50_000])), tf.Variable(tf.zeros([50_000])), tf.ones([50_000])

    def work(var, accum):  # adds 1 to `accum`, and with a rate of 0 rewrites `var` as it was
        for _ in range(200):
            tf.raw_ops.ResourceApplyMomentum(
                var=var.handle,
                accum=accum.handle,
                lr=0.0,
                momentum=1.0,
                grad=ones,
                use_locking=True,
            )

    in_threads(lambda: work(a, b), lambda: work(b, a), lambda: work(a, b), lambda: work(a, a))
    assert_equal(a, ones * 400)
    assert_equal(b, ones * 400)


@pytest.mark.parametrize("use_locking", [False, True])
def test_reads_during_updates_are_snapshots(use_locking):
    variable, ones = tf.Variable(tf.zeros([100_000])), tf.ones([100_000])

    def write():
        for _ in range(300):
            descend(variable, ones, use_locking=use_locking)

    def read():
        for _ in range(300):
            snapshot = variable.read_value()
            copy = snapshot.numpy()
            assert not use_locking or copy.min() == copy.max()
            variable.assign_add(tf.zeros([100_000]))
            assert np.array_equal(snapshot, copy)

    in_threads(write, write, read, read)
    assert not use_locking or np.all(variable.numpy() == -600)
