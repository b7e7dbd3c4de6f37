"""`Optimizer`: the options, state and methods that every optimizer has."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.core.aliases import Usually
from eagerflow.core.derivatives import Gradient
from eagerflow.core.op import kind_of
from eagerflow.core.tensor import Operand, Tensor, TensorLike
from eagerflow.interrupts import with_lock
from eagerflow.kernels.formulas import X
from eagerflow.kernels.rule import parameters_of
from eagerflow.nest import Structure
from eagerflow.optimizers import schedules
from eagerflow.optimizers.fusion import AVERAGE, RuleOptions, fuse
from eagerflow.optimizers.gradients import as_variables, present
from eagerflow.optimizers.options import is_clipping, is_zero, require_within
from eagerflow.optimizers.schedules import CustomObjects, LearningRate
from eagerflow.optimizers.slots import Slots
from eagerflow.optimizers.step import Step
from eagerflow.optimizers.stepper import Stepper
from eagerflow.variables import new_state
from eagerflow.variables.updates import locked
from eagerflow.variables.variable import Variable, assign_all

_id_of = operator.attrgetter("_handle._id")
_MOST_STEPS_KEPT = 64  # one for each set of variables that get gradients together


class Optimizer(Stepper):
    """The base of all optimizers. A subclass needs only a static method `update_rule`.

    `update_rule(var, *slots, grad, *hyperparameters)` is a formula over scalars that returns the
    new variable and slots. A hyperparameter is `learning_rate`, `step` (from 1), or the attribute
    of that name, which this constructor sets from its keywords or from the rule's defaults.
    Keyword-only parameters are flags that the rule may branch on. For a complex variable, a slot is
    real unless the rule stores a complex number in it.

    Args:
        learning_rate: A number, a variable, a schedule, or a function without arguments.
        weight_decay: Each step first takes `weight_decay * learning_rate` of a variable off it.
        clipnorm, global_clipnorm, clipvalue: A limit on the norm of each gradient, on that of all
            together, or on each element. At most one may be set.
        use_ema: Keep a moving average of each variable, with `ema_momentum`. It replaces the
            variable every `ema_overwrite_frequency` steps, and in `finalize_variable_values`.
        loss_scale_factor: A fixed factor that `scale_loss` applies and each step undoes.
        gradient_accumulation_steps: Update on the mean of this many gradients.
        use_locking: Steps from several threads do not interleave.
        lazy: A sparse gradient changes only its own rows, and their slots.
    """

    update_rule: Callable[..., X]
    initial_slot_values: Mapping[str, float] = {}  # by the slot's name; 0 by default

    def __init__(
        self,
        learning_rate: LearningRate | None = None,
        weight_decay: TensorLike | None = None,
        clipnorm: TensorLike | None = None,
        clipvalue: TensorLike | None = None,
        global_clipnorm: TensorLike | None = None,
        use_ema: bool = False,
        ema_momentum: TensorLike = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | Operand | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        use_locking: bool = False,
        lazy: bool = False,
        **hyperparameters: object,
    ) -> None:
        if not hasattr(self, "update_rule") or hasattr(self, "update_step"):
            raise TypeError(
                f"{type(self).__name__} must define a static method update_rule, a formula over "
                "scalars. Keras's update_step is not supported."
            )
        self.name = name or type(self).__name__.lower()
        self.weight_decay = weight_decay
        self.clipnorm, self.clipvalue, self.global_clipnorm = clipnorm, clipvalue, global_clipnorm
        self.use_ema, self.ema_momentum = use_ema, ema_momentum
        self.ema_overwrite_frequency = ema_overwrite_frequency
        self.loss_scale_factor = loss_scale_factor
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.use_locking, self.lazy = use_locking, lazy
        self._check_options()
        self._check_rule(rate_is_given=learning_rate is not None and weight_decay is None)

        self._calls = Variable(0, False, name=f"{self.name}/iteration", dtype=dtypes.int64)
        if learning_rate is None:
            learning_rate = parameters_of(self.update_rule).defaults.get("learning_rate", 0.001)
        self._learning_rate: Any = None
        self.learning_rate = learning_rate
        self._slots: Slots | None = None
        self._undecayed: list[Variable] = []
        self._undecayed_patterns: list[str] = []
        self._steps: dict[tuple[Hashable, ...], Step] = {}
        self._warned: set[int] = set()
        self._take_hyperparameters(hyperparameters)
        self._extra_state = self._own_variables()

    def _own_variables(self) -> list[Variable]:
        """Makes any state beyond the slots, which `_update_extra_state` advances."""
        return []

    def _hyperparameter_names(self) -> list[str]:
        rule = parameters_of(self.update_rule)
        return [name for name in rule.scalars + rule.flags if name not in ("learning_rate", "step")]

    def _check_rule(self, rate_is_given: bool) -> None:
        rule, title = parameters_of(self.update_rule), f"The rule of {type(self).__name__}"
        taken = set(inspect.signature(Optimizer.__init__).parameters) - {"learning_rate"}
        if clashes := sorted(taken.intersection(rule.scalars + rule.flags)):
            raise TypeError(
                f"{title} takes {clashes}, which Optimizer handles. Rename or drop them."
            )
        if {"learning_rate", "step"}.intersection(rule.flags):
            raise TypeError(f"{title} must take learning_rate and step before the `*`.")
        if rate_is_given and "learning_rate" not in rule.scalars:
            raise TypeError(
                f"{title} has no parameter learning_rate, so the rate would be ignored."
            )
        if unknown := sorted(set(self.initial_slot_values) - set(rule.states[1:])):
            raise TypeError(f"{title} has no slots {unknown}, which initial_slot_values names.")

    def _take_hyperparameters(self, given: dict[str, object]) -> None:
        names, defaults = self._hyperparameter_names(), parameters_of(self.update_rule).defaults
        if unknown := [name for name in given if name not in names]:
            hint = " The rate is called learning_rate." if "lr" in unknown else ""
            raise ValueError(f"{type(self).__name__} does not know the arguments {unknown}.{hint}")
        for name in names:
            if name in given:
                setattr(self, name, given[name])
            elif name in defaults and not hasattr(self, name):
                setattr(self, name, defaults[name])

    def _check_options(self) -> None:
        limits = self.clipnorm, self.clipvalue, self.global_clipnorm
        if len([limit for limit in limits if limit is not None]) > 1:
            raise ValueError("Only one of clipnorm, clipvalue and global_clipnorm can be set.")
        if self.lazy and (self.use_ema or self.gradient_accumulation_steps):
            raise ValueError(
                "lazy=True leaves absent rows alone, which use_ema and gradient_accumulation_steps "
                "cannot do."
            )
        require_within("ema_momentum", self.ema_momentum, 0, 1)
        for name, least in (("gradient_accumulation_steps", 2), ("ema_overwrite_frequency", 1)):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__index__") and value >= least):
                raise ValueError(f"{name} must be None or an integer from {least}, not {value!r}.")

    def _settings(self, unscale: bool, guarded: bool) -> tuple[Any, ...]:
        """The fields of `RuleOptions`. Each step reads them anew, as the user may set any."""
        formula = self.update_rule
        return (
            formula,
            tuple(map(self.__getattribute__, parameters_of(formula).flags)),
            unscale,
            self.gradient_accumulation_steps is not None,
            self.clipnorm is not None and is_clipping(self.clipnorm),
            self.global_clipnorm is not None and is_clipping(self.global_clipnorm),
            self.clipvalue is not None and is_clipping(self.clipvalue),
            self.weight_decay is not None and not is_zero(self.weight_decay),
            self.use_ema,
            self.use_ema and self.ema_overwrite_frequency is not None,
            guarded,
            self.lazy,
        )

    @property
    def built(self) -> bool:
        """Whether the optimizer knows its variables, and has made their slots."""
        return self._slots is not None

    @property
    def iterations(self) -> Usually[Variable]:
        """The number of updates so far: an int64 variable, or a tensor if gradients accumulate."""
        period = self.gradient_accumulation_steps
        return self._calls if period is None else self._calls // period

    @property
    def learning_rate(self) -> Any:
        """The rate as a variable, or the current value of a schedule. It can be set."""
        rate = self._learning_rate
        if isinstance(rate, schedules.LearningRateSchedule):
            return rate(self._calls)
        return rate() if callable(rate) else rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if callable(rate) or isinstance(rate, Variable):
            self._learning_rate = rate
        elif isinstance(self._learning_rate, schedules.LearningRateSchedule):
            raise TypeError(
                "The learning rate follows a schedule, so it cannot be set to a number."
            )
        elif isinstance(self._learning_rate, Variable):
            self._learning_rate.assign(cast(rate, self._learning_rate.dtype))
        else:
            name = f"{self.name}/learning_rate"
            self._learning_rate = Variable(cast(rate, dtypes.float32), False, name=name, shape=())

    @property
    def variables(self) -> list[Variable]:
        """All of the optimizer's state: the count of steps, the learning rate, and the slots."""
        rate = [self._learning_rate] if isinstance(self._learning_rate, Variable) else []
        return [self._calls, *rate, *self._extra_state, *(self._slots.all if self._slots else ())]

    @property
    def _trained(self) -> list[Variable]:
        return self._built_slots().trained

    def build(self, var_list: Iterable[Variable]) -> None:
        """Fixes the variables to train and makes their slots. The first step calls it."""
        with_lock(self._calls._resource.lock, self._make_slots, var_list)

    def _make_slots(self, var_list: Iterable[Variable]) -> None:
        variables = as_variables(var_list)
        if unset := [name for name in self._hyperparameter_names() if not hasattr(self, name)]:
            raise TypeError(f"The rule of {type(self).__name__} needs values for {unset}.")
        slots = self._slots or Slots(self.name, [(variable, {}) for variable in variables])
        options = RuleOptions(*self._settings(False, False))
        for variable in variables:
            fused = fuse(options._replace(is_complex=variable.dtype.is_complex))
            slots.handles(variable, fused, self.initial_slot_values)
        self._slots = slots
        new_state.announce()

    def _adopt(
        self,
        calls: Variable,
        slots: list[tuple[Variable, dict[str, Variable]]],
        extra_state: list[Variable],
        undecayed: list[Variable],
    ) -> None:
        """Replaces `build` for the Keras back end: the state lives in Keras's own variables."""
        self._calls, self._extra_state, self._undecayed = calls, extra_state, undecayed
        self._slots = Slots(self.name, slots)

    def _complete_slots(self) -> None:
        Optimizer.build(self, self._trained)  # a subclass's `build` may be meant to run only once

    def _built_slots(self) -> Slots:
        if self._slots is None:
            raise ValueError("The optimizer is not built: pass it the variables, or call build().")
        return self._slots

    def get_slot(self, var: Variable, slot_name: str) -> Variable:
        """One slot of a variable, by its name in `update_rule`."""
        slots = self._built_slots().of(var)
        if slot_name not in slots:
            raise KeyError(f"There is no slot {slot_name!r}, only {list(slots)}.")
        return slots[slot_name]

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Turns off weight decay for `var_list`, and for names matching a regex in `var_names`."""
        if self.built:
            raise ValueError("exclude_from_weight_decay must be called before the first step.")
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        self._undecayed_patterns = [re.compile(name).pattern for name in names]
        self._undecayed = [] if var_list is None else as_variables(var_list)

    def _decays(self, variable: Variable) -> bool:
        if any(each._handle is variable._handle for each in self._undecayed):
            return False
        return not any(re.search(pattern, variable.name) for pattern in self._undecayed_patterns)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """`loss * loss_scale_factor`, if that is set."""
        return loss if self.loss_scale_factor is None else loss * self.loss_scale_factor

    def apply(
        self,
        grads: Iterable[TensorLike | None],
        trainable_variables: Iterable[Variable] | None = None,
    ) -> None:
        """Takes one step. If a gradient does not fit its variable, nothing changes.

        Without `trainable_variables`, the gradients are for those given to `build`.
        """
        listed: list[Any] = list(grads)
        scale = self.loss_scale_factor
        # The fast path: an earlier step has checked these variables, and gradients of these kinds.
        if type(trainable_variables) is list and not self.use_locking:
            fields = self._settings(scale is not None, False)
            try:
                key = fields, *map(_id_of, trainable_variables), *map(kind_of, listed)
                step = self._steps[key]
            except (AttributeError, KeyError):
                pass
            else:
                return step.run(self, listed, scale, None)
        self._step(*self._checked(listed, trainable_variables), scale, None)

    def _checked(
        self, grads: Iterable[TensorLike | None], var_list: Iterable[Variable] | None
    ) -> tuple[list[Gradient], list[Variable]]:
        variables = self._built_slots().trained if var_list is None else as_variables(var_list)
        checked = present(grads, variables, self._warned)
        if self._slots is None:
            self.build(variables)
        return checked

    def _step(
        self,
        grads: list[Gradient],
        variables: list[Variable],
        scale: TensorLike | None,
        proceed: Tensor | None,
    ) -> None:
        fields = self._settings(scale is not None, proceed is not None)
        kinds = [grad._kind if isinstance(grad, Tensor) else grad.dtype for grad in grads]
        key = fields, *map(_id_of, variables), *kinds
        step = self._steps.get(key)
        if step is None:
            if len(self._steps) >= _MOST_STEPS_KEPT:
                self._steps.clear()
            self._check_options()
            options, slots = RuleOptions(*fields), self._built_slots()
            step = Step(self, self._op_name(), options, slots, grads, variables)
            new_state.announce()  # it may have made slots
            self._steps[key] = step  # last, so that Ctrl-C cannot skip the announcement
        if not self.use_locking:
            return step.run(self, grads, scale, proceed)
        with locked(self._calls._handle):  # so that no two steps get the same number
            return step.run(self, grads, scale, proceed)

    def _saved_children(self) -> Mapping[str, Structure]:
        """See `Module`. A checkpoint saves each slot under the path of its variable instead."""
        rate = self._learning_rate if isinstance(self._learning_rate, Variable) else None
        return {"iterations": self._calls, "learning_rate": rate, "state": self._extra_state}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_steps": {}}

    def _op_name(self) -> str:
        return f"ResourceApply{type(self).__name__}"

    def _update_extra_state(self, proceed: Tensor | None) -> None:
        """Runs after each step, whether or not that changed anything."""

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """With `use_ema`, replaces each variable with its moving average."""
        if self.use_ema and self._calls > 0:
            variables = as_variables(var_list)
            assign_all(variables, [cast(self.get_slot(v, AVERAGE), v.dtype) for v in variables])

    def get_config(self) -> dict[str, Structure]:
        """The constructor's arguments as they stand now, as plain values."""
        constructors = (Optimizer.__init__, type(self).__init__)
        names = [name for each in constructors for name in inspect.signature(each).parameters]
        config = {
            name: getattr(self, name)
            for name in [*names, *self._hyperparameter_names()]
            if not name.startswith("_") and hasattr(self, name)
        }
        if isinstance(self._learning_rate, schedules.LearningRateSchedule):
            config["learning_rate"] = schedules.serialize(self._learning_rate)
        return {k: v.numpy().item() if isinstance(v, Operand) else v for k, v in config.items()}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Structure], custom_objects: CustomObjects = None
    ) -> Self:
        """A new optimizer from `get_config`. `custom_objects` maps names to schedule classes."""
        arguments = dict(config)
        if isinstance(rate := arguments.get("learning_rate"), Mapping):
            arguments["learning_rate"] = schedules.deserialize(rate, custom_objects)
        return cls(**arguments)
