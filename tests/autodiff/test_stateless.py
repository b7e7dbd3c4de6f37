"""Models and optimizers as functions. Oracles: the stateful forms, and finite differences."""

import copy

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import functional_call, grad, hessian, hvp, jacobian, jvp, vjp, vmap
from eagerflow.kernels.functions import IN_FORMULAS
from eagerflow.kernels.scalar import function_named
from eagerflow.variables.rules_in_ops import op_for
from tests.helpers import assert_close, assert_equal, in_threads

layers, optimizers = tf.keras.layers, tf.optimizers
X = np.random.default_rng(0).normal(size=(4, 3))


def test_every_kind_of_read_gives_the_value():
    w = tf.Variable(np.zeros((4, 3)))

    @tf.custom_gradient
    def scaled(x):
        return x * w, lambda g, variables: (g * w, [g * x])

    reads = tf.function(lambda: w * w[0] + tf.gather(w, [3, 2, 1, 1]))

    def loss():
        return tf.reduce_sum(tf.recompute_grad(reads)() * scaled(X))

    def by_hand(w):
        return tf.reduce_sum((w * w[0] + tf.gather(w, [3, 2, 1, 1])) * X * w)

    reads(), reads()
    for transform in (lambda f: f, grad, hessian, lambda f: tf.function(grad(f))):
        ours = transform(lambda value: functional_call(loss, [w], [value]))
        for x in (X, 2 * X, 3 * X):
            assert_close(ours(x), transform(by_hand)(tf.constant(x)))
    assert_equal(w, np.zeros((4, 3)))


def test_writes_stay_inside_and_other_threads_see_the_variable():
    v = tf.Variable([1.0, 1.0])

    def f():
        v.assign_add(v * v)
        return in_threads(v.numpy)[0], v

    (outside, inside) = functional_call(f, v, [2.0, 3.0])
    assert_equal(outside, [1, 1]), assert_equal(inside, [6, 12]), assert_equal(v, [1, 1])
    assert_equal(grad(lambda x: functional_call(f, v, x)[1][0])([2.0, 3.0]), [5, 0])
    assert_equal(functional_call(lambda: v[0].assign(7.0), v, [2.0, 3.0]), [7, 3])
    assert_equal(v, [1, 1])


def test_values_must_fit():
    v = tf.Variable([1.0, 1.0])
    for variables, values in [([v], [[1.0]]), ([v], []), (v, tf.ones([2], tf.float64))]:
        with pytest.raises(ValueError):
            functional_call(lambda: v, variables, values)
    with pytest.raises(TypeError, match="Only a variable"):
        functional_call(lambda: v, [1.0], [v])
    half = tf.MixedPrecisionVariable(tf.Variable(3.0), tf.float16)
    assert grad(lambda value: functional_call(lambda: half * half, half, value))(half) == 6


def test_a_tape_inside_sees_the_variables():
    v = tf.Variable(1.0)

    def slope():
        with tf.GradientTape() as tape:
            y = v**3
        return tape.gradient(y, v)

    assert jvp(lambda x: functional_call(slope, v, x), (2.0,), (1.0,)) == (12, 12)


@pytest.mark.parametrize(
    "form",
    [
        *[lambda f, w, form=form: form(f)(w) for form in (grad, hessian, jacobian)],
        lambda f, w: jvp(f, (w,), ([1.0],)),
        lambda f, w: hvp(f, (w,), ([1.0],)),
        vjp,
        lambda f, w: grad(tf.recompute_grad(f))(w),
    ],
)
def test_a_function_that_reads_its_argument_itself_warns(form):
    w = tf.Variable(2.0, name="w")
    form(lambda values: values[0] ** 2, [w])
    with pytest.warns(UserWarning, match="'w:0' itself.*functional_call") as caught:
        form(lambda values: w * w, [w])
    assert [each.filename for each in caught] == [__file__]


def new_model():
    dense = layers.Dense(2, kernel_regularizer="l2")
    return tf.keras.Sequential([tf.keras.Input((3,)), dense, layers.BatchNormalization()])


def test_stateless_call():
    model, other = new_model(), new_model()
    before = model.get_weights()
    given = other.trainable_variables, other.non_trainable_variables
    y, state, losses = model.stateless_call(*given, X, training=True, return_losses=True)
    expected = [other(X, training=True), *other.non_trainable_variables, *other.losses]
    for pair in zip([y, *state, *losses, *model.weights], [*expected, *before], strict=True):
        assert_close(*pair, 1e-6)
    with pytest.raises(ValueError, match="4 trainable"):
        model.stateless_call([], given[1], X)
    with pytest.raises(ValueError, match="built"):
        layers.Dense(1).stateless_call([], [], X)


def test_an_ensemble_in_one_call():
    models = [new_model() for _ in range(3)]
    stacked = tf.nest.map_structure(
        lambda *each: tf.stack(each),
        *[(m.trainable_weights, m.non_trainable_weights) for m in models],
    )
    y, (means, _) = vmap(lambda *values: models[0].stateless_call(*values, X, training=True))(
        *stacked
    )
    assert_close(y, [model(X, training=True) for model in models], 1e-5)
    assert_close(means, [model.non_trainable_weights[0] for model in models], 1e-5)


class Own(optimizers.Optimizer):
    @staticmethod
    def update_rule(var, trail, grad, learning_rate):
        trail = 0.5 * trail + np.tanh(grad)
        return var - learning_rate * np.hypot(trail, 1) * trail, trail


NAMES = "Adadelta Adagrad AdagradDA Adam Adamax AdamW Ftrl Lion Nadam ProximalAdagrad"
CLASSES = [getattr(optimizers, name) for name in f"{NAMES} ProximalGradientDescent RMSprop".split()]
OPTIMIZERS = {
    **{cls.__name__: lambda cls=cls: cls(0.1) for cls in [*CLASSES, optimizers.SGD, Own]},
    "options": lambda: optimizers.Adam(0.1, global_clipnorm=0.5, weight_decay=0.1, use_ema=True),
    "accumulation": lambda: optimizers.SGD(0.1, 0.9, clipnorm=1.0, gradient_accumulation_steps=2),
    "lazy": lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 5), lazy=True),
    "loss scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 2.0, 2),
}


def gradients_at(values, step):
    rows = tf.constant([step, 3, 3])
    return [tf.sin(values[0] + step), tf.IndexedSlices(tf.gather(values[1], rows), rows, X.shape)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stateless_apply_takes_the_same_steps_and_has_their_gradient(name):
    optimizer, weights = OPTIMIZERS[name](), [tf.Variable(X[0]), tf.Variable(X)]
    optimizer.build(weights)
    twin, twin_weights = copy.deepcopy((optimizer, weights))

    def trained(values, state=optimizer.variables):
        for step in range(3):
            values, state = optimizer.stateless_apply(state, gradients_at(values, step), values)
        return values, state

    for step in range(3):
        twin.apply(gradients_at(twin_weights, step), twin_weights)
    values, state = trained(weights)
    for pair in zip([*values, *state], [*twin_weights, *twin.variables], strict=True):
        assert_close(*pair, 1e-7)
    assert optimizer.iterations == 0 and np.array_equal(weights[1], X)

    def total(shift):
        return sum([tf.reduce_sum(x * x) for x in trained([X[0] + shift, X + shift])[0]])

    up, down = [total(tf.constant(each, tf.float64)) for each in (1e-6, -1e-6)]
    assert_close(grad(total)(np.float64(0)), (up - down) / 2e-6, 1e-5)


def test_a_read_that_functional_call_answers_gives_no_warning():
    w = tf.Variable(3.0)
    for f in (lambda: w * w, tf.recompute_grad(lambda: w * w)):
        assert grad(lambda value, f=f: functional_call(f, w, value))(w) == 6


def test_the_gradient_for_the_learning_rate():
    optimizer, w = optimizers.SGD(0.1), tf.Variable(3.0)
    optimizer.build([w])

    def after(rate):
        return optimizer.stateless_apply([0, rate], [2 * w], [w])[0][0] ** 2

    replayed = tf.function(grad(after))
    for rate in (0.1, 0.2, 0.3):
        assert_close(replayed(tf.constant(rate)), -12 * (3 - 6 * rate), 1e-5)
    assert_close(vmap(after)(tf.constant([0.0, 0.5])), [9, 0])


@pytest.mark.parametrize("name", sorted(IN_FORMULAS - {"where", "trigamma", "i2e"}))
def test_every_function_of_a_rule_has_an_op(name):
    function = function_named(name)
    x = np.array([0.3, -0.7, 1.6]) if "logical" not in name else np.array([True, False, True])
    args = (x, x[::-1])[: getattr(function, "nin", 1)]
    with np.errstate(invalid="ignore"):
        assert_close(op_for(name)(*map(tf.constant, args)), function(*args))


def test_a_custom_gradient_reads_the_value_of_a_variable_that_is_not_trainable():
    scale = tf.Variable(1.0, trainable=False)
    scaled = tf.custom_gradient(lambda x: (x * scale, lambda g: g * scale))
    assert grad(lambda x: functional_call(scaled, scale, 5.0, x))(1.0) == 5


def test_a_gradient_reaches_hyperparameters_that_are_no_state_of_the_optimizer():
    w, rate, decay = tf.Variable(2.0), tf.Variable(0.5), tf.Variable(0.25)
    optimizer = optimizers.SGD(lambda: rate, weight_decay=decay)
    optimizer.build([w])
    with tf.GradientTape() as tape:
        [new], _ = optimizer.stateless_apply(optimizer.variables, [1.0], [w])
    assert tape.gradient(new, [rate, decay]) == [-1.5, -1]

    def step(alpha):
        tf.raw_ops.ResourceApplyGradientDescent(var=w.handle, alpha=alpha, delta=2 * w)
        return w

    assert grad(lambda alpha: functional_call(step, w, 3.0, alpha))(0.1) == -6


def test_stateless_call_keeps_its_losses_to_itself():
    dense = layers.Dense(1, activity_regularizer="l2")
    dense(X)
    before = dense.losses

    def losses_for(x):
        return dense.stateless_call(dense.weights, [], x, return_losses=True)[2]

    inside_a_layer = layers.Lambda(lambda x: [losses_for(x), losses_for(2 * x)])
    assert_close(inside_a_layer(X), [before, [4 * before[0]]], 1e-5)
    assert_close(tf.function(losses_for)(X), before)
    vmap(losses_for)(X[:, None])
    assert_equal(dense.losses, before)


def test_stateless_apply_steps_no_slot_that_it_was_not_given():
    optimizer, w = optimizers.SGD(0.1), tf.Variable(3.0)
    optimizer.build([w])
    optimizer.momentum = 0.9
    with pytest.raises(ValueError, match="3 optimizer variables"):
        optimizer.stateless_apply([0, 0.1], [1.0], [w])
    assert optimizer.variables[-1] == 0
