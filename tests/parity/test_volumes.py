"""Convolution and pooling of volumes, beside TensorFlow's; and the forms for any rank."""

import inspect
import itertools

import numpy as np
import pytest
import tensorflow

import eagerflow
from tests.helpers import assert_close, assert_equal
from tests.op_table import volumes

nn = eagerflow.nn
SIZES = [(3, 3, 3), (2, 3, 1), (1, 1, 1), (4, 1, 2)]
STRIDES = [(1, 1, 1), (2, 1, 3), (3, 2, 2)]
# No case leaves two or more pixels after the last window of "SAME". TensorFlow's own CPU kernels
# for volumes then skip pixels at the start, against its documented padding.
CASES = list(itertools.product(SIZES, STRIDES, ["SAME", "VALID"]))


def normal(*shape, dtype="float64"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def with_gradients(tf, function, *arrays):
    tensors = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        y = function(tf, *tensors)
    return [y, *tape.gradient(y, tensors, tf.constant(normal(*y.shape, dtype=y.dtype.name)))]


def assert_agree(function, *arrays, tolerance=1e-10):
    ours, theirs = [with_gradients(tf, function, *arrays) for tf in (eagerflow, tensorflow)]
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype.name == expected.dtype.name
        assert_close(actual, expected, tolerance)


def test_signatures():
    def parameters(function):
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    names = "conv3d conv1d_transpose conv3d_transpose conv_transpose convolution max_pool3d"
    for name in [*names.split(), "avg_pool3d", "scale_regularization_loss"]:
        assert parameters(getattr(nn, name)) == parameters(getattr(tensorflow.nn, name))


@pytest.mark.parametrize(("size", "strides", "padding"), CASES)
def test_convolution_and_its_transpose(size, strides, padding):
    x, w, steps = normal(2, 7, 5, 4, 2), normal(*size, 2, 3), [1, *strides, 1]
    assert_agree(lambda tf, x, w: tf.nn.conv3d(x, w, steps, padding), x, w)
    g = normal(*nn.conv3d(x, w, steps, padding).shape)
    assert_agree(lambda tf, g, w: tf.nn.conv3d_transpose(g, w, x.shape, strides, padding), g, w)


@pytest.mark.parametrize(("size", "strides", "padding"), CASES)
def test_pooling(size, strides, padding):
    x = normal(2, 7, 5, 4, 2, dtype="float32")
    assert_agree(lambda tf, x: tf.nn.max_pool3d(x, size, strides, padding), x, tolerance=1e-5)
    assert_agree(lambda tf, x: tf.nn.avg_pool3d(x, size, strides, padding), x, tolerance=1e-5)


def test_the_first_of_equal_maxima_gets_the_gradient():
    x = np.random.default_rng(0).integers(0, 2, (1, 4, 4, 4, 2)).astype(np.float32)
    blocks = volumes.blocks(x, (2, 2, 2), (2, 2, 2), [(0, 0)] * 3).reshape(-1, 8)
    _, gradient = with_gradients(eagerflow, lambda tf, x: tf.nn.max_pool(x, 2, 2, "VALID"), x)
    found = volumes.blocks(gradient.numpy(), (2, 2, 2), (2, 2, 2), [(0, 0)] * 3).reshape(-1, 8)
    assert np.array_equal(found != 0, np.eye(8, dtype=bool)[blocks.argmax(1)])


def test_volumes_large_enough_for_the_compiled_kernels():
    x, w = normal(2, 6, 12, 12, 8, dtype="float32"), normal(3, 3, 3, 8, 16, dtype="float32")
    assert_agree(lambda tf, x, w: tf.nn.conv3d(x, w, [1] * 5, "SAME"), x, w / 15, tolerance=3e-4)
    assert_agree(lambda tf, x: tf.nn.max_pool3d(x, 3, 2, "SAME"), x, tolerance=1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_any_rank(rank):
    x, w = normal(2, *[7, 6, 5][:rank], 2), normal(*[3, 2, 2][:rank], 2, 3)
    layout = f"N{'DHW'[-rank:]}C"  # without one, TensorFlow has no gradient for volumes
    assert_close(nn.convolution(x, w), tensorflow.nn.convolution(x, w))
    assert_agree(lambda tf, x, w: tf.nn.convolution(x, w, 2, "SAME", layout), x[None], w)
    assert_agree(lambda tf, x, w: tf.nn.convolution(x, w, None, "SAME", layout, 2), x, w)
    for name in ("max_pool", "avg_pool"):
        ours, theirs = [
            getattr(tf.nn, name)(np.float32(x), 3, 2, "SAME") for tf in (eagerflow, tensorflow)
        ]
        assert_close(ours, theirs)
    g = normal(*nn.convolution(x, w, 2, "SAME").shape)
    for name in ("conv_transpose", f"conv{rank}d_transpose"):
        assert_agree(
            lambda tf, g, w, f=name: getattr(tf.nn, f)(g, w, x.shape, 2, "SAME", layout), g, w
        )


def test_what_tensorflow_lacks_on_the_cpu():
    """Strides with dilations, explicit padding, groups and channels first."""
    x, w = normal(2, 6, 5, 4, 4), normal(2, 2, 3, 4, 2)
    geometry = strides, margins, dilations = (2, 1, 2), [(2, 1), (0, 1), (1, 0)], (3, 2, 1)
    padding, y = [(0, 0), *margins, (0, 0)], volumes.convolved(x, w, *geometry)
    assert_close(nn.conv3d(x, w, strides, padding, dilations=dilations), y)
    back = nn.conv3d_transpose(y, w, x.shape, strides, padding, dilations=dilations)
    assert_close(np.vdot(back, x), np.vdot(y, y))
    for groups in (2, 4):
        grouped = normal(2, 2, 3, 4 // groups, 8)
        pairs = zip(np.split(x, groups, 4), np.split(grouped, groups, 4), strict=True)
        expected = np.concatenate([volumes.convolved(*pair, *geometry) for pair in pairs], 4)
        assert_close(nn.conv3d(x, grouped, strides, padding, dilations=dilations), expected)

    def first(x):
        return np.moveaxis(np.asarray(x), 4, 1)

    options = [1, 1, *strides], [(0, 0), (0, 0), *margins], "NCDHW", [1, 1, *dilations]
    assert_close(nn.conv3d(first(x), w, *options), first(y))
    assert_close(nn.conv3d_transpose(first(y), w, first(x).shape, *options), first(back))
    for pool in (nn.max_pool3d, nn.avg_pool3d):
        expected = first(pool(x, (3, 2, 1), strides, "SAME"))
        assert_close(pool(first(x), [1, 1, 3, 2, 1], strides, "SAME", "NCDHW"), expected)


def test_halves_and_empty_batches():
    x, w = normal(1, 4, 4, 4, 2, dtype="float16"), normal(2, 2, 2, 2, 3, dtype="float16")
    for function in (
        lambda x, w: nn.conv3d(x, w, 1, "SAME"),
        lambda x, w: nn.avg_pool3d(x, 3, 2, "SAME"),
        lambda x, w: nn.max_pool3d(x, 3, 2, "SAME"),
    ):
        y = function(x, w)
        assert_equal(y, function(np.float32(x), np.float32(w)).numpy().astype(np.float16))
        assert y.dtype == "float16" and function(x[:0], w).shape == (0, *y.shape[1:])


@pytest.mark.parametrize(
    "call",
    [
        lambda nn, x, w: nn.conv3d(x[0], w, [1] * 5, "SAME"),
        lambda nn, x, w: nn.conv3d(x, w[0], [1] * 5, "SAME"),
        lambda nn, x, w: nn.conv3d(x[..., :1], w, [1] * 5, "SAME"),
        lambda nn, x, w: nn.conv3d(x, w, [1] * 5, "FULL"),
        lambda nn, x, w: nn.conv3d(x[:, :1], w, [1] * 5, "VALID"),
        lambda nn, x, w: nn.conv3d_transpose(x, w, [1, 9, 4, 4, 2], 1),
        lambda nn, x, w: nn.max_pool3d(x, 6, 1, "VALID"),
    ],
)
def test_bad_input(call):
    x, w = normal(1, 4, 4, 4, 2, dtype="float32"), normal(3, 2, 2, 2, 2, dtype="float32")
    for tf in (eagerflow, tensorflow):
        with pytest.raises(tf.errors.InvalidArgumentError):
            call(tf.nn, x, w)


def test_scale_regularization_loss():
    assert_agree(lambda tf, *xs: tf.nn.scale_regularization_loss(list(xs)), normal(2), -normal(2))
    assert_agree(lambda tf, x: tf.nn.scale_regularization_loss(x), normal(2, 3))
    ours, theirs = [tf.nn.scale_regularization_loss([1, 2]) for tf in (eagerflow, tensorflow)]
    assert (ours.dtype.name, float(ours)) == (theirs.dtype.name, float(theirs))
