"""One step of an optimizer: gathers its options and hyperparameters into a single update op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.creation import zeros
from eagerflow.array.selecting import where
from eagerflow.core.indexed_slices import IndexedSlices
from eagerflow.core.tensor import Tensor, Value
from eagerflow.kernels.formulas import X
from eagerflow.kernels.rule import Loop, parameters_of
from eagerflow.math.arithmetic import add_n
from eagerflow.math.clipping import squared_norm
from eagerflow.math.exponentials import sqrt
from eagerflow.optimizers.fusion import ACCUMULATOR, Fused, Options, fuse
from eagerflow.optimizers.gradients import Gradient, Pairs
from eagerflow.variables.updates import Update, apply_updates, pack_scalars, update_op
from eagerflow.variables.variable import Variable

if TYPE_CHECKING:
    from eagerflow.optimizers.optimizer import Optimizer


def is_on(option: Value) -> bool:
    """None and numbers up to zero turn an option off. A tensor's value is not looked at."""
    return option is not None and not (isinstance(option, int | float) and option <= 0)


def _unchanged(var: X, grad: X) -> X:
    return var


class Step:
    """`loss_scale` divides every gradient. Unless `proceed` is true, nothing changes."""

    def __init__(self, optimizer: Optimizer, loss_scale: Value, proceed: Tensor | None) -> None:
        self.optimizer = optimizer
        self.formula = optimizer.update_rule
        self.flags = tuple([getattr(optimizer, name) for name in parameters_of(self.formula).flags])
        self.options = optimizer._options(loss_scale is not None, proceed is not None)
        self.fused = fuse(self.formula, self.flags, self.options)
        self.given: dict[str, Any] = {
            "calls": optimizer._calls,
            "period": optimizer.gradient_accumulation_steps or 1,
            "learning_rate": optimizer.learning_rate,
            "loss_scale": loss_scale,
            "proceed": proceed,
        }

    def run(self, pairs: Pairs) -> None:
        """Updates the variables, and counts the step."""
        optimizer, proceed = self.optimizer, self.given["proceed"]
        constrained = [variable for _, variable in pairs if variable._constraint is not None]
        if constrained and optimizer.lazy:
            raise ValueError(f"lazy=True cannot honour the constraint of {constrained[0].name!r}.")
        updates = self._updates(pairs)
        if self.options.average and len(pairs) != len(optimizer._built_slots().trained):
            updates += self._averages_of_others(pairs)
        apply_updates(update_op(optimizer._op_name()), updates, optimizer.use_locking)
        optimizer._after_update(proceed)
        optimizer._calls.assign_add(
            optimizer._one if proceed is None else cast(proceed, dtypes.int64)
        )
        for variable in constrained:
            master: Any = getattr(variable, "_master", variable)
            allowed = master.constraint(master)
            master.assign(allowed if proceed is None else where(proceed, allowed, master))

    def _pack(self, fused: Fused) -> Tensor:
        given, optimizer = self.given, self.optimizer
        return pack_scalars(
            [given[name] if name in given else getattr(optimizer, name) for name in fused.scalars]
        )

    def _updates(self, pairs: Pairs) -> list[Update]:
        optimizer, options = self.optimizer, self.options
        slots, initial = optimizer._built_slots(), optimizer.initial_slot_values
        clips_each = is_on(optimizer.clipnorm)
        if options.clip_norm:
            self.given["norm_limit"] = (
                optimizer.clipnorm if clips_each else optimizer.global_clipnorm
            )
            if not clips_each:
                squares = [cast(self._squared_norm(*pair), dtypes.float64) for pair in pairs]
                self.given["norm"] = sqrt(add_n(squares))
        updates: list[Update] = []
        packed: dict[int, Tensor] = {}
        for grad, variable in pairs:
            fused = self.fused
            if options.decay and not optimizer._decays(variable):
                fused = fuse(self.formula, self.flags, options._replace(decay=False))
            states = slots.handles(variable, fused.slots, initial)
            if clips_each:
                self.given["norm"] = sqrt(self._squared_norm(grad, variable))
            if clips_each or id(fused) not in packed:
                packed[id(fused)] = self._pack(fused)
            scalars = packed[id(fused)]
            if isinstance(grad, IndexedSlices):
                loop = (
                    Loop.MERGED_ROWS if optimizer.lazy or fused.skips_absent_rows else Loop.ALL_ROWS
                )
                updates.append(Update(fused.rule, loop, states, grad.values, grad.indices, scalars))
            else:
                updates.append(Update(fused.rule, Loop.DENSE, states, grad, None, scalars))
        return updates

    def _squared_norm(self, grad: Gradient, variable: Variable) -> Tensor:
        """That of the gradient that the kernel clips: unscaled, and averaged if accumulated."""
        scale = self.given["loss_scale"]
        if not self.options.accumulate:
            squares = squared_norm(grad)
            return squares if scale is None else squares / cast(scale, squares.dtype) ** 2
        slots = self.optimizer._built_slots()
        slots.handles(variable, self.fused.slots, self.optimizer.initial_slot_values)
        earlier = slots.of(variable)[ACCUMULATOR]
        latest = cast(grad, earlier.dtype)._as_tensor()
        total = earlier + (latest if scale is None else latest / cast(scale, earlier.dtype))
        return squared_norm(total) / self.given["period"] ** 2

    def _averages_of_others(self, pairs: Pairs) -> list[Update]:
        """A moving average goes on moving while its variable gets no gradient."""
        on, slots = self.options, self.optimizer._built_slots()
        fused = fuse(
            _unchanged, (), Options(average=True, overwrite=on.overwrite, guarded=on.guarded)
        )
        updated, scalars = {variable._handle._id for _, variable in pairs}, self._pack(fused)
        return [
            Update(
                fused.rule,
                Loop.DENSE,
                slots.handles(variable, fused.slots, {}),
                zeros(variable._dims(), variable.dtype),
                None,
                scalars,
            )
            for variable in slots.trained
            if variable._handle._id not in updated
        ]
