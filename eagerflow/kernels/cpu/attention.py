"""Scaled dot-product attention, a block of queries at a time.

The scores of a block stay in the cache, and the backward pass computes them again. So the memory is
linear in the length of the sequences. Arrays are `[batch, heads, time, depth]`, with any strides
but for the last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eagerflow.kernels import ceil_divide
from eagerflow.kernels.cpu import pool
from eagerflow.kernels.cpu.compiler import Chunk, Float, Int, vector_kernel
from eagerflow.kernels.cpu.copies import with_adjacent_rows, write_transposed
from eagerflow.kernels.cpu.rows import write_exponentials, write_row_sum
from eagerflow.kernels.cpu.tiles import Factors, Tiling, tiling_for, write_tiles
from eagerflow.kernels.cpu.vector_code import Code, Count, Pointer
from eagerflow.kernels.expr import Expr, Index, minimum, where
from eagerflow.kernels.precision import MOST_IN_ONE_SUM, in_float64

_EXTRAS = ("bias", "mask", "factors")
_BLOCK = 24  # queries; a multiple of the height of every tile
_PADDING = 64  # a tile reads whole vectors of the transposed keys


class _Matrix(NamedTuple):
    """An operand of a product: element `(i, k)` is at `start + i * down + k * across`."""

    start: Pointer
    down: Index
    across: Index = 1


def _write_products(
    code: Code,
    tiling: Tiling,
    products: Sequence[tuple[_Matrix, _Matrix, _Matrix, Sequence[Index]]],
) -> None:
    """Each is `left, right, out, (height, width, depth, adds)`. They share one compiled loop."""
    *matrices, sizes = zip(*products, strict=True)
    for which in code.range(0, len(products)):
        left, right, out = [_chosen(code, which, each) for each in matrices]
        height, width, depth, adds = [code.choose(which, each) for each in zip(*sizes, strict=True)]
        factors = _factors(left, right, out)
        for first in code.range(0, depth, MOST_IN_ONE_SUM):
            terms = first, minimum(first + MOST_IN_ONE_SUM, depth)
            write_tiles(code, tiling, factors, (height, width), terms, (adds != 0) | (first > 0))


def _chosen(code: Code, which: Expr, options: Sequence[_Matrix]) -> _Matrix:
    starts, downs, acrosses = zip(*options, strict=True)
    start = code.choose_pointer(which, starts)
    return _Matrix(start, code.choose(which, downs), code.choose(which, acrosses))


def _factors(left: _Matrix, right: _Matrix, out: _Matrix) -> Factors:
    return Factors(
        left=lambda i: left.start + i * left.down,
        column=lambda k: k * left.across,
        right=lambda k, j, count: right.start.load(k * right.down + j, count),
        out=lambda i: out.start + i * out.down,
    )


def _rows(x: Pointer, first: Index = 0) -> _Matrix:
    return _Matrix(x.row(first), x.strides[0])


def _for_keys(code: Code, row: Pointer, c: Expr, count: Count) -> Expr:
    """A vector of a query's bias or mask, which may have one value for all keys."""
    values = code.local(code.vector(row[0]))
    with code.when(row.shape[0] > 1):
        values.value = row.load(c, count)
    return values.value


def _write_weights(
    code: Code, scores: Pointer, scale: Expr, extras: dict[str, Pointer], sizes: tuple[Expr, Expr]
) -> None:
    """Turns one row of scores into weights: the softmax of the visible ones, and then zeros."""
    visible, width = sizes
    allows_some = code.local(code.vector(0.0) != 0.0)
    for c, count in code.vectors(0, visible):
        score, is_allowed = scores.load(c, count) * scale, code.first(count)
        if "bias" in extras:
            score += _for_keys(code, extras["bias"], c, count)
        if "mask" in extras:
            is_allowed &= _for_keys(code, extras["mask"], c, count)
        allows_some.value |= is_allowed
        scores.store(c, where(is_allowed, score, -math.inf))
    _, total = write_exponentials(code, scores, scores, code.rounded_up(visible))
    factor, is_seen = 1.0 / total, code.any(allows_some.value)
    for c in code.range(0, width, code.lanes):
        scores.store(c, where(is_seen & (c < visible), scores.load(c) * factor, 0.0))


def _write_slopes(
    code: Code, weights: Pointer, slopes: Pointer, scale: Expr, factors: Pointer | None, width: Expr
) -> None:
    """Turns the gradient for one row of weights after dropout into the gradient for its scores."""

    def dropped(x: Pointer, c: Expr, count: Count) -> Expr:
        return x.load(c, count) if factors is None else x.load(c, count) * factors.load(c, count)

    along = write_row_sum(code, width, lambda *at: dropped(slopes, *at) * weights.load(*at))
    for c, count in code.vectors(0, width):
        slopes.store(c, (dropped(slopes, c, count) - along) * weights.load(c, count) * scale)


@vector_kernel
def _attend(
    code: Code,
    chunk: Chunk,
    scale: Float,
    is_causal: Int,
    work: Pointer,
    *arrays: Pointer,
    names: tuple[str, ...],
    tilings: tuple[Tiling, Tiling],
) -> None:
    """The chunk is a range of all examples' heads. A "g" in `names` makes it the backward pass."""
    heads, is_backward = arrays[0].shape[1], "g" in names
    for item in code.range(chunk.start, chunk.stop):
        given = {
            name: x.row(item // heads).row(item % heads)
            for name, x in zip(names, arrays, strict=True)
        }
        query, key, value = given["query"], given["key"], given["value"]
        (length, depth), (count, value_depth) = query.shape, value.shape
        # Rows of the work area: the weights, their gradients, and the transposed keys and values.
        area, stride = work.row(chunk.number), work.strides[1]
        weights, slopes, keys = area, area.row(_BLOCK), area.row(2 * _BLOCK)
        values = keys + depth * stride
        for which in code.range(0, 2 if is_backward else 1):
            source, target = [
                code.choose_pointer(which, each) for each in ([key, value], [keys, values])
            ]
            step = code.choose(which, [key.strides[0], value.strides[0]])
            size = count, code.choose(which, [depth, value_depth])
            write_transposed(code, source, step, size, target, stride)
        if is_backward:
            for name in ("for_key", "for_value"):
                for row in code.range(0, count):
                    for c, lanes in code.vectors(0, given[name].shape[1]):
                        given[name].row(row).store(c, 0.0, lanes)

        for first in code.range(0, length, _BLOCK):
            height = minimum(_BLOCK, length - first)
            width = where(is_causal != 0, minimum(first + height, count), count)
            block, block_slopes = _Matrix(weights, stride), _Matrix(slopes, stride)
            products = [
                (_rows(query, first), _Matrix(keys, stride), block, (height, width, depth, 0))
            ]
            if is_backward:
                sizes = height, width, value_depth, 0
                products.append(
                    (_rows(given["g"], first), _Matrix(values, stride), block_slopes, sizes)
                )
            _write_products(code, tilings[0], products)

            for row in code.range(0, height):
                line = weights + row * stride
                extras = {name: x.row(first + row) for name, x in given.items() if name in _EXTRAS}
                visible = where(is_causal != 0, minimum(first + row + 1, width), width)
                _write_weights(code, line, scale, extras, (visible, width))
                if is_backward:
                    _write_slopes(
                        code, line, slopes + row * stride, scale, extras.get("factors"), width
                    )
                if "factors" in extras:
                    for c, lanes in code.vectors(0, width):
                        line.store(c, line.load(c) * extras["factors"].load(c, lanes))

            if is_backward:
                flipped, flipped_slopes = _Matrix(weights, 1, stride), _Matrix(slopes, 1, stride)
                g, for_key, for_value = (
                    _rows(given["g"], first),
                    given["for_key"],
                    given["for_value"],
                )
                for_query = _rows(given["for_query"], first)
                products = [
                    (block_slopes, _rows(key), for_query, (height, depth, width, 0)),
                    (
                        flipped_slopes,
                        _rows(query, first),
                        _rows(for_key),
                        (width, depth, height, 1),
                    ),
                    (flipped, g, _rows(for_value), (width, value_depth, height, 1)),
                ]
            else:
                sizes = height, value_depth, width, 0
                products = [(block, _rows(value), _rows(given["out"], first), sizes)]
            _write_products(code, tilings[1], products)


def _run(
    scale: float, is_causal: bool, extras: Sequence[np.ndarray], **sequences: np.ndarray
) -> None:
    """The sequences are `[batch, time, heads, depth]`. An extra of rank 0 is absent."""
    arrays = {name: with_adjacent_rows(x).swapaxes(1, 2) for name, x in sequences.items()}
    (batch, heads, length, depth), (count, value_depth) = (
        arrays["query"].shape,
        arrays["value"].shape[2:],
    )
    for name, x in zip(_EXTRAS, extras, strict=True):
        if x.ndim:
            width = count if name == "factors" else x.shape[-1]
            rows = with_adjacent_rows(np.broadcast_to(x, (*x.shape[:-1], width)))
            arrays[name] = np.broadcast_to(rows, (batch, heads, length, width))
    dtype, items = arrays["query"].dtype, batch * heads
    step = max(
        pool.chunk_length(items, items * length * count * 4), ceil_divide(items, 8 * pool.threads())
    )
    padded = ceil_divide(count, _PADDING) * _PADDING + 16  # no power of two, which caches dislike
    work = np.zeros(
        (ceil_divide(items, step), 2 * _BLOCK + depth + value_depth, padded),
        dtype,
        like=arrays["query"],
    )
    narrow = tiling_for(dtype, max(depth, value_depth))
    tilings = (
        tiling_for(dtype, 32 if is_causal else min(count, 64))._replace(is_ragged=False),
        narrow._replace(is_ragged=narrow.is_ragged or depth != value_depth),
    )
    task = pool.task(items, step)
    _attend(
        task, scale, int(is_causal), work, *arrays.values(), names=tuple(arrays), tilings=tilings
    )


def attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray,
    mask: np.ndarray,
    factors: np.ndarray,
    scale: float,
    is_causal: bool,
) -> np.ndarray:
    """See `nn.attention`. No size may be 0."""
    out = np.empty((*query.shape[:3], value.shape[3]), query.dtype, like=query)
    _run(scale, is_causal, (bias, mask, factors), query=query, key=key, value=value, out=out)
    return out


def attention_gradients(
    g: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: np.ndarray,
    mask: np.ndarray,
    factors: np.ndarray,
    scale: float,
    is_causal: bool,
) -> tuple[np.ndarray, ...]:
    """The gradients for the query, the key and the value."""
    if query.shape[1] > _BLOCK * MOST_IN_ONE_SUM and g.dtype == np.float32:
        # Each block of queries adds to the keys' and values' gradients: too many for float32.
        operands = g, query, key, value, bias, mask, factors
        return in_float64(attention_gradients, *operands, scale, is_causal)
    inputs = {"query": query, "key": key, "value": value}
    gradients = {f"for_{name}": np.empty(x.shape, x.dtype, like=x) for name, x in inputs.items()}
    _run(scale, is_causal, (bias, mask, factors), **inputs, g=g, **gradients)
    return tuple(gradients.values())
