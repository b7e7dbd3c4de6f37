import copy
import json
import time

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.kernels.cpu.compiler import compile_kernel
from tests.helpers import (
    TOLERANCE,
    assert_close,
    assert_equal,
    in_threads,
    listening,
    peak_bytes,
    wide,
)
from tests.optimizers import reference, table
from tests.optimizers.table import BEYOND_KERAS, OPTIMIZERS, OPTIONS, SCHEDULES

ALL = [*OPTIMIZERS, *BEYOND_KERAS]
Invalid = tf.errors.InvalidArgumentError


def assert_all_close(actual, expected, tolerance):
    for first, second in zip(actual, expected, strict=True):
        assert_close(first, second, tolerance)


def sparse_gradients(step):
    """Rows repeat, and some are absent: row 5 always, and at one step all."""
    rows = np.random.default_rng(step).integers(0, 5, 0 if step == 4 else 6)
    values, dense = table.normal(step, [(len(rows), 3), (3,)])
    return [tf.IndexedSlices(values, rows, [6, 3]), dense]


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ALL)
def test_dense_follows_the_formulas_and_sparse_equals_dense(name, option):
    def train(gradients):
        optimizer = table.make(tf, name, OPTIONS[option])
        return [*table.train(tf, optimizer, "float64", gradients), *optimizer.variables]

    assert_all_close(train(table.normal)[:2], reference.train(name, OPTIONS[option]), 1e-10)
    dense = train(lambda step: list(map(wide, sparse_gradients(step))))
    assert_all_close(train(sparse_gradients), dense, 1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", ["SGD momentum", "Adam", "Adagrad"])
def test_lower_precision_keeps_float32_slots(name, dtype):
    optimizer = table.make(tf, name)
    assert_all_close(table.train(tf, optimizer, dtype), reference.train(name, {}), TOLERANCE[dtype])
    assert {variable.dtype for variable in optimizer.variables[1:]} == {tf.float32}


@pytest.mark.parametrize(("name", "expected"), [("Adam", 0.8), ("RMSprop", 0.454)])
def test_repeated_rows_are_summed_first(name, expected):
    variable, optimizer = tf.Variable([1.0, 1.0]), getattr(tf.optimizers, name)(0.1)
    slices = tf.IndexedSlices([1.0, 1.0], [0, 0], [2])
    for _ in range(2):
        optimizer.apply([slices], [variable])
    assert_close(variable, [expected, 1], 1e-3)
    assert tf.linalg.global_norm([slices]) == 2


@pytest.mark.parametrize("name", ALL)
def test_lazy_touches_only_its_rows(name):
    lazy, eager = (
        table.make(tf, name, {"weight_decay": 0.2, "lazy": each}) for each in (True, False)
    )
    start = table.normal(0)[0]
    whole, part = tf.Variable(start), tf.Variable(start[[1, 4]])
    for step in range(3):
        values = table.normal(step, [(3, 3)])[0]
        lazy.apply([tf.IndexedSlices(values, [4, 1, 4])], [whole])
        eager.apply([np.stack([values[1], values[0] + values[2]])], [part])
    start[[1, 4]] = part
    assert_close(whole, start, 1e-12)


@pytest.mark.parametrize("options", [{"use_ema": True}, {"gradient_accumulation_steps": 2}, {}])
def test_lazy_refuses_what_needs_the_whole_table(options):
    with pytest.raises(ValueError, match="lazy"):
        table.train(tf, tf.optimizers.SGD(lazy=True, **options), "float32", constraint=tf.abs)


@pytest.mark.parametrize(
    "optimizer",
    [tf.optimizers.SGD(), tf.optimizers.Adagrad(clipnorm=1.0), tf.optimizers.Adam(lazy=True)],
)
def test_absent_rows_are_never_visited(optimizer):
    variable = tf.zero_initializer(tf.Variable.uninitialized([3, 1], tf.float32))
    variable[1].assign(np.uint32([0x7FA00000]).view("float32"))  # any arithmetic quiets this NaN
    optimizer.apply([tf.IndexedSlices([[1.0]], [0])], [variable])
    assert variable.numpy().view("uint32")[1] == 0x7FA00000 and variable[0] < 0


def test_a_large_sparse_step_builds_no_dense_gradient():
    rng = np.random.default_rng(0)
    slices = tf.IndexedSlices(
        tf.random.normal([500, 8], seed=1), rng.integers(0, 200_000, 500), [200_000, 8]
    )
    sparse, dense = tf.Variable(tf.ones([200_000, 8])), tf.Variable(tf.ones([200_000, 8]))
    first, second = (tf.optimizers.AdamW(0.1, global_clipnorm=1.0) for _ in range(2))
    first.apply([slices], [sparse])
    assert peak_bytes(lambda: first.apply([slices], [sparse])) < 500_000
    for _ in range(2):
        second.apply([tf.convert_to_tensor(slices)], [dense])
    assert_close(sparse, dense)


@pytest.mark.parametrize(
    "bad",
    [
        tf.ones([4]),
        tf.ones([1]),
        tf.ones([3], tf.int32),
        tf.IndexedSlices([1.0, 1.0], [0, 3]),
        tf.IndexedSlices([1.0], [-1]),
        tf.IndexedSlices([1.0], [0, 1]),
        tf.IndexedSlices([1.0], [0], [9]),
    ],
)
@pytest.mark.parametrize("name", ["SGD", "Nadam"])
def test_one_bad_gradient_changes_nothing(name, bad):
    optimizer = table.make(tf, name)
    variables = table.train(tf, optimizer, "float32")
    before = [wide(each) for each in variables + optimizer.variables]
    with pytest.raises(Invalid):
        optimizer.apply([tf.ones([6, 3]), bad], variables)
    assert_all_close(variables + optimizer.variables, before, 0)


def test_none_gradients():
    a, b, c = (tf.Variable(1.0, name=name) for name in "abc")
    optimizer = tf.optimizers.SGD(0.25)
    with pytest.warns(UserWarning, match=r"\['a:0', 'c:0'\]") as caught:
        for _ in range(2):
            optimizer.apply_gradients([(None, a), (1.0, b), (None, c)])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert (a, b, optimizer.iterations) == (1, 0.5, 2)
    with pytest.raises(ValueError, match="No gradients provided for any variable"):
        optimizer.apply_gradients([(None, a)])
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply_gradients([(1.0, tf.Variable(1.0))])
    with pytest.raises(TypeError, match=r"\(gradient, variable\)"):
        optimizer.apply_gradients([(a, tf.constant(1.0))])


def test_minimize_and_build():
    w, optimizer = tf.Variable(3.0), tf.optimizers.SGD(0.25, loss_scale_factor=8.0)
    optimizer.build([w])
    optimizer.minimize(lambda: w * w, [w])
    with tf.GradientTape() as tape:
        loss = w * w
    optimizer.minimize(loss, lambda: [w], tape=tape)
    optimizer.apply([8.0])
    assert w == 0.5


def test_changed_hyperparameters_take_effect_without_compiling():
    w, momentum = tf.Variable(10.0), tf.Variable(0.0)
    optimizer = tf.optimizers.SGD(1.0, momentum, clipvalue=5.0)
    optimizer.apply([1.0], [w])
    compiled = compile_kernel.cache_info().misses
    optimizer.learning_rate, optimizer.clipvalue = 2.0, 0.5
    optimizer.apply([1.0], [w])
    optimizer.learning_rate.assign(4.0)
    momentum.assign(0.5)
    optimizer.apply([1.0], [w])
    assert w == 10 - 1 - 1 - 2.5 and compile_kernel.cache_info().misses == compiled


def test_an_option_may_be_turned_on_later():
    w, optimizer = tf.Variable(10.0), tf.optimizers.SGD(1.0)
    for optimizer.momentum in (0.0, 0.5, 0.5):
        optimizer.apply([1.0], [w])
    assert w == 6.5


def test_a_step_is_one_update_and_never_leaves_the_ops():
    optimizer = tf.optimizers.Adam(weight_decay=0.1, clipvalue=1.0, use_ema=True)
    variables = table.train(tf, optimizer, "float32")
    with listening() as heard:
        optimizer.apply([tf.ones(shape) for shape in table.SHAPES], variables)
    assert (heard.names, heard.escapes) == (["PackScalars", "ResourceApplyAdam"], 0)


def test_exclusions_from_weight_decay():
    variables = [tf.Variable(1.0, name=name) for name in ("kernel", "dense/bias", "scale")]
    optimizer = tf.optimizers.AdamW(0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([variables[2]], ["bia."])
    optimizer.apply([0.0] * 3, variables)
    assert variables == [0.75, 1, 1]
    with pytest.raises(ValueError, match="before"):
        optimizer.exclude_from_weight_decay(var_names=["kernel"])


@pytest.mark.parametrize("grad", [[3.0, 0.0], tf.IndexedSlices([3.0], [0])])
def test_constraints_follow_the_update(grad):
    w = tf.Variable([1.0, -5.0], constraint=tf.abs)
    tf.optimizers.SGD(1.0).apply([grad], [w])
    assert_equal(w, [2, 5])


def test_finalize_takes_the_moving_average():
    w, optimizer = tf.Variable(0.0), tf.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)
    for _ in range(3):
        optimizer.apply([-4.0], [w])
    optimizer.finalize_variable_values([w])
    assert w == 9


@pytest.mark.parametrize("name", ALL)
def test_config_and_state_carry_a_run_over(name):
    rate = tf.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    first = table.make(tf, name, {"clipvalue": 0.5}, rate)
    variables = table.train(tf, first, "float64")
    twins, copied = copy.deepcopy((variables, first))
    restored, second = (
        copy.deepcopy(variables),
        type(first).from_config(json.loads(json.dumps(first.get_config()))),
    )
    second.build(restored)
    second.set_weights([each.numpy() for each in first.variables])
    for optimizer, weights in ((first, variables), (second, restored), (copied, twins)):
        optimizer.apply(table.normal(9), weights)
    assert_all_close(restored + twins, variables * 2, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.optimizers.SGD(lr=0.1),
        lambda: tf.optimizers.SGD(momentum=1.5),
        lambda: tf.optimizers.SGD(clipnorm=1.0, clipvalue=1.0),
        lambda: tf.optimizers.SGD(gradient_accumulation_steps=1),
        lambda: tf.optimizers.SGD([0.1, 0.2]),
        lambda: tf.optimizers.Ftrl(learning_rate_power=0.5),
        lambda: tf.optimizers.AdamW(weight_decay=None),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize(("name", "args", "expected"), SCHEDULES)
def test_schedules(name, args, expected):
    schedule = getattr(tf.optimizers.schedules, name)(*args)
    w, optimizer = (
        tf.Variable(0.0),
        tf.optimizers.SGD(type(schedule).from_config(schedule.get_config())),
    )
    for step in range(14):
        assert_close(schedule(step), expected(step))
        optimizer.apply([-1.0], [w])
    assert_close(w, sum(map(expected, range(14))))
    with pytest.raises(TypeError, match="schedule"):
        optimizer.learning_rate = 0.1


def test_locking_loses_no_step():
    a, b, ones = tf.Variable(tf.zeros([50_000])), tf.Variable(tf.zeros([50_000])), tf.ones([50_000])
    shared, own = (tf.optimizers.SGD(1.0, use_locking=True) for _ in range(2))

    def work(optimizer, *variables):
        for _ in range(150):
            optimizer.apply([ones] * len(variables), variables)
            time.sleep(0)

    in_threads(lambda: work(shared, a, b), lambda: work(shared, b, a), lambda: work(own, b, a, b))
    assert_all_close([a, b, shared.iterations], [ones * -450, ones * -600, 300], 0)


def test_clipping_functions_treat_slices_as_their_dense_form():
    slices = tf.IndexedSlices([[3.0, 0], [0, 1], [0, 4]], [2, 0, 2], [3, 2])
    dense = tf.convert_to_tensor(slices)
    for clip in (
        lambda t: tf.clip_by_norm(t, 2),
        lambda t: tf.clip_by_norm(t, 2, axes=[1]),
        lambda t: tf.clip_by_global_norm([t, None, [1.0]], 2)[0][0],
    ):
        assert isinstance(clip(slices), tf.IndexedSlices)
        assert_close(clip(slices), clip(dense))


class Yogi(tf.optimizers.Optimizer):
    initial_slot_values = {"v": 0.5}  # noqa: RUF012

    @staticmethod
    def update_rule(var, m, v, grad, learning_rate, step, beta=0.9, *, corrected=True):
        m += (1 - beta) * (grad - m)
        v -= 0.01 * np.sign(v - grad**2) * grad**2
        return var - learning_rate * (m / (1 - beta**step) if corrected else m) / np.sqrt(v), m, v


@pytest.mark.parametrize("corrected", [False, True])
def test_your_own_rule_gets_dense_and_sparse_kernels(corrected):
    optimizer = Yogi.from_config(Yogi(0.125, beta=0.8, corrected=corrected).get_config())
    trained = table.train(tf, optimizer, "float64", sparse_gradients)[0]
    state = table.normal(0)[0], np.zeros((6, 3)), np.full((6, 3), 0.5)
    for step in range(1, table.STEPS + 1):
        grad = wide(sparse_gradients(step)[0])
        state = Yogi.update_rule(*state, grad, 0.125, step, 0.8, corrected=corrected)
    assert_all_close([trained, optimizer.get_slot(trained, "m")], state[:2], 1e-12)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda var, g: var, TypeError, "`grad`"),
        (lambda var, m, grad: var, ValueError, "2 values, not 1"),
        (lambda var, grad: var if grad > 0 else grad, TypeError, "np.where"),
        (lambda var, grad: np.exp2(grad), TypeError, "exp2"),
        (lambda var, grad: np.maximum(var, grad, out=var), TypeError, "out="),
        (lambda var, grad: tf.sqrt(grad), ValueError, "np.sqrt"),
        (lambda var, grad, weight_decay=0.1: var, TypeError, "weight_decay"),
        (lambda var, grad, *, learning_rate: var, TypeError, "before the"),
        (lambda var, grad, beta=None: var, ValueError, "beta"),
        (lambda var, grad, rate: var - rate * grad, TypeError, "rate"),
    ],
)
def test_a_faulty_rule_is_explained(rule, error, message):
    faulty = type("Faulty", (tf.optimizers.Optimizer,), {"update_rule": staticmethod(rule)})
    with pytest.raises(error, match=message):
        faulty().apply([1.0], [tf.Variable(1.0)])


def test_a_rule_may_use_any_other_names_and_nothing_given_is_ignored():
    class Mine(tf.optimizers.Optimizer):
        @staticmethod
        def update_rule(var, moving_average, grad, period=5, norm=3, calls=7):
            return var - period * norm * calls * np.clip(grad, 0, None), moving_average + 1

    w, optimizer = tf.Variable(0.0), Mine(clipnorm=9.0, use_ema=True)
    optimizer.apply([1.0], [w])
    assert (w, optimizer.get_slot(w, "moving_average")) == (-105, 1)
    with pytest.raises(TypeError, match="ignored"):
        Mine(0.5)
    with pytest.raises(TypeError, match="typo"):
        type("Other", (Mine,), {"initial_slot_values": {"typo": 1.0}})()


def test_averaging_may_start_in_the_middle_of_a_run():
    w, optimizer = tf.Variable(10.0), tf.optimizers.SGD(1.0, ema_momentum=0.5)
    for optimizer.use_ema in (False, True):
        optimizer.apply([2.0], [w])
    optimizer.finalize_variable_values([w])
    assert w == 7


def test_a_numpy_zero_turns_clipping_off():
    w = tf.Variable(1.0)
    tf.optimizers.SGD(1.0, clipnorm=np.float32(0)).apply([3.0], [w])
    assert w == -2


def test_locking_covers_constraints():
    w = tf.Variable(0.0, constraint=lambda x: tf.minimum(x, 1e9))

    def work():
        optimizer = tf.optimizers.SGD(1.0, use_locking=True)
        for _ in range(500):
            optimizer.apply([-1.0], [w])

    in_threads(*[work] * 4)
    assert w == 2000
