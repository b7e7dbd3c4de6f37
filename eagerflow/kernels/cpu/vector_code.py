"""Writes loops over SIMD vectors, as the body of a Numba function.

A writer is a Python function that runs once, at compile time. Its `for` loops over `code.range`
and its arithmetic on `Value`s emit instructions; all else is ordinary Python, and so is unrolled.
Numba's own loops leave it to LLVM whether to vectorise, which fails on short rows and on sums.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.lib.mixins import NDArrayOperatorsMixin

from eagerflow.kernels.cpu import intrinsics, sharing
from eagerflow.kernels.cpu.vector_math import COMPOSITES

_I1, _I16, _I32, _I64 = map(ir.IntType, (1, 16, 32, 64))
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_ARITHMETIC = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_LOGIC = {"and": "and_", "or": "or_", "xor": "xor"}
_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "floor": "floor", "ceil": "ceil"}
_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}


@cache
def registers() -> tuple[int, int]:
    """The bytes in a vector register of this processor, and how many there are."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    if "+avx512f" in features:
        return 64, 32
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    return 32 if "+avx" in features else 16, 32 if is_arm else 16


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


class Value(NDArrayOperatorsMixin):
    """An integer, or a vector of floats or bools. NumPy's functions work on it."""

    def __init__(self, code: Code, ir_value: Any) -> None:
        self.code, self.ir = code, ir_value

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> Value:
        return self.code.apply(ufunc.__name__, *args)

    def __array_function__(self, function: Any, classes: Any, args: Any, options: Any) -> Value:
        return self.code.apply(function.__name__, *args)

    def __bool__(self) -> bool:
        raise TypeError("Use code.when() to branch on a value.")


class Cell:
    """A variable of the compiled code."""

    def __init__(self, code: Code, first: Any) -> None:
        self._code, self._place = code, cgutils.alloca_once(code.builder, code.vector)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place))

    @value.setter
    def value(self, new: Any) -> None:
        self._code.builder.store(self._code.floats(new), self._place)


class Pointer:
    """A place in an array. `shape` and `strides` are the array's; both count elements."""

    def __init__(self, code: Code, address: Any, dtype: str, shape: Any, strides: Any) -> None:
        self._code, self.address, self.dtype = code, address, dtype
        self.shape, self.strides = shape, strides

    def __add__(self, offset: Any) -> Pointer:
        address = self._code.builder.gep(self.address, [self._code.integer(offset)])
        return Pointer(self._code, address, self.dtype, self.shape, self.strides)

    def __getitem__(self, index: Any) -> Value:
        """An int64, or any other number in every lane."""
        code = self._code
        element = code.builder.load((self + index).address)
        if self.dtype == "int64":
            return Value(code, element)
        return code.decoded(code.splat(element), self.dtype)

    def __setitem__(self, index: Any, vector: Value) -> None:
        """Stores the first lane."""
        code = self._code
        element = code.builder.extract_element(code.encoded(vector, self.dtype), _I32(0))
        code.builder.store(element, (self + index).address)

    def prefetch(self, index: Any) -> None:
        """Asks for that memory to be brought into the cache. Any address is harmless."""
        address = self._code.builder.bitcast((self + index).address, cgutils.voidptr_t)
        for_reading, every_level, data = _I32(0), _I32(3), _I32(1)
        self._code.call("prefetch.p0", ir.VoidType(), address, for_reading, every_level, data)

    def _typed(self, index: Any) -> tuple[Any, ir.VectorType]:
        kind = ir.VectorType(self.address.type.pointee, self._code.lanes)
        return self._code.builder.bitcast((self + index).address, kind.as_pointer()), kind

    def load(self, index: Any, count: Any = None) -> Value:
        """A vector. With `count`, lanes from that one on are zero, and their memory is not read."""
        code, (address, kind) = self._code, self._typed(index)
        if count is None:
            return code.decoded(code.builder.load(address, align=1), self.dtype)
        args = address, _I32(1), code.first(count).ir, ir.Constant(kind, None)
        return code.decoded(code.call(f"masked.load.{_suffix(kind)}.p0", kind, *args), self.dtype)

    def store(self, index: Any, vector: Any, count: Any = None) -> None:
        """Undoes `load`."""
        code, (address, kind) = self._code, self._typed(index)
        bits = code.encoded(vector, self.dtype)
        if count is None:
            code.builder.store(bits, address, align=1)
        else:
            args = bits, address, _I32(1), code.first(count).ir
            code.call(f"masked.store.{_suffix(kind)}.p0", ir.VoidType(), *args)


class Code:
    """The function being written. All its vectors have `lanes` floats of one precision."""

    def __init__(self, builder: Any, real: str) -> None:
        self.builder, self.is_double = builder, real == "float64"
        self.lanes = registers()[0] // (8 if self.is_double else 4)
        self.vector = self._of(_F64 if self.is_double else _F32)

    def _of(self, element: Any) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def call(self, name: str, result: Any, *args: Any, **options: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, args, **options)

    def splat(self, element: Any) -> Any:
        empty = ir.Constant(self._of(element.type), ir.Undefined)
        one = self.builder.insert_element(empty, element, _I32(0))
        return self.builder.shuffle_vector(one, empty, ir.Constant(self._of(_I32), None))

    def integer(self, value: Any) -> Any:
        return value.ir if isinstance(value, Value) else _I64(int(value))

    def floats(self, value: Any) -> Any:
        if not isinstance(value, Value):
            rounded = float(value) if self.is_double else float(np.float32(value))
            return ir.Constant(self.vector, [rounded] * self.lanes)
        if value.ir.type == _I64:
            return self.splat(self.builder.sitofp(value.ir, self.vector.element))
        is_bool = value.ir.type.element == _I1
        return self.builder.uitofp(value.ir, self.vector) if is_bool else value.ir

    def bools(self, value: Any) -> Any:
        if isinstance(value, Value) and value.ir.type == self._of(_I1):
            return value.ir
        return self.builder.fcmp_unordered("!=", self.floats(value), self.floats(0))

    def decoded(self, bits: Any, dtype: str) -> Value:
        builder = self.builder
        if dtype == "bool":
            return Value(self, builder.icmp_unsigned("!=", bits, ir.Constant(bits.type, None)))
        if dtype == "int32":
            return Value(self, builder.sitofp(bits, self.vector))
        if dtype in ("float16", "bfloat16"):
            bits = intrinsics.widened(builder, bits, dtype)
        return Value(self, bits if bits.type == self.vector else builder.fpext(bits, self.vector))

    def encoded(self, value: Any, dtype: str) -> Any:
        if dtype == "bool":
            return self.builder.zext(self.bools(value), self._of(ir.IntType(8)))
        bits = self.floats(value)
        if dtype == "int32":
            return self.builder.fptosi(bits, self._of(_I32))
        if self.is_double and dtype != "float64":
            bits = self.builder.fptrunc(bits, self._of(_F32))
        is_half = dtype in ("float16", "bfloat16")
        return intrinsics.narrowed(self.builder, bits, dtype) if is_half else bits

    def apply(self, function: str, *args: Any) -> Value:
        """One of NumPy's functions, by name."""
        if all(not isinstance(arg, Value) or arg.ir.type == _I64 for arg in args) and not any(
            isinstance(arg, float) for arg in args
        ):
            return Value(self, self._on_integers(function, *map(self.integer, args)))
        if function in COMPOSITES:
            return COMPOSITES[function](self, *[self._as_value(arg) for arg in args])
        return Value(self, self._on_vectors(function, *args))

    def _as_value(self, arg: Any) -> Value:
        return Value(self, self.floats(arg))

    def _on_integers(self, function: str, a: Any, b: Any) -> Any:
        builder = self.builder
        if function in _COMPARISONS:
            return builder.icmp_signed(_COMPARISONS[function], a, b)
        if function == "minimum":
            return builder.select(builder.icmp_signed("<", a, b), a, b)
        instruction = "sdiv" if function == "floor_divide" else _ARITHMETIC[function]
        return getattr(builder, instruction)(a, b)

    def _on_vectors(self, function: str, *args: Any) -> Any:
        builder, (kind, _, logic) = self.builder, function.partition("_")
        if function == "where":
            return builder.select(self.bools(args[0]), *map(self.floats, args[1:]))
        if function in ("logical_not", "invert"):
            return builder.xor(self.bools(args[0]), ir.Constant(self._of(_I1), [1] * self.lanes))
        if kind in ("logical", "bitwise"):
            return getattr(builder, _LOGIC[logic])(*map(self.bools, args))
        operands = list(map(self.floats, args))
        if function in _COMPARISONS:
            compare = builder.fcmp_unordered if function == "not_equal" else builder.fcmp_ordered
            return compare(_COMPARISONS[function], *operands)
        if function in _INTRINSICS:
            return self.call(
                f"{_INTRINSICS[function]}.{_suffix(self.vector)}", self.vector, *operands
            )
        return getattr(builder, f"f{_ARITHMETIC[function]}")(*operands)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        """`a * b + c`, as one instruction where there is one."""
        operands = map(self.floats, (a, b, c))
        return Value(self, self.call(f"fmuladd.{_suffix(self.vector)}", self.vector, *operands))

    def across(self, function: Callable[[Value, Value], Value], vector: Value) -> Value:
        """The lanes combined by `function`, in every lane."""
        for step in [1 << power for power in range(self.lanes.bit_length() - 1)]:
            order = ir.Constant(self._of(_I32), [lane ^ step for lane in range(self.lanes)])
            swapped = self.builder.shuffle_vector(vector.ir, vector.ir, order)
            vector = function(vector, Value(self, swapped))
        return vector

    def transposed(self, rows: list[Value]) -> list[Value]:
        """The columns of a square of vectors, by interleaving the two halves again and again."""
        half, vectors = self.lanes // 2, [row.ir for row in rows]
        orders = [
            ir.Constant(
                self._of(_I32), [start + i // 2 + i % 2 * self.lanes for i in range(self.lanes)]
            )
            for start in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [
                self.builder.shuffle_vector(*pair, order) for pair in pairs for order in orders
            ]
        return [Value(self, vector) for vector in vectors]

    def first(self, count: Any) -> Value:
        """True in the first `count` lanes."""
        builder, limit = self.builder, self.integer(np.minimum(count, self.lanes))
        numbers = ir.Constant(self._of(_I32), list(range(self.lanes)))
        return Value(
            self, builder.icmp_signed("<", numbers, self.splat(builder.trunc(limit, _I32)))
        )

    def power_of_two(self, whole: Value) -> Value:
        """`2 ** whole` for float32, where that is a normal number."""
        builder, integers = self.builder, self._of(_I32)
        exponent = builder.fptosi((whole + 127.0).ir, integers)
        bits = builder.shl(exponent, ir.Constant(integers, [23] * self.lanes))
        return Value(self, builder.bitcast(bits, self.vector))

    def scratch(self, vectors: int) -> Pointer:
        """Room for this many vectors, on the stack."""
        place = cgutils.alloca_once(self.builder, self.vector, size=vectors)
        address = self.builder.bitcast(place, self.vector.element.as_pointer())
        return Pointer(self, address, "float64" if self.is_double else "float32", (), ())

    def cell(self, first: Any) -> Cell:
        return Cell(self, first)

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """A loop of the compiled code: Python goes through its body once."""
        bounds = map(self.integer, (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds, _I64) as (index, _):
            yield Value(self, index)

    def vectors(self, length: Any, start: Any = 0) -> Iterator[tuple[Value, Value | None]]:
        """The index of each vector in a row, and the `count` to load and store it with."""
        whole = start + (length - start) // self.lanes * self.lanes
        for index in self.range(start, whole, self.lanes):
            yield index, None
        with self.when(whole < length):
            yield whole, length - whole

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield


def _operands(
    context: Any, code: Code, packed: Any, kinds: Any, dtypes: list[str]
) -> Iterator[Any]:
    builder = code.builder
    for value, kind, dtype in zip(
        cgutils.unpack_tuple(builder, packed), kinds, dtypes, strict=True
    ):
        if not isinstance(kind, types.Array):
            yield Value(code, value)
            continue
        array = context.make_array(kind)(context, builder, value)
        shape, strides = (
            [Value(code, each) for each in cgutils.unpack_tuple(builder, part, kind.ndim)]
            for part in (array.shape, array.strides)
        )
        size = getattr(kind.dtype, "bitwidth", 8) // 8
        yield Pointer(code, array.data, dtype, shape, [stride // size for stride in strides])


def staged(writer: Any, real: str, dtypes: list[str], is_shared: bool, *constants: Any) -> Any:
    """An intrinsic that takes a tuple of arrays and integers, and runs what `writer` writes.

    If `is_shared`, the first two are the board and the number of pieces. The writer gets the
    number of a piece in their place.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code, (packed,), (kinds,) = Code(builder, real), args, signature.args
        operands = list(_operands(context, code, packed, kinds, dtypes))
        if not is_shared:
            writer(code, *constants, *operands)
            return context.get_dummy_value()
        function = ir.Function(builder.module, sharing.PIECE_FUNCTION, "piece")
        function.linkage = "internal"
        inner = Code(ir.IRBuilder(function.append_basic_block()), real)
        given = inner.builder.load(
            inner.builder.bitcast(function.args[0], packed.type.as_pointer())
        )
        rest = list(_operands(context, inner, given, kinds, dtypes))[2:]
        writer(inner, *constants, Value(inner, function.args[1]), *rest)
        inner.builder.ret_void()
        arguments = cgutils.alloca_once_value(builder, packed)
        sharing.write_job(builder, operands[0].address, operands[1].ir, function, arguments)
        return context.get_dummy_value()

    return intrinsic(lambda typing, operands: (types.void(operands), emit))
