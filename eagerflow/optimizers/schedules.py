"""Learning rates that follow the number of steps. They are computed by ops, in float32."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.selecting import where
from eagerflow.core.conversion import as_tensor
from eagerflow.core.tensor import Operand, Tensor, TensorLike
from eagerflow.math.arithmetic import ceil, floor, maximum, minimum
from eagerflow.math.exponentials import log
from eagerflow.math.trigonometry import cos
from eagerflow.nest import Structure

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "deserialize",
    "serialize",
]


class LearningRateSchedule:
    """The base of schedules: define `__call__(step)`, with `step` counted from 0."""

    def __call__(self, step: TensorLike) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, step).")

    def get_config(self) -> dict[str, Structure]:
        """The constructor's arguments, which must be attributes of the same names."""
        names = inspect.signature(type(self)).parameters
        if missing := [name for name in names if not hasattr(self, name)]:
            raise NotImplementedError(f"{type(self).__name__} needs a get_config for {missing}.")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: Mapping[str, Structure]) -> Self:
        """A new schedule from `get_config`."""
        return cls(**config)


# A number or a variable; a schedule; or a function without arguments.
LearningRate: TypeAlias = TensorLike | LearningRateSchedule | Callable[[], TensorLike]
CustomObjects: TypeAlias = Mapping[str, type] | None  # a user's own classes, by name


class _Decay(LearningRateSchedule):
    def __init__(
        self, initial_learning_rate: TensorLike, steps: float | Operand, name: str
    ) -> None:
        if steps <= 0:
            raise ValueError(
                f"{type(self).__name__} needs a positive number of steps, not {steps}."
            )
        self.initial_learning_rate, self.name = initial_learning_rate, name

    def _floats(self, *values: TensorLike) -> list[Tensor]:
        """The initial rate, then the values in its dtype."""
        rate = as_tensor(self.initial_learning_rate)
        dtype = rate.dtype if rate.dtype.is_floating else dtypes.float32
        return [cast(value, dtype) for value in (rate, *values)]


class _ByPeriods(_Decay):
    def __init__(
        self,
        initial_learning_rate: TensorLike,
        decay_steps: float | Operand,
        decay_rate: TensorLike,
        staircase: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(initial_learning_rate, decay_steps, name or type(self).__name__)
        self.decay_steps, self.decay_rate, self.staircase = decay_steps, decay_rate, staircase

    def _parts(self, step: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
        rate, step, steps, decay = self._floats(step, self.decay_steps, self.decay_rate)
        return rate, decay, floor(step / steps) if self.staircase else step / steps


class ExponentialDecay(_ByPeriods):
    """`initial_learning_rate * decay_rate ** (step / decay_steps)`; `staircase` rounds down."""

    def __call__(self, step: TensorLike) -> Tensor:
        rate, decay, periods = self._parts(step)
        return rate * decay**periods


class InverseTimeDecay(_ByPeriods):
    """`initial_learning_rate / (1 + decay_rate * step / decay_steps)`; `staircase` rounds down."""

    def __call__(self, step: TensorLike) -> Tensor:
        rate, decay, periods = self._parts(step)
        return rate / (1.0 + decay * periods)


class PiecewiseConstantDecay(LearningRateSchedule):
    """`values[i]` up to and including step `boundaries[i]`, and the last value after them all."""

    def __init__(
        self,
        boundaries: Sequence[TensorLike],
        values: Sequence[TensorLike],
        name: str = "PiecewiseConstant",
    ) -> None:
        if len(values) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} boundaries need one more value, not {len(values)}."
            )
        self.boundaries, self.values, self.name = boundaries, values, name

    def __call__(self, step: TensorLike) -> Tensor:
        step, values = as_tensor(step), as_tensor(list(self.values))
        rate = values[0]
        for position, boundary in enumerate(self.boundaries, 1):
            rate = where(step > cast(boundary, step.dtype), values[position], rate)
        return rate


class PolynomialDecay(_Decay):
    """Falls to `end_learning_rate` over `decay_steps`; with `cycle`, over the next multiple too."""

    def __init__(
        self,
        initial_learning_rate: TensorLike,
        decay_steps: float | Operand,
        end_learning_rate: TensorLike = 0.0001,
        power: TensorLike = 1.0,
        cycle: bool = False,
        name: str = "PolynomialDecay",
    ) -> None:
        super().__init__(initial_learning_rate, decay_steps, name)
        self.decay_steps, self.end_learning_rate = decay_steps, end_learning_rate
        self.power, self.cycle = power, cycle

    def __call__(self, step: TensorLike) -> Tensor:
        rate, step, steps, end, power = self._floats(
            step, self.decay_steps, self.end_learning_rate, self.power
        )
        if self.cycle:
            steps = steps * maximum(ceil(step / steps), 1.0)
        return (rate - end) * (1.0 - minimum(step, steps) / steps) ** power + end


def _half_cosine(progress: Tensor) -> Tensor:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return 0.5 * (1.0 + cos(math.pi * progress))


class CosineDecay(_Decay):
    """An optional linear rise to `warmup_target`, then half a cosine to `alpha` of the peak."""

    def __init__(
        self,
        initial_learning_rate: TensorLike,
        decay_steps: float | Operand,
        alpha: TensorLike = 0.0,
        name: str = "CosineDecay",
        warmup_target: TensorLike | None = None,
        warmup_steps: TensorLike = 0,
    ) -> None:
        super().__init__(initial_learning_rate, decay_steps, name)
        self.decay_steps, self.alpha = decay_steps, alpha
        self.warmup_target, self.warmup_steps = warmup_target, warmup_steps

    def __call__(self, step: TensorLike) -> Tensor:
        rate, step, steps, alpha = self._floats(step, self.decay_steps, self.alpha)

        def decayed(peak: Tensor, elapsed: Tensor) -> Tensor:
            return peak * ((1.0 - alpha) * _half_cosine(minimum(elapsed, steps) / steps) + alpha)

        if self.warmup_target is None:
            return decayed(rate, step)
        _, peak, warmup = self._floats(self.warmup_target, self.warmup_steps)
        rising = rate + (peak - rate) * (step / warmup)
        return where(step < warmup, rising, decayed(peak, step - warmup))


class CosineDecayRestarts(_Decay):
    """Half cosines, each `t_mul` times as long and `m_mul` times as high as the one before."""

    def __init__(
        self,
        initial_learning_rate: TensorLike,
        first_decay_steps: float | Operand,
        t_mul: float = 2.0,
        m_mul: TensorLike = 1.0,
        alpha: TensorLike = 0.0,
        name: str = "SGDRDecay",
    ) -> None:
        super().__init__(initial_learning_rate, first_decay_steps, name)
        self.first_decay_steps = first_decay_steps
        self.t_mul, self.m_mul, self.alpha = t_mul, m_mul, alpha

    def __call__(self, step: TensorLike) -> Tensor:
        rate, step, steps, t_mul, m_mul, alpha = self._floats(
            step, self.first_decay_steps, self.t_mul, self.m_mul, self.alpha
        )
        elapsed = step / steps
        if self.t_mul == 1:
            restarts = floor(elapsed)
            progress = elapsed - restarts
        else:  # the lengths form a geometric series
            restarts = floor(log(1.0 - elapsed * (1.0 - t_mul)) / log(t_mul))
            length = t_mul**restarts
            progress = (elapsed - (1.0 - length) / (1.0 - t_mul)) / length
        return rate * ((1.0 - alpha) * m_mul**restarts * _half_cosine(progress) + alpha)


def serialize(learning_rate_schedule: LearningRateSchedule) -> dict[str, Structure]:
    """A schedule as plain values."""
    name = type(learning_rate_schedule).__name__
    return {"class_name": name, "config": learning_rate_schedule.get_config()}


def deserialize(
    config: Mapping[str, Structure], custom_objects: CustomObjects = None
) -> LearningRateSchedule:
    """The schedule that `serialize` described. `custom_objects` maps names to your own classes."""
    found = {**globals(), **(custom_objects or {})}.get(config["class_name"])
    if not (isinstance(found, type) and issubclass(found, LearningRateSchedule)):
        raise ValueError(f"Unknown schedule {config['class_name']!r}: add it to custom_objects.")
    return found.from_config(config["config"])
