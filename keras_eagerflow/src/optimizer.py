"""Runs Keras's built-in optimizers as one fused op, on Keras's own slots."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence

import eagerflow as tf
from eagerflow.core.derivatives import Gradient
from eagerflow.core.interpreters import only
from eagerflow.optimizers.loss_scale import are_finite
from eagerflow.optimizers.optimizer import Optimizer
from keras_eagerflow.src import private
from keras_eagerflow.src.ops.conversion import convert_to_tensor
from keras_eagerflow.src.private import Keras

_OPTIONS = """weight_decay clipnorm clipvalue global_clipnorm use_ema ema_momentum
    ema_overwrite_frequency loss_scale_factor gradient_accumulation_steps""".split()


def _key_of(variable: Keras) -> int:
    """The same for a Keras variable and its master, which is what a tape says it has watched."""
    master = getattr(variable, "master", variable)
    return id(variable if master is None else master)


def _masters(variables: Iterable[tf.Variable]) -> list[tf.Variable]:
    return [each._master_copy() if isinstance(each, tf.Variable) else each for each in variables]


class _Fused:
    """The eagerflow optimizer that takes the steps of one of Keras's, on that one's variables."""

    def __init__(self, optimizer: Keras, rule: str) -> None:
        kind, entries = getattr(tf.optimizers, rule), private.slots_of(optimizer, rule)
        arguments = inspect.signature(kind).parameters
        self._names = [x for x in arguments if x != "learning_rate" and hasattr(optimizer, x)]
        with only(()):  # no tape or trace should see its own variables, which it never uses
            self.ours: Optimizer = kind(**{name: getattr(optimizer, name) for name in self._names})
        self.ours._adopt(
            private.step_count(optimizer).master,
            [(v._master_copy(), {k: x.master for k, x in slots.items()}) for v, slots in entries],
            [private.momentum_product(optimizer).master] if rule == "Nadam" else [],
            [v for v, _ in entries if not private.decays(optimizer, v)],
        )

    def in_step_with(self, optimizer: Keras) -> Optimizer:
        """Copies the settings of Keras's optimizer, since a callback may have changed any."""
        vars(self.ours).update({x: getattr(optimizer, x) for x in (*self._names, *_OPTIONS)})
        self.ours.ema_overwrite_frequency = optimizer.ema_overwrite_frequency or None
        self.ours.gradient_accumulation_steps = optimizer.gradient_accumulation_steps or None
        rate = optimizer.learning_rate
        self.ours.learning_rate = (
            rate._master_copy() if isinstance(rate, tf.Variable) else lambda: rate
        )
        return self.ours


def _fused_for(optimizer: Keras) -> Optimizer | None:
    """The fused form of a Keras optimizer, or None if Keras's own step must run."""
    if private.in_stateless_scope() or not optimizer.built:
        return None
    if "fused_step" not in vars(optimizer):
        rule, trained = private.builtin_rule_of(optimizer), private.trained_by(optimizer)
        is_plain = not any(getattr(each, "overwrite_with_gradient", False) for each in trained)
        optimizer.__dict__["fused_step"] = _Fused(optimizer, rule) if rule and is_plain else None
    return optimizer.fused_step and optimizer.fused_step.in_step_with(optimizer)


def _as_gradients(
    grads: Iterable[Keras], variables: Sequence[tf.Variable]
) -> list[Gradient | None]:
    """As in Keras, a gradient of another dtype is cast."""
    grads = list(grads)
    if len(grads) != len(variables):
        raise ValueError(f"There are {len(grads)} gradients for {len(variables)} variables.")
    return [
        g if g is None or isinstance(g, tf.IndexedSlices) else convert_to_tensor(g, v.dtype)
        for g, v in zip(grads, variables, strict=True)
    ]


def _apply(
    self: Keras, grads: Sequence[Keras], trainable_variables: Iterable[Keras] | None = None
) -> None:
    """Takes one step. See `keras.optimizers.Optimizer.apply`."""
    variables = None if trainable_variables is None else list(trainable_variables)
    if variables and len(grads) and not self.built:
        with private.name_scope(self.name, caller=self):
            self.build(variables)
        self.built = True
    if len(grads) and (fused := _fused_for(self)) is not None:
        masters = _masters(private.trained_by(self) if variables is None else variables)
        fused.apply(_as_gradients(grads, masters), masters)
    else:
        dense = [g if g is None else convert_to_tensor(g) for g in grads]
        private.BaseOptimizer.apply(self, dense, variables)


def _apply_scaled(self: Keras, grads: Sequence[Keras], variables: Sequence[Keras] | None) -> bool:
    """A `LossScaleOptimizer`'s step without a branch: the fused op skips itself."""
    if (fused := _fused_for(self.inner_optimizer)) is None:
        return False
    masters = _masters(variables or private.trained_by(self))
    present, masters = fused._checked(_as_gradients(grads, masters), masters)
    is_finite, scale = are_finite(present), convert_to_tensor(self.dynamic_scale)
    fused._step(present, masters, scale, is_finite)
    count = convert_to_tensor(self.step_counter) + 1
    grows = count == self.dynamic_growth_steps
    self.dynamic_scale.assign(scale * tf.where(is_finite, tf.where(grows, 2.0, 1.0), 0.5))
    self.step_counter.assign(tf.where(is_finite & ~grows, count, 0))
    return True


def install() -> None:
    private.take_over_optimizers(_key_of, _apply, _apply_scaled)
    # For `train.Checkpoint`. The name is part of its format.
    for kind in private.BackendOptimizer, private.Metric:
        kind._saved_children = lambda self: {"variables": list(self.variables)}
