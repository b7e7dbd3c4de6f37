"""Every apply op, with its rule in plain float64, written apart from the package's formulas."""

import itertools
from types import SimpleNamespace

import numpy as np

from tests.helpers import numpy_dtype, wide


def soft_threshold(x, amount):
    return np.where(x > amount, x - amount, np.where(x < -amount, x + amount, 0))


def gradient_descent(s, g, h):
    s.var -= h.alpha * g


def proximal_gradient_descent(s, g, h):
    s.var = soft_threshold(s.var - h.alpha * g, h.alpha * h.l1) / (1 + h.alpha * h.l2)


def momentum(s, g, h):
    s.accum = s.accum * h.momentum + g
    s.var -= g * h.lr + s.accum * h.momentum * h.lr if h.use_nesterov else s.accum * h.lr


def keras_momentum(s, g, h):
    s.accum = s.accum * h.momentum - g * h.lr
    s.var += s.accum * h.momentum - g * h.lr if h.use_nesterov else s.accum


def adagrad(s, g, h):
    s.accum += g * g * h.update_slots
    s.var -= h.lr * g / (s.accum**0.5 + getattr(h, "epsilon", 0))


def proximal_adagrad(s, g, h):
    s.accum += g * g
    rate = h.lr * s.accum**-0.5
    s.var = soft_threshold(s.var - rate * g, rate * h.l1) / (1 + rate * h.l2)


def adagrad_da(s, g, h):
    s.gradient_accumulator += g
    s.gradient_squared_accumulator += g * g
    mean = soft_threshold(s.gradient_accumulator / h.global_step, h.l1)
    s.var = -mean / (h.l2 + s.gradient_squared_accumulator**0.5 / (h.global_step * h.lr))


def adadelta(s, g, h):
    s.accum = h.rho * s.accum + (1 - h.rho) * g * g
    update = g * (s.accum_update + h.epsilon) ** 0.5 * (s.accum + h.epsilon) ** -0.5
    s.accum_update = h.rho * s.accum_update + (1 - h.rho) * update * update
    s.var -= h.lr * update


def rms_prop(s, g, h):
    s.ms = h.rho * s.ms + (1 - h.rho) * g * g
    if hasattr(s, "mg"):
        s.mg = h.rho * s.mg + (1 - h.rho) * g
    s.mom = h.momentum * s.mom + h.lr * g * (s.ms - getattr(s, "mg", 0) ** 2 + h.epsilon) ** -0.5
    s.var -= s.mom


def ftrl(s, g, h):
    unit = h.lr if h.multiply_linear_by_lr else 1
    sigma = ((s.accum + g * g) ** -h.lr_power - s.accum**-h.lr_power) / h.lr
    s.linear += unit * (g + 2 * getattr(h, "l2_shrinkage", 0) * s.var - sigma * s.var)
    s.accum += g * g
    s.var = -soft_threshold(s.linear / unit, h.l1) / (s.accum**-h.lr_power / h.lr + 2 * h.l2)


def adam(s, g, h):
    s.m = h.beta1 * s.m + (1 - h.beta1) * g
    s.v = second = h.beta2 * s.v + (1 - h.beta2) * g * g
    if hasattr(s, "vhat"):
        s.vhat = second = np.maximum(s.vhat, s.v)
    first = h.beta1 * s.m + (1 - h.beta1) * g if getattr(h, "use_nesterov", False) else s.m
    s.var -= (
        h.lr * (1 - h.beta2_power) ** 0.5 / (1 - h.beta1_power) * first / (second**0.5 + h.epsilon)
    )


def ada_max(s, g, h):
    s.m = h.beta1 * s.m + (1 - h.beta1) * g
    s.v = np.maximum(h.beta2 * s.v, np.abs(g))
    s.var -= h.lr * s.m / ((1 - h.beta1_power) * (s.v + h.epsilon))


def add_sign(s, g, h):
    s.m = h.beta * s.m + (1 - h.beta) * g
    s.var -= h.lr * g * (h.alpha + h.sign_decay * np.sign(g * s.m))


def power_sign(s, g, h):
    s.m = h.beta * s.m + (1 - h.beta) * g
    s.var -= h.lr * g * np.exp(h.logbase * h.sign_decay * np.sign(g * s.m))


_EITHER = [False, True]
_PENALTIES = {"l1": [0.0, 0.25], "l2": [0.5]}
_MOMENTUM = {"lr": [0.25], "momentum": [0.75], "use_nesterov": _EITHER}
_RMS = {"lr": [0.25], "rho": [0.75], "momentum": [0.5], "epsilon": [0.125]}
_FTRL = {"lr": [0.25], **_PENALTIES, "lr_power": [-0.5, -0.25], "multiply_linear_by_lr": _EITHER}
_ADAM = {"beta1_power": [0.5], "lr": [0.25], "beta1": [0.75], "beta2": [0.875], "epsilon": [0.125]}
_SIGN = {"lr": [0.25], "sign_decay": [0.75], "beta": [0.875]}
# The rule, the slots, and the values to try for each hyperparameter and attribute.
APPLY_OPS = {
    "GradientDescent": (gradient_descent, "", {"alpha": [0.25]}),
    "ProximalGradientDescent": (proximal_gradient_descent, "", {"alpha": [0.25], **_PENALTIES}),
    "Momentum": (momentum, "accum", _MOMENTUM),
    "KerasMomentum": (keras_momentum, "accum", _MOMENTUM),
    "Adagrad": (adagrad, "accum", {"lr": [0.25], "update_slots": _EITHER}),
    "AdagradV2": (adagrad, "accum", {"lr": [0.25], "epsilon": [0.125], "update_slots": _EITHER}),
    "ProximalAdagrad": (proximal_adagrad, "accum", {"lr": [0.25], **_PENALTIES}),
    "AdagradDA": (
        adagrad_da,
        "gradient_accumulator gradient_squared_accumulator",
        {"lr": [0.25], **_PENALTIES, "global_step": [3]},
    ),
    "Adadelta": (adadelta, "accum accum_update", {"lr": [0.25], "rho": [0.75], "epsilon": [0.125]}),
    "RMSProp": (rms_prop, "ms mom", _RMS),
    "CenteredRMSProp": (rms_prop, "mg ms mom", _RMS),
    "Ftrl": (ftrl, "accum linear", _FTRL),
    "FtrlV2": (ftrl, "accum linear", {**_FTRL, "l2_shrinkage": [0.125]}),
    "Adam": (adam, "m v", {**_ADAM, "beta2_power": [0.75], "use_nesterov": _EITHER}),
    "AdamWithAmsgrad": (adam, "m v vhat", {**_ADAM, "beta2_power": [0.75]}),
    "AdaMax": (ada_max, "m v", _ADAM),
    "AddSign": (add_sign, "m", {**_SIGN, "alpha": [1.5]}),
    "PowerSign": (power_sign, "m", {**_SIGN, "logbase": [0.5]}),
}
FORMS = [(kind, False) for kind in APPLY_OPS] + [(kind, True) for kind in list(APPLY_OPS)[1:13]]
SHAPE = (5, 19)  # wider than a vector register, and no multiple of one


def settings_of(kind):
    choices = APPLY_OPS[kind][2]
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


def start_of(kind, dtype):
    rng = np.random.default_rng(0)
    names = ["var", *APPLY_OPS[kind][1].split()]
    return {name: rng.uniform(0.5, 0.7, SHAPE).astype(numpy_dtype(dtype)) for name in names}


def steps_of(dtype, rows):
    """Three gradients. `rows` is None for dense ones."""
    rng = np.random.default_rng(1)
    shape = SHAPE if rows is None else (len(rows), SHAPE[1])
    return [rng.normal(size=shape).astype(numpy_dtype(dtype)) for _ in range(3)]


def call(tf, kind, variables, grad, rows, settings, prefix="Resource"):
    op = getattr(tf.raw_ops, f"{prefix}{'' if rows is None else 'Sparse'}Apply{kind}")
    arguments = {name: v.handle if prefix else v for name, v in variables.items()}
    arguments["delta" if "Descent" in kind and rows is None else "grad"] = grad
    if rows is not None:
        arguments["indices"] = rows
    return op(**{**arguments, **settings})


def run(tf, kind, dtype, rows, settings, prefix="Resource"):
    variables = {name: tf.Variable(value) for name, value in start_of(kind, dtype).items()}
    for grad in steps_of(dtype, rows):
        call(tf, kind, variables, tf.constant(grad), rows, settings, prefix)
    return variables


def expected(kind, dtype, rows, settings):
    """In float64, but rounded to `dtype` whenever a kernel stores."""
    states = start_of(kind, dtype)
    for grad in steps_of(dtype, rows):
        for where, g in [(..., grad)] if rows is None else zip(rows, grad, strict=True):
            s = SimpleNamespace(**{name: wide(state[where]) for name, state in states.items()})
            APPLY_OPS[kind][0](s, wide(g), SimpleNamespace(**settings))
            for name, state in states.items():
                state[where] = getattr(s, name)
    return states
