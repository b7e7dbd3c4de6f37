"""`Generator`: a stream of random numbers.

The state of a stream is a resource that holds a key and a counter. A draw is two ops: one takes the
next seed from that resource, and the other is a pure function of the seed.
"""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Self

import numpy as np

from eagerflow import dtypes
from eagerflow.array.shaping import transpose
from eagerflow.core.conversion import as_ints
from eagerflow.core.devices import CPU
from eagerflow.core.op import Effect, Op
from eagerflow.core.placement import device
from eagerflow.core.resource import write
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import DTypeLike
from eagerflow.kernels.pcg import digest
from eagerflow.random.stateless import (
    require_own_algorithm,
    split,
    stateless_normal,
    stateless_truncated_normal,
    stateless_uniform,
)
from eagerflow.variables.variable import Variable


def _take_seed(buffers: list[np.ndarray]) -> np.ndarray:
    seed = buffers[0].copy()
    buffers[0][1] += 1
    return seed


NEXT_SEED: Op[Tensor] = Op(
    "RngReadAndSkip",
    lambda state: write((state,), True, _take_seed),
    [dtypes.RESOURCE],
    effect=Effect.DRAW,
)


def first_state(*seeds: Hashable) -> np.ndarray:
    """A key and a counter that follow from the seeds, or without any from fresh entropy."""
    entropy = os.urandom(16) if set(seeds) <= {None} else repr(seeds).encode()
    return np.array([digest(entropy, 8) >> 1, 0])


class Generator:
    """A stream of its own, whose state is a variable. Make one with `from_seed`.

    There is one algorithm, so `alg` must be None or "auto_select".
    """

    def __init__(
        self,
        copy_from: Generator | None = None,
        state: TensorLike | None = None,
        alg: str | None = None,
    ) -> None:
        require_own_algorithm(alg)
        if (copy_from is None) == (state is None):
            raise ValueError("A Generator takes copy_from or state. See also Generator.from_seed.")
        start = state if copy_from is None else copy_from.state
        with device(CPU.name):
            self._state = Variable(start, False, name="StateVar", dtype=dtypes.int64, shape=[2])

    @classmethod
    def from_seed(cls, seed: TensorLike, alg: str | None = None) -> Self:
        """A generator whose draws follow from an integer, or a vector of them."""
        return cls(state=first_state(as_ints(seed)), alg=alg)

    @classmethod
    def from_non_deterministic_state(cls, alg: str | None = None) -> Self:
        """A generator seeded by the operating system."""
        return cls(state=first_state(), alg=alg)

    @classmethod
    def from_state(cls, state: TensorLike, alg: str | None = None) -> Self:
        """A generator that goes on from the `state` of another."""
        return cls(state=state, alg=alg)

    @property
    def state(self) -> Variable:
        """The key and the counter."""
        return self._state

    def reset(self, state: TensorLike) -> None:
        """Sets `state`, so that the draws go on from an earlier value of it."""
        self._state.assign(state)

    def reset_from_seed(self, seed: TensorLike) -> None:
        """Starts again as `from_seed` would."""
        self.reset(first_state(as_ints(seed)))

    def _saved_children(self) -> dict[str, Variable]:
        return {"state": self._state}

    def _next_seed(self) -> Tensor:
        return NEXT_SEED.run((self._state._handle,))

    def make_seeds(self, count: TensorLike = 1) -> Tensor:
        """Seeds for the stateless functions, as the columns of a matrix."""
        return transpose(split(self._next_seed(), count))

    def split(self, count: TensorLike = 1) -> list[Self]:
        """New generators, independent of this one and of each other."""
        seeds = split(self._next_seed(), count)
        return [type(self)(state=seed * [1, 0]) for seed in seeds]

    def normal(
        self,
        shape: TensorLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Normally distributed numbers from this stream: see `random.normal`."""
        return stateless_normal(shape, self._next_seed(), mean, stddev, dtype)

    def truncated_normal(
        self,
        shape: TensorLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Normal numbers within two `stddev` of the mean: see `random.truncated_normal`."""
        return stateless_truncated_normal(shape, self._next_seed(), mean, stddev, dtype)

    def uniform(
        self,
        shape: TensorLike,
        minval: TensorLike = 0,
        maxval: TensorLike | None = None,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Numbers spread evenly over `[minval, maxval)`: see `random.uniform`."""
        return stateless_uniform(shape, self._next_seed(), minval, maxval, dtype)
