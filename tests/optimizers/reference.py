"""The optimizers and their options in plain float64, written apart from the package."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests.optimizers import table
from tests.variables import apply_table as raw

DEFAULTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "rho": 0.9, "momentum": 0.0}


def update(kind, s, g, t, lr, given):
    """Step `t`, from 1, on the state `s`: a dictionary in which a new slot is zero."""
    h = defaultdict(float, {**DEFAULTS, **given})
    b1, b2, eps = h["beta_1"], h["beta_2"], h["epsilon"]
    l1, l2 = h["l1_regularization_strength"], h["l2_regularization_strength"]

    def as_raw_op(rule, starts, **numbers):
        state = SimpleNamespace(
            **{name: s.get(name, 0 * g + start) for name, start in starts.items()}
        )
        state.var = s["var"]
        rule(state, g, SimpleNamespace(lr=lr, epsilon=eps, **{"l1": l1, "l2": l2, **numbers}))
        s.update(vars(state))

    moments = {"beta1": b1, "beta2": b2, "beta1_power": b1**t, "beta2_power": b2**t}
    match kind:
        case "SGD":
            as_raw_op(
                raw.keras_momentum, {"accum": 0}, momentum=h["momentum"], use_nesterov=h["nesterov"]
            )
        case "Adam" | "AdamW":
            as_raw_op(
                raw.adam, {"m": 0, "v": 0, **({"vhat": 0} if h["amsgrad"] else {})}, **moments
            )
        case "Adamax":
            as_raw_op(raw.ada_max, {"m": 0, "v": 0}, **moments)
        case "Adadelta":
            as_raw_op(raw.adadelta, {"accum": 0, "accum_update": 0}, rho=h["rho"])
        case "RMSprop":
            slots = {"ms": 0, "mom": 0, **({"mg": 0} if h["centered"] else {})}
            as_raw_op(raw.rms_prop, slots, rho=h["rho"], momentum=h["momentum"])
        case "Ftrl":
            as_raw_op(
                raw.ftrl,
                {"accum": 0.1, "linear": 0},
                l2=l2 + h["beta"] / (2 * lr),
                l2_shrinkage=h["l2_shrinkage_regularization_strength"],
                lr_power=given.get("learning_rate_power", -0.5),
                multiply_linear_by_lr=False,
            )
        case "ProximalGradientDescent":
            as_raw_op(raw.proximal_gradient_descent, {}, alpha=lr)
        case "ProximalAdagrad":
            as_raw_op(raw.proximal_adagrad, {"accum": 0.1})
        case "AdagradDA":
            slots = {"gradient_accumulator": 0, "gradient_squared_accumulator": 0.1}
            as_raw_op(raw.adagrad_da, slots, global_step=t)
        case "Adagrad":
            s["squares"] += g * g
            s["var"] -= lr * g / (h["initial_accumulator_value"] + s["squares"] + eps) ** 0.5
        case "Lion":
            s["var"] -= lr * np.sign(b1 * s["m"] + (1 - b1) * g)
            s["m"] = b2 * s["m"] + (1 - b2) * g
        case "Nadam":
            mu = b1 * (1 - 0.96 ** np.arange(1, t + 2) / 2)
            s["m"], s["v"] = b1 * s["m"] + (1 - b1) * g, b2 * s["v"] + (1 - b2) * g * g
            ahead = mu[-1] * s["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
            s["var"] -= lr * ahead / ((s["v"] / (1 - b2**t)) ** 0.5 + eps)


def clipped(grads, o):
    norms = [np.linalg.norm(g) for g in grads]
    if "clipnorm" in o:
        return [g * min(1, o["clipnorm"] / norm) for g, norm in zip(grads, norms, strict=True)]
    if "global_clipnorm" in o:
        return [g * min(1, o["global_clipnorm"] / np.linalg.norm(norms)) for g in grads]
    return [np.clip(g, -o.get("clipvalue", np.inf), o.get("clipvalue", np.inf)) for g in grads]


def train(name, options, lr=0.125):
    o = {**{**table.OPTIMIZERS, **table.BEYOND_KERAS}[name], **options}
    states = [defaultdict(float, var=value) for value in table.normal(0)]
    period = o.get("gradient_accumulation_steps", 1)
    for call in range(1, table.STEPS + 1):
        t = (call - 1) // period + 1
        if call % period == 0:
            window = zip(*map(table.normal, range(call - period + 1, call + 1)), strict=True)
            grads = [np.mean(each, 0) / o.get("loss_scale_factor", 1) for each in window]
            for s, g in zip(states, clipped(grads, o), strict=True):
                s["var"] = s["var"] * (1 - lr * o.get("weight_decay", 0))
                update(name.split()[0], s, g, t, lr, o)
        for s in states if o.get("use_ema") else ():
            momentum = o["ema_momentum"] if t > 1 else 0
            s["average"] = momentum * s["average"] + (1 - momentum) * s["var"]
            if t % o["ema_overwrite_frequency"] == 0:
                s["var"] = s["average"].copy()
    return [s["var"] for s in states]
