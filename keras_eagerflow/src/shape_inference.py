"""Finds the output shapes of a function of Keras's symbolic tensors, by running it on samples.

`eagerflow/keras/symbols.py` does that for eagerflow's own layers, with two runs for each call. This
one must serve any layer of Keras, so it compares more sizes, and varies the values too.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import eagerflow as tf
from eagerflow.nest import Structure
from eagerflow.variables.sandbox import Sandbox
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import as_dtype, convert_to_tensor, is_tensor

# Each pair replaces an unknown batch size and the other unknown sizes. The sizes are far apart, so
# that a stride does not give them all the same result, and have many divisors, so that they split
# evenly. Some are small, since a layer may slice a short table of positions to the input's length.
_SIZES = [(2, 8), (6, 48), (4, 120)]
_SIZES_FOR_VOLUMES = [(2, 8), (6, 16), (4, 48)]
_FALLBACK_SIZES = [(4, 4), (12, 12), (8, 8), (2, 192), (2, 288)]


def _on_samples(
    function: Callable[..., Structure], arguments: Structure, batch: int, size: int
) -> Structure:
    """The specs of one run. Its values depend on the sizes, as a shape may depend on values."""
    random, is_first = np.random.default_rng(size), (batch, size) == _SIZES[0]

    def sample(x: Structure) -> Structure:
        if not isinstance(x, private.KerasTensor):
            return x
        shape = [(size if axis else batch) if n is None else n for axis, n in enumerate(x.shape)]
        if as_dtype(x.dtype).is_integer:  # valid as indices
            return convert_to_tensor(np.full(shape, int(not is_first)), x.dtype)
        if x.dtype == "bool":
            return convert_to_tensor(random.random(shape) < 0.5)
        return convert_to_tensor(
            random.random(shape, np.float32) * (1 if is_first else 16), x.dtype
        )

    with Sandbox().running():
        args, kwargs = private.map_structure(sample, arguments)
        return private.map_structure(_spec, function(*args, **kwargs))


def _spec(result: Structure) -> Structure:
    return private.KerasTensor(result.shape, result.dtype.name) if is_tensor(result) else result


def _in_common(*specs: Structure) -> Structure:
    if not isinstance(specs[0], private.KerasTensor):
        return specs[0]
    axes = zip(*[each.shape for each in specs], strict=True)
    return private.KerasTensor([x[0] if len(set(x)) == 1 else None for x in axes], specs[0].dtype)


def compute_output_spec(
    function: Callable[..., Structure], *args: Structure, **kwargs: Structure
) -> Structure:
    """Runs the function on made-up inputs, without effects. A size that varies is unknown."""
    symbols = [x for x in private.flatten((args, kwargs)) if isinstance(x, private.KerasTensor)]
    free_axes = max([list(x.shape[1:]).count(None) for x in symbols], default=0)
    usual = _SIZES_FOR_VOLUMES if free_axes > 2 else _SIZES if free_axes else _SIZES[:2]
    fallback = _FALLBACK_SIZES[:3] if free_axes > 2 else _FALLBACK_SIZES  # large volumes are slow
    found: list[Structure] = []
    failures = []
    # A StatelessScope initialises new variables when it ends, which is outside the sandbox.
    with private.StatelessScope(), private.SymbolicScope():
        for number, sizes in enumerate(usual + fallback):
            if number >= len(usual) and len(found) > 1:
                break
            try:
                found.append(_on_samples(function, (args, kwargs), *sizes))
            except (tf.errors.InvalidArgumentError, ValueError) as failure:
                failures.append(failure)
    if not found:
        raise ValueError(
            f"{failures[0]}\nThat was shape inference, which runs on made-up sizes and values. To "
            "avoid it, give the layer a compute_output_shape, or Lambda an output_shape."
        ) from failures[0]
    return private.map_structure(_in_common, *found)
