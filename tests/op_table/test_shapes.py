"""Broadcasting, axes and keys drawn by Hypothesis, with empty and rank-0 tensors among them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import eagerflow as tf
from tests.helpers import assert_close
from tests.op_table import ROWS, derivatives

SIDES = {"min_side": 0, "max_side": 3}
ANY_SHAPE = shapes.array_shapes(min_dims=0, max_dims=3, **SIDES)


def check(function, reference, *input_shapes, order=1):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(0.5, 2, shape)) for shape in input_shapes]
    assert_close(function(*map(tf.constant, arrays)), reference(*arrays), 1e-10)
    derivatives.check(function, arrays, order, rng)


BINARY = [row for name, row in ROWS.items() if name.endswith(" broadcast") and row.has_gradient]


@given(
    st.sampled_from(BINARY), shapes.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, **SIDES)
)
def test_binary_ops(row, drawn):
    check(lambda x, y: row.function(tf, x, y), row.reference, *drawn.input_shapes, order=2)


@given(shapes.mutually_broadcastable_shapes(num_shapes=3, max_dims=3, **SIDES))
def test_where(drawn):
    mask = np.random.default_rng(0).random(drawn.input_shapes[0]) < 0.5
    check(
        lambda x, y: tf.where(mask, x, y),
        lambda x, y: np.where(mask, x, y),
        *drawn.input_shapes[1:],
    )


@given(shapes.mutually_broadcastable_shapes(signature="(m,n),(n,k)->(m,k)", max_dims=2, **SIDES))
def test_products(drawn):
    check(tf.matmul, np.matmul, *drawn.input_shapes)
    check(lambda a, b: tf.einsum("...ij,...jk", a, b), np.matmul, *drawn.input_shapes)


@given(st.data(), ANY_SHAPE, st.booleans())
def test_reductions(data, shape, keepdims):
    axes = data.draw(shapes.valid_tuple_axes(len(shape)))
    for ours, ufunc in [(tf.reduce_sum, np.add), (tf.reduce_prod, np.multiply)]:
        check(
            lambda x, f=ours: f(x, axes, keepdims),
            lambda x, u=ufunc: u.reduce(x, axes, keepdims=keepdims),
            shape,
        )
    if all(shape[axis] for axis in axes):
        for ours, theirs in [
            (tf.reduce_max, np.max),
            (tf.reduce_mean, np.mean),
            (tf.math.reduce_std, np.std),
        ]:
            check(
                lambda x, f=ours: f(x, axes, keepdims),
                lambda x, f=theirs: f(x, axes, keepdims=keepdims),
                shape,
            )


@given(st.data(), ANY_SHAPE)
def test_slices(data, shape):
    key = data.draw(shapes.basic_indices(shape, allow_newaxis=True))
    check(lambda x: x[key], lambda x: x[key], shape)


@given(st.data(), shapes.array_shapes(min_dims=1, max_dims=3, **SIDES), st.integers(0, 3))
def test_ops_along_an_axis(data, shape, count):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = np.arange(count * bool(shape[axis])) % max(shape[axis], 1)
    for ours, theirs in [
        (lambda x: tf.gather(x, indices, axis=axis), lambda x: x.take(indices, axis)),
        (lambda x: tf.math.cumprod(x, axis), lambda x: x.cumprod(axis)),
        (lambda x: tf.sort(x, axis), lambda x: np.sort(x, axis)),
        (lambda x: tf.roll(x, count, axis), lambda x: np.roll(x, count, axis)),
        (lambda x: tf.repeat(x, count, axis), lambda x: x.repeat(count, axis)),
        (lambda x: tf.concat([x, x], axis), lambda x: np.concatenate([x, x], axis)),
        (
            lambda x: tf.nn.softmax(x, axis),
            lambda x: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
        ),
    ]:
        check(ours, theirs, shape)
