"""Whole steps: their results beside the CPU's, and their launches, waits and uploads."""

import functools

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.op import Effect
from tests.cuda import models
from tests.cuda.models import VOCABULARY, Transformer, tokens, training_step
from tests.helpers import assert_close, assert_equal

IMAGES = np.random.default_rng(0).normal(size=(5, 9, 11, 3)).astype("float32")
MODELS = {
    "transformer": (functools.partial(Transformer, 7, 12, 3, 2), tokens(2, 3, 7)),
    "residual": (models.residual_network, (IMAGES, tokens(5))),
    "recurrent": (models.recurrent_network, tokens(2, 3, 7)),
}


def replayed(step, *batch):
    """Past its recordings, and compiled."""
    step = tf.function(step, jit_compile=True)
    for _ in range(3):
        step(*batch)
    return step


def counts_of(machine, function, *args):
    with machine.counting() as counts:
        function(*args)
    return counts


def launches(counts):
    """All that the GPU is given to do, products too."""
    return counts["launches"] + counts["library calls"] + counts["other copies"]


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-4), ("mixed_bfloat16", 1e-2)])
@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_cpus_losses(name, policy, tolerance):
    make, batch = MODELS[name]

    def losses(wrap):
        tf.random.set_seed(0)
        step = wrap(training_step(make(dtype=policy), tf.optimizers.SGD(0.1, 0.9)))
        return [float(step(*map(tf.constant, batch))) for _ in range(6)]

    with tf.device("/CPU:0"):
        expected = losses(lambda step: step)
    assert expected[-1] < expected[0]
    assert_close(losses(lambda step: step), expected, tolerance)
    assert_close(losses(tf.function(jit_compile=True)), expected, tolerance)


def weight_casts(step):
    """The launches of a replay that only cast what was read from variables, or their gradients."""
    (entry,) = step._entries.values()
    instructions = entry.recordings[0].runners[0].replay.program.instructions
    of_weights = {x for each in instructions if each.op.effect is Effect.READ for x in each.outputs}
    of_weights |= {*instructions[-1].inputs}  # of the update
    for each in reversed(instructions):
        if each.op.is_view and each.outputs[0] in of_weights:
            of_weights.update(each.inputs)
    return sum(
        {x.op.name for x in (each.bodies[0].instructions if each.bodies else [each])} == {"Cast"}
        and (of_weights >= {*each.inputs} or of_weights >= {*each.outputs})
        for each in instructions
    )


# In the second, each gradient of a bias or a scale takes two stages.
@pytest.mark.parametrize("shape", [(8, 16), (24, 20)])
def test_a_replayed_transformer_step(machine, shape):
    batch, found = tokens(2, *shape), {}
    for policy in "float32", "mixed_bfloat16":
        model = Transformer(shape[1], dtype=policy)
        step = replayed(training_step(model, tf.optimizers.Adam()), *batch)
        counts = counts_of(machine, step, *batch)
        assert counts["waits"] == 1
        assert counts["uploaded bytes"] - batch.nbytes <= 1024
        found[policy] = launches(counts) - weight_casts(step)
    assert found["mixed_bfloat16"] <= found["float32"] <= 330


def stepwise_sgd():
    return tf.optimizers.SGD(tf.optimizers.schedules.PiecewiseConstantDecay([1], [0.2, 0.1]))


@pytest.mark.parametrize("make_optimizer", [tf.optimizers.Adam, models.scaled_adam, stepwise_sgd])
def test_an_eager_step_without_indices_never_waits(machine, make_optimizer):
    step = models.mlp_step("float16", make_optimizer())
    step()
    counts = counts_of(machine, step)
    assert counts["waits"] == 0 < counts["launches"] and counts["uploaded bytes"] <= 64


def test_an_op_with_a_number_or_a_broadcast_view_is_one_launch(machine):
    x, column = tf.ones([4, 6], tf.bfloat16), tf.ones([6, 1], tf.bfloat16)
    for compute in lambda: x * 2.5, lambda: tf.transpose(x)[::-1] + column:
        compute()
        assert counts_of(machine, compute) == {"launches": 1}


def test_one_launch_updates_all_variables(machine):
    def trained():
        variables = [tf.Variable(tf.fill([n, 3], 1.0), name=f"w{n}") for n in range(200)]
        variables += [tf.Variable([1, 2], dtype=x) for x in ("bfloat16", "float64", "complex64")]
        grads = [tf.ones_like(each) * (1 + i % 3) for i, each in enumerate(variables)]
        grads[5] = tf.IndexedSlices(tf.ones([3, 3]), tf.constant([4, 0, 4]))
        optimizer = tf.optimizers.SGD(0.1, 0.9, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["w7"])
        optimizer.apply(grads, variables)
        return variables, counts_of(machine, optimizer.apply, grads, variables)

    with tf.device("/CPU:0"):
        expected, _ = trained()
    with pytest.MonkeyPatch.context() as patch:
        from eagerflow.kernels.cuda import updates

        sizes, launch_of = [], updates._launch_of
        patch.setattr(updates, "_launch_of", lambda all: sizes.append(len(all)) or launch_of(all))
        variables, _ = trained()
        assert sizes == [204, 204]  # with the count of steps
        patch.setattr(updates, "_longest_table", lambda: 512)  # as with an old driver
        for actual in variables, trained()[0]:
            for ours, theirs in zip(actual, expected, strict=True):
                assert_close(ours, theirs)


def test_a_step_is_one_launch_for_its_scalars_and_one_for_its_updates(machine):
    variables, optimizer = [tf.Variable(tf.ones([n])) for n in range(100)], tf.optimizers.Adam()
    grads = [tf.ones_like(each) for each in variables]
    optimizer.apply(grads, variables)
    assert counts_of(machine, optimizer.apply, grads, variables) == {"launches": 2}


def test_a_variable_that_comes_twice_is_updated_twice():
    w = tf.Variable(tf.ones([5000]))
    tf.optimizers.SGD(0.25).apply([tf.ones_like(w)] * 2, [w, w])
    assert_equal(w, np.full(5000, 0.5))


@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_convolution_takes_as_many_launches_for_any_window(machine, size):
    x = tf.ones([2, 9, 9, 3], tf.float16)
    filters = tf.ones([size, size, 3, 4], tf.float16)

    def both_ways(convolve):
        with tf.GradientTape() as tape:
            tape.watch([x, filters])
            y = convolve()
        return tape.gradient(y, [x, filters], y)

    for convolve, most in [
        (lambda: tf.nn.conv2d(x, filters, 2, "SAME"), 6),
        (lambda: tf.nn.depthwise_conv2d(x, filters[..., :1], [1, 1, 1, 1], "SAME"), 9),
        (lambda: tf.nn.max_pool2d(x, size, 1, "SAME"), 2),
    ]:
        assert launches(counts_of(machine, both_ways, convolve)) <= most


def convolved(shape, filter_shape, strides=1):
    x, filters = [
        tf.sin(tf.reshape(tf.range(np.prod(s), dtype="float32"), s)) for s in (shape, filter_shape)
    ]

    def both_ways():
        with tf.GradientTape() as tape:
            tape.watch([x, filters])
            y = tf.nn.convolution(x, filters, strides, "SAME")
        return [y, *tape.gradient(y, [x, filters], y)]

    return both_ways


@pytest.mark.parametrize(
    ("shape", "few", "many"),
    [
        ((2, 8, 4, 5, 3), (2, 3, 3, 3, 4), (7, 3, 3, 3, 4)),
        ((2, 5, 6, 16), (3, 3, 8, 16), (3, 3, 2, 16)),
        ((2, 4, 4, 5, 8), (2, 2, 3, 4, 8), (4, 2, 3, 2, 8)),
    ],
)
def test_more_planes_or_groups_take_no_more_launches(machine, shape, few, many):
    first, second = [launches(counts_of(machine, convolved(shape, x))) for x in (few, many)]
    assert second <= first <= 20
    with tf.device("/CPU:0"):
        expected = convolved(shape, many, 2)()
    for ours, theirs in zip(convolved(shape, many, 2)(), expected, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_loss_scaling_tests_all_gradients_at_once(machine, dtype):
    def launches_for(count):
        variables = [tf.Variable(tf.ones([n], dtype)) for n in range(count)]
        grads = [tf.ones_like(each) for each in variables]
        optimizer = tf.optimizers.LossScaleOptimizer(tf.optimizers.SGD())
        optimizer.apply(grads, variables)
        for bad in np.nan, -np.inf:
            optimizer.apply(
                [*grads[:-1], tf.constant([1.0] * (count - 2) + [bad], dtype)], variables
            )
        assert optimizer.iterations == 1
        return launches(counts_of(machine, optimizer.apply, grads, variables))

    assert launches_for(30) <= launches_for(3)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_a_time_step_is_a_product_and_a_launch_each_way(machine, cell):
    layer = getattr(tf.keras.layers, cell)(5, dtype="mixed_float16")

    def both_ways(x):
        with tf.GradientTape() as tape:
            y = layer(x)
        tape.gradient(y, layer.trainable_variables)

    both_ways(tf.ones([2, 4, 3]))
    short, long = [launches(counts_of(machine, both_ways, tf.ones([2, n, 3]))) for n in (4, 14)]
    assert long - short == 4 * 10


@pytest.mark.parametrize("bad", [-1, VOCABULARY, 2**31 - 1])
@pytest.mark.parametrize(("part", "name"), [(0, "indices"), (1, "labels")])
def test_a_replay_with_a_bad_index_raises_and_writes_nothing(part, name, bad):
    model, optimizer, batch = Transformer(7, 12, 3, 1), tf.optimizers.Adam(), tokens(2, 3, 7)
    step = replayed(training_step(model, optimizer), *batch)
    before = [each.numpy() for each in model.variables + optimizer.variables]
    spoilt = batch.copy()
    spoilt[part, 2, 5] = bad
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{name}\[2, 5\] = {bad} is not in"):
        step(*spoilt)
    for variable, value in zip(model.variables + optimizer.variables, before, strict=True):
        assert_equal(variable, value)
    assert np.isfinite(step(*batch)) and optimizer.iterations == 4


ROWS, TABLE = np.arange(20) % 3, np.ones((3, 2), "float32")
USES_OF_INDICES = {
    "gather": lambda w, i: tf.gather(w, i),
    "unused": lambda w, i: (tf.gather(w, i), w + 0)[1],
    "gather_nd": lambda w, i: tf.gather_nd(w, i[:, None]),
    "scatter_nd": lambda w, i: tf.scatter_nd(i[:, None], tf.ones([20, 2]), [3, 2]),
    "segments": lambda w, i: tf.math.unsorted_segment_max(tf.ones([20, 2]), i, 3),
    "integer segments": lambda w, i: tf.math.unsorted_segment_sum(i, i, 3),
    "write": lambda w, i: w.assign_add(tf.gather(w, i)[:3]),
    "scatter": lambda w, i: w.scatter_add(tf.IndexedSlices(tf.ones([20, 2]), i)),
    "update": lambda w, i: tf.raw_ops.ResourceSparseApplyProximalGradientDescent(
        var=w.handle, alpha=1.0, l1=0.0, l2=0.0, grad=tf.ones([20, 2]), indices=i
    ),
    "branch": lambda w, i: tf.cond(i[0] < 5, lambda: tf.gather(w, i)[0], lambda: w[0]),
}


@pytest.mark.parametrize("use", USES_OF_INDICES)
def test_a_replay_gives_the_eager_error_for_a_bad_index(use):
    w, spoilt = tf.Variable(TABLE), np.where(np.arange(20) == 7, 10**9, ROWS)
    step = replayed(lambda i: USES_OF_INDICES[use](w, i), ROWS)
    before, messages = w.numpy(), []
    for function in step, step.python_function:
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            function(tf.constant(spoilt))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert_equal(w, before)
    step(ROWS)


def test_a_replay_raises_for_a_bad_index_that_it_has_written_over():
    def scatters(i):
        j = tf.tensor_scatter_nd_update(i, [[1]], tf.constant([[1]], tf.int64))
        y = tf.tensor_scatter_nd_add(tf.zeros([6]), j, tf.ones([3]))
        return y, tf.tensor_scatter_nd_update(j, [[0]], tf.constant([[0]], tf.int64))

    step = replayed(scatters, np.array([[0], [1], [2]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="100 is not in"):
        step(np.array([[100], [1], [2]]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fused_kernel_rounds_16_bit_floats_after_each_op(machine, dtype):
    def chain(x, y):
        wide = tf.cast(tf.tanh(x * y + 0.3) / y, tf.float32) * 1.001
        return tf.where(x > y, tf.cast(wide, dtype) - x, tf.nn.gelu(y))

    x, y = tf.random.normal([40, 30], dtype=dtype), tf.random.normal([30], dtype=dtype)
    y = tf.broadcast_to(y, x.shape)
    fused = replayed(chain, x, y)
    assert_equal(fused(x, y), chain(x, y))
    assert counts_of(machine, fused, x, y) == {"launches": 1}
