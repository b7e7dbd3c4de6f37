"""Fourier and cosine transforms: portable kernels, which reach `cupy.fft`, and SciPy's for the CPU.

A `norm` is NumPy's: it names the direction that divides by the length, or is "ortho".
"""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from eagerflow.interrupts import imported
from eagerflow.kernels import Array, Axes
from eagerflow.kernels.cpu import pool

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
_LEAST_FOR_THREADS = 1 << 18  # elements; SciPy's threads sleep between calls, and must be woken


def num_bins(length: int) -> int:
    """How many frequencies of a real signal are distinct."""
    return length // 2 + 1 if length else 0


def _no_elements(x: Array, axis: int, size: int, dtype: np.dtype) -> Array:
    """The transform of an empty array, which the libraries refuse."""
    return np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), dtype, like=x)


def fft(x: Array, axes: Axes, inverse: bool, norm: Norm) -> Array:
    if not x.size:
        return x
    return (np.fft.ifftn if inverse else np.fft.fftn)(x, None, axes, norm)


def rfft(x: Array, axes: Axes, norm: Norm) -> Array:
    """The last of `axes` is the one that is halved."""
    if not x.size:
        dtype = np.result_type(x.dtype, np.complex64)
        return _no_elements(x, axes[-1], num_bins(x.shape[axes[-1]]), dtype)
    return np.fft.rfftn(x, None, axes, norm)


def irfft(x: Array, axes: Axes, length: int, norm: Norm) -> Array:
    """The last of `axes` gets `length` samples. Bins that it lacks count as zero."""
    *others, axis = axes
    if not x.size:
        return _no_elements(x, axis, length, x.real.dtype)
    # cuFFT's result is undefined unless the spectrum is that of a real signal, which a gradient is
    # not. So the other axes go first, and then the bins that must be real are made so.
    x = np.fft.ifftn(x, None, others, norm) if others else x.copy()
    for frequency in (0,) if length % 2 else (0, length // 2):
        x[*[slice(None)] * axis, frequency : frequency + 1].imag = 0
    return np.fft.irfft(x, length, axis, norm)


def dct(x: Array, kind: int) -> Array:
    """The cosine transform of this type along the last axis, not normalised."""
    size = x.shape[-1]
    if not x.size:
        return x
    if kind == 1:
        return np.fft.rfft(np.concatenate([x, x[..., -2:0:-1]], -1)).real
    if kind == 4:  # the odd frequencies of the second type, at twice the length
        padded = np.concatenate([x, np.zeros_like(x)], -1)
        return dct(padded, 2)[..., 1::2]
    # The phases of a shift by half a sample.
    phases = np.exp(np.arange(size, like=x) * (0.5j * np.pi / size))
    phases = phases.astype(np.result_type(x.dtype, np.complex64))
    if kind == 2:
        return 2 * (np.fft.rfft(x, 2 * size)[..., :size] * phases.conj()).real
    return irfft(x * phases, (x.ndim - 1,), 2 * size, "forward")[..., :size]


def _workers(elements: int) -> int:
    return pool.threads() if elements >= _LEAST_FOR_THREADS else 1


def _by_scipy(name: str, x: np.ndarray, axes: Axes, length: int, norm: Norm) -> np.ndarray:
    """`length` is for the last of `axes`. SciPy's functions for one axis start faster."""
    library, last = imported("scipy.fft"), axes[-1]
    workers = _workers(x.size // x.shape[last] * length)
    if len(axes) == 1:
        return getattr(library, name)(x, length, last, norm, workers=workers)
    lengths = [*[x.shape[axis] for axis in axes[:-1]], length]
    return getattr(library, f"{name}n")(x, lengths, axes, norm, workers=workers)


def fft_on_cpu(x: np.ndarray, axes: Axes, inverse: bool, norm: Norm) -> np.ndarray:
    if not x.size:
        return x
    return _by_scipy("ifft" if inverse else "fft", x, axes, x.shape[axes[-1]], norm)


def rfft_on_cpu(x: np.ndarray, axes: Axes, norm: Norm) -> np.ndarray:
    return _by_scipy("rfft", x, axes, x.shape[axes[-1]], norm) if x.size else rfft(x, axes, norm)


def irfft_on_cpu(x: np.ndarray, axes: Axes, length: int, norm: Norm) -> np.ndarray:
    return _by_scipy("irfft", x, axes, length, norm) if x.size else irfft(x, axes, length, norm)


def dct_on_cpu(x: np.ndarray, kind: int) -> np.ndarray:
    return imported("scipy.fft").dct(x, kind, workers=_workers(x.size)) if x.size else x
