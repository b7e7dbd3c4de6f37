"""cuFFT on NumPy, for batches without gaps."""

import math

import numpy as np

from tests.cuda.emulator.libraries import emulates, new_handles, vector

_FORWARD = -1
_plans = {}  # the shape of the batch of signals, and whether they are interleaved


@emulates("cufftCreate", is_work=False)
def _create(handle):
    vector(handle, 1, np.int32)[0] = next(new_handles)


@emulates("cufftGetVersion", is_work=False)
def _version(version):
    vector(version, 1, np.int32)[0] = 12000


@emulates("cufftMakePlan1d", is_work=False)
def _plan_rows(plan: int, length: int, kind: int, count: int, work_size):
    _plans[plan] = (count, length), False
    vector(work_size, 1, np.int64)[0] = 1


@emulates("cufftMakePlanMany", is_work=False)
def _plan(
    plan: int, rank: int, lengths, in_shape, in_stride: int, in_distance: int,
    out_shape, out_stride: int, out_distance: int, kind: int, count: int, work_size,
):  # fmt: skip
    assert in_stride == out_stride and in_stride in (1, count)
    _plans[plan] = (count, *vector(lengths, rank, np.int32).tolist()), in_stride > 1
    vector(work_size, 1, np.int64)[0] = 1


def _signals(plan, address, dtype, are_halved=False):
    (count, *lengths), are_interleaved = _plans[plan]
    lengths[-1] = lengths[-1] // 2 + 1 if are_halved else lengths[-1]
    memory = vector(address, count * math.prod(lengths), dtype)
    if are_interleaved:
        return np.moveaxis(memory.reshape(*lengths, count), -1, 0)
    return memory.reshape(count, *lengths)


@emulates("cufftExec([CZ])2[CZ]")
def _transform(dtype, plan: int, source, target, direction: int):
    x = _signals(plan, source, dtype)
    axes = range(1, x.ndim)
    y = (
        np.fft.fftn(x, axes=axes)
        if direction == _FORWARD
        else np.fft.ifftn(x, None, axes, "forward")
    )
    _signals(plan, target, dtype)[...] = y


@emulates("cufftExec[RD]2([CZ])")
def _from_reals(dtype, plan: int, source, target):
    x = _signals(plan, source, np.finfo(dtype).dtype)
    _signals(plan, target, dtype, are_halved=True)[...] = np.fft.rfftn(x, axes=range(1, x.ndim))


@emulates("cufftExec([CZ])2[RD]")
def _to_reals(dtype, plan: int, source, target):
    x = _signals(plan, source, dtype, are_halved=True)
    y = _signals(plan, target, np.finfo(dtype).dtype)
    # NumPy ignores the imaginary parts of these bins. cuFFT's result would be undefined.
    real_bins = [k for k in range(x.shape[-1]) if 2 * k in (0, y.shape[-1])]
    assert x.ndim == 2 and not x.imag[:, real_bins].any(), "the spectrum is not Hermitian"
    y[...] = np.fft.irfft(x, y.shape[-1], norm="forward")
    x[...] = np.nan  # it may overwrite its input
