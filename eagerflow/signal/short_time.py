"""Transforms of each windowed frame of a signal, and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from eagerflow.array.gathering import take
from eagerflow.array.joining import concat, split
from eagerflow.array.shaping import reshape
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels import ceil_divide
from eagerflow.math import divide_no_nan, reduce_sum
from eagerflow.signal.arguments import as_length, require_rank, resized
from eagerflow.signal.cosine import dct
from eagerflow.signal.fourier import irfft, rfft
from eagerflow.signal.frames import frame, overlap_and_add
from eagerflow.signal.windows import hann_window, vorbis_window

WindowFunction: TypeAlias = Callable[..., TensorLike]  # called as `window_fn(length, dtype=dtype)`


def _windowed(frames: Tensor, window_fn: WindowFunction | None) -> Tensor:
    return frames if window_fn is None else frames * window_fn(frames.shape[-1], dtype=frames.dtype)


def _fft_length(given: TensorLike | None, frame_length: int) -> int:
    """By default, the least power of two that holds a frame."""
    return 1 << (frame_length - 1).bit_length() if given is None else as_length(given, "fft_length")


def stft(
    signals: TensorLike,
    frame_length: TensorLike,
    frame_step: TensorLike,
    fft_length: TensorLike | None = None,
    window_fn: WindowFunction | None = hann_window,
    pad_end: bool = False,
    name: str | None = None,
) -> Tensor:
    """The short-time Fourier transform, from `[..., samples]` to `[..., frames, bins]`.

    It is `rfft` of each windowed `frame`. By default, `fft_length` is the least power of two that
    holds a frame.
    """
    length = as_length(frame_length, "frame_length", 1)
    frames = frame(signals, length, frame_step, pad_end)
    return rfft(_windowed(frames, window_fn), [_fft_length(fft_length, length)])


def inverse_stft(
    stfts: TensorLike,
    frame_length: TensorLike,
    frame_step: TensorLike,
    fft_length: TensorLike | None = None,
    window_fn: WindowFunction | None = hann_window,
    name: str | None = None,
) -> Tensor:
    """The sum of the windowed frames that have these spectra.

    To undo `stft`, pass `window_fn=inverse_stft_window_fn(frame_step)`.
    """
    spectra = require_rank(as_tensor(stfts), 2, "inverse_stft")
    length = as_length(frame_length, "frame_length", 1)
    frames = resized(irfft(spectra, [_fft_length(fft_length, length)]), -1, length)
    return overlap_and_add(_windowed(frames, window_fn), frame_step)


def inverse_stft_window_fn(
    frame_step: TensorLike, forward_window_fn: WindowFunction = hann_window, name: str | None = None
) -> WindowFunction:
    """The `window_fn` with which `inverse_stft` undoes `stft`, wherever frames fully overlap."""

    def inverse_window(frame_length: TensorLike, dtype: DTypeLike) -> Tensor:
        length = as_length(frame_length, "frame_length")
        step = as_length(frame_step, "frame_step", 1)
        window = as_tensor(forward_window_fn(length, dtype=dtype))
        overlaps = ceil_divide(length, step)
        squares = reshape(resized(window * window, 0, overlaps * step), (overlaps, step))
        return divide_no_nan(window, take(reduce_sum(squares, 0), np.arange(length) % step, 0))

    return inverse_window


def _tapered(frames: Tensor, window_fn: WindowFunction | None) -> Tensor:
    """For the MDCT, the squares of two overlapping windows must add up to one, even flat ones."""
    return frames * math.sqrt(0.5) if window_fn is None else _windowed(frames, window_fn)


def mdct(
    signals: TensorLike,
    frame_length: TensorLike,
    window_fn: WindowFunction | None = vorbis_window,
    pad_end: bool = False,
    norm: str | None = None,
    name: str | None = None,
) -> Tensor:
    """The modified cosine transform: `frame_length // 2` numbers for each half-overlapping frame.

    `frame_length` must be a multiple of 4.
    """
    length = as_length(frame_length, "frame_length", 1)
    if length % 4:
        raise ValueError(f"The frame_length of mdct must be a multiple of 4, not {length}.")
    a, b, c, d = split(_tapered(frame(signals, length, length // 2, pad_end), window_fn), 4, -1)
    return dct(concat([-c[..., ::-1] - d, a - b[..., ::-1]], -1), 4, norm=norm)


def inverse_mdct(
    mdcts: TensorLike,
    window_fn: WindowFunction | None = vorbis_window,
    norm: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Undoes `mdct` with the same window and norm, but for half a frame at each end."""
    folded = dct(require_rank(as_tensor(mdcts), 2, "inverse_mdct"), 4, norm=norm)
    step = folded.shape[-1]
    late, early = split(folded if norm else folded / (2 * step), 2, -1)
    frames = concat([early, -early[..., ::-1], -late[..., ::-1], -late], -1)
    return overlap_and_add(_tapered(frames, window_fn), step)
