"""What generated loops need and Numba lacks: 16-bit floats, a branch-free choice, a prefetch."""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

__all__ = ["from_bfloat16", "from_float16", "prefetch", "select", "to_bfloat16", "to_float16"]

_I16, _I32, _F16, _F32 = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
_INFINITY = 0x7F800000


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a helper that is not linked in, and crashes."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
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


def _like(value: Any) -> tuple[Any, ...]:
    """For a scalar or a vector: its shape as int16, int32, float16 and float32, and constants."""
    count = getattr(value.type, "count", 0)
    kinds = [ir.VectorType(each, count) if count else each for each in (_I16, _I32, _F16, _F32)]

    def constant(number: float) -> Any:
        return ir.Constant(kinds[3 if isinstance(number, float) else 1], [number] * count or number)

    return *kinds, constant


def widened(builder: Any, bits: Any, dtype: str) -> Any:
    """The float32 for the bits of a 16-bit float, or a vector of those."""
    _, i32, f16, f32, c = _like(bits)
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(bits, i32), c(16)), f32)
    if _converts_float16():
        return builder.fpext(builder.bitcast(bits, f16), f32)
    bits = builder.zext(bits, i32)
    magnitude = builder.and_(bits, c(0x7FFF))
    moved = builder.shl(magnitude, c(13))
    normal = builder.add(moved, c(112 << 23))  # the exponent's bias goes from 15 to 127
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, f32), c(2.0**-24)), i32)
    result = builder.select(builder.icmp_signed("<", magnitude, c(0x400)), subnormal, normal)
    is_finite = builder.icmp_signed("<", magnitude, c(0x7C00))
    result = builder.select(is_finite, result, builder.or_(moved, c(_INFINITY)))
    sign = builder.shl(builder.and_(bits, c(0x8000)), c(16))
    return builder.bitcast(builder.or_(result, sign), f32)


def narrowed(builder: Any, value: Any, dtype: str) -> Any:
    """Undoes `widened`, rounding to the nearest."""
    i16, i32, f16, f32, c = _like(value)

    def shift_to_nearest_even(bits: Any, places: int) -> Any:
        odd = builder.and_(builder.lshr(bits, c(places)), c(1))
        below_half = c((1 << (places - 1)) - 1)
        return builder.lshr(builder.add(builder.add(bits, below_half), odd), c(places))

    bits = builder.bitcast(value, i32)
    if dtype == "bfloat16":
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(
            builder.select(is_nan, c(0x7FC0), shift_to_nearest_even(bits, 16)), i16
        )
    if _converts_float16():
        return builder.bitcast(builder.fptrunc(value, f16), i16)
    magnitude = builder.and_(bits, c(0x7FFFFFFF))
    result = shift_to_nearest_even(builder.sub(magnitude, c(112 << 23)), 13)
    # Added to one half, a tiny value is rounded to a multiple of 2**-24: a subnormal's bits.
    aligned = builder.bitcast(builder.fadd(builder.bitcast(magnitude, f32), c(0.5)), i32)
    for test, bound, replacement in (
        ("<", 113 << 23, builder.sub(aligned, c(126 << 23))),
        (">=", 143 << 23, c(0x7C00)),
        (">", _INFINITY, c(0x7E00)),
    ):
        result = builder.select(builder.icmp_signed(test, magnitude, c(bound)), replacement, result)
    sign = builder.and_(builder.lshr(bits, c(16)), c(0x8000))
    return builder.trunc(builder.or_(result, sign), i16)


def _conversion(convert: Any, dtype: str, signature: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return convert(builder, args[0], dtype)

    return intrinsic(lambda typing, value: (signature, emit))


from_bfloat16 = _conversion(widened, "bfloat16", types.float32(types.uint16))
from_float16 = _conversion(widened, "float16", types.float32(types.uint16))
to_bfloat16 = _conversion(narrowed, "bfloat16", types.uint16(types.float32))
to_float16 = _conversion(narrowed, "float16", types.uint16(types.float32))
