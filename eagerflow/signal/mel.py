"""The mel scale of pitch, for features of speech."""

from __future__ import annotations

import numpy as np

from eagerflow import dtypes, math
from eagerflow.array.casting import cast
from eagerflow.array.grids import linspace
from eagerflow.core.conversion import as_int, as_tensor
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.signal.arguments import as_float_dtype, require_rank
from eagerflow.signal.cosine import dct


def _to_mel(hertz: Tensor) -> Tensor:
    return 1127.0 * math.log1p(hertz / 700.0)


def linear_to_mel_weight_matrix(
    num_mel_bins: TensorLike = 20,
    num_spectrogram_bins: TensorLike = 129,
    sample_rate: TensorLike = 8000,
    lower_edge_hertz: TensorLike = 125.0,
    upper_edge_hertz: TensorLike = 3800.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """The matrix that takes a spectrogram to the mel scale of HTK: `spectrogram @ matrix`.

    Each column is a triangle of height 1, and their peaks are evenly spaced in mel.
    """
    columns, rows = as_int(num_mel_bins), as_int(num_spectrogram_bins)
    if min(columns, rows) < 1:
        raise ValueError(f"The numbers of bins must be positive, not {columns} and {rows}.")
    rate, lower, upper = (
        cast(x, dtypes.float64) for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    if not (lower >= 0.0) & (lower < upper) & (upper <= rate / 2):
        raise ValueError(
            "The edges must satisfy 0 <= lower_edge_hertz < upper_edge_hertz <= sample_rate / 2, "
            f"but these are {float(lower)}, {float(upper)} and {float(rate) / 2}."
        )
    mels = _to_mel(rate * np.linspace(0, 0.5, rows))[:, None]
    edges = linspace(_to_mel(lower), _to_mel(upper), columns + 2)
    heights = 1.0 - abs(mels - edges[1:-1]) / (edges[1] - edges[0])
    return cast(math.maximum(heights, 0.0), as_float_dtype(dtype))


def mfccs_from_log_mel_spectrograms(
    log_mel_spectrograms: TensorLike, name: str | None = None
) -> Tensor:
    """All mel-frequency cepstral coefficients, scaled as in HTK. Most users keep the first 13."""
    x = require_rank(as_tensor(log_mel_spectrograms), 1, "mfccs_from_log_mel_spectrograms")
    if not x.shape[-1]:
        raise ValueError(f"MFCCs need one mel bin or more, not {x._describe()}.")
    return dct(x) / (2 * x.shape[-1]) ** 0.5
