"""The update rules, each written once, over scalars.

A formula takes the variable, its slots, `grad` and the hyperparameters, and returns the new
variable and slots. Keyword-only flags choose between kernels. The names are those of TensorFlow's
raw ops. What depends on hyperparameters alone is computed once, before the loop. An optimizer runs
the same formula for a complex variable, where `abs` is the magnitude and `np.sign` the phase.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from eagerflow.kernels.complex_scalars import squared_magnitude

X: TypeAlias = Any  # a number, an array, or a symbolic `Scalar`
New: TypeAlias = tuple[X, ...]


def gradient_descent(var: X, grad: X, alpha: X) -> New:
    return (var - alpha * grad,)


def proximal_gradient_descent(var: X, grad: X, alpha: X, l1: X, l2: X) -> New:
    stepped = var - alpha * grad
    shrunk = np.sign(stepped) * np.maximum(abs(stepped) - alpha * l1, 0)
    return (np.where(l1 > 0, shrunk, stepped) / (1 + alpha * l2),)


def momentum(var: X, accum: X, grad: X, lr: X, momentum: X, *, use_nesterov: bool = False) -> New:
    accum = momentum * accum + grad
    return var - lr * (grad + momentum * accum if use_nesterov else accum), accum


def keras_momentum(
    var: X, accum: X, grad: X, lr: X, momentum: X, *, use_nesterov: bool = False
) -> New:
    accum = momentum * accum - lr * grad
    return var + (momentum * accum - lr * grad if use_nesterov else accum), accum


def adagrad(var: X, accum: X, grad: X, lr: X, *, update_slots: bool = True) -> New:
    return adagrad_v2(var, accum, grad, lr, 0, update_slots=update_slots)


def adagrad_v2(var: X, accum: X, grad: X, lr: X, epsilon: X, *, update_slots: bool = True) -> New:
    if update_slots:
        accum = accum + squared_magnitude(grad)
    return var - lr * grad / (np.sqrt(accum) + epsilon), accum


def keras_adagrad(var: X, accum: X, grad: X, lr: X, epsilon: X) -> New:
    accum = accum + squared_magnitude(grad)
    return var - lr * grad / np.sqrt(accum + epsilon), accum


def proximal_adagrad(var: X, accum: X, grad: X, lr: X, l1: X, l2: X) -> New:
    accum = accum + squared_magnitude(grad)
    return *proximal_gradient_descent(var, grad, lr / np.sqrt(accum), l1, l2), accum


def adagrad_da(
    var: X,
    gradient_accumulator: X,
    gradient_squared_accumulator: X,
    grad: X,
    lr: X,
    l1: X,
    l2: X,
    global_step: X,
) -> New:
    total, squares = (
        gradient_accumulator + grad,
        gradient_squared_accumulator + squared_magnitude(grad),
    )
    shrunk = np.sign(total) * np.maximum(abs(total) - np.maximum(l1, 0) * global_step, 0)
    return -lr * shrunk / (l2 * global_step * lr + np.sqrt(squares)), total, squares


def _average(old: X, new: X, decay: X) -> X:
    return old + (new - old) * (1 - decay)


def adadelta(var: X, accum: X, accum_update: X, grad: X, lr: X, rho: X, epsilon: X) -> New:
    accum = _average(accum, squared_magnitude(grad), rho)
    update = np.sqrt((accum_update + epsilon) / (accum + epsilon)) * grad
    return var - lr * update, accum, _average(accum_update, squared_magnitude(update), rho)


def rms_prop(var: X, ms: X, mom: X, grad: X, lr: X, rho: X, momentum: X, epsilon: X) -> New:
    ms = _average(ms, squared_magnitude(grad), rho)
    mom = momentum * mom + lr * grad / np.sqrt(ms + epsilon)
    return var - mom, ms, mom


def centered_rms_prop(
    var: X, mg: X, ms: X, mom: X, grad: X, lr: X, rho: X, momentum: X, epsilon: X
) -> New:
    mg, ms = _average(mg, grad, rho), _average(ms, squared_magnitude(grad), rho)
    mom = momentum * mom + lr * grad / np.sqrt(ms - squared_magnitude(mg) + epsilon)
    return var - mom, mg, ms, mom


def ftrl(
    var: X,
    accum: X,
    linear: X,
    grad: X,
    lr: X,
    l1: X,
    l2: X,
    lr_power: X,
    *,
    multiply_linear_by_lr: bool = False,
) -> New:
    scalars = lr, l1, l2, 0, lr_power
    return ftrl_v2(var, accum, linear, grad, *scalars, multiply_linear_by_lr=multiply_linear_by_lr)


def ftrl_v2(
    var: X,
    accum: X,
    linear: X,
    grad: X,
    lr: X,
    l1: X,
    l2: X,
    l2_shrinkage: X,
    lr_power: X,
    *,
    multiply_linear_by_lr: bool = False,
) -> New:
    new_accum = accum + squared_magnitude(grad)
    pull = grad + 2 * l2_shrinkage * var
    before, after = accum**-lr_power, new_accum**-lr_power
    if multiply_linear_by_lr:
        pull, l1, l2 = pull * lr, l1 * lr, l2 * lr
    else:
        before, after = before * (1 / lr), after * (1 / lr)
    linear = linear + pull - (after - before) * var
    unclipped = (l1 * np.sign(linear) - linear) / (after + 2 * l2)
    return np.where(abs(linear) <= l1, 0, unclipped), new_accum, linear


def _adam_rate(lr: X, beta1_power: X, beta2_power: X) -> X:
    return lr * np.sqrt(1 - beta2_power) / (1 - beta1_power)


def adam(
    var: X,
    m: X,
    v: X,
    grad: X,
    beta1_power: X,
    beta2_power: X,
    lr: X,
    beta1: X,
    beta2: X,
    epsilon: X,
    *,
    use_nesterov: bool = False,
) -> New:
    m, v = _average(m, grad, beta1), _average(v, squared_magnitude(grad), beta2)
    direction = _average(m, grad, beta1) if use_nesterov else m
    rate = _adam_rate(lr, beta1_power, beta2_power)
    return var - rate * direction / (np.sqrt(v) + epsilon), m, v


def adam_with_amsgrad(
    var: X,
    m: X,
    v: X,
    vhat: X,
    grad: X,
    beta1_power: X,
    beta2_power: X,
    lr: X,
    beta1: X,
    beta2: X,
    epsilon: X,
) -> New:
    m, v = _average(m, grad, beta1), _average(v, squared_magnitude(grad), beta2)
    vhat = np.maximum(vhat, v)
    rate = _adam_rate(lr, beta1_power, beta2_power)
    return var - rate * m / (np.sqrt(vhat) + epsilon), m, v, vhat


def ada_max(
    var: X, m: X, v: X, grad: X, beta1_power: X, lr: X, beta1: X, beta2: X, epsilon: X
) -> New:
    m, v = _average(m, grad, beta1), np.maximum(beta2 * v, abs(grad))
    return var - lr / (1 - beta1_power) * m / (v + epsilon), m, v


def nadam_momentum(beta1: X, step: X) -> X:
    """Nadam's momentum rises towards `beta1` over the steps."""
    return beta1 * (1 - 0.5 * 0.96**step)


def nadam(
    var: X, m: X, v: X, grad: X, lr: X, step: X, product: X, beta1: X, beta2: X, epsilon: X
) -> New:
    """`product` is that of the momenta of all earlier steps."""
    now, later = nadam_momentum(beta1, step), nadam_momentum(beta1, step + 1)
    m, v = _average(m, grad, beta1), _average(v, squared_magnitude(grad), beta2)
    direction = later / (1 - product * now * later) * m + (1 - now) / (1 - product * now) * grad
    return var - lr * direction / (np.sqrt(v * (1 / (1 - beta2**step))) + epsilon), m, v


def lion(var: X, m: X, grad: X, lr: X, beta1: X, beta2: X) -> New:
    return var - lr * np.sign(_average(m, grad, beta1)), _average(m, grad, beta2)


def add_sign(var: X, m: X, grad: X, lr: X, alpha: X, sign_decay: X, beta: X) -> New:
    m = _average(m, grad, beta)
    return var - lr * (alpha + sign_decay * np.sign(grad) * np.sign(m)) * grad, m


def power_sign(var: X, m: X, grad: X, lr: X, logbase: X, sign_decay: X, beta: X) -> New:
    m = _average(m, grad, beta)
    agreement, factor = np.sign(grad) * np.sign(m), np.exp(logbase * sign_decay)
    # factor ** agreement, which is -1, 0 or 1, without an exponential in the loop.
    scale = np.where(agreement > 0, factor, np.where(agreement < 0, 1 / factor, 1 + agreement))
    return var - lr * scale * grad, m
