"""The discrete Fourier transforms, of complex and of real signals."""

from __future__ import annotations

import numpy as np

from eagerflow import dtypes
from eagerflow.array.tiling import roll
from eagerflow.autodiff.batch_rules import RULES, shifted
from eagerflow.core.conversion import as_axis, as_ints, as_tensor
from eagerflow.core.derivatives import keep_shape
from eagerflow.core.op import Kernels, Op
from eagerflow.core.tensor import AxesLike, Tensor, TensorLike
from eagerflow.dtypes import COMPLEX
from eagerflow.errors import InvalidArgumentError
from eagerflow.kernels import Axes, Shape, spectra
from eagerflow.kernels.spectra import Norm, num_bins
from eagerflow.signal.arguments import require_rank, resized

WIDE_FLOAT = dtypes.FLOAT - dtypes.HALF
# The adjoint of a transform is the transform in the other direction, with the same factor.
_ADJOINT: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _bin_counts(spectrum: Tensor, axis: int, length: int) -> np.ndarray:
    """How many frequencies each bin stands for: its mirror image too, unless that is itself."""
    bins = np.arange(spectrum._array.shape[axis])
    counts = np.where((bins == 0) | (2 * bins == length), 1.0, 2.0)
    return counts.reshape(-1, *[1] * (spectrum.ndim - 1 - axis))


def _rfft_gradient(g: Tensor, shape: Shape, axes: Axes, norm: Norm) -> Tensor:
    length = shape[axes[-1]]
    weighted = g * (1 / _bin_counts(g, axes[-1], length))
    return IRFFT.run((weighted,), (axes, length, _ADJOINT[norm]))


def _irfft_gradient(g: Tensor, shape: Shape, axes: Axes, length: int, norm: Norm) -> Tensor:
    spectrum = resized(RFFT.run((g,), (axes, _ADJOINT[norm])), axes[-1], shape[axes[-1]])
    return spectrum * _bin_counts(spectrum, axes[-1], length)


FFT: Op[Tensor, Axes, bool, Norm] = Op(
    "FFT",
    spectra.fft,
    [COMPLEX],
    [lambda g, axes, inverse, norm: FFT.run((g,), (axes, not inverse, _ADJOINT[norm]))],
    attrs=("axes", "inverse", "norm"),
    fast=Kernels(cpu=spectra.fft_on_cpu),
    linear=True,
)
RFFT: Op[Tensor, Axes, Norm] = Op(
    "RFFT",
    spectra.rfft,
    [WIDE_FLOAT],
    [_rfft_gradient],
    keep_shape,
    attrs=("axes", "norm"),
    fast=Kernels(cpu=spectra.rfft_on_cpu),
    linear=True,
)
# Its input may have fewer bins than `length` needs, as after a low-pass filter, but never more.
IRFFT: Op[Tensor, Axes, int, Norm] = Op(
    "IRFFT",
    spectra.irfft,
    [COMPLEX],
    [_irfft_gradient],
    keep_shape,
    attrs=("axes", "length", "norm"),
    fast=Kernels(cpu=spectra.irfft_on_cpu),
    linear=True,
)
RULES.update(dict.fromkeys([FFT, RFFT, IRFFT], shifted))


def _as_norm(norm: Norm | None) -> Norm:
    if norm is not None and norm not in _ADJOINT:
        raise ValueError(f"norm must be None or one of {list(_ADJOINT)}, not {norm!r}.")
    return norm or "backward"


def _axes_and_lengths(
    function: str, x: Tensor, axes: AxesLike, fft_length: TensorLike | None
) -> tuple[Axes, Shape]:
    """The axes to transform and their lengths, with the defaults that `fftnd` describes."""
    lengths = None if fft_length is None else as_ints(fft_length)
    chosen = range(-len(lengths or x.shape), 0) if axes is None else as_ints(axes)
    require_rank(x, len(chosen) or 1, function)
    axes = tuple([as_axis(axis, x.ndim, function) for axis in chosen])
    if not axes or len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"{function} needs one or more distinct axes, not {axes}.")
    if lengths is None:
        return axes, tuple([x._array.shape[axis] for axis in axes])
    if len(lengths) != len(axes) or min(lengths) < 0:
        raise InvalidArgumentError(
            f"{function}({x._describe()}): fft_length must be {len(axes)} lengths that are not "
            f"negative, not {list(lengths)}."
        )
    return axes, lengths


def _with_lengths(x: Tensor, axes: Axes, lengths: Shape) -> Tensor:
    for axis, length in zip(axes, lengths, strict=True):
        x = resized(x, axis, length)
    return x


def _over_last_axes(input: TensorLike, count: int, inverse: bool) -> Tensor:
    x = as_tensor(input, dtypes.complex64)
    if x.ndim < count:
        raise InvalidArgumentError(f"FFT({x._describe()}): the rank must be {count} or more.")
    return FFT.run((x,), (tuple(range(x.ndim - count, x.ndim)), inverse, "backward"))


def _over_any_axes(
    input: TensorLike, lengths: TensorLike | None, axes: AxesLike, norm: Norm | None, inverse: bool
) -> Tensor:
    x = as_tensor(input, dtypes.complex64)
    axes, lengths = _axes_and_lengths("FFT", x, axes, lengths)
    return FFT.run((_with_lengths(x, axes, lengths),), (axes, inverse, _as_norm(norm)))


def fft(input: TensorLike, name: str | None = None) -> Tensor:
    """The Fourier transform of complex numbers, over the last axis."""
    return _over_last_axes(input, 1, inverse=False)


def fft2d(input: TensorLike, name: str | None = None) -> Tensor:
    """`fft` over the last two axes."""
    return _over_last_axes(input, 2, inverse=False)


def fft3d(input: TensorLike, name: str | None = None) -> Tensor:
    """`fft` over the last three axes."""
    return _over_last_axes(input, 3, inverse=False)


def fftnd(
    input_tensor: TensorLike,
    fft_length: TensorLike | None = None,
    axes: AxesLike = None,
    norm: Norm | None = None,
    name: str | None = None,
) -> Tensor:
    """`fft` over any axes, which are first cropped or padded to `fft_length`.

    Without `axes`, these are the last ones that `fft_length` has a length for, or else all. `norm`
    is the direction that divides by the length: "backward", "forward", or "ortho" to share that.
    """
    return _over_any_axes(input_tensor, fft_length, axes, norm, inverse=False)


def ifft(input: TensorLike, name: str | None = None) -> Tensor:
    """The inverse of `fft`. It divides by the length."""
    return _over_last_axes(input, 1, inverse=True)


def ifft2d(input: TensorLike, name: str | None = None) -> Tensor:
    """The inverse of `fft2d`."""
    return _over_last_axes(input, 2, inverse=True)


def ifft3d(input: TensorLike, name: str | None = None) -> Tensor:
    """The inverse of `fft3d`."""
    return _over_last_axes(input, 3, inverse=True)


def ifftnd(
    input_tensor: TensorLike,
    fft_length: TensorLike | None = None,
    axes: AxesLike = None,
    norm: Norm | None = None,
    name: str | None = None,
) -> Tensor:
    """The inverse of `fftnd`."""
    return _over_any_axes(input_tensor, fft_length, axes, norm, inverse=True)


def rfft(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The `n // 2 + 1` distinct frequencies of real signals along the last axis.

    With `fft_length=[n]`, each is first cropped to `n` samples, or padded with zeros.
    """
    return rfftnd(input_tensor, fft_length, (-1,))


def rfft2d(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """`rfft` over the last two axes. Only the last is halved."""
    return rfftnd(input_tensor, fft_length, (-2, -1))


def rfft3d(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """`rfft` over the last three axes. Only the last is halved."""
    return rfftnd(input_tensor, fft_length, (-3, -2, -1))


def rfftnd(
    input_tensor: TensorLike,
    fft_length: TensorLike | None = None,
    axes: AxesLike = None,
    norm: Norm | None = None,
    name: str | None = None,
) -> Tensor:
    """`fftnd` for real signals. The last of `axes` is halved."""
    x = as_tensor(input_tensor, dtypes.float32)
    if x.dtype not in WIDE_FLOAT:
        raise ValueError(f"RFFT needs float32 or float64, not {x._describe()}.")
    axes, lengths = _axes_and_lengths("RFFT", x, axes, fft_length)
    return RFFT.run((_with_lengths(x, axes, lengths),), (axes, _as_norm(norm)))


def irfft(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The inverse of `rfft`. An odd length must be given, as the default is `2 * (bins - 1)`.

    Bins that the length has no use for are dropped, and missing ones count as zero.
    """
    return irfftnd(input_tensor, fft_length, (-1,))


def irfft2d(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The inverse of `rfft2d`."""
    return irfftnd(input_tensor, fft_length, (-2, -1))


def irfft3d(
    input_tensor: TensorLike, fft_length: TensorLike | None = None, name: str | None = None
) -> Tensor:
    """The inverse of `rfft3d`."""
    return irfftnd(input_tensor, fft_length, (-3, -2, -1))


def irfftnd(
    input_tensor: TensorLike,
    fft_length: TensorLike | None = None,
    axes: AxesLike = None,
    norm: Norm | None = None,
    name: str | None = None,
) -> Tensor:
    """The inverse of `rfftnd`."""
    x = as_tensor(input_tensor, dtypes.complex64)
    if not x.dtype.is_complex:
        raise ValueError(f"IRFFT needs complex64 or complex128, not {x._describe()}.")
    axes, lengths = _axes_and_lengths("IRFFT", x, axes, fft_length)
    bins = x._array.shape[axes[-1]]
    length = max(2 * (bins - 1), 0) if fft_length is None else lengths[-1]
    x = _with_lengths(x, axes, (*lengths[:-1], min(bins, num_bins(length))))
    return IRFFT.run((x,), (axes, length, _as_norm(norm)))


def _rolled_by_half(x: Tensor, axes: AxesLike, direction: int) -> Tensor:
    chosen = range(x.ndim) if axes is None else as_ints(axes)
    halves = [x._array.shape[as_axis(axis, x.ndim, "FFTShift")] // 2 for axis in chosen]
    return roll(x, [direction * half for half in halves], list(chosen))


def fftshift(x: TensorLike, axes: AxesLike = None, name: str | None = None) -> Tensor:
    """Moves the frequency zero to the middle of each of `axes`, by default all."""
    return _rolled_by_half(as_tensor(x), axes, 1)


def ifftshift(x: TensorLike, axes: AxesLike = None, name: str | None = None) -> Tensor:
    """The inverse of `fftshift`. They differ for odd lengths."""
    return _rolled_by_half(as_tensor(x), axes, -1)
