"""Every optimizer and option, and a run of several steps that either framework can make."""

import numpy as np

OPTIMIZERS = {
    "SGD": {},
    "SGD momentum": {"momentum": 0.8},
    "SGD nesterov": {"momentum": 0.8, "nesterov": True},
    "Adam": {},
    "Adam amsgrad": {"amsgrad": True, "beta_2": 0.5, "epsilon": 0.1},
    "AdamW": {"weight_decay": 0.3},
    "Adamax": {"beta_2": 0.8},
    "Nadam": {"beta_1": 0.8},
    "Adagrad": {"initial_accumulator_value": 0.3, "epsilon": 0.1},
    "Adadelta": {"rho": 0.8, "epsilon": 0.1},
    "RMSprop": {"epsilon": 0.1},
    "RMSprop momentum": {"momentum": 0.7},
    "RMSprop centered": {"centered": True},
    "RMSprop centered momentum": {"centered": True, "momentum": 0.7},
    "Ftrl": {},
    "Ftrl penalised": {
        "learning_rate_power": -0.3,
        "l1_regularization_strength": 0.3,
        "l2_regularization_strength": 0.2,
        "l2_shrinkage_regularization_strength": 0.1,
        "beta": 0.4,
    },
    "Lion": {"beta_2": 0.8},
}
_PENALTIES = {"l1_regularization_strength": 0.3, "l2_regularization_strength": 0.2}
BEYOND_KERAS = dict.fromkeys(
    ["ProximalGradientDescent", "ProximalAdagrad", "AdagradDA"], _PENALTIES
)
OPTIONS = {
    "plain": {},
    "weight_decay": {"weight_decay": 0.2},
    "clipnorm": {"clipnorm": 1.5},
    "global_clipnorm": {"global_clipnorm": 2.5},
    "clipvalue": {"clipvalue": 0.5},
    "ema": {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
    "accumulation": {"gradient_accumulation_steps": 3},
    "together": {
        "weight_decay": 0.2,
        "global_clipnorm": 0.4,
        "loss_scale_factor": 4.0,
        "gradient_accumulation_steps": 2,
        "use_ema": True,
        "ema_momentum": 0.7,
        "ema_overwrite_frequency": 2,
    },
}
SHAPES = [(6, 3), (3,)]
STEPS = 7


def make(tf, name, options=(), learning_rate=0.125):
    arguments = {**{**OPTIMIZERS, **BEYOND_KERAS}[name], **dict(options)}
    return getattr(tf.optimizers, name.split()[0])(learning_rate, **arguments)


def normal(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in shapes]


def variables_of(tf, dtype, **options):
    make_variable = getattr(tf.keras, "Variable", tf.Variable)
    return [make_variable(tf.cast(value, dtype), dtype=dtype, **options) for value in normal(0)]


def train(tf, optimizer, dtype, gradients=normal, **options):
    """The variables after `STEPS` steps. `gradients(step)` gives a list for each."""
    variables = variables_of(tf, dtype, **options)
    for step in range(1, STEPS + 1):
        grads = [g if g is None else tf.cast(g, dtype) for g in gradients(step)]
        optimizer.apply_gradients(zip(grads, variables, strict=True))
    return variables


SCHEDULES = [
    ("ExponentialDecay", (0.5, 4, 0.3), lambda t: 0.5 * 0.3 ** (t / 4)),
    ("ExponentialDecay", (0.5, 4, 0.3, True), lambda t: 0.5 * 0.3 ** (t // 4)),
    ("InverseTimeDecay", (0.5, 4, 0.3), lambda t: 0.5 / (1 + 0.3 * t / 4)),
    ("InverseTimeDecay", (0.5, 4, 0.3, True), lambda t: 0.5 / (1 + 0.3 * (t // 4))),
    (
        "PiecewiseConstantDecay",
        ([2, 5], [0.5, 0.2, 0.1]),
        lambda t: [0.5, 0.2, 0.1][(t > 2) + (t > 5)],
    ),
    ("PolynomialDecay", (0.5, 8, 0.1, 2.0), lambda t: 0.1 + 0.4 * max(1 - t / 8, 0) ** 2),
    ("PolynomialDecay", (0.5, 8, 0.1, 1.0, True), lambda t: 0.5 - 0.4 * t / (8 if t <= 8 else 16)),
    ("CosineDecay", (0.5, 8, 0.2), lambda t: 0.1 + 0.4 * np.cos(np.pi * min(t, 8) / 16) ** 2),
    (
        "CosineDecay",
        (0.1, 8, 0.0, "warm", 0.5, 4),
        lambda t: 0.1 + 0.1 * t if t < 4 else 0.5 * np.cos(np.pi * min(t - 4, 8) / 16) ** 2,
    ),
    ("CosineDecayRestarts", (0.5, 4, 1.0), lambda t: 0.5 * np.cos(np.pi * (t % 4) / 8) ** 2),
    (
        "CosineDecayRestarts",
        (0.5, 5, 2.0, 0.5),
        lambda t: (
            0.5 * np.cos(np.pi * t / 10) ** 2 if t < 5 else 0.25 * np.cos(np.pi * (t - 5) / 20) ** 2
        ),
    ),
]
