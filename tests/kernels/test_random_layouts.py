"""The CPU's kernels on random shapes and strides, against plain NumPy in float64.

`test_on_other_processors` runs them again for each vector width, and with 1 to 8 threads.
"""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from eagerflow.kernels import indexing, matrices, normalization, ordering, softmax, windows
from eagerflow.kernels.cpu import (
    convolutions,
    copies,
    depthwise,
    elementwise,
    extremes,
    gathers,
    pooling,
    products,
    reductions,
    rows,
    scans,
    selection,
    substitution,
    winograd,
)
from eagerflow.kernels.cpu import normalization as cpu_normalization
from eagerflow.kernels.cpu.uniform import uniform

SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 37, 64, 130, 517, 4100]
WIDTHS = [
    3,
    130,
    5,
    4100,
    13,
    37,
    2,
    517,
]  # kernels treat short rows apart, so each trial has its own
TRIALS = int(os.environ.get("LAYOUT_TRIALS", 8))


class Sampler:
    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.width = WIDTHS[seed[0] % len(WIDTHS)]

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, rank=None):
        """Large enough for the compiled kernels, and for several threads."""
        leading = [self.choice(SIZES) for _ in range((rank or self.rng.integers(2, 5)) - 1)]
        while math.prod(leading) * self.width > 200_000:
            leading[np.argmax(leading)] //= 2
        leading[self.rng.integers(len(leading))] *= 70_001 // (math.prod(leading) * self.width) + 1
        shape = [*leading, self.width]
        if not rank and self.rng.random() < 0.15:
            shape = [math.prod(shape)]
        return tuple(shape)

    def array(self, shape):
        """Contiguous, or a transposed, reversed, sliced or broadcast view."""
        rank, style = len(shape), self.rng.integers(6)
        order = self.rng.permutation(rank) if style == 1 else np.arange(rank)
        steps = [self.choice([1, 1, -1, 2]) if style in (2, 3) else 1 for _ in shape]
        sizes = [n * abs(step) + (style == 3) for n, step in zip(shape, steps, strict=True)]
        if style == 4:
            sizes = [self.choice([1, size]) for size in sizes]
        x = self.rng.normal(size=[sizes[axis] for axis in order]).astype(self.dtype)
        x = x.transpose(np.argsort(order))[*[slice(None, None, step) for step in steps], ...]
        return np.broadcast_to(x[*map(slice, shape), ...], shape)

    def with_ties(self, shape):
        x = np.round(self.array(shape) * 3)
        special = self.rng.choice([np.nan, np.inf, -np.inf, -0.0], shape).astype(self.dtype)
        return np.where(self.rng.random(shape) < self.choice([0, 0.01, 0.9]), special, x)


def sampled(test):
    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def repeated(dtype):
        for seed in range(TRIALS if dtype == "float32" else TRIALS // 2):
            with np.errstate(all="ignore"):
                test(Sampler([seed, len(test.__name__)], dtype))

    return repeated


def assert_like(kernel, reference, *args, tolerance=30):
    """`tolerance` counts the dtype's epsilon, relative to the largest result."""
    dtype = next(x.dtype for x in args if isinstance(x, np.ndarray) and x.dtype.kind == "f")
    wide = [x.astype(float) if isinstance(x, np.ndarray) and x.dtype == dtype else x for x in args]
    results = kernel(*args), reference(*wide)
    for actual, expected in zip(*[x if type(x) is tuple else [x] for x in results], strict=True):
        assert actual.shape == expected.shape
        assert actual.dtype == (dtype if expected.dtype.kind == "f" else expected.dtype)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        error = tolerance * max(np.finfo(dtype).eps, 1e-14) * scale
        np.testing.assert_allclose(actual, expected, 0, error, err_msg=str(actual.shape))


def exact_formula(x, y):
    return np.where(x > y, x, x * y)


def other_formula(x, y):
    return np.tanh(x) * y


@sampled
def test_elementwise_loops(sample):
    shape = sample.shape()
    other = tuple([sample.choice([1, size]) for size in shape])[sample.rng.integers(2) :]
    x, y = sample.array(shape), sample.array(other)
    for formula in (exact_formula, other_formula):
        assert_like(lambda *xs, f=formula: elementwise.run_fused(f, xs, x.dtype), formula, x, y)


@sampled
def test_copies(sample):
    shape = sample.shape()
    x, y, axis = sample.array(shape), sample.array(shape), sample.rng.integers(len(shape))
    assert np.array_equal(copies.contiguous(x), x) and copies.contiguous(x).flags.c_contiguous
    assert np.array_equal(copies.reshape(x.T, (-1,)), x.T.ravel())
    assert np.array_equal(copies.concatenate([x, y], axis), np.concatenate([x, y], axis))
    assert np.array_equal(copies.stack([x, y], axis + 1), np.stack([x, y], axis + 1))
    margins = sample.rng.integers(3, size=(x.ndim, 2))
    expected, block = np.pad(x, margins), [slice(before, None) for before, _ in margins]
    assert np.array_equal(copies.padded(x, block, expected.shape), expected)
    assert np.array_equal(copies.converted(x > 0, x.dtype), x > 0)


@sampled
def test_reductions(sample):
    shape = sample.shape()
    some = tuple([axis for axis in range(len(shape)) if sample.rng.random() < 0.6])
    for axes in (some, (len(shape) - 1,)):
        check_reductions(sample, shape, axes)


def check_reductions(sample, shape, axes):
    x, ties, keepdims = sample.array(shape), sample.with_ties(shape), sample.choice([False, True])
    for name, values in [("add", x + 1), ("maximum", ties), ("minimum", ties)]:
        assert_like(
            functools.partial(reductions.reduced, name),
            lambda x, axes, keep, name=name: np.asarray(
                getattr(np, name).reduce(x, axes, keepdims=keep)
            ),
            *(values, axes, keepdims),
        )
    signs = np.sign(x)
    assert np.array_equal(reductions.reduced("multiply", signs, axes, False), signs.prod(axes))


@sampled
def test_positions_of_extremes(sample):
    x = sample.with_ties(sample.shape())
    axis = sample.rng.integers(x.ndim)
    assert np.array_equal(
        extremes.extreme_places("maximum", x, axis), np.fmax(x, -np.inf).argmax(axis)
    )
    assert np.array_equal(
        extremes.extreme_places("minimum", x, axis), np.fmin(x, np.inf).argmin(axis)
    )


@sampled
def test_scans(sample):
    x = sample.array(sample.shape())
    axis, factors = sample.rng.integers(x.ndim), np.tanh(sample.array(x.shape))
    assert_like(lambda x: scans.scanned("add", axis, x), lambda x: x.cumsum(axis), x)
    assert np.array_equal(scans.scanned("multiply", axis, np.sign(x)), np.sign(x).cumprod(axis))
    h = np.moveaxis(scans.scanned("multiply_add", axis, factors, x), axis, 0)
    factors, x = np.moveaxis(factors, axis, 0), np.moveaxis(x, axis, 0)
    assert np.array_equal(h[0], x[0])
    np.testing.assert_allclose(h[1:], factors[1:] * h[:-1] + x[1:], 1e-5, 1e-5)


@sampled
def test_softmax_and_its_relatives(sample):
    shape = sample.shape()
    x, g = sample.array(shape) * 5, sample.array(shape)
    assert_like(rows.softmax_of_rows, softmax.softmax, x)
    assert_like(rows.log_softmax, softmax.log_softmax, x)
    assert_like(rows.softmax_gradient, softmax.softmax_gradient, g, softmax.softmax(x))
    assert_like(rows.log_softmax_gradient, softmax.log_softmax_gradient, g, softmax.log_softmax(x))
    assert_like(
        rows.cross_entropy,
        lambda *xs: tuple(map(np.asarray, softmax.cross_entropy(*xs))),
        x,
        abs(g),
    )


@sampled
def test_normalization(sample):
    shape = sample.shape(sample.choice([2, 3]))
    split = sample.rng.integers(1, len(shape))
    x, g, scale = sample.array(shape) + 3, sample.array(shape), sample.array(shape[split:])
    for axes in (tuple(range(split)), tuple(range(split, len(shape)))):
        args = x, scale, -scale, axes, 0.1
        assert_like(cpu_normalization.normalize, normalization.normalize, *args, tolerance=100)
        args = g, x, scale, *normalization.normalize(*args)[1:], axes, 0.1
        kernels = cpu_normalization.normalize_gradient, normalization.normalize_gradient
        assert_like(*kernels, *args, tolerance=3000)


@sampled
def test_gathers_and_their_transposes(sample):
    shape = sample.shape()
    axis = sample.choice([0, len(shape) - 1, sample.rng.integers(len(shape))])
    batch_dims = sample.choice([0, axis])
    count = max(shape[axis] * sample.choice([1, 2, 6]) // 3, 1)
    indices = sample.rng.integers(shape[axis], size=(*shape[:batch_dims], count), dtype=np.int32)
    x = sample.array(shape)
    assert_like(gathers.gather, indexing.gather, x, indices, axis, batch_dims, tolerance=0)
    g = sample.array(indexing.gather(x, indices, axis, batch_dims).shape)
    kernels = gathers.gather_transposed, indexing.gather_transposed
    assert_like(*kernels, g, indices, shape, axis, batch_dims)
    targets, expected = sample.rng.integers(len(x), size=(len(x), 1)), x.astype(float)
    np.add.at(expected, targets[:, 0], x)
    assert_like(lambda x: gathers.scatter_add(x, x, targets), lambda x: expected, x)


@sampled
def test_rows_that_a_negative_index_leaves_out(sample):
    x, count = sample.array(sample.shape()), sample.choice(SIZES[:11])
    ids = sample.rng.integers(-2, count, len(x))
    expected = np.zeros((count, *x.shape[1:]))
    np.add.at(expected, ids[ids >= 0], x[ids >= 0])
    assert_like(lambda x: gathers.sum_rows(x, ids, expected.shape, 1), lambda x: expected, x)
    table = sample.array(expected.shape)
    taken = gathers.take_rows(table, ids)
    assert np.array_equal(taken[ids >= 0], table[ids[ids >= 0]]) and not taken[ids < 0].any()


@sampled
def test_selection(sample):
    x = sample.with_ties(sample.shape())
    for count in {min(each, x.shape[-1]) for each in (1, 5, 32, 40, 10**6)}:
        args = x, count, sample.choice([False, True])
        assert np.array_equal(selection.first_places(*args), ordering.first_places(*args))


@sampled
def test_uniform_numbers_are_numpys(sample):
    shape, generator = sample.shape(), np.random.default_rng(sample.rng.integers(2**62))
    state = generator.bit_generator.state["state"]
    drawn = uniform(state["state"], state["inc"], shape, sample.dtype)
    assert np.array_equal(drawn, generator.random(shape, sample.dtype))


@sampled
def test_products(sample):
    sizes = [sample.choice([1, 4, 50, 193, 530, 801]) for _ in range(3)]
    small, long = (5000, 6, 7, min(sample.width, 13)), (9, 9001, min(sample.width, 37))
    few, (many, deep) = sample.choice([1, 2, 3]), sample.shape(2)
    thin = [
        (few, 4 * many, deep),
        (4 * many, deep, few),
        (few, deep, 4 * many),
        (deep, 4 * many, few),
    ]
    outer = (4 * many, 1, deep)
    for *batch, height, depth, width in [
        (*sample.choice([(), (3,)]), *sizes),
        small,
        long,
        outer,
        *thin,
    ]:
        a, b = sample.array((*batch, height, depth)), sample.array((*batch, depth, width))
        assert_like(
            lambda a, b: products.matmul(a, b, False, False), np.matmul, a, b, tolerance=100
        )


@sampled
def test_triangular_systems(sample):
    size, width = sample.choice([(1, 9000), (6, 2001), (67, 130), (301, 37), (1030, 8)])
    batch, lower = sample.choice([(), (3,)]), sample.choice([True, False])
    matrix = sample.array((*sample.choice([(), batch]), size, size)) / size + 3 * np.eye(size)
    triangle = np.tril if lower else np.triu
    spoilt = np.where(triangle(np.ones((size, size))), matrix, np.nan).astype(sample.dtype)
    assert_like(
        lambda a, b: substitution.triangular_solve(a, b, lower),
        lambda a, b: np.linalg.solve(triangle(a), b),
        sample.choice([spoilt, np.asfortranarray(spoilt)]),
        sample.array((*batch, size, width)),
    )


@sampled
def test_one_hot(sample):
    *shape, depth = sample.shape(3)
    indices = sample.rng.integers(-2, depth + 2, shape[::-1], np.int32).T
    marks = gathers.one_hot(indices, depth, 2, sample.dtype)
    assert marks.dtype == sample.dtype
    assert np.array_equal(marks, indices[..., None] == np.arange(depth))


@sampled
def test_products_with_an_epilogue(sample):
    height, depth, width = 203, sample.choice([50, 1100]), sample.choice([24, 37, 130])
    args = sample.array((height, depth)), sample.array((depth, width)), sample.array((width,))
    for rectifies in (False, True):
        assert_like(products.affine, matrices.affine, *args, rectifies, tolerance=200)


def test_the_variance_of_a_batch_survives_a_large_mean_and_an_outlier():
    x = np.random.default_rng(0).normal(1e4, 1, (5000, 19)).astype("f")
    x[0, :9] = 0
    _, mean, variance = cpu_normalization.normalize(x, x[1], x[1], (0,), 0.1)
    np.testing.assert_allclose(mean[0], x.mean(0, float), 2e-7)
    np.testing.assert_allclose(variance[0], x.var(0, float), 1e-4)


def random_window(sample, image):
    size, strides, dilations = [
        (sample.choice(options), sample.choice(options))
        for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
    ]
    strides = sample.choice([(1, 1), strides])
    margins = [(sample.choice([0, 1, 2, 6]), sample.choice([0, 1, 3])) for _ in image]
    margins = sample.choice([margins, margins, [(0, 0), (0, 0)]])
    return windows.Window(image, size, strides, dilations, tuple(margins))


def random_images(sample, depth):
    """A batch that is cut into groups of images, single ones, or bands of rows."""
    batch, height, width = sample.choice([(37, 9, 10), (3, 23, 20), (1, 150, 61), (2, 301, 9)])
    return sample.array((batch, height, width, depth))


def assert_convolutions(sample, x, window, count):
    w = sample.array((*window.size, x.shape[3], count))
    g = sample.array((len(x), *window.positions, count))
    passes = {"convolve": (x, w), "convolve_for_input": (g, w), "convolve_for_filters": (x, g)}
    for name, args in passes.items():
        assert_like(
            getattr(convolutions, name), getattr(windows, name), *args, window, tolerance=200
        )


@sampled
def test_convolutions(sample):
    x = random_images(sample, sample.choice([1, 3, 13, 19]))
    assert_convolutions(sample, x, random_window(sample, x.shape[1:3]), sample.choice([5, 24]))
    few = x[:2, :7, :6]
    assert_convolutions(sample, few, random_window(sample, few.shape[1:3]), 130)
    pointwise = windows.Window(x.shape[1:3], (1, 1), (1, 1), (1, 1))
    assert_convolutions(sample, x, pointwise, 7)


@sampled
def test_winograds_convolutions(sample):
    x, count = random_images(sample, sample.choice([16, 19, 37])), sample.choice([16, 24, 37])
    margins = random_window(sample, x.shape[1:3]).margins
    window = windows.Window(x.shape[1:3], (3, 3), (1, 1), (1, 1), margins)
    assert winograd.is_faster(x, window, count) == (x.dtype == "float32")
    assert_convolutions(sample, x, window, count)


def test_a_masked_tap_has_no_effect_at_all():
    rng = np.random.default_rng(0)
    x, w = [rng.normal(size=shape).astype("f") for shape in [(4, 20, 20, 16), (3, 3, 16, 16)]]
    w[2], window = 0, windows.Window((20, 20), (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    before = convolutions.convolve(x, w, window)
    x[:, 11:] = 1e6
    assert np.array_equal(convolutions.convolve(x, w, window)[:, :11], before[:, :11])


@sampled
def test_depthwise_convolutions_and_pooling(sample):
    x = random_images(sample, min(sample.width, 40))
    window = random_window(sample, x.shape[1:3])._replace(size=sample.choice([(3, 3), (2, 5)]))
    w = sample.array((*window.size, x.shape[3]))
    g = sample.array((len(x), *window.positions, x.shape[3]))
    passes = {"depthwise": (x, w), "depthwise_for_input": (g, w), "depthwise_for_filters": (x, g)}
    for name, args in passes.items():
        assert_like(getattr(depthwise, name), getattr(windows, name), *args, window, tolerance=500)
    x = sample.with_ties(x.shape)
    assert_like(pooling.max_pool, windows.max_pool, x, window)
    assert_like(pooling.unpool, windows.unpool, g, windows.max_pool(x, window)[1], window)


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}


@pytest.mark.parametrize(
    "environment",
    [
        {**AVX2, "NUMBA_NUM_THREADS": "8"},
        {"NUMBA_CPU_NAME": "generic", "NUMBA_NUM_THREADS": "3"},
        {"NUMBA_NUM_THREADS": "1"},
    ],
    ids=["AVX2", "SSE", "one thread"],
)
@pytest.mark.slow
def test_on_other_processors(environment):
    if (
        "NUMBA_CPU_FEATURES" in environment
        and not np._core._multiarray_umath.__cpu_features__["AVX2"]
    ):
        pytest.skip("this processor has no AVX2")
    files = [__file__, str(Path(__file__).with_name("test_fused_ops.py"))]
    chosen = "float32 and not other_processors"
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, *files]
    fewer = {"LAYOUT_TRIALS": "3"}
    done = subprocess.run(
        command, env=os.environ | environment | fewer, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:]
