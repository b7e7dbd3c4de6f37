"""`signal` against TensorFlow, or NumPy where that has no kernel; gradients against differences."""

import inspect
import itertools

import numpy as np
import pytest
import scipy.fft
import tensorflow

import eagerflow
from eagerflow.kernels import frames, spectra
from tests.helpers import assert_close, wide
from tests.op_table import derivatives

ours, theirs = eagerflow.signal, tensorflow.signal


def noise(*shape, dtype="float64"):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def assert_same(actual, expected, tolerance=1e-10):
    assert actual.dtype.name == expected.dtype.name
    is_single = actual.dtype.name in ("float32", "complex64")
    assert_close(actual, expected, 3e-5 if is_single else tolerance)


def compare(name, x, *args, **options):
    """The value, and in double precision the gradient against finite differences."""

    def function(tensor):
        return getattr(ours, name)(tensor, *args, **options)

    expected = getattr(theirs, name)(tensorflow.constant(x), *args, **options)
    assert_same(function(eagerflow.constant(x)), expected)
    if x.dtype in (np.float64, np.complex128):
        derivatives.check(function, [x], 1, np.random.default_rng(0))


def test_it_has_every_function_with_the_same_parameters():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, getattr(x.default, "__name__", repr(x.default))) for x in found]

    assert ours.__all__ == [name for name in dir(theirs) if not name.startswith("_")]
    for name in ours.__all__:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_transforms(dtype):
    for name in ("fft", "fft2d", "fft3d", "ifft", "ifft2d", "ifft3d"):
        for shape in [(2, 3, 4, 5), (2, 0, 3)]:
            compare(name, noise(*shape, dtype=dtype))


@pytest.mark.parametrize(
    ("suffix", "lengths"),
    [
        ("", [None, [1], [2], [3], [4], [7], [12]]),
        ("2d", [None, [2, 3], [5, 4], [3, 9], [6, 12]]),
        ("3d", [None, [2, 5, 3], [4, 2, 8], [1, 1, 1]]),
    ],
)
def test_real_transforms_of_odd_cropped_and_padded_lengths(suffix, lengths):
    for length, size in itertools.product(lengths, (4, 5)):
        compare(f"rfft{suffix}", noise(2, 3, 4, size), length)
        compare(f"irfft{suffix}", noise(2, 3, 4, size, dtype="complex128"), length)
    compare(f"rfft{suffix}", noise(3, 4, 5, dtype="float32"))
    compare(f"irfft{suffix}", noise(3, 4, 5, dtype="complex64"))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_transforms_over_any_axes(name):
    """TensorFlow has no CPU kernel for these."""
    x = noise(3, 4, 5, dtype="float64" if name == "rfft" else "complex128")
    for lengths, axes, used, norm in [
        (None, None, (0, 1, 2), None),
        ([3, 6], None, (1, 2), "ortho"),
        ([4, 5], [-1, 0], (2, 0), "forward"),
        (None, [1], (1,), "backward"),
    ]:

        def function(tensor, arguments=(lengths, axes, norm)):
            return getattr(ours, f"{name}nd")(tensor, *arguments)

        expected = getattr(np.fft, f"{name}n")(x, lengths, used, norm)
        assert_same(function(eagerflow.constant(x)), expected)
        derivatives.check(function, [x], 2, np.random.default_rng(0))


def test_empty_real_transforms():
    """TensorFlow aborts on some of these, and returns memory that was never set for others."""
    for function, shape, dtype, length, expected in [
        (ours.rfft, (0, 4), "float64", [8], (0, 5)),
        (ours.rfft, (2, 0), "float64", None, (2, 0)),
        (ours.rfft, (2, 0), "float64", [4], (2, 3)),
        (ours.rfft, (2, 3), "float64", [0], (2, 0)),
        (ours.irfft, (2, 1), "complex128", None, (2, 0)),
        (ours.irfft, (2, 0), "complex128", [4], (2, 4)),
        (ours.stft, (2, 3), "float64", 4, (2, 0, 3)),
    ]:
        arguments = (length, 1) if function is ours.stft else (length,)
        x = noise(*shape, dtype=dtype)
        assert_close(function(eagerflow.constant(x), *arguments), np.zeros(expected))
        derivatives.check(
            lambda x, f=function, a=arguments: f(x, *a), [x], 1, np.random.default_rng(0)
        )


def test_large_transforms_on_threads():
    x = noise(64, 2048)
    spectrum = ours.rfft(eagerflow.constant(x))
    assert_close(spectrum, np.fft.rfft(x), 1e-10)
    assert_close(ours.irfft(spectrum), x, 1e-10)


def test_the_portable_kernels_agree_with_those_of_the_cpu():
    z = noise(3, 4, 3, dtype="complex128")
    for axes, length in itertools.product([(2,), (0, 2), (2, 0)], (4, 5, 9)):
        assert_close(
            spectra.irfft(z, axes, length, "ortho"),
            spectra.irfft_on_cpu(z, axes, length, "ortho"),
            1e-12,
        )
    for kind, size in itertools.product((1, 2, 3, 4), (2, 5, 8)):
        x = noise(2, size, dtype="float32")
        assert_same(spectra.dct(x, kind), scipy.fft.dct(x, kind))
    for axis, length, step in itertools.product((0, 1), (0, 2, 4), (1, 3)):
        assert_close(
            frames.frames(z, axis, length, step), frames.frames_on_cpu(z, axis, length, step), 0
        )


def test_arrays_and_lists_become_single_precision():
    for name, value in [
        ("fft", noise(4)),
        ("fft", noise(4, dtype="complex128")),
        ("fft", [1, 2]),
        ("rfft", noise(4)),
        ("rfft", [1, 2, 3]),
        ("irfft", noise(4, dtype="complex128")),
        ("dct", noise(4)),
    ]:
        assert_same(getattr(ours, name)(value), getattr(theirs, name)(value))


def test_shifts():
    for name, axes in itertools.product(("fftshift", "ifftshift"), (None, 1, [0, -1])):
        compare(name, noise(3, 4, 5), axes)


def test_frames():
    for length, step, pad_end, axis in itertools.product(
        (1, 4, 9), (1, 3, 5), (False, True), (0, -1)
    ):
        compare("frame", noise(7, 8), length, step, pad_end, -2.0, axis)
    compare("frame", np.arange(9, dtype="int32"), 4, 2, True, 7)
    for count, length, step in itertools.product((0, 1, 3), (5, 6), (1, 2, 5)):
        compare("overlap_and_add", noise(2, count, length), step)
    compare("overlap_and_add", noise(3, 2, dtype="complex128"), 4)
    compare("overlap_and_add", np.arange(6, dtype="int32").reshape(2, 3), 1)


def test_a_step_must_be_positive():
    for call in (lambda x: ours.frame(x, 2, 0), lambda x: ours.overlap_and_add(x, -1)):
        with pytest.raises(eagerflow.errors.InvalidArgumentError, match="frame_step"):
            call(noise(2, 4))


def test_frames_of_a_variable_are_a_snapshot():
    signal = eagerflow.Variable([1.0, 2.0, 3.0])
    framed = ours.frame(signal, 2, 1)
    signal.assign_add([1.0, 1.0, 1.0])
    assert_close(framed, [[1, 2], [2, 3]], 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_windows(dtype):
    cases = [(f"{kind}_window", (flag,)) for kind in ("hann", "hamming") for flag in (True, False)]
    cases += [
        ("kaiser_window", (3.0,)),
        ("kaiser_bessel_derived_window", (5.0,)),
        ("vorbis_window", ()),
    ]
    for (name, args), length in itertools.product(cases, (1, 2, 7, 16)):
        expected = getattr(theirs, name)(length, *args, dtype=tensorflow.as_dtype(dtype))
        assert_same(getattr(ours, name)(length, *args, dtype=dtype), expected, 1e-7)


def test_windows_and_filters_have_gradients_for_their_parameters():
    for function in (
        lambda x: ours.kaiser_window(6, x, "float64"),
        lambda x: ours.kaiser_bessel_derived_window(6, x, "float64"),
        lambda x: ours.linear_to_mel_weight_matrix(3, 9, 16, x, 2 * x, "float64"),
    ):
        derivatives.check(function, [np.array(3.3)], 2, np.random.default_rng(0))


def test_short_time_transforms():
    for length, step, fft_length in [
        (8, 2, None),
        (5, 3, None),
        (6, 4, 7),
        (8, 3, 4),
        (1, 1, None),
    ]:
        compare("stft", noise(2, 19), length, step, fft_length, pad_end=step == 3)
        compare("inverse_stft", noise(2, 3, 5, dtype="complex128"), length, step, fft_length)
    compare("stft", noise(19, dtype="float32"), 8, 4, window_fn=None)
    for length, step in [(8, 2), (7, 3), (4, 4), (4, 6)]:
        expected = theirs.inverse_stft_window_fn(step)(length, tensorflow.float64)
        assert_same(ours.inverse_stft_window_fn(step)(length, "float64"), expected)
    for options in ({}, {"norm": "ortho"}, {"window_fn": None}):
        compare("mdct", noise(2, 19), 8, pad_end=bool(options), **options)
        compare("inverse_mdct", noise(2, 3, 4), **options)


def test_cosine_transforms():
    for name, kind, n, norm in itertools.product(
        ("dct", "idct"), (1, 2, 3, 4), (None, 2, 8), (None, "ortho")
    ):
        if (kind, norm) != (1, "ortho"):
            compare(name, noise(2, 5), kind, n, norm=norm)
    compare("dct", noise(1, dtype="float32"), norm="ortho")
    assert ours.dct(noise(0, 3)).shape == [0, 3]


def test_mel_features():
    for args in [(), (5, 17, 16000, 0.0, 8000.0), (3, 1)]:
        assert_same(*[x.linear_to_mel_weight_matrix(*args) for x in (ours, theirs)])
    compare("mfccs_from_log_mel_spectrograms", noise(3, 7))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_replay_of_speech_features(jit_compile):
    calls = []

    def features(tf, x):
        calls.append(x)
        power = tf.abs(tf.signal.stft(x, 16, 4, window_fn=tf.signal.kaiser_window)) ** 2
        mel = power @ tf.signal.linear_to_mel_weight_matrix(4, 9)
        return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1.0))

    replayed = eagerflow.function(lambda x: features(eagerflow, x), jit_compile=jit_compile)
    signals = noise(4, 2, 40, dtype="float32")
    results = [wide(replayed(eagerflow.constant(x))) for x in signals]
    assert len(calls) < len(signals)
    assert_close(results, features(tensorflow, tensorflow.constant(signals)), 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        "fft(tf.ones([2]))",
        "fft2d(tf.ones([2], tf.complex64))",
        "rfft(tf.ones([2], tf.int32))",
        "rfft2d(tf.ones([2]))",
        "rfft(tf.ones([4]), [4, 4])",
        "irfft(tf.ones([2]))",
        "fftshift(tf.ones([2]), [1])",
        "frame(1.0, 2, 1)",
        "frame(tf.ones([4]), -2, 1)",
        "frame(tf.ones([4]), [2], 1)",
        "frame(tf.ones([4]), 2, 1, axis=2)",
        "overlap_and_add(tf.ones([4]), 2)",
        "overlap_and_add(tf.ones([2, 4]), 2.0)",
        "inverse_stft(tf.ones([3], tf.complex64), 4, 2)",
        "hann_window(-1)",
        "hann_window(4.0)",
        "hann_window(4, dtype=tf.int32)",
        "dct(1.0)",
        "dct([1, 2])",
        "dct([1.0], 1)",
        "dct([1.0, 2.0], 5)",
        "dct([1.0, 2.0], n=0)",
        "dct([1.0, 2.0], axis=0)",
        "dct([1.0, 2.0], norm='x')",
        "dct([1.0, 2.0], 1, norm='ortho')",
        "mdct(tf.ones([12]), 6)",
        "linear_to_mel_weight_matrix(0)",
        "linear_to_mel_weight_matrix(sample_rate=4000)",
        "mfccs_from_log_mel_spectrograms(tf.ones([0]))",
    ],
)
def test_errors(call):
    raised = []
    for tf in (eagerflow, tensorflow):
        with pytest.raises(Exception) as caught:
            eval(f"tf.signal.{call}", {"tf": tf})
        raised.append(caught.type.__name__)
    assert raised[0] == raised[1]
