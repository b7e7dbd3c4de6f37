"""The global streams, and draws from them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from eagerflow import dtypes
from eagerflow.core.conversion import as_int, as_ints, as_tensor
from eagerflow.core.interpreters import note_beyond_ops, only, unbatched
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DType, DTypeLike
from eagerflow.interrupts import block
from eagerflow.random.generators import Generator, first_state
from eagerflow.random.stateless import (
    gamma_parameters,
    joint_shape,
    shuffled,
    stateless_categorical,
    stateless_gamma,
    stateless_normal,
    stateless_poisson,
    stateless_truncated_normal,
    stateless_uniform,
)

# The name of a stream, with None for the main one; or an op seed, a distribution and a dtype.
_Key: TypeAlias = tuple[str | None] | tuple[int, str, DType]
_MAIN, _FOR_WEIGHTS, _FOR_DATASETS = (None,), ("weights",), ("datasets",)


class _Streams(dict[_Key, Generator]):
    """The global streams. All start afresh when the global seed is set."""

    global_seed: int | None = None
    epoch = 0  # changes when streams are replaced, which a recording that draws must notice

    def __missing__(self, key: _Key) -> Generator:
        is_unseeded = key in (_FOR_WEIGHTS, _FOR_DATASETS) and self.global_seed is None
        start = first_state() if is_unseeded else first_state(self.global_seed, key[0])
        with only(()):  # the first draw may be in a branch that must not write a variable
            return self.setdefault(key, Generator(state=start))

    def reseed_after_fork(self) -> None:
        """Without a seed, a forked child must not repeat its parent's numbers."""
        if self.global_seed is None:
            for key in (_MAIN, _FOR_WEIGHTS, _FOR_DATASETS):
                self.pop(key, None)
            self.epoch += 1


_streams = _Streams()
_global_generator: list[Generator] = []  # if threads race to make it, all take the first
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_streams.reseed_after_fork)


def set_seed(seed: int | None) -> None:
    """Restarts every global stream from `seed`, or from fresh entropy for None."""
    note_beyond_ops("it sets the global seed", "Do that outside the function.")
    _streams.global_seed = None if seed is None else as_int(seed)
    _streams.clear()
    _streams.epoch += 1


def get_global_generator() -> Generator:
    """The process's own `Generator`. The system seeds it, and `set_seed` has no effect on it."""
    if not _global_generator:
        with only(()):  # as for a stream
            _global_generator.append(Generator.from_non_deterministic_state())
    return _global_generator[0]


def set_global_generator(generator: Generator) -> None:
    """Replaces what `get_global_generator` returns. Functions that draw are recorded again."""
    if not isinstance(generator, Generator):
        raise TypeError(f"Expected a random.Generator, not {generator!r:.80}.")
    note_beyond_ops("it sets the global generator", "Do that outside the function.")
    _global_generator[:] = [generator]
    _streams.epoch += 1


def epoch() -> int:
    """A number that changes whenever the global streams are replaced."""
    return _streams.epoch


def global_seed() -> int | None:
    """What `set_seed` was last given."""
    return _streams.global_seed


def seed_for_weights() -> Tensor:
    """The next seed of the initializers' own stream. Inside `vmap`, all examples share it."""
    return unbatched(_streams[_FOR_WEIGHTS]._next_seed)


def key_for_shuffle(seed: int | None) -> int:
    """A dataset's key. Datasets have their own stream, so making one changes no other draw."""
    if seed is None:
        entropy = _streams[_FOR_DATASETS]._next_seed().numpy().tolist()
    else:
        entropy = [_streams.global_seed, as_int(seed)]
    return int(first_state("dataset", *entropy)[0])


def _name_of(key: _Key) -> str:
    if len(key) == 1:
        return key[0] or "global"
    seed, distribution, dtype = key
    return f"{seed},{distribution},{dtype.name}"


def _key_of(name: str) -> _Key:
    if "," not in name:
        return (None if name == "global" else name,)
    seed, distribution, dtype = name.split(",")
    return int(seed), distribution, dtypes.as_dtype(dtype)


def saved_state() -> dict[str, np.ndarray]:
    """The state of each global stream but the initializers', by name, for a checkpoint."""
    keys = dict.fromkeys([_MAIN, *_streams])  # the main stream, even if it has not been used yet
    return {_name_of(key): _streams[key].state.numpy() for key in keys if key != _FOR_WEIGHTS}


def restore(states: dict[str, np.ndarray]) -> None:
    """Undoes `saved_state`. Streams that were not in use then start afresh."""
    for key in _streams.keys() - {_FOR_WEIGHTS}:
        del _streams[key]
    _streams.epoch += 1
    for name, state in states.items():
        _streams[_key_of(name)] = Generator(state=state)


@block
def put_back() -> Iterator[None]:
    """After the block, restores the global seed and the set of streams."""
    seed, streams = _streams.global_seed, dict(_streams)
    try:
        yield
    finally:
        set_seed(seed)
        _streams.update(streams)


@block
def set_aside() -> Iterator[None]:
    """Draws inside the block come from new streams, and advance none of the present ones."""
    streams = dict(_streams)
    _streams.clear()
    try:
        yield
    finally:
        _streams.clear()
        _streams.update(streams)


def _next_seed(op_seed: int | None, distribution: str, dtype: DTypeLike) -> Tensor:
    """The next seed of the main stream, or of the stream for an op seed.

    As in TensorFlow, an op seed has a separate stream for each distribution and dtype. Programs
    rely on that to shuffle features and labels alike.
    """
    key = _MAIN if op_seed is None else (as_int(op_seed), distribution, dtypes.as_dtype(dtype))
    return _streams[key]._next_seed()


def uniform(
    shape: TensorLike,
    minval: TensorLike = 0,
    maxval: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Numbers spread evenly over `[minval, maxval)`. For floats, `maxval` is 1 by default."""
    return stateless_uniform(shape, _next_seed(seed, "uniform", dtype), minval, maxval, dtype)


def normal(
    shape: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers."""
    return stateless_normal(shape, _next_seed(seed, "normal", dtype), mean, stddev, dtype)


def truncated_normal(
    shape: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers, drawn again while further than two `stddev` from the mean."""
    next_seed = _next_seed(seed, "truncated", dtype)
    return stateless_truncated_normal(shape, next_seed, mean, stddev, dtype)


def categorical(
    logits: TensorLike,
    num_samples: TensorLike,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """For each row of logits, class numbers drawn from their softmax."""
    dtype = dtype or dtypes.int64
    next_seed = _next_seed(seed, "classes", dtype)
    return stateless_categorical(logits, num_samples, next_seed, dtype)


def gamma(
    shape: TensorLike,
    alpha: TensorLike,
    beta: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """`shape` numbers for each gamma distribution of concentration `alpha` and rate `beta`.

    The result's shape is `shape` and then the parameters'. It has derivatives for both. No number
    is below the smallest normal float.
    """
    alpha, beta = gamma_parameters(alpha, beta, dtype)
    whole = as_ints(shape) + joint_shape(alpha, beta)
    return stateless_gamma(whole, _next_seed(seed, "gamma", dtype), alpha, beta, dtype)


def poisson(
    shape: TensorLike,
    lam: TensorLike,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """`shape` counts for each Poisson distribution of mean `lam`, whose shape comes last."""
    rate = as_tensor(lam)
    whole = as_ints(shape) + rate._array.shape
    return stateless_poisson(whole, _next_seed(seed, "poisson", dtype), rate, dtype)


def shuffle(value: TensorLike, seed: int | None = None, name: str | None = None) -> Tensor:
    """The rows of `value` in a random order."""
    x = as_tensor(value)
    return shuffled(x, _next_seed(seed, "shuffle", x.dtype))
