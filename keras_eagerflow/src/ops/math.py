"""Segments, special functions and Fourier transforms. Complex numbers are pairs of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import eagerflow as tf
from eagerflow.core.tensor import Tensor, TensorLike
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import Axis, as_float, as_floats, convert_to_tensor
from keras_eagerflow.src.ops.numpy.shapes import pad

_Function: TypeAlias = Callable[..., Tensor]
Pair: TypeAlias = tuple[Tensor, Tensor]
Window: TypeAlias = str | TensorLike | None


def _segments(function: _Function) -> _Function:
    def reduced(
        data: TensorLike,
        segment_ids: TensorLike,
        num_segments: int | None = None,
        sorted: bool = False,
    ) -> Tensor:
        """`sorted` is a hint, which would save nothing."""
        ids = convert_to_tensor(segment_ids)
        count = tf.reduce_max(ids) + 1 if num_segments is None else num_segments
        return function(convert_to_tensor(data), ids, count)

    return reduced


segment_sum = _segments(tf.math.unsorted_segment_sum)
segment_max = _segments(tf.math.unsorted_segment_max)
segment_min = _segments(tf.math.unsorted_segment_min)
segment_prod = _segments(tf.math.unsorted_segment_prod)


def _on_promoted_floats(function: _Function) -> _Function:
    return lambda *values: function(*as_floats(*values))


rsqrt, erf, erfc, erfinv = map(
    _on_promoted_floats, (tf.math.rsqrt, tf.math.erf, tf.math.erfc, tf.math.erfinv)
)
lgamma, gammainc = _on_promoted_floats(tf.math.lgamma), _on_promoted_floats(tf.math.igamma)
logdet = _on_promoted_floats(tf.linalg.logdet)


def top_k(x: TensorLike, k: int, sorted: bool = True, is_stable: bool = True) -> Pair:
    """Equal values always keep their order, whatever `is_stable` is."""
    values, indices = tf.math.top_k(convert_to_tensor(x), k, sorted)
    return values, indices


def in_top_k(targets: TensorLike, predictions: TensorLike, k: int) -> Tensor:
    scores, classes = as_float(predictions), convert_to_tensor(targets)
    found = tf.nn.in_top_k(tf.reshape(classes, [-1]), tf.reshape(scores, [-1, scores.shape[-1]]), k)
    return tf.reshape(found, classes.shape)


def logsumexp(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return tf.reduce_logsumexp(as_float(x), axis, keepdims)


def cdist(x: TensorLike, y: TensorLike) -> Tensor:
    x, y = as_floats(x, y)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(f"cdist needs matrices of equally long rows, not {x.shape} and {y.shape}.")
    return tf.math.reduce_euclidean_norm(x[..., :, None, :] - y[..., None, :, :], -1)


def extract_sequences(x: TensorLike, sequence_length: int, sequence_stride: int) -> Tensor:
    return tf.signal.frame(convert_to_tensor(x), sequence_length, sequence_stride)


def _as_complex(x: Sequence[TensorLike]) -> Tensor:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"The input must be a pair of tensors, real and imaginary, not {x!r:.80}.")
    real, imaginary = map(convert_to_tensor, x)
    if real.shape != imaginary.shape or not (
        real.dtype.is_floating and imaginary.dtype.is_floating
    ):
        raise ValueError(
            f"The parts must be floats of one shape, not {real!r:.80} and {imaginary!r:.80}."
        )
    return tf.complex(real, imaginary)


vars()[private.COMPLEX_FROM_PAIR] = _as_complex


def _as_pair(x: Tensor) -> Pair:
    return tf.math.real(x), tf.math.imag(x)


def fft(x: Sequence[TensorLike]) -> Pair:
    return _as_pair(tf.signal.fft(_as_complex(x)))


def fft2(x: Sequence[TensorLike]) -> Pair:
    return _as_pair(tf.signal.fft2d(_as_complex(x)))


def ifft2(x: Sequence[TensorLike]) -> Pair:
    return _as_pair(tf.signal.ifft2d(_as_complex(x)))


def rfft(x: TensorLike, fft_length: int | None = None) -> Pair:
    return _as_pair(tf.signal.rfft(as_float(x), None if fft_length is None else [fft_length]))


def irfft(x: Sequence[TensorLike], fft_length: int | None = None) -> Tensor:
    return tf.signal.irfft(_as_complex(x), None if fft_length is None else [fft_length])


def _window(window: Window, length: int, fft_length: int, dtype: tf.DType) -> Tensor:
    """The window, padded with zeros on both sides to `fft_length`. For None, it is all ones."""
    if window is None and length <= fft_length:
        return tf.ones([fft_length], dtype)
    named = {"hann": tf.signal.hann_window, "hamming": tf.signal.hamming_window}
    if isinstance(window, str):
        if window not in named:
            raise ValueError(f"A window's name must be one of {list(named)}, not {window!r}.")
        weights = named[window](length, dtype=dtype)
    else:
        weights = convert_to_tensor(1 if window is None else window, dtype)
    if weights.shape != [length] or fft_length < length:
        raise ValueError(
            f"The window of shape {weights.shape} must have the sequence_length {length}, and that "
            f"must be at most the fft_length {fft_length}."
        )
    before = (fft_length - length) // 2
    return tf.pad(weights, [[before, fft_length - length - before]])


def stft(
    x: TensorLike,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Window = "hann",
    center: bool = True,
) -> Pair:
    x = convert_to_tensor(x)
    if x.dtype not in (tf.float32, tf.float64):
        raise TypeError(f"stft needs float32 or float64, not {x.dtype.name}.")
    if center:
        x = pad(x, [*[(0, 0)] * (x.ndim - 1), (fft_length // 2,) * 2], "reflect")
    frames = extract_sequences(x, fft_length, sequence_stride)
    return rfft(frames * _window(window, sequence_length, fft_length, x.dtype), fft_length)


def istft(
    x: Sequence[TensorLike],
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Window = "hann",
    center: bool = True,
) -> Tensor:
    frames = irfft(x, fft_length)
    weights = _window(window, sequence_length, fft_length, frames.dtype)
    if window is not None:  # the weights' squares, of all frames that overlap, add up to 1
        before = (fft_length - sequence_length) // 2
        own = weights[before : before + sequence_length]
        inverse = tf.signal.inverse_stft_window_fn(sequence_stride, lambda *_, **__: own)
        weights = _window(
            inverse(sequence_length, frames.dtype), sequence_length, fft_length, frames.dtype
        )
    signal = tf.signal.overlap_and_add(frames * weights, sequence_stride)
    start = fft_length // 2 if center else 0
    return signal[..., start : signal.shape[-1] - start if length is None else start + length]
