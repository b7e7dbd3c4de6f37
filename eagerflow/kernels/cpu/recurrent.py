"""A whole sequence of an LSTM or a GRU, forward and backward. See `nn.recurrent` for the cells.

The examples of a batch are independent, so a thread takes some of them through all time steps. The
recurrent weights are packed once, into the panels that the product reads.
"""

from __future__ import annotations

import numpy as np

from eagerflow.kernels import ceil_divide, cells
from eagerflow.kernels.cpu import copies, pool, products
from eagerflow.kernels.cpu.compiler import Chunk, Task, vector_kernel
from eagerflow.kernels.cpu.copies import with_adjacent_rows
from eagerflow.kernels.cpu.reductions import summed
from eagerflow.kernels.cpu.tiles import Factors, Tiling, in_panels, whole_tiling, write_tiles
from eagerflow.kernels.cpu.vector_code import Code, Pointer
from eagerflow.kernels.expr import Expr, where


def _write_product(
    code: Code,
    tiling: Tiling,
    chunk: Chunk,
    left: Pointer,
    stride: Expr,
    panels: Pointer,
    out: Pointer,
) -> None:
    """`out[row] = left[row * stride :] @ weights` for the chunk's rows. `out` has whole panels."""
    _, depth, span = panels.shape
    for panel in code.range(0, panels.shape[0]):
        factors = Factors(
            left=lambda i: left + (chunk.start + i) * stride,
            column=lambda k: k,
            right=lambda k, j, count, at=panel: panels.row(at).row(k).load(j),  # type: ignore[misc]
            out=lambda i, at=panel: out.row(chunk.start + i) + at * span,  # type: ignore[misc]
        )
        size = chunk.stop - chunk.start, span
        write_tiles(code, tiling, factors, size, (0, depth), code.as_expr(0))


def _previous(code: Code, first: Pointer, sequence: Pointer, row: Expr, time: Expr) -> Pointer:
    return code.choose_pointer(time > 0, [first.row(row), sequence.row(row).row(time - 1)])


@vector_kernel
def _forward(code: Code, chunk: Chunk, *arrays: Pointer, tiling: Tiling) -> None:
    projected, panels, bias, mask, inner, saved, *rest = arrays
    firsts, sequences = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    units, gates = firsts[0].shape[1], range(2 + len(firsts))
    for time in code.range(0, projected.shape[1]):
        outputs = _previous(code, firsts[0], sequences[0], code.as_expr(0), time)
        stride = where(time > 0, sequences[0].strides[0], firsts[0].strides[0])
        _write_product(code, tiling, chunk, outputs, stride, panels, inner)
        for row in code.range(chunk.start, chunk.stop):
            is_valid = mask.row(row).row(time)[0]
            before = [
                _previous(code, *pair, row, time) for pair in zip(firsts, sequences, strict=True)
            ]
            for c, count in code.vectors(0, units):
                places = [gate * units + c for gate in gates]
                old = [state.load(c, count) for state in before]
                new, values = cells.step(
                    [projected.row(row).row(time).load(at, count) for at in places],
                    [inner.row(row).load(at, count) + bias.load(at, count) for at in places],
                    old,
                )
                for sequence, *states in zip(sequences, new, old, strict=True):
                    sequence.row(row).row(time).store(c, where(is_valid, *states), count)
                for i, value in enumerate(values):
                    saved.row(row).row(time).store(i * units + c, value, count)


@vector_kernel
def _backward(code: Code, chunk: Chunk, *arrays: Pointer, tiling: Tiling) -> None:
    """`carried` starts as zeros, and ends as the gradients for the first states."""
    panels, mask, through, saved, for_projected, for_inner, *rest = arrays
    count_of_states = len(rest) // 4
    upstream, firsts, sequences, carried = [
        rest[i : i + count_of_states] for i in range(0, len(rest), count_of_states)
    ]
    units, length = firsts[0].shape[1], saved.shape[1]
    for steps_back in code.range(0, length):
        time = length - 1 - steps_back
        for row in code.range(chunk.start, chunk.stop):
            is_valid = mask.row(row).row(time)[0]
            before = [
                _previous(code, *pair, row, time) for pair in zip(firsts, sequences, strict=True)
            ]
            for c, count in code.vectors(0, units):
                g = [
                    own.row(row).row(time).load(c, count) + later.row(row).load(c, count)
                    for own, later in zip(upstream, carried, strict=True)
                ]
                values = [
                    saved.row(row).row(time).load(i * units + c, count) for i in range(cells.SAVED)
                ]
                *for_gates, for_states = cells.step_back(
                    g, values, [x.load(c, count) for x in before]
                )
                # For an LSTM these two gradients are equal, and share one array.
                targets = [for_projected] if count_of_states == 2 else [for_projected, for_inner]
                for target, gradients in zip(targets, for_gates, strict=False):
                    for gate, gradient in enumerate(gradients):
                        masked = where(is_valid, gradient, 0.0)
                        target.row(row).row(time).store(gate * units + c, masked, count)
                for target, *options in zip(carried, for_states, g, strict=True):
                    target.row(row).store(c, where(is_valid, *options), count)
        now = for_inner + time * for_inner.strides[1]
        _write_product(code, tiling, chunk, now, for_inner.strides[0], panels, through)
        for row in code.range(chunk.start, chunk.stop):
            for c, count in code.vectors(0, units):
                total = carried[0].row(row).load(c, count) + through.row(row).load(c, count)
                carried[0].row(row).store(c, total, count)


def _packed(weights: np.ndarray, batch: int) -> tuple[Task, Tiling, np.ndarray, np.ndarray]:
    """The task for a batch; a tiling, the weights in its panels, and room for the product."""
    step = ceil_divide(batch, min(pool.threads(), ceil_divide(batch, 4)))
    tiling = whole_tiling(weights.dtype, step, weights.shape[1])
    panels = in_panels(weights, tiling)
    product = np.empty((batch, panels.size // len(weights)), weights.dtype, like=weights)
    return pool.task(batch, step), tiling, panels, product


def sequence(
    projected: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    mask: np.ndarray,
    *firsts: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Each state after each time step, and the bytes that `sequence_gradients` needs."""
    (batch, length, _), units, dtype = projected.shape, len(weights), projected.dtype
    task, tiling, panels, inner = _packed(weights, batch)
    saved = np.empty((batch, length, cells.SAVED * units), dtype, like=weights)
    sequences = [np.empty((batch, length, units), dtype, like=weights) for _ in firsts]
    projected, bias, *states = map(with_adjacent_rows, (projected, bias, *firsts))
    _forward(task, projected, panels, bias, mask, inner, saved, *states, *sequences, tiling=tiling)
    return *sequences, saved.view(np.uint8)


def sequence_gradients(
    weights: np.ndarray, mask: np.ndarray, saved: np.ndarray, *arrays: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The gradients for the float arguments of `sequence`.

    The arrays are the gradients for the sequences of states, the first states, and those sequences.
    """
    (units, width), dtype, count = weights.shape, weights.dtype, len(arrays) // 3
    first, outputs = arrays[count], arrays[2 * count]
    task, tiling, panels, through = _packed(weights.T, len(first))
    for_projected = np.empty((*outputs.shape[:2], width), dtype, like=weights)
    for_inner = for_projected if count == 2 else np.empty_like(for_projected)
    carried = [np.zeros(first.shape, dtype, like=first) for _ in range(count)]
    results = saved.view(dtype), for_projected, for_inner
    _backward(
        task,
        panels,
        mask,
        through,
        *results,
        *map(with_adjacent_rows, arrays),
        *carried,
        tiling=tiling,
    )
    previous = copies.concatenate([first[:, None], outputs[:, :-1]], 1).reshape(-1, units)
    rows = for_inner.reshape(-1, width)
    return (
        for_projected,
        products.matmul(previous, rows, True, False),
        summed(rows, (0,), False),
        *carried,
    )
