"""Norms and their relatives, at scales where squares overflow or vanish."""

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff import hessian
from tests.helpers import TOLERANCE, assert_close, gradient, numpy_dtype, wide
from tests.numerics.ways import assert_relative, in_every_way, run, with_derivatives

# Powers of two, so that scaling is exact.
SCALES = {
    "float16": [2.0**-12, 2.0**10],
    "bfloat16": [2.0**-100, 2.0**100],
    "float32": [2.0**-100, 2.0**-70, 2.0**100],
    "float64": [2.0**-900, 2.0**900],
}
at_every_scale = pytest.mark.parametrize(
    ("dtype", "scale"), [(dtype, scale) for dtype in SCALES for scale in SCALES[dtype]]
)
ROW = np.array([3.0, -4.0])
# Each has its value and its gradient for that row.
NORMS = {
    "norm": (lambda x: tf.norm(x, axis=1), 5, ROW / 5),
    "euclidean": (lambda x: tf.math.reduce_euclidean_norm(x, 1), 5, ROW / 5),
    "cubic": (lambda x: tf.norm(x, 3, 1), 91 ** (1 / 3), ROW * abs(ROW) / 91 ** (2 / 3)),
    "std": (lambda x: tf.math.reduce_std(x, 1), 3.5, [0.5, -0.5]),
}


def scaled(values, scale, dtype):
    return (np.asarray(values) * scale).astype(numpy_dtype(dtype))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("dtype", "way"),
    [(dtype, way) for dtype in SCALES for way in ("small", "small replay")]
    + [("float32", "large"), ("float32", "large replay")],
)
def test_norms_of_rows_at_many_scales_at_once(name, dtype, way):
    function, value, slopes = NORMS[name]
    scales = np.array([0, 1, *SCALES[dtype]])[:, None]
    values, gradients = run(way, with_derivatives(function, 1), scaled(ROW, scales, dtype))
    assert_relative(values, value * scales[:, 0], TOLERANCE[dtype])
    assert_relative(gradients, np.sign(scales) * slopes, TOLERANCE[dtype])


@at_every_scale
@pytest.mark.parametrize("copies", [1, 10_000])
def test_norms_of_whole_tensors(dtype, scale, copies):
    x = tf.constant(scaled(np.tile(ROW, copies), scale, dtype))
    if dtype == "float16" and copies > 1:
        x = x[:200]  # a longer norm is out of range
    expected = 5 * scale * np.sqrt(len(x) / 2)
    for norm in (tf.norm, lambda x: tf.linalg.global_norm([x[:1], None, x[1:]])):
        assert_relative(norm(x), expected, TOLERANCE[dtype])
        assert_relative(gradient(norm, x), wide(x) / expected, TOLERANCE[dtype])


@at_every_scale
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "replay"])
def test_clipping(dtype, scale, wrap):
    limit = min(scale, 1)

    @wrap
    def clipped(x):
        sparse = tf.IndexedSlices(x, tf.constant([0, 1]), [3])
        return [
            tf.clip_by_norm(x, limit),
            tf.clip_by_norm(x[None], limit, 1)[0],
            tf.clip_by_norm(sparse, limit).values,
            tf.concat(tf.clip_by_global_norm([x[:1], x[1:]], limit)[0], 0),
        ]

    for _ in range(2):
        clipped(tf.ones([2], dtype))
    for result in clipped(tf.constant(scaled(ROW, scale, dtype))):
        assert_relative(result, ROW / 5 * limit, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 6e4), ("float32", 3e38), ("float64", 1e308)]
)
def test_a_norm_that_is_itself_out_of_range_still_clips(dtype, size):
    x = tf.constant([size] * 4, dtype)
    for result in (
        tf.clip_by_norm(x, 1),
        tf.clip_by_global_norm([x], 1)[0][0],
        tf.nn.l2_normalize(x),
    ):
        assert_relative(result, [0.5] * 4, TOLERANCE[dtype])


@in_every_way
def test_directions(way):
    def results(x):
        direction = with_derivatives(lambda x: tf.math.l2_normalize(x, 1, 1e-70)[:, 0], 1)
        return [*direction(x), tf.keras.losses.cosine_similarity(x * 2, abs(x))]

    scales = np.array([[1], [2.0**100], [2.0**-100]])
    firsts, slopes, cosines = run(way, results, scaled(ROW, scales, "float32"))
    assert_relative(firsts, [0.6] * 3, 1e-6)
    assert_relative(slopes, np.array([16, 12]) / 125 / scales, 1e-5)
    assert_relative(cosines[:2], [7 / 25] * 2, 1e-5)  # below its epsilon, it is 0


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_angles_and_complex_numbers(scale):
    y, x = ROW * scale
    assert_relative(gradient(tf.atan2, y, x), np.array([-4, -3]) / 25 / scale, 1e-14)
    z = np.array([complex(y, x)])
    for length in (tf.abs, tf.norm):
        assert_relative(tf.reduce_sum(length(z)), 5 * scale, 1e-14)
        assert_close(gradient(length, z), [0.6 - 0.8j], 1e-14)
    assert_close(tf.math.l2_normalize(z, epsilon=0), [0.6 - 0.8j], 1e-14)


def test_the_global_norm_is_curved_along_a_tensor_of_zeros():
    assert_close(hessian(lambda x: tf.linalg.global_norm([x, ROW]))(np.zeros(2)), np.eye(2) / 5)


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**100), ("float64", 2.0**900)])
def test_optimizers_clip_huge_gradients(option, dtype, scale):
    weights = tf.Variable(np.zeros(2, dtype))
    tf.keras.optimizers.SGD(1.0, **{option: 1.0}).apply([scaled(ROW, scale, dtype)], [weights])
    assert_relative(weights, -ROW / 5, TOLERANCE[dtype])


@pytest.mark.parametrize("copies", [1, 3000])
@pytest.mark.parametrize(("layer", "axis"), [("LayerNormalization", 1), ("BatchNormalization", 0)])
def test_normalisation_of_huge_values(layer, axis, copies):
    rng, scale = np.random.default_rng(0), 2.0**100
    x, weights = rng.normal(size=(2, 5 * copies, 4)).astype("float32")
    normalize = getattr(tf.keras.layers, layer)()
    centred = wide(x) - wide(x).mean(axis, keepdims=True)
    std = centred.std(axis, keepdims=True)
    y = centred / std
    slopes = weights - weights.mean(axis, keepdims=True)
    slopes = (slopes - y * (weights * y).mean(axis, keepdims=True)) / std
    assert_close(normalize(x * scale, training=True), y, 1e-4)
    found = gradient(lambda x: normalize(x, training=True) * weights, x * scale)
    assert_close(wide(found) * scale, slopes, 1e-4)


@pytest.mark.parametrize("given", [3.1, np.float64(3.1), 3e50])
def test_a_given_global_norm_keeps_the_precision_of_float64_tensors(given):
    (clipped,), norm = tf.clip_by_global_norm([np.array([3.0])], 1.0, use_norm=given)
    assert norm.numpy() == given
    np.testing.assert_allclose(clipped, [3.0 / given], rtol=1e-15)
