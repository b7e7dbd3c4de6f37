"""Control flow, scatters and gradients."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import eagerflow as tf
from eagerflow.core.tensor import Convertible, Tensor, TensorLike
from eagerflow.nest import Structure
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import (
    DTypeName,
    as_axis,
    as_dtype,
    convert_to_tensor,
)
from keras_eagerflow.src.ops.conversion import convert_to_numpy as convert_to_numpy
from keras_eagerflow.src.ops.conversion import is_tensor as is_tensor

__all__ = """associative_scan cast cond convert_to_numpy convert_to_tensor custom_gradient fori_loop
    grad is_tensor map remat scan scatter scatter_update shape slice slice_update stop_gradient
    switch unstack vectorized_map while_loop""".split()

Function: TypeAlias = Callable[..., Structure]
remat, vectorized_map = tf.recompute_grad, tf.vectorized_map


def _tensors(structure: Structure) -> Structure:
    return private.map_structure(lambda x: x if x is None else convert_to_tensor(x), structure)


def shape(x: TensorLike) -> tuple[int, ...]:
    return tuple((x if isinstance(x, Convertible) else convert_to_tensor(x)).shape)  # type: ignore[attr-defined]


def cast(x: TensorLike, dtype: DTypeName) -> Tensor:
    return convert_to_tensor(x, as_dtype(dtype))


def stop_gradient(variable: Structure) -> Structure:
    return private.map_structure(tf.stop_gradient, _tensors(variable))


def unstack(x: TensorLike, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return tf.unstack(convert_to_tensor(x), num, axis)


def cond(pred: TensorLike, true_fn: Function, false_fn: Function) -> Structure:
    return tf.cond(pred if isinstance(pred, bool) else cast(pred, tf.bool), true_fn, false_fn)


def switch(index: TensorLike, branches: Sequence[Function], *operands: Structure) -> Structure:
    number = tf.clip_by_value(cast(index, tf.int32), 0, len(branches) - 1)
    return tf.switch_case(number, [functools.partial(each, *operands) for each in branches])


def while_loop(
    cond: Function, body: Function, loop_vars: Structure, maximum_iterations: int | None = None
) -> Structure:
    is_several = isinstance(loop_vars, tuple | list)

    def turn(*state: Structure) -> tuple[Structure, ...]:
        return _tensors(tuple(body(*state)) if is_several else (body(*state),))

    first = _tensors(tuple(loop_vars) if is_several else (loop_vars,))
    last = tf.while_loop(cond, turn, first, maximum_iterations=maximum_iterations)
    return tuple(last) if is_several else last[0]


def fori_loop(
    lower: TensorLike, upper: TensorLike, body_fun: Function, init_val: Structure
) -> Structure:
    return while_loop(
        lambda i, _: i < upper, lambda i, x: (i + 1, body_fun(i, x)), (lower, init_val)
    )[1]


def _stacked(results: Sequence[Structure]) -> Structure:
    return private.map_structure(lambda *x: None if x[0] is None else tf.stack(x), *results)


def _along_first_axis(xs: Structure) -> list[Structure]:
    parts = [tf.unstack(convert_to_tensor(x)) for x in private.flatten(xs)]
    return [private.pack_sequence_as(xs, each) for each in zip(*parts, strict=True)]


def map(f: Function, xs: Structure) -> Structure:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def scan(
    f: Function,
    init: Structure,
    xs: Structure = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Structure, Structure]:
    """The loop is always unrolled, whatever `unroll` is."""
    if xs is None and length is None:
        raise ValueError("scan got no `xs` to scan over, and no `length`.")
    items = [None] * (length or 0) if xs is None else _along_first_axis(xs)
    if length is not None and length != len(items):
        raise ValueError(f"scan got a length of {length} for {len(items)} items.")
    carry, results = _tensors(init), []
    for item in reversed(items) if reverse else items:
        carry, result = f(carry, item)
        results.append(result)
    if results:
        return carry, _stacked(results[::-1] if reverse else results)
    blank = private.map_structure(
        lambda x: x if x is None else tf.zeros(x.shape[1:], x.dtype), _tensors(xs)
    )
    return carry, private.map_structure(
        lambda y: y if y is None else y[:0], _stacked([f(carry, blank)[1]])
    )


def associative_scan(
    f: Function, elems: Structure, reverse: bool = False, axis: int = 0
) -> Structure:
    """In log2(n) rounds: each element joins the one that is 1, 2, 4, ... places before it."""
    parts = [convert_to_tensor(x) for x in private.flatten(elems)]
    if len({x.shape[axis] for x in parts}) != 1:
        raise ValueError(
            f"associative_scan needs one length along the axis, not {[x.shape for x in parts]}."
        )

    def sliced(*bounds: int | None) -> list[Tensor]:
        return [
            x[*[builtins.slice(None)] * as_axis(axis, x.ndim), builtins.slice(*bounds)]
            for x in parts
        ]

    parts = sliced(None, None, -1) if reverse else parts
    distance = 1
    while distance < parts[0].shape[axis]:
        pair = sliced(None, -distance), sliced(distance, None)
        joined = private.flatten(f(*[private.pack_sequence_as(elems, each) for each in pair]))
        parts = [tf.concat(each, axis) for each in zip(sliced(distance), joined, strict=True)]
        distance *= 2
    return private.pack_sequence_as(elems, sliced(None, None, -1) if reverse else parts)


def scatter(indices: TensorLike, values: TensorLike, shape: Sequence[int]) -> Tensor:
    return tf.scatter_nd(convert_to_tensor(indices), convert_to_tensor(values), shape)


def _scatter_product(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth = indices.shape[-1]
    count = math.prod(x.shape[:depth])
    rows = tf.gather_nd(tf.reshape(tf.range(count), x.shape[:depth]), indices)
    factors = tf.math.unsorted_segment_prod(updates, rows, count)
    return x * tf.reshape(factors, x.shape)


_SCATTERS: dict[str | None, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    None: tf.tensor_scatter_nd_update,
    "add": tf.tensor_scatter_nd_add,
    "max": tf.tensor_scatter_nd_max,
    "min": tf.tensor_scatter_nd_min,
    "mul": _scatter_product,
}


def scatter_update(
    inputs: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None = None
) -> Tensor:
    if reduction not in _SCATTERS:
        raise ValueError(f"The reduction must be one of {list(_SCATTERS)}, not {reduction!r}.")
    x = convert_to_tensor(inputs)
    return _SCATTERS[reduction](x, convert_to_tensor(indices), convert_to_tensor(updates, x.dtype))


def slice(inputs: TensorLike, start_indices: TensorLike, shape: Sequence[int]) -> Tensor:
    return tf.slice(convert_to_tensor(inputs), start_indices, shape)


def slice_update(inputs: TensorLike, start_indices: TensorLike, updates: TensorLike) -> Tensor:
    """Scatters to computed indices, since a slice could not take its start from a tensor."""
    x = convert_to_tensor(inputs)
    part, starts = convert_to_tensor(updates, x.dtype), tf.unstack(cast(start_indices, tf.int32))
    ranges = [start + tf.range(size) for start, size in zip(starts, part.shape, strict=True)]
    # Trailing axes that are replaced whole need no indices.
    while len(ranges) > 1 and part.shape[len(ranges) - 1] == x.shape[len(ranges) - 1]:
        ranges.pop()
    return tf.tensor_scatter_nd_update(x, tf.stack(tf.meshgrid(*ranges, indexing="ij"), -1), part)


def custom_gradient(f: Function) -> Function:
    """As on TensorFlow, the gradient function gets the upstream gradients by position."""
    return tf.custom_gradient(f)


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    def gradient(*args: Structure, **kwargs: Structure) -> Structure:
        positions, arguments = private.standardize_argnums(argnums, len(args)), list(args)
        for position in positions:  # a variable is differentiated in its uses inside `f` too
            arguments[position] = private.map_structure(
                lambda x: x if isinstance(x, tf.Variable) else tf.identity(convert_to_tensor(x)),
                args[position],
            )
        sources = [arguments[position] for position in positions]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            result = convert_to_tensor(f(*arguments, **kwargs))
        found = _tensors(tape.gradient(result, sources, unconnected_gradients="zero"))
        return found[0] if isinstance(argnums, int) else tuple(found)

    return gradient
