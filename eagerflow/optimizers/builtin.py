"""The optimizers of Keras 3, each on a formula of `kernels.formulas`.

After its own arguments, each takes the options of `Optimizer`, in their order or by keyword.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack

from eagerflow import dtypes
from eagerflow.array.casting import cast
from eagerflow.array.selecting import where
from eagerflow.core.tensor import Tensor, TensorLike
from eagerflow.kernels import formulas
from eagerflow.kernels.formulas import New, X
from eagerflow.optimizers.optimizer import Optimizer
from eagerflow.optimizers.options import NUMBERS, CommonOptions, Options, require_within
from eagerflow.optimizers.schedules import LearningRate
from eagerflow.variables.variable import Variable

Formula = Callable[..., New]


def _descent(var: X, grad: X, learning_rate: X) -> New:
    return formulas.gradient_descent(var, grad, learning_rate)


def _momentum(
    var: X, velocity: X, grad: X, learning_rate: X, momentum: X, *, nesterov: bool
) -> New:
    return formulas.keras_momentum(
        var, velocity, grad, learning_rate, momentum, use_nesterov=nesterov
    )


def _needs_slot(momentum: TensorLike, ever_used: bool) -> bool:
    """A momentum that falls to zero keeps its slot up to date, for when it rises again."""
    return ever_used or not isinstance(momentum, NUMBERS) or momentum != 0


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    _has_momentum = False

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: TensorLike = 0.0,
        nesterov: bool = False,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        require_within("momentum", momentum, 0, 1)
        self.momentum, self.nesterov = momentum, nesterov
        super().__init__(learning_rate, *options, **named_options)

    @property
    def update_rule(self) -> Formula:  # type: ignore[override]
        """The formula for the current options."""
        self._has_momentum = _needs_slot(self.momentum, self._has_momentum)
        return _momentum if self._has_momentum else _descent

    def _op_name(self) -> str:
        if self._has_momentum:
            return "ResourceApplyKerasMomentum"
        return "ResourceApplyGradientDescent"


def _adam(
    var: X, m: X, v: X, grad: X, learning_rate: X, step: X, beta_1: X, beta_2: X, epsilon: X
) -> New:
    powers = beta_1**step, beta_2**step
    return formulas.adam(var, m, v, grad, *powers, learning_rate, beta_1, beta_2, epsilon)


def _amsgrad(
    var: X,
    m: X,
    v: X,
    vhat: X,
    grad: X,
    learning_rate: X,
    step: X,
    beta_1: X,
    beta_2: X,
    epsilon: X,
) -> New:
    scalars = beta_1**step, beta_2**step, learning_rate, beta_1, beta_2, epsilon
    return formulas.adam_with_amsgrad(var, m, v, vhat, grad, *scalars)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with `epsilon` outside the bias correction, as in Keras."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: TensorLike = 0.9,
        beta_2: TensorLike = 0.999,
        epsilon: TensorLike = 1e-7,
        amsgrad: bool = False,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self.beta_1, self.beta_2, self.epsilon, self.amsgrad = beta_1, beta_2, epsilon, amsgrad
        super().__init__(learning_rate, *options, **named_options)

    @property
    def update_rule(self) -> Formula:  # type: ignore[override]
        """The formula for the current options."""
        return _amsgrad if self.amsgrad else _adam

    def _op_name(self) -> str:
        return "ResourceApplyAdamWithAmsgrad" if self.amsgrad else "ResourceApplyAdam"


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: TensorLike = 0.004,
        beta_1: TensorLike = 0.9,
        beta_2: TensorLike = 0.999,
        epsilon: TensorLike = 1e-7,
        amsgrad: bool = False,
        *options: Any,
        **named_options: Unpack[CommonOptions],
    ) -> None:
        if weight_decay is None:
            raise ValueError("AdamW needs a weight_decay. Without one, use Adam.")
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay, *options, **named_options
        )


class _TwoMoments(Optimizer):
    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: TensorLike = 0.9,
        beta_2: TensorLike = 0.999,
        epsilon: TensorLike = 1e-7,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        super().__init__(learning_rate, *options, **named_options)


class Adamax(_TwoMoments):
    """Adam with a running maximum in place of the second moment."""

    @staticmethod
    def update_rule(
        var: X, m: X, v: X, grad: X, learning_rate: X, step: X, beta_1: X, beta_2: X, epsilon: X
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        return formulas.ada_max(
            var, m, v, grad, beta_1**step, learning_rate, beta_1, beta_2, epsilon
        )


class Nadam(_TwoMoments):
    """Adam with Nesterov momentum (Dozat, 2016)."""

    @staticmethod
    def update_rule(
        var: X,
        m: X,
        v: X,
        grad: X,
        learning_rate: X,
        step: X,
        _product: X,
        beta_1: X,
        beta_2: X,
        epsilon: X,
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        return formulas.nadam(
            var, m, v, grad, learning_rate, step, _product, beta_1, beta_2, epsilon
        )

    def _own_variables(self) -> list[Variable]:
        return [Variable(1.0, False, name=f"{self.name}/momentum_product", dtype="float64")]

    @property
    def _product(self) -> Variable:
        return self._extra_state[0]

    def _update_extra_state(self, proceed: Tensor | None) -> None:
        step = cast(self.iterations, dtypes.float64)
        factor = formulas.nadam_momentum(cast(self.beta_1, dtypes.float64), step)
        if period := self.gradient_accumulation_steps:
            factor = where(self._calls % period == 0, factor, 1.0)
        if proceed is not None:
            factor = where(proceed, factor, 1.0)
        self._product.assign(self._product * cast(factor, self._product.dtype))


class Accumulating(Optimizer):
    """An optimizer whose slot `accumulator` sums squared gradients, from a positive start."""

    initial_accumulator_value: float

    @property
    def initial_slot_values(self) -> dict[str, float]:  # type: ignore[override]
        """Where the slots start."""
        return {"accumulator": self.initial_accumulator_value}

    def _start_at(self, value: float) -> None:
        require_within("The initial accumulator value", value, 0, math.inf)
        self.initial_accumulator_value = value


class Adagrad(Accumulating):
    """Adagrad (Duchi, Hazan and Singer, 2011), with `epsilon` under the root, as in Keras."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: TensorLike = 1e-7,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self._start_at(initial_accumulator_value)
        self.epsilon = epsilon
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(var: X, accumulator: X, grad: X, learning_rate: X, epsilon: X) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        return formulas.keras_adagrad(var, accumulator, grad, learning_rate, epsilon)


class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012)."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: TensorLike = 0.95,
        epsilon: TensorLike = 1e-7,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self.rho, self.epsilon = rho, epsilon
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(
        var: X, accum: X, accum_update: X, grad: X, learning_rate: X, rho: X, epsilon: X
    ) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        return formulas.adadelta(var, accum, accum_update, grad, learning_rate, rho, epsilon)


def _rms(var: X, ms: X, grad: X, learning_rate: X, rho: X, epsilon: X) -> New:
    return formulas.rms_prop(var, ms, 0, grad, learning_rate, rho, 0, epsilon)[:2]


def _rms_momentum(
    var: X, ms: X, mom: X, grad: X, learning_rate: X, rho: X, momentum: X, epsilon: X
) -> New:
    return formulas.rms_prop(var, ms, mom, grad, learning_rate, rho, momentum, epsilon)


def _centered(var: X, mg: X, ms: X, grad: X, learning_rate: X, rho: X, epsilon: X) -> New:
    return formulas.centered_rms_prop(var, mg, ms, 0, grad, learning_rate, rho, 0, epsilon)[:3]


def _centered_momentum(
    var: X, mg: X, ms: X, mom: X, grad: X, learning_rate: X, rho: X, momentum: X, epsilon: X
) -> New:
    return formulas.centered_rms_prop(var, mg, ms, mom, grad, learning_rate, rho, momentum, epsilon)


class RMSprop(Optimizer):
    """Divides each gradient by its running root mean square, or if `centered` by its deviation."""

    _has_momentum = False

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: TensorLike = 0.9,
        momentum: TensorLike = 0.0,
        epsilon: TensorLike = 1e-7,
        centered: bool = False,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        self.rho, self.momentum, self.epsilon, self.centered = rho, momentum, epsilon, centered
        super().__init__(learning_rate, *options, **named_options)

    @property
    def update_rule(self) -> Formula:  # type: ignore[override]
        """The formula for the current options."""
        self._has_momentum = _needs_slot(self.momentum, self._has_momentum)
        if self.centered:
            return _centered_momentum if self._has_momentum else _centered
        return _rms_momentum if self._has_momentum else _rms


class Lion(Optimizer):
    """Lion (Chen et al., 2023): steps of one size, along the sign of the momentum."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: TensorLike = 0.9,
        beta_2: TensorLike = 0.99,
        *options: Any,
        **named_options: Unpack[Options],
    ) -> None:
        require_within("beta_1", beta_1, math.ulp(0), 1)
        self.beta_1, self.beta_2 = beta_1, beta_2
        super().__init__(learning_rate, *options, **named_options)

    @staticmethod
    def update_rule(var: X, m: X, grad: X, learning_rate: X, beta_1: X, beta_2: X) -> New:
        """One step for one element: returns the new variable, and then its slots."""
        return formulas.lion(var, m, grad, learning_rate, beta_1, beta_2)
