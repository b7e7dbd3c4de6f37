"""Keras's scopes, and the shapes of results for symbolic inputs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import eagerflow as tf
from eagerflow.core.interpreters import only
from eagerflow.nest import Structure
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import as_dtype, is_tensor

# What two runs take for an unknown batch size, and for other unknown sizes.
_CHEAP_SIZES = (2, 83), (3, 89)
_EQUAL_SIZES = (83, 83), (89, 89)


class name_scope(private.name_scope):
    """See `keras.name_scope`."""


def device_scope(device_name: str) -> AbstractContextManager[None]:
    """For a name such as "cpu:0"."""
    return tf.device(device_name if device_name.startswith("/") else f"/{device_name}")


def _on_ones(
    function: Callable[..., Structure], arguments: Structure, batch: int, size: int
) -> Structure:
    """Integers are zeros instead, which are valid indices."""

    def example(x: Structure) -> Structure:
        if not isinstance(x, private.KerasTensor):
            return x
        shape = [(size if axis else batch) if n is None else n for axis, n in enumerate(x.shape)]
        dtype = as_dtype(x.dtype)
        return tf.zeros(shape, dtype) if dtype.is_integer else tf.ones(shape, dtype)

    args, kwargs = private.map_structure(example, arguments)
    return function(*args, **kwargs)


def _spec(first: Structure, second: Structure) -> Structure:
    if not is_tensor(first):
        return first
    shape = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
    return private.KerasTensor(shape, first.dtype.name)


def compute_output_spec(
    function: Callable[..., Structure], *args: Structure, **kwargs: Structure
) -> Structure:
    """Runs the function, without effects. A size that follows an unknown one is unknown."""
    symbols = [x for x in private.flatten((args, kwargs)) if isinstance(x, private.KerasTensor)]
    count = 2 if any(None in x.shape for x in symbols) else 1

    def results(sizes: tuple[tuple[int, int], ...]) -> list[Structure]:
        return [_on_ones(function, (args, kwargs), *each) for each in sizes[:count]]

    # The scope makes the new variables when it ends, and an active `function` must hear of that.
    with private.StatelessScope(), private.SymbolicScope(), only(()):
        try:
            found = results(_CHEAP_SIZES)
        except (tf.errors.InvalidArgumentError, ValueError):
            if count == 1:
                raise
            found = results(_EQUAL_SIZES)  # it may need two unknown sizes to agree
        return private.map_structure(_spec, found[0], found[-1])
