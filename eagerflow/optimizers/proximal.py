"""Optimizers with an L1 penalty that sets weights to exactly zero.

After its own arguments, each takes the options of `Optimizer`, in their order or by keyword.
"""

from __future__ import annotations

import math
from typing import Any, Unpack

from eagerflow.core.tensor import TensorLike
from eagerflow.kernels import formulas
from eagerflow.kernels.formulas import New, X
from eagerflow.optimizers.builtin import Accumulating
from eagerflow.optimizers.optimizer import Optimizer
from eagerflow.optimizers.options import Options, require_within
from eagerflow.optimizers.schedules import LearningRate


def _set_penalties(optimizer: Optimizer, **strengths: TensorLike) -> None:
    for kind, strength in strengths.items():
        require_within(f"{kind}_regularization_strength", strength, 0, math.inf)
        setattr(optimizer, f"{kind}_regularization_strength", strength)


class Ftrl(Accumulating):
    """Follow the regularised leader (McMahan et al., 2013).

    It computes each weight from its slots, so the first step all but discards the starting value.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: TensorLike = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: TensorLike = 0.0,
        l2_regularization_strength: TensorLike = 0.0,
        l2_shrinkage_regularization_strength: TensorLike = 0.0,
        beta: TensorLike = 0.0,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        require_within("learning_rate_power", learning_rate_power, -math.inf, 0)
        self._start_at(initial_accumulator_value)
        _set_penalties(
            self,
            l1=l1_regularization_strength,
            l2=l2_regularization_strength,
            l2_shrinkage=l2_shrinkage_regularization_strength,
        )
        self.learning_rate_power, self.beta = learning_rate_power, beta
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(
        var: X,
        accumulator: X,
        linear: X,
        grad: X,
        learning_rate: X,
        learning_rate_power: X,
        l1_regularization_strength: X,
        l2_regularization_strength: X,
        l2_shrinkage_regularization_strength: X,
        beta: X,
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        l2 = l2_regularization_strength + beta / (2 * learning_rate)
        penalties = l1_regularization_strength, l2, l2_shrinkage_regularization_strength
        return formulas.ftrl_v2(
            var, accumulator, linear, grad, learning_rate, *penalties, learning_rate_power
        )


class ProximalGradientDescent(Optimizer):
    """Gradient descent, each step followed by shrinkage (Duchi and Singer, 2009)."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        l1_regularization_strength: TensorLike = 0.0,
        l2_regularization_strength: TensorLike = 0.0,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        _set_penalties(self, l1=l1_regularization_strength, l2=l2_regularization_strength)
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(
        var: X,
        grad: X,
        learning_rate: X,
        l1_regularization_strength: X,
        l2_regularization_strength: X,
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        penalties = l1_regularization_strength, l2_regularization_strength
        return formulas.proximal_gradient_descent(var, grad, learning_rate, *penalties)


class ProximalAdagrad(Accumulating):
    """Adagrad, each step followed by shrinkage."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: TensorLike = 0.0,
        l2_regularization_strength: TensorLike = 0.0,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self._start_at(initial_accumulator_value)
        _set_penalties(self, l1=l1_regularization_strength, l2=l2_regularization_strength)
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(
        var: X,
        accumulator: X,
        grad: X,
        learning_rate: X,
        l1_regularization_strength: X,
        l2_regularization_strength: X,
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        penalties = l1_regularization_strength, l2_regularization_strength
        return formulas.proximal_adagrad(var, accumulator, grad, learning_rate, *penalties)


class AdagradDA(Accumulating):
    """Adagrad with dual averaging: each weight follows from the sum of all its gradients."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_gradient_squared_accumulator_value: float = 0.1,
        l1_regularization_strength: TensorLike = 0.0,
        l2_regularization_strength: TensorLike = 0.0,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self._start_at(initial_gradient_squared_accumulator_value)
        self.initial_gradient_squared_accumulator_value = self.initial_accumulator_value
        _set_penalties(self, l1=l1_regularization_strength, l2=l2_regularization_strength)
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(
        var: X,
        total: X,
        accumulator: X,
        grad: X,
        learning_rate: X,
        step: X,
        l1_regularization_strength: X,
        l2_regularization_strength: X,
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        penalties = l1_regularization_strength, l2_regularization_strength
        return formulas.adagrad_da(var, total, accumulator, grad, learning_rate, *penalties, step)
