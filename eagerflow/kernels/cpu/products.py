"""Matrix products.

They take the place of BLAS, whose threads spin for milliseconds after a product, on the cores that
the next op needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from eagerflow.kernels import Shape, ceil_divide, matrices
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import ArrayType, Chunk, Faults, Int, vector_kernel
from eagerflow.kernels.cpu.copies import contiguous, write_transposed
from eagerflow.kernels.cpu.elementwise import run_fused
from eagerflow.kernels.cpu.inner_formulas import Computed, Formula
from eagerflow.kernels.cpu.launcher import Compiled
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.cpu.thin_products import FEW, of_small_matrices, of_thin_matrices
from eagerflow.kernels.cpu.tiles import Epilogue, Factors, Tiling, tiling_for, write_tile
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import FLOATS, Expr, minimum, where
from eagerflow.kernels.scalar import ScalarProgram

_LEAST, _CHUNK = 1 << 18, 1 << 20  # multiply-adds that are worth a kernel of ours, and a thread
_MOST_IN_SMALL = 144  # elements of a right operand
_BLOCK_BYTES = 1 << 18  # of the right operand, which stay in the second cache
_MOST_TERMS = 384  # in one pass: a tile's rows of the left operand stay in the first cache
_SHORTEST_SIDE = 48  # of a chunk, whose rows and columns must pay for its copies
_AHEAD = 8  # rows are fetched early: the hardware cannot foresee so long a stride
_BAND = 96  # rows of a transposed left operand that are copied at a time: whole tiles
_PARTS, _LONGEST_SUM = 8, 1 << 16  # a long sum's least number of parts, and about their most terms
_NO_BIAS = {dtype: np.empty(0, dtype) for dtype in FLOATS}


def _write_panels(
    code: Code, b: Pointer, size: tuple[Expr, Expr], panels: Pointer, span: int, is_flipped: bool
) -> None:
    """Copies a block of `b` as `[panel, row, column]`. The last panel is padded with zeros."""
    length, width = size
    if is_flipped:
        for j in code.range(0, width, span):
            panel, used = panels + j * length, minimum(span, width - j)
            for index in code.range(0, where(used < span, length * span, 0), code.lanes):
                panel.store(index, 0.0)
            write_transposed(code, b + j * b.strides[1], b.strides[1], (used, length), panel, span)
        return
    for k in code.range(0, length):
        for j in code.range(0, width, span):
            for c in range(0, span, code.lanes):
                b.row(k + _AHEAD).prefetch(j + c)
                panels.store(j * length + k * span + c, b.row(k).load(j + c, width - j - c))


def _write_strips(
    code: Code, a: Pointer, size: tuple[Expr, Expr], strips: Pointer, step: int
) -> None:
    """Copies a block of `a`, which runs along memory in its columns, as `[strip, column, row]`."""
    (height, length), lanes = size, code.lanes
    code.lanes = min(lanes, 8)  # a wider store would touch a cache line for nothing
    for k in code.range(0, length):
        column = a + k * a.strides[1]
        for i in code.range(0, height, step):
            column.prefetch(_AHEAD * a.strides[1] + i)
            for r in range(0, step, code.lanes):  # spare lanes are overwritten, or fall in a gap
                strips.store(i * (length + 2) + k * step + r, column.load(i + r, height - i - r))
    code.lanes = lanes


@vector_kernel
def _matmul(
    code: Code,
    chunk: Chunk,
    rows: Int,
    terms: Int,
    columns: Int,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    bias: Pointer,
    rectifies: Int,
    *arrays: Pointer,
    formula: Formula | None,
    tiling: Tiling,
    is_flipped: bool,
) -> Faults:
    """A chunk of `out = a @ b` is `rows` by `columns` of one matrix, summed `terms` at a time.

    `a` runs along memory in either axis. `b` does in its rows, or if flipped in its columns.
    Unless `bias` is empty, it is added to each row, and the sum may be rectified.
    A formula then runs on its `arrays`, among them `out`, while those rows are in the cache.
    It returns a fault if `malloc` fails.
    """
    (*batch, count, depth), width = a.shape, b.shape[-1]
    rest, places = chunk.number, []
    for blocks in [(count + rows - 1) // rows, (width + columns - 1) // columns, *reversed(batch)]:
        places.append(rest % blocks)
        rest //= blocks
    top, start = places[0] * rows, places[1] * columns
    for index in reversed(places[2:]):
        a, b, out = a.row(index), b.row(index), out.row(index)
    a, b, out = a + top * a.strides[0], b + start * b.strides[1], out + (top * width + start)
    height, used = minimum(rows, count - top), minimum(columns, width - start)
    span, step = tiling.vectors * code.lanes, tiling.height
    is_copied, is_done = a.strides[0] == 1, code.local(0)
    down, across = where(is_copied, 1, a.strides[0]), where(is_copied, step, 1)

    def factors_of(left: Pointer, panel: Pointer, target: Pointer) -> Factors:
        return Factors(
            left=lambda r: left + r * down,
            column=lambda k: k * across,
            right=lambda k, c, count: panel.load(k * span + c),  # a panel has whole vectors
            out=lambda r: target + r * width,
        )

    def write_block(panels: Pointer, strips: Pointer, first: Expr) -> None:
        length = minimum(terms, depth - first)
        _write_panels(code, b + first * b.strides[0], (length, used), panels, span, is_flipped)
        finishes = (first + length == depth) & (bias.shape[0] > 0)
        for i in code.range(0, height, tiling.height):
            left = a + (i * a.strides[0] + first * a.strides[1])
            with code.when(is_copied & (i % _BAND == 0)):
                _write_strips(code, left, (minimum(_BAND, height - i), length), strips, step)
            left = code.choose_pointer(is_copied, [left, strips + i % _BAND * (length + 2)])
            for j in code.range(0, used, span):
                factors = factors_of(left, panels + j * length, out + (i * width + j))
                epilogue = Epilogue(finishes, bias + (start + j), rectifies != 0)
                size = height - i, used - j
                write_tile(code, tiling, factors, (0, 0), size, (0, length), first > 0, epilogue)
            if formula is not None:
                with code.when(first + length == depth):
                    for row in code.range(top + i, top + minimum(i + step, height)):
                        line = Computed(code, formula, arrays).row(row)
                        for column, lanes in code.vectors(start, start + used):
                            line.load(column, lanes)

    block = _BLOCK_BYTES // code.real.itemsize
    with code.heap((block + (_MOST_TERMS + 2) * _BAND) // code.lanes) as memory:
        for first in code.range(0, depth, terms):
            write_block(memory, memory + block, first)
        is_done.value = 1
    return 1 - is_done.value


def _in_parts(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Long sums as a batch of shorter ones, which stay accurate and which threads can share."""
    *batch, depth, width = right.shape
    count = max(_PARTS, depth // _LONGEST_SUM)
    whole = depth - depth % count
    lefts = left[..., :whole].reshape(*left.shape[:-1], count, -1).swapaxes(-2, -3)
    parts = matmul(lefts, right[..., :whole, :].reshape(*batch, count, -1, width), False, False)
    return summed(parts, (len(batch),), False) + left[..., whole:] @ right[..., whole:, :]


@functools.lru_cache(maxsize=1024)
def _plan(
    dtype: np.dtype,
    shape: Shape,
    width: int,
    is_flipped: bool,
    formula: Formula | None,
    *others: ArrayType,
) -> tuple[Compiled, int, tuple[int, int, int]]:
    """For a left operand of this shape: the kernel, the number of chunks, and the sizes of each."""
    *batch, count, depth = shape
    tiling = tiling_for(dtype, width)._replace(is_ragged=True)  # one kernel for many widths
    span, terms = tiling.span(dtype), ceil_divide(depth, ceil_divide(depth, _MOST_TERMS))
    widest = _BLOCK_BYTES // (dtype.itemsize * terms * span) * span
    down, across = 1, ceil_divide(width, widest)  # the chunks of one matrix
    threads, matrices = pool.threads(), math.prod(batch)
    wanted = min(math.prod(shape) * width // _CHUNK, 4 * threads)
    while (chunks := matrices * down * across) < wanted:
        rows, columns = count // (2 * down), width // (2 * across)
        if max(rows, columns) < _SHORTEST_SIDE * (1 if chunks < threads else 2):
            break
        down, across = (2 * down, across) if rows >= columns else (down, 2 * across)
    rows = ceil_divide(count, down * tiling.height) * tiling.height
    columns = ceil_divide(width, across * span) * span
    types = *[(dtype, len(shape))] * 3, (dtype, 1)
    kernel = _matmul.compiled(
        *types, *others, formula=formula, tiling=tiling, is_flipped=is_flipped
    )
    chunks = matrices * ceil_divide(count, rows) * ceil_divide(width, columns)
    return kernel, chunks, (rows, terms, columns)


def matrix_product(
    a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool
) -> np.ndarray:
    """`matmul` without a batch."""
    left, right = a.T if transpose_a else a, b.T if transpose_b else b
    depth, width = right.shape
    if a.size * width <= _LEAST and depth == left.shape[1] != 1:
        return left.dot(right)  # `@` takes half a microsecond longer to reach BLAS
    return matmul(left, right, False, False)


def _method(left: np.ndarray, right: np.ndarray) -> Callable[..., np.ndarray] | None:
    """The fastest way to multiply these shapes, or None to leave them to NumPy."""
    *batch, depth, width = right.shape
    is_large = left.size * width > (_LEAST if depth > 1 else pool.CHUNK) and left.dtype in FLOATS
    if not is_large or left.shape != (*batch, left.shape[-2], depth):
        return None
    if depth == 1:
        return _outer_product
    if depth * width <= _MOST_IN_SMALL and (batch or max(depth, width) < 8 or 1 < width < 8):
        return of_small_matrices
    if not batch and min(len(left), width) < FEW:
        return of_thin_matrices
    is_small_result = not batch and depth >= max(_PARTS * 256, len(left) * width // 16)
    if is_small_result or depth > 2 * _LONGEST_SUM:
        return _in_parts
    return _in_tiles if min(left.shape[-2], width) >= FEW else None


def _outer_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return run_fused(np.multiply, (left, right), left.dtype)


def matmul(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    """See `kernels.matrices.matmul`."""
    left, right = a.mT if transpose_a else a, b.mT if transpose_b else b
    method = _method(left, right)
    return matrices.matmul(left, right, False, False) if method is None else method(left, right)


def affine(x: np.ndarray, w: np.ndarray, bias: np.ndarray, rectifies: bool = False) -> np.ndarray:
    """See `kernels.matrices.affine`."""
    if x.size * len(bias) > _LEAST and x.dtype in FLOATS and min(len(x), len(bias)) >= FEW:
        return _in_tiles(x, w, bias, rectifies)
    return matrices.affine(x, w, bias, rectifies, matrix_product)


def _in_tiles(
    left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None, rectifies: bool = False
) -> np.ndarray:
    out = np.empty((*left.shape[:-1], right.shape[-1]), left.dtype, like=left)
    _launch(matrices.Product(left, right, bias, rectifies), out, None, ())
    return out


def goes_in_tiles(product: matrices.Product) -> bool:
    """Whether the tiled kernel computes this product, as `then_formula` requires."""
    return _method(product.left, product.right) is _in_tiles


def then_formula(
    product: matrices.Product, out: np.ndarray, program: ScalarProgram, arrays: Sequence[np.ndarray]
) -> None:
    """Puts the product into `out`, and runs a formula on matrices of that shape: see `Computed`."""
    _launch(product, out, Formula.on(program, arrays), arrays)


def _launch(
    product: matrices.Product,
    out: np.ndarray,
    formula: Formula | None,
    arrays: Sequence[np.ndarray],
) -> None:
    (left, right, bias, rectifies), itemsize = product, out.itemsize
    left = left if itemsize in left.strides[-2:] else left.copy()
    right = right if itemsize in right.strides[-2:] else right.copy()
    bias = _NO_BIAS[out.dtype] if bias is None else contiguous(bias)
    is_flipped, types = right.strides[-1] != itemsize, [(x.dtype, 2) for x in arrays]
    kernel, chunks, sizes = _plan(out.dtype, left.shape, out.shape[-1], is_flipped, formula, *types)
    if kernel(pool.task(chunks, 1), *sizes, left, right, out, bias, rectifies, *arrays):
        raise MemoryError("there is no memory for the blocks of a product")
