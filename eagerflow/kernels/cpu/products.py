"""A matrix product that finds its left operand and its result through tables of offsets.

With the right tables it is a convolution, or either of its gradients, and no patch is ever copied.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from eagerflow.kernels.cpu.vectorised import compiled, vector_size


def write_product(
    code: Any,
    height: int,
    vectors: int,
    is_ragged: bool,
    adds: bool,
    a: Any,
    rows: Any,
    columns: Any,
    b: Any,
    out: Any,
    out_rows: Any,
    block: Any,
) -> None:
    """`out[out_rows[i] + j] = sum(a[rows[i] + columns[k]] * b[k, j] for k)`, or `+=`.

    A tile of `height` rows and `vectors` vectors stays in registers for `block` values of k.
    """
    (count,), (depth, width) = rows.shape, b.shape
    for first in code.range(0, depth, block):
        for j in code.range(0, width, vectors * code.lanes):
            starts = [j + v * code.lanes for v in range(vectors)]
            places = [(start, width - start if is_ragged else None) for start in starts]
            for i in code.range(0, count, height):
                lines = [a + rows[np.minimum(i + r, count - 1)] for r in range(height)]
                tile = [[code.cell(0.0) for _ in places] for _ in lines]
                for k in code.range(first, np.minimum(first + block, depth)):
                    column, right = columns[k], [(b + k * b.strides[0]).load(*at) for at in places]
                    for line, sums in zip(lines, tile, strict=True):
                        left = line[column]
                        for cell, vector in zip(sums, right, strict=True):
                            cell.value = code.multiply_add(left, vector, cell.value)
                for r, sums in enumerate(tile):
                    with code.when(i + r < count):
                        target = out + out_rows[i + r]
                        for cell, (start, lanes) in zip(sums, places, strict=True):
                            total = cell.value + target.load(start, lanes) if adds else cell.value
                            target.store(start, total, lanes)


@cache
def product(dtype: np.dtype, width: int, adds: bool) -> Callable[..., None]:
    """The kernel of `write_product` for a result of this width."""
    lanes, registers = vector_size(dtype)
    needed, widest = -(-width // lanes), registers // 8
    vectors = -(-needed // -(-needed // widest))  # the fewest passes, and those even
    height = min((registers - vectors - 2) // vectors, 8)
    parameters = "real:1 int64:1 int64:1 real:2 real:1 int64:1 int"
    is_ragged = width % (vectors * lanes) != 0
    return compiled(write_product, dtype.name, parameters, height, vectors, is_ragged, adds)
