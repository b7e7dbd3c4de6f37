"""The language of CPU kernels: arrays, and loops over SIMD vectors. See docs/kernels.md.

A kernel's Python function runs once, at compile time. Its `for` loops over `code.range` and its
arithmetic on `Expr`s emit instructions. All else is ordinary Python, and so is unrolled. Numba's
own loops leave it to LLVM whether to vectorise, which fails on short rows and on sums.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from eagerflow.kernels import halves
from eagerflow.kernels.cpu.llvm import LlvmEmitter, overload_suffix, processor, type_name, typed
from eagerflow.kernels.expr import BOOL, FLOAT32, Expr, Index, Number, minimum, where

# How many lanes of a vector lie in the array, or None for all of them.
Count: TypeAlias = Expr | None


def stored_as(dtype: np.dtype) -> np.dtype:
    """The dtype that stands for an array's in memory: a bool is a byte, a 16-bit float its bits."""
    if dtype.kind in "iu" or dtype.itemsize > 2:
        return dtype
    return np.dtype(f"u{dtype.itemsize}")


def lanes_for(width: float, may_be_scalar: bool = True) -> int:
    """The most lanes that pay on rows of this width: a partial vector costs more than a whole."""
    return 1 if width < 4 and may_be_scalar else 4 if width < 8 else 8 if width < 16 else 16


class Pointer:
    """A place in an array. Indices, `shape` and `strides` count elements, and nothing checks them.

    Floats are read in the kernel's precision or their own, whichever is higher. Whatever is stored
    is converted to the array's dtype.
    """

    def __init__(
        self,
        code: Code,
        address: str,
        dtype: np.dtype,
        shape: Sequence[Expr] = (),
        strides: Sequence[Expr] = (),
    ) -> None:
        self._code, self.address, self.dtype = code, address, dtype
        self.shape, self.strides = shape, strides
        self._stored = stored_as(dtype)

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(self._code, self._at(offset), self.dtype, self.shape, self.strides)

    def row(self, index: Index) -> Pointer:
        """What NumPy writes as `array[index]`: it has one axis less."""
        address = self._at(index * self.strides[0])
        return Pointer(self._code, address, self.dtype, self.shape[1:], self.strides[1:])

    def __getitem__(self, index: Index) -> Expr:
        """The scalar that is `index` elements further on in memory."""
        text = f"load {type_name(self._stored)}, ptr {self._at(index)}, align 1"
        return self._decoded(self._code.compute(text, self._stored))

    def __setitem__(self, index: Index, scalar: Number) -> None:
        bits = self._code.broadcast(self._encoded(scalar), 1)
        self._code.write(f"store {typed(bits)}, ptr {self._at(index)}, align 1")

    def load(self, index: Index, count: Count = None) -> Expr:
        """A vector. With `count`, lanes from that one on are zero, and their memory is not read."""
        code, address = self._code, f"ptr {self._at(index)}"
        vector = type_name(self._stored, code.lanes)
        if count is None:
            text = f"load {vector}, {address}, align 1"
        else:
            mask, zeros = typed(code.first(count)), f"{vector} zeroinitializer"
            text = code.call(self._masked("load"), vector, address, "i32 1", mask, zeros)
        return self._decoded(code.compute(text, self._stored, code.lanes))

    def store(self, index: Index, vector: Number, count: Count = None) -> None:
        """Writes a vector, or with `count` that many of its lanes."""
        code, address = self._code, f"ptr {self._at(index)}"
        bits = typed(code.vector(self._encoded(vector)))
        if count is None:
            code.write(f"store {bits}, {address}, align 1")
        else:
            mask = typed(code.first(count))
            code.write(code.call(self._masked("store"), "void", bits, address, "i32 1", mask))

    def load_up_to(self, index: Index, count: Expr) -> Expr:
        """`load`, where `count` is mostly a whole vector or more. That case needs no mask."""
        result = self._code.local(self._decoded(self._code.vector(0).astype(self._stored)))
        with self._code.when(count >= self._code.lanes):
            result.value = self.load(index)
        with self._code.when(count < self._code.lanes):
            result.value = self.load(index, count)
        return result.value

    def store_up_to(self, index: Index, vector: Number, count: Expr) -> None:
        """`store`, without a mask for a whole vector: with AVX2, that is many times faster."""
        with self._code.when(count >= self._code.lanes):
            self.store(index, vector)
        with self._code.when(count < self._code.lanes):
            self.store(index, vector, count)

    def prefetch(self, index: Index, for_writing: bool = False) -> None:
        """Asks for that memory to be brought into the cache. Any address is harmless."""
        address, mode = f"ptr {self._at(index)}", f"i32 {int(for_writing)}"
        every_level, data = "i32 3", "i32 1"
        code = self._code
        code.write(code.call("llvm.prefetch.p0", "void", address, mode, every_level, data))

    def _at(self, index: Index) -> str:
        return self._code.offset(self.address, self._stored, index)

    def _masked(self, access: str) -> str:
        return f"llvm.masked.{access}.{overload_suffix(self._stored, self._code.lanes)}.p0"

    def _decoded(self, bits: Expr) -> Expr:
        if self.dtype.kind in "biu":
            return bits.astype(self.dtype)
        if self.dtype == np.float16:
            is_native = processor().converts_float16
            bits = bits.view(np.float16) if is_native else halves.from_float16(bits)
        elif self.dtype.itemsize == 2:
            bits = halves.from_bfloat16(bits)
        return bits.astype(np.promote_types(bits.dtype, self._code.real))

    def _encoded(self, x: Number) -> Expr:
        if self.dtype in (self._stored, BOOL):
            return self._code.cast(x, self.dtype).astype(self._stored)
        single = self._code.cast(x, FLOAT32)
        if self.dtype != np.float16:
            return halves.to_bfloat16(single)
        if processor().converts_float16:
            return single.astype(np.float16).view(np.uint16)
        return halves.to_float16(single)


class Code(LlvmEmitter):
    """The kernel that is being written. `range`, `when` and `local` are inherited."""

    def vector(self, x: Number) -> Expr:
        """`x` in every lane."""
        return self.broadcast(self.as_expr(x), self.lanes)

    def lane_numbers(self) -> Expr:
        """The int32 vector 0, 1, 2, ..."""
        numbers = ", ".join([f"i32 {lane}" for lane in range(self.lanes)])
        return Expr(self, f"<{numbers}>", np.dtype(np.int32), self.lanes)

    def choose(self, index: Expr, options: Sequence[Index]) -> Expr:
        """`options[index]`, for an index of the compiled code."""
        chosen = self.as_expr(options[0])
        for position, option in enumerate(options[1:], 1):
            chosen = where(index.astype(np.int64) == position, option, chosen)
        return chosen

    def choose_pointer(self, index: Expr, options: Sequence[Pointer]) -> Pointer:
        """`choose` for pointers of one dtype. The result has no shape."""
        numbers = [self.integer(x.address) for x in options]
        return Pointer(self, self.address(self.choose(index, numbers)), options[0].dtype)

    def rounded_up(self, size: Expr) -> Expr:
        """The size in whole vectors."""
        return (size + self.lanes - 1) // self.lanes * self.lanes

    def first(self, count: Count) -> Expr:
        """True in the first `count` lanes."""
        if count is None:
            return self.lane_numbers() >= 0
        return self.lane_numbers() < minimum(count, self.lanes).astype(np.int32)

    def masked(self, vector: Expr, count: Count, neutral: float) -> Expr:
        """The first `count` lanes, and `neutral` in the others."""
        return vector if count is None else where(self.first(count), vector, neutral)

    def grid(self, start: Expr, stop: Expr, width: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A loop over `divmod(i, width)` for `i` in a range. It divides once, as that is slow."""
        row, column = self.local(start // width), self.local(start % width)
        for _ in self.range(start, stop):
            yield row.value, column.value
            ends_row = column.value + 1 == width
            row.value, column.value = row.value + ends_row, where(ends_row, 0, column.value + 1)

    def vectors(self, start: Index, stop: Index) -> Iterator[tuple[Expr, Count]]:
        """A loop over each vector's index, and the `count` to load and store it with.

        Python goes through its body twice: for the whole vectors, and for a partial one at the end.
        """
        start = self.as_expr(start)
        whole = start + (stop - start) // self.lanes * self.lanes
        for index in self.range(start, whole, self.lanes):
            yield index, None
        if self.lanes > 1:
            with self.when(whole < stop):
                yield whole, stop - whole

    def across(self, function: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
        """The scalar that `function` makes of all lanes, taken in pairs."""
        for power in range(self.lanes.bit_length() - 1):
            partners = [lane ^ (1 << power) for lane in range(self.lanes)]
            vector = function(vector, self.shuffle(vector, vector, partners))
        return self.lane(vector, 0)

    def transposed(self, rows: list[Expr]) -> list[Expr]:
        """The columns of a square of vectors, by interleaving the two halves again and again."""
        half = self.lanes // 2
        low = [i // 2 + i % 2 * self.lanes for i in range(self.lanes)]
        high = [half + position for position in low]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self.shuffle(x, y, order) for x, y in pairs for order in (low, high)]
        return rows

    def scratch(self, vectors: int) -> Pointer:
        """Room on the stack for this many vectors of floats."""
        return Pointer(self, self.allocate(type_name(self.real, self.lanes), vectors), self.real)

    @contextmanager
    def heap(self, vectors: int) -> Iterator[Pointer]:
        """`scratch` too large for a thread's stack. Without memory, the block is skipped."""
        size = self.lanes * self.real.itemsize
        memory = self.assign(self.call("malloc", "ptr", f"i64 {(vectors + 1) * size}"))
        number = self.integer(memory)
        with self.when(number != 0):
            aligned = self.offset(memory, np.dtype(np.uint8), -number & (size - 1))
            yield Pointer(self, aligned, self.real)
            self.write(self.call("free", "void", f"ptr {memory}"))
