"""What generated loops need and Numba lacks: 16-bit floats, a branch-free choice, a prefetch."""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

__all__ = ["from_bfloat16", "from_float16", "prefetch", "select", "to_bfloat16", "to_float16"]

_I16, _I32, _F16, _F32 = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
_INFINITY = 0x7F800000


def _converts_float16(context: Any) -> bool:
    """Without the instructions, LLVM calls a helper that is not linked in, and crashes."""
    _, _, features = context.codegen().magic_tuple()
    return "+f16c" in features.split(",") or platform.machine().lower() in ("arm64", "aarch64")


@intrinsic
def select(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return chosen(types.boolean, chosen, chosen), emit


@intrinsic
def prefetch(typing: Any, table: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(table)(context, builder, args[0])
        address = cgutils.get_item_pointer(context, builder, table, array, args[1:])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_writing, every_level, data = _I32(1), _I32(3), _I32(1)
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        builder.call(function, [pointer, for_writing, every_level, data])
        return context.get_dummy_value()

    return types.void(table, types.intp, types.intp), emit


@intrinsic
def from_bfloat16(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), _F32)

    return types.float32(types.uint16), emit


def _shift_to_nearest_even(builder: Any, bits: Any, places: int) -> Any:
    odd = builder.and_(builder.lshr(bits, _I32(places)), _I32(1))
    below_half = _I32((1 << (places - 1)) - 1)
    return builder.lshr(builder.add(builder.add(bits, below_half), odd), _I32(places))


@intrinsic
def to_bfloat16(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounded = _shift_to_nearest_even(builder, builder.bitcast(args[0], _I32), 16)
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)

    return types.uint16(types.float32), emit


@intrinsic
def from_float16(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _converts_float16(context):
            return builder.fpext(builder.bitcast(args[0], _F16), _F32)
        bits = builder.zext(args[0], _I32)
        magnitude = builder.and_(bits, _I32(0x7FFF))
        moved = builder.shl(magnitude, _I32(13))
        normal = builder.add(moved, _I32(112 << 23))  # the exponent's bias goes from 15 to 127
        subnormal = builder.bitcast(
            builder.fmul(builder.sitofp(magnitude, _F32), _F32(2**-24)), _I32
        )
        result = builder.select(builder.icmp_signed("<", magnitude, _I32(0x400)), subnormal, normal)
        is_finite = builder.icmp_signed("<", magnitude, _I32(0x7C00))
        result = builder.select(is_finite, result, builder.or_(moved, _I32(_INFINITY)))
        sign = builder.shl(builder.and_(bits, _I32(0x8000)), _I32(16))
        return builder.bitcast(builder.or_(result, sign), _F32)

    return types.float32(types.uint16), emit


@intrinsic
def to_float16(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _converts_float16(context):
            return builder.bitcast(builder.fptrunc(args[0], _F16), _I16)
        bits = builder.bitcast(args[0], _I32)
        magnitude = builder.and_(bits, _I32(0x7FFFFFFF))
        result = _shift_to_nearest_even(builder, builder.sub(magnitude, _I32(112 << 23)), 13)
        # Added to one half, a tiny value is rounded to a multiple of 2**-24: a subnormal's bits.
        aligned = builder.bitcast(builder.fadd(builder.bitcast(magnitude, _F32), _F32(0.5)), _I32)
        for test, bound, replacement in (
            ("<", 113 << 23, builder.sub(aligned, _I32(126 << 23))),
            (">=", 143 << 23, _I32(0x7C00)),
            (">", _INFINITY, _I32(0x7E00)),
        ):
            applies = builder.icmp_signed(test, magnitude, _I32(bound))
            result = builder.select(applies, replacement, result)
        sign = builder.and_(builder.lshr(bits, _I32(16)), _I32(0x8000))
        return builder.trunc(builder.or_(result, sign), _I16)

    return types.uint16(types.float32), emit
