"""A whole sequence of an LSTM or a GRU: each time step is one product and one launch.

See `kernels.cpu.recurrent` for the arguments.
"""

from __future__ import annotations

import functools

import cupy
import numpy as np

from eagerflow.kernels import Array, cells
from eagerflow.kernels.cuda import launch, loops, memory, products, reductions
from eagerflow.kernels.cuda.launch import contiguous
from eagerflow.kernels.cuda.source import CudaCode
from eagerflow.kernels.emitter import precision_of
from eagerflow.kernels.expr import BOOL, Expr, where

_NOW = "now * units + unit"  # in a sequence of states


def _start(dtype: np.dtype, count: int) -> tuple[CudaCode, Expr, list[Expr]]:
    """For one unit of one example: the code, whether the step is valid, and the states before."""
    code = CudaCode(precision_of([dtype]))
    code.write("const index unit = i % units, example = i / units, now = example * length + time;")
    earlier = [f"time ? states{k}[{_NOW} - units] : first{k}[i]" for k in range(count)]
    return code, code.load("mask[now]", BOOL), [code.load(each, dtype) for each in earlier]


def _blocks(array: str, row: str, count: int) -> list[str]:
    """The unit's element in each of the blocks that lie side by side in a row."""
    return [f"{array}[({row} * {count} + {block}) * units + unit]" for block in range(count)]


@functools.cache
def _forward(dtype: np.dtype, count: int) -> str:
    (code, is_valid, old), gates = _start(dtype, count), 2 + count
    projected = [code.load(each, dtype) for each in _blocks("projected", "now", gates)]
    terms = zip(_blocks("inner", "example", gates), _blocks("bias", "0", gates), strict=True)
    inner = [code.load(product, code.real) + code.load(bias, dtype) for product, bias in terms]
    new, values = cells.step(projected, inner, old)
    for k in range(count):
        code.store(f"states{k}[{_NOW}]", where(is_valid, new[k], old[k]), dtype)
    for element, value in zip(_blocks("saved", "now", cells.SAVED), values, strict=True):
        code.store(element, value, code.real)
    return str(code)


@functools.cache
def _backward(dtype: np.dtype, count: int) -> str:
    code, is_valid, old = _start(dtype, count)
    own = [code.load(f"upstream{k}[{_NOW}]", dtype) for k in range(count)]
    g = [own[k] + code.load(f"carried{k}[i]", code.real) for k in range(count)]
    values = [code.load(each, code.real) for each in _blocks("saved", "now", cells.SAVED)]
    *for_gates, for_states = cells.step_back(g, values, old)
    # For an LSTM these two gradients are equal, and share one array.
    targets = ["for_projected"] if count == 2 else ["for_projected", "for_inner"]
    for target, gradients in zip(targets, for_gates, strict=False):
        for element, gradient in zip(_blocks(target, "now", 2 + count), gradients, strict=True):
            code.store(element, where(is_valid, gradient, 0.0), dtype)
    for k in range(count):
        code.store(f"carried{k}[i]", where(is_valid, for_states[k], g[k]), code.real)
    return str(code)


def _numbered(**lists: list[Array] | tuple[Array, ...]) -> dict[str, Array]:
    return {f"{name}{k}": contiguous(x) for name in lists for k, x in enumerate(lists[name])}


def sequence(
    projected: Array, weights: Array, bias: Array, mask: Array, *firsts: Array
) -> tuple[Array, ...]:
    (batch, length, width), units, dtype = projected.shape, len(weights), projected.dtype
    inner = memory.empty((batch, width), precision_of([dtype]))
    saved = memory.empty((batch, length, cells.SAVED * units), inner.dtype)
    states = [memory.empty((batch, length, units), dtype) for _ in firsts]
    arguments = _numbered(first=firsts, states=states) | {"units": units, "length": length}
    arguments |= {"projected": contiguous(projected), "bias": contiguous(bias), "inner": inner}
    arguments |= {"mask": contiguous(mask), "saved": saved}
    for time in range(length):
        products.multiply(states[0][:, time - 1] if time else firsts[0], weights, inner)
        launch.for_each(_forward(dtype, len(firsts)), batch * units, time=time, **arguments)
    return *states, saved.view(np.uint8)


def sequence_gradients(
    weights: Array, mask: Array, saved: Array, *arrays: Array
) -> tuple[Array, ...]:
    (units, width), dtype, count = weights.shape, weights.dtype, len(arrays) // 3
    upstream, firsts, states = arrays[:count], arrays[count : 2 * count], arrays[2 * count :]
    (batch, length), real = mask.shape, precision_of([dtype])
    for_projected = memory.empty((batch, length, width), dtype)
    for_inner = for_projected if count == 2 else cupy.empty_like(for_projected)
    carried = [memory.zeros((batch, units), real) for _ in range(count)]
    arguments = _numbered(upstream=upstream, first=firsts, states=states, carried=carried)
    arguments |= {"units": units, "length": length, "mask": contiguous(mask)}
    arguments |= {"saved": saved.view(real), "for_projected": for_projected, "for_inner": for_inner}
    for time in reversed(range(length)):
        launch.for_each(_backward(dtype, count), batch * units, time=time, **arguments)
        products.multiply(for_inner[:, time], weights.T, carried[0], adds=True)
    previous = cupy.concatenate([firsts[0][:, None], states[0][:, :-1]], 1).reshape(-1, units)
    rows = for_inner.reshape(-1, width)
    return (
        for_projected,
        products.matmul(previous.T, rows),
        reductions.add(rows, (0,), False),
        *[x if dtype == real else loops.converted(x, dtype) for x in carried],
    )
