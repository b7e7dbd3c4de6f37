"""The 16-bit floats by integer arithmetic: their bits, as uint16, to and from float32."""

from __future__ import annotations

import numpy as np

from eagerflow.kernels.expr import Expr, where

_INFINITY = 0x7F800000
_BIAS_CHANGE = (127 - 15) << 23  # between the exponents of float32 and float16


def _shift_to_nearest_even(bits: Expr, places: int) -> Expr:
    is_odd = (bits >> places) & 1
    below_half = (1 << (places - 1)) - 1
    return (bits + below_half + is_odd) >> places


def from_bfloat16(bits: Expr) -> Expr:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(x: Expr) -> Expr:
    rounded = _shift_to_nearest_even(x.view(np.uint32), 16)
    return where(x != x, 0x7FC0, rounded).astype(np.uint16)


def from_float16(bits: Expr) -> Expr:
    bits = bits.astype(np.int32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.astype(np.float32) * 2.0**-24).view(np.int32)
    result = where(magnitude < 0x400, subnormal, (magnitude << 13) + _BIAS_CHANGE)
    result = where(magnitude < 0x7C00, result, (magnitude << 13) | _INFINITY)
    return (result | ((bits & 0x8000) << 16)).view(np.float32)


def to_float16(x: Expr) -> Expr:
    magnitude = abs(x).view(np.int32)
    result = _shift_to_nearest_even(magnitude - _BIAS_CHANGE, 13)
    # Added to one half, a tiny value is rounded to a multiple of 2**-24: a subnormal's bits.
    subnormal = (abs(x) + 0.5).view(np.int32) - (126 << 23)
    result = where(abs(x) < 2.0**-14, subnormal, result)
    result = where(abs(x) >= 2.0**16, 0x7C00, result)
    result = where(x != x, 0x7E00, result)
    return (result | ((x.view(np.int32) >> 16) & 0x8000)).astype(np.uint16)
