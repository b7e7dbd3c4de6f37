"""Draws from the global streams, and from generators of one's own.

The state of a stream is a resource that holds a key and a counter. A draw is two ops: one takes the
next seed from that resource, and the other is a pure function of the seed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from eagerflow import dtypes
from eagerflow.array.shaping import transpose
from eagerflow.core.conversion import as_int, as_ints, as_tensor
from eagerflow.core.devices import CPU
from eagerflow.core.op import Op
from eagerflow.core.placement import device
from eagerflow.core.recording import note_beyond_ops
from eagerflow.core.resource import write
from eagerflow.core.tensor import Tensor, Value
from eagerflow.random import draws
from eagerflow.variables.variable import Variable


def _take_seed(buffers: list[np.ndarray]) -> np.ndarray:
    seed = buffers[0].copy()
    buffers[0][1] += 1
    return seed


NEXT_SEED = Op(
    "RngReadAndSkip",
    lambda state: write((state,), True, _take_seed),
    [dtypes.RESOURCE],
    has_effect=True,
)


def _first_state(*seeds: Any) -> np.ndarray:
    entropy = os.urandom(16) if set(seeds) <= {None} else repr(seeds).encode()
    return np.array([draws.digest(entropy, 8) >> 1, 0])


class Generator:
    """A stream of its own, whose state is a variable. Make one with `from_seed`.

    There is one algorithm, so `alg` must be None or "auto_select".
    """

    def __init__(
        self, copy_from: Generator | None = None, state: Value = None, alg: Any = None
    ) -> None:
        draws.require_own_algorithm(alg)
        if (copy_from is None) == (state is None):
            raise ValueError("A Generator takes copy_from or state. See also Generator.from_seed.")
        start = state if copy_from is None else copy_from.state
        with device(CPU.name):
            self._state = Variable(start, False, name="StateVar", dtype=dtypes.int64, shape=[2])

    @classmethod
    def from_seed(cls, seed: Value, alg: Any = None) -> Self:
        """A generator whose draws follow from an integer, or a vector of them."""
        return cls(state=_first_state(as_ints(seed)), alg=alg)

    @classmethod
    def from_non_deterministic_state(cls, alg: Any = None) -> Self:
        """A generator seeded by the operating system."""
        return cls(state=_first_state(), alg=alg)

    @classmethod
    def from_state(cls, state: Value, alg: Any = None) -> Self:
        """A generator that goes on from the `state` of another."""
        return cls(state=state, alg=alg)

    @property
    def state(self) -> Variable:
        """The key and the counter."""
        return self._state

    def reset(self, state: Value) -> None:
        """Goes on from an earlier value of `state`."""
        self._state.assign(state)

    def reset_from_seed(self, seed: Value) -> None:
        """Starts again as `from_seed` would."""
        self.reset(_first_state(as_ints(seed)))

    def _saved_children(self) -> dict[str, Variable]:
        return {"state": self._state}

    def _next_seed(self) -> Tensor:
        return NEXT_SEED.run((self._state._handle,))

    def make_seeds(self, count: Value = 1) -> Tensor:
        """Seeds for the stateless functions, as the columns of a matrix."""
        return transpose(draws.split(self._next_seed(), count))

    def split(self, count: Value = 1) -> list[Self]:
        """New generators, independent of this one and of each other."""
        seeds = draws.split(self._next_seed(), count)
        return [type(self)(state=seed * [1, 0]) for seed in seeds]

    def normal(
        self,
        shape: Value,
        mean: Value = 0.0,
        stddev: Value = 1.0,
        dtype: Any = dtypes.float32,
        name: Any = None,
    ) -> Tensor:
        """See `random.normal`."""
        return draws.stateless_normal(shape, self._next_seed(), mean, stddev, dtype)

    def truncated_normal(
        self,
        shape: Value,
        mean: Value = 0.0,
        stddev: Value = 1.0,
        dtype: Any = dtypes.float32,
        name: Any = None,
    ) -> Tensor:
        """See `random.truncated_normal`."""
        return draws.stateless_truncated_normal(shape, self._next_seed(), mean, stddev, dtype)

    def uniform(
        self,
        shape: Value,
        minval: Value = 0,
        maxval: Value = None,
        dtype: Any = dtypes.float32,
        name: Any = None,
    ) -> Tensor:
        """See `random.uniform`."""
        return draws.stateless_uniform(shape, self._next_seed(), minval, maxval, dtype)


_FOR_WEIGHTS, _FOR_DATASETS = ("weights",), ("datasets",)


class _Streams(dict[tuple[Any, ...], Generator]):
    """The global streams, by op seed first. All start afresh when the global seed is set."""

    global_seed: int | None = None
    epoch = 0  # changes when streams are replaced, which a recording that draws must notice

    def __missing__(self, key: tuple[Any, ...]) -> Generator:
        is_unseeded = key in (_FOR_WEIGHTS, _FOR_DATASETS) and self.global_seed is None
        start = _first_state() if is_unseeded else _first_state(self.global_seed, key[0])
        return self.setdefault(key, Generator(state=start))

    def part_ways(self) -> None:
        """Without a seed, a forked child must not repeat its parent's numbers."""
        if self.global_seed is None:
            for key in ((None,), _FOR_WEIGHTS, _FOR_DATASETS):
                self.pop(key, None)
            self.epoch += 1


_streams = _Streams()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_streams.part_ways)


def set_seed(seed: int | None) -> None:
    """Restarts every global stream from `seed`, or from fresh entropy for None."""
    _streams.global_seed = None if seed is None else as_int(seed)
    _streams.clear()
    _streams.epoch += 1
    note_beyond_ops("it sets the global seed")


def epoch() -> int:
    """A number that changes whenever the global streams are replaced."""
    return _streams.epoch


def global_seed() -> int | None:
    """What `set_seed` was last given."""
    return _streams.global_seed


def seed_for_weights() -> Tensor:
    """The next seed of the stream that only initializers draw from."""
    return _streams[_FOR_WEIGHTS]._next_seed()


def seed_for_datasets() -> Tensor:
    """The same for shuffled datasets, so that making one after a restore shifts no other draw."""
    return _streams[_FOR_DATASETS]._next_seed()


def saved_state() -> dict[str, np.ndarray]:
    """For a checkpoint: each global stream but that of the initializers."""
    _streams[None,]
    return {
        (key[0] or "global")
        if len(key) == 1
        else f"{key[0]},{key[1]},{key[2].name}": stream.state.numpy()
        for key, stream in _streams.items()
        if key != _FOR_WEIGHTS
    }


def restore(states: dict[str, np.ndarray]) -> None:
    """Undoes `saved_state`. Streams that were not in use then start afresh."""
    for key in _streams.keys() - {_FOR_WEIGHTS}:
        del _streams[key]
    _streams.epoch += 1
    for name, state in states.items():
        seed, _, rest = name.partition(",")
        kind, _, dtype = rest.partition(",")
        key = (
            (int(seed), kind, dtypes.as_dtype(dtype))
            if rest
            else (None if seed == "global" else seed,)
        )
        _streams[key] = Generator(state=state)


@contextmanager
def put_back() -> Iterator[None]:
    """Afterwards, the global seed and the set of streams are what they were."""
    seed, streams = _streams.global_seed, dict(_streams)
    try:
        yield
    finally:
        set_seed(seed)
        _streams.update(streams)


def _next_seed(op_seed: int | None, kind: str, dtype: Any) -> Tensor:
    """With an op seed, each kind of draw counts on its own, as in TensorFlow.

    Programs rely on it to shuffle features and labels alike.
    """
    key = (None,) if op_seed is None else (as_int(op_seed), kind, dtypes.as_dtype(dtype))
    return _streams[key]._next_seed()


def uniform(
    shape: Value,
    minval: Value = 0,
    maxval: Value = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Numbers spread evenly over `[minval, maxval)`. For floats, `maxval` is 1 by default."""
    return draws.stateless_uniform(shape, _next_seed(seed, "uniform", dtype), minval, maxval, dtype)


def normal(
    shape: Value,
    mean: Value = 0.0,
    stddev: Value = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers."""
    return draws.stateless_normal(shape, _next_seed(seed, "normal", dtype), mean, stddev, dtype)


def truncated_normal(
    shape: Value,
    mean: Value = 0.0,
    stddev: Value = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Normally distributed numbers, drawn again while further than two `stddev` from the mean."""
    return draws.stateless_truncated_normal(
        shape, _next_seed(seed, "truncated", dtype), mean, stddev, dtype
    )


def categorical(
    logits: Value, num_samples: Value, dtype: Any = None, seed: int | None = None, name: Any = None
) -> Tensor:
    """For each row of logits, class numbers drawn from their softmax."""
    dtype = dtype or dtypes.int64
    return draws.stateless_categorical(
        logits, num_samples, _next_seed(seed, "classes", dtype), dtype
    )


def shuffle(value: Value, seed: int | None = None, name: str | None = None) -> Tensor:
    """The rows of `value` in a random order."""
    x = as_tensor(value)
    return draws.shuffled(x, _next_seed(seed, "shuffle", x.dtype))
