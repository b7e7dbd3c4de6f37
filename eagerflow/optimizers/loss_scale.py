"""`LossScaleOptimizer`: keeps float16 gradients from vanishing, and survives their overflow."""

from __future__ import annotations

import contextlib
import inspect
import math
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from eagerflow.array.casting import cast, widened
from eagerflow.array.selecting import where
from eagerflow.core.aliases import Usually
from eagerflow.core.conversion import as_tensor
from eagerflow.core.derivatives import Gradient
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.op import Effect, Kernels, Op
from eagerflow.core.resource import Resource
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.dtypes import RESOURCE
from eagerflow.kernels import Array, cuda
from eagerflow.math.arithmetic import maximum, minimum, scalar_mul
from eagerflow.nest import Structure
from eagerflow.optimizers import builtin, proximal
from eagerflow.optimizers.optimizer import Optimizer
from eagerflow.optimizers.schedules import CustomObjects
from eagerflow.optimizers.stepper import Stepper
from eagerflow.variables.resource_ops import all_or_none
from eagerflow.variables.updates import locked
from eagerflow.variables.variable import Variable

# At zero or infinity, halving and doubling could never bring the scale back.
_LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-60, 2.0**120
# Reading the count of skips waits for the device, so it is done once in this many steps. As many
# skips in a row cause a warning. The default scale is down to 1 after only 15.
_POLL_EVERY = 32


def _all_finite(*arrays: Array) -> Array:
    arrays = tuple([y for x in arrays for y in ((x.real, x.imag) if x.dtype.kind == "c" else [x])])
    # NaN and infinity show in the extremes, and finding those allocates nothing.
    arrays = tuple([x if x.size else np.zeros(1, like=x) for x in arrays])
    finite = [
        np.isfinite(extreme.astype(np.float64)) for x in arrays for extreme in (x.min(), x.max())
    ]
    return np.stack(finite).all()


ALL_FINITE: Op[Tensor] = Op(
    "AllFinite", _all_finite, (), fast=Kernels(cuda=cuda.kernel("updates.all_finite"))
)


class _SkipWatch:
    """Warns of a long run of skipped steps. It is an op's kernel, so that replays do so too."""

    def __init__(self) -> None:
        self._steps, self._has_warned = 0, False

    def poll(self, skips: Resource, scale: Resource) -> None:
        self._steps += 1
        if self._steps % _POLL_EVERY == 0:
            count = int(skips.read())
            if count >= _POLL_EVERY and not self._has_warned:
                warnings.warn(
                    f"The last {count} steps were skipped for gradients that are not finite, and "
                    f"the loss scale is down to {float(scale.read()):g}. Scaling is not the cause: "
                    "look for NaN or infinity in the inputs or the forward pass.",
                    stacklevel=6,
                )
            self._has_warned = count >= _POLL_EVERY


POLL_SKIPS: Op[None, _SkipWatch] = Op(
    "PollSkips",
    lambda skips, scale, watch: watch.poll(skips, scale),
    [RESOURCE],
    attrs=("watch",),
    effect=Effect.EXTERNAL,
)


def _values(grad: TensorLike) -> Tensor:
    return grad.values if isinstance(grad, IndexedSlices) else as_tensor(grad)


def are_finite(grads: Iterable[Gradient]) -> Tensor:
    return ALL_FINITE.run(tuple(map(_values, grads)))


@Optimizer.register
class LossScaleOptimizer(Stepper):
    """Wraps an optimizer, for gradients of a loss that was multiplied by `loss_scale`.

    A step with a gradient that is not finite changes nothing, and halves the scale. After
    `dynamic_growth_steps` finite steps in a row, the scale doubles.

    Use `scale_loss`, then `apply_gradients`, which unscales. Or use `get_scaled_loss`, then
    `get_unscaled_gradients`, and this thread's steps take their gradients as unscaled.
    """

    def __init__(
        self,
        inner_optimizer: Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
    ) -> None:
        # `isinstance` would also accept this class, which is registered as an `Optimizer`.
        if Optimizer not in inspect.getmro(type(inner_optimizer)):
            raise TypeError(f"inner_optimizer must be an Optimizer, not {inner_optimizer!r:.80}.")
        if inner_optimizer.loss_scale_factor is not None:
            raise ValueError(
                "The inner optimizer has a fixed loss_scale_factor. Use one or the other."
            )
        if not 0 < initial_scale < math.inf or dynamic_growth_steps < 1:
            raise ValueError("initial_scale and dynamic_growth_steps must be positive and finite.")
        self.inner_optimizer = inner_optimizer
        self.initial_scale, self.dynamic_growth_steps = initial_scale, dynamic_growth_steps
        self.name = name or "loss_scale_optimizer"
        self.step_counter = Variable(0, False, name=f"{self.name}/step_counter")
        self.dynamic_scale = Variable(
            float(initial_scale), False, name=f"{self.name}/dynamic_scale"
        )
        self._skips = Variable(0, False, name=f"{self.name}/skips_in_a_row")
        self._watch = _SkipWatch()
        self._unscaled: dict[int, set[int]] = {}  # by thread: the ids of the scaled originals

    @property
    def loss_scale(self) -> Tensor:
        """The current scale."""
        return self.dynamic_scale.read_value()

    @property
    def built(self) -> bool:
        """Whether the inner optimizer is built."""
        return self.inner_optimizer.built

    @property
    def iterations(self) -> Usually[Variable]:
        """The number of updates so far. Skipped steps do not count."""
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        """The inner optimizer's learning rate. It can be set."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self.inner_optimizer.learning_rate = rate

    @property
    def variables(self) -> list[Variable]:
        """The state of the scale, then that of the inner optimizer."""
        return [self.step_counter, self.dynamic_scale, *self.inner_optimizer.variables]

    @property
    def _trained(self) -> list[Variable]:
        return self.inner_optimizer._trained

    @property
    def _unlisted(self) -> list[Variable]:
        return [self._skips]

    def _complete_slots(self) -> None:
        self.inner_optimizer._complete_slots()

    def _saved_children(self) -> Mapping[str, Structure]:
        names = "inner_optimizer", "step_counter", "dynamic_scale"
        return {"skips": self._skips, **{name: getattr(self, name) for name in names}}

    def build(self, var_list: Iterable[Variable]) -> None:
        """Builds the inner optimizer."""
        self.inner_optimizer.build(var_list)

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """See `Optimizer.finalize_variable_values`."""
        self.inner_optimizer.finalize_variable_values(var_list)

    def scale_loss(self, loss: TensorLike) -> Tensor:
        """`loss * loss_scale`, in at least float32. Call it under the tape."""
        self._unscaled.pop(threading.get_ident(), None)
        return self.get_scaled_loss(loss)

    def get_scaled_loss(self, loss: TensorLike) -> Tensor:
        """`scale_loss`, for use with `get_unscaled_gradients`."""
        wide = widened(as_tensor(loss))
        return wide * cast(self.dynamic_scale, wide.dtype)

    def get_unscaled_gradients(self, grads: Iterable[TensorLike | None]) -> list[Usually[Tensor]]:
        """The gradients divided by `loss_scale`, for use before the step. None stays None."""
        grads = list(grads)
        self._unscaled[threading.get_ident()] = {_values(g)._id for g in grads if g is not None}
        inverse = 1.0 / self.dynamic_scale

        def unscale(grad: TensorLike) -> Gradient:
            dtype = widened(_values(grad)).dtype
            return scalar_mul(cast(inverse, dtype), cast(grad, dtype))

        return [None if grad is None else unscale(grad) for grad in grads]

    def apply(
        self,
        grads: Iterable[TensorLike | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        """Takes one step if every gradient is finite, and adjusts the scale."""
        inner = self.inner_optimizer
        grads, variables = inner._checked(grads, trainable_variables)
        originals = self._unscaled.get(threading.get_ident())
        is_scaled = originals is None or originals.issuperset([_values(g)._id for g in grads])
        with locked(inner._calls._handle) if inner.use_locking else contextlib.nullcontext():
            finite = are_finite(grads)

            def step() -> None:
                inner._step(grads, variables, self.loss_scale if is_scaled else None, finite)
                self._adjust(finite)

            all_or_none(step)
        POLL_SKIPS.run((self._skips._handle, self.dynamic_scale._handle), (self._watch,))

    def _adjust(self, finite: Tensor) -> None:
        scale, streak = self.loss_scale, self.step_counter + 1
        grows = streak >= self.dynamic_growth_steps
        higher = where(grows, minimum(scale * 2.0, _HIGHEST_SCALE), scale)
        self.dynamic_scale.assign(where(finite, higher, maximum(scale * 0.5, _LOWEST_SCALE)))
        self.step_counter.assign(where(finite & ~grows, streak, 0))
        self._skips.assign(where(finite, 0, self._skips + 1))

    def get_config(self) -> dict[str, Structure]:
        """The constructor's arguments, as plain values."""
        inner = self.inner_optimizer
        return {
            "inner_optimizer": {"class_name": type(inner).__name__, "config": inner.get_config()},
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
            "name": self.name,
        }

    @classmethod
    def from_config(
        cls, config: Mapping[str, Structure], custom_objects: CustomObjects = None
    ) -> Self:
        """A new optimizer from `get_config`. `custom_objects` maps names to your own classes."""
        inner = config["inner_optimizer"]
        classes = {**vars(builtin), **vars(proximal), **(custom_objects or {})}
        found = classes.get(inner["class_name"])
        if not (isinstance(found, type) and issubclass(found, Optimizer)):
            raise ValueError(
                f"Unknown optimizer {inner['class_name']!r}: add it to custom_objects."
            )
        optimizer = found.from_config(inner["config"], custom_objects)
        return cls(**{**config, "inner_optimizer": optimizer})
