"""What is timed: the inputs, which every framework shares."""

import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 1e-3
EPSILON = 1e-7
DROPOUT = 0.1


class Workload(NamedTuple):
    """`program` names a function in each framework's module, which takes `inputs(*args)`."""

    program: str
    args: tuple[Any, ...]


WORKLOADS = {
    "chain": Workload("chain", (100, 16)),
    "small MLP": Workload("mlp", ((64, 64, 64, 10), 32)),
    "medium MLP": Workload("mlp", ((784, 256, 128, 10), 128)),
    "large MLP": Workload("mlp", ((1024, 1024, 1024, 10), 512)),
    "CNN": Workload("cnn", (28, (1, 32, 64), 64)),
    "transformer": Workload("transformer", (2, 64, 4, 32, 16)),
    "Adam 16M": Workload("adam", (1 << 24,)),
    "sparse Adagrad": Workload("sparse_adagrad", (1_000_000, 64, 4096)),
    "physics-informed": Workload("physics", ((2, 32, 32, 32, 1), 256)),
    "jacobian": Workload("jacobian", ((100, 64, 64, 100), 1)),
    "per-example gradients": Workload("per_example", ((64, 64, 64, 10), 128)),
    "Hessian": Workload("hessian", ((100, 64, 64, 1), 1)),
    "neural ODE": Workload("neural_ode", ((2, 32, 2), 16, 40)),
    "HMC": Workload("hmc", (200, 8, 10)),
    "decoding": Workload("decoding", (2, 64, 4, 32, 1)),
}
# Images have 33 pixels a side, so that Keras and PyTorch pad a strided window alike.
MODELS = {
    "ResNet": Workload("model", ("resnet", [[16, 32, 64], 3], [32, 33, 33, 3])),
    "separable": Workload("model", ("separable", [[32, 64, 64, 128, 128]], [32, 33, 33, 3])),
    "GPT": Workload("model", ("gpt", [3, 192, 6], [8, 128])),
    "LSTM": Workload("model", ("recurrent", ["LSTM", 150], [32, 64])),
    "GRU": Workload("model", ("recurrent", ["GRU", 150], [32, 64])),
    "graph network": Workload("model", ("graph", [64, 80_000], [8000, 64])),
}
OTHER_MODELS = {
    "ResNet 24-48, batch 20": Workload("model", ("resnet", [[24, 48], 2], [20, 41, 41, 3])),
    "separable 24 to 96": Workload("model", ("separable", [[24, 48, 72, 96]], [20, 49, 49, 3])),
    "GPT 2 x 240 wide, 100 tokens": Workload("model", ("gpt", [2, 240, 5], [12, 100])),
    "LSTM 220, batch 20": Workload("model", ("recurrent", ["LSTM", 220], [20, 90])),
    "GRU 100, batch 50": Workload("model", ("recurrent", ["GRU", 100], [50, 40])),
    "graph network 100 wide": Workload("model", ("graph", [100, 30_000], [5000, 100])),
}
# These show whether the kernels are tuned to the shapes above alone.
NEARBY = {
    "chain 60 x 50": Workload("chain", (60, 50)),
    "MLP 50-70-70-7, batch 24": Workload("mlp", ((50, 70, 70, 7), 24)),
    "MLP 700-300-100-12, batch 100": Workload("mlp", ((700, 300, 100, 12), 100)),
    "MLP 900-1200-1000-20, batch 400": Workload("mlp", ((900, 1200, 1000, 20), 400)),
    "CNN 3-24-48 on 32 x 32, batch 50": Workload("cnn", (32, (3, 24, 48), 50)),
    "transformer 3 x 96 wide, 50 tokens": Workload("transformer", (3, 96, 6, 50, 12)),
    "Adam 10M": Workload("adam", (10_000_003,)),
    "sparse Adagrad 700k x 100": Workload("sparse_adagrad", (700_000, 100, 3000)),
    "physics-informed 2-50-50-1, 1,000 points": Workload("physics", ((2, 50, 50, 1), 1000)),
    "jacobian 80-128-120": Workload("jacobian", ((80, 128, 120), 1)),
    "per-example gradients 30-100-5, batch 500": Workload("per_example", ((30, 100, 5), 500)),
    "Hessian 250-40-1": Workload("hessian", ((250, 40, 1), 1)),
    "neural ODE 3-20-20-3, batch 10, 25 steps": Workload("neural_ode", ((3, 20, 20, 3), 10, 25)),
    "HMC 500 x 21, 15 leaps": Workload("hmc", (500, 21, 15)),
    "decoding 3 x 96 wide, 3 x 45 tokens": Workload("decoding", (3, 96, 6, 45, 3)),
}
# The arguments of `varying`.
VARYING = {
    "GRU layer": ("recurrent", ["GRU", 128], 32, 400),
    "GRU cell in a Python loop": ("unrolled", [128], 32, 400),
}


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain(length: int, width: int) -> tuple[Any, ...]:
    return length, normal(0, width), 1 + normal(1, width) / 10, normal(2, width) / 100


def mlp(sizes: tuple[int, ...], batch: int) -> tuple[Any, ...]:
    weights = []
    for layer, (rows, columns) in enumerate(itertools.pairwise(sizes)):
        weights += [normal(layer, rows, columns) / rows**0.5, np.zeros(columns, np.float32)]
    labels = np.random.default_rng(0).integers(0, sizes[-1], (16, batch))
    return weights, list(zip(normal(9, 16, batch, sizes[0]), labels, strict=True))


physics = jacobian = per_example = hessian = mlp_of_layers = mlp
VOCABULARY = 256


def cnn(side: int, depths: tuple[int, ...], batch: int) -> tuple[Any, ...]:
    """Twice a 3 x 3 convolution, relu and 2 x 2 max pooling; then a dense layer for 10 classes."""
    shapes, last = [(3, 3, *pair) for pair in itertools.pairwise(depths)], side
    for _ in shapes:
        last = (last - 2) // 2
    weights = []
    for seed, shape in enumerate([*shapes, (last * last * depths[-1], 10)]):
        weights += [normal(seed, *shape) / math.prod(shape[:-1]) ** 0.5, np.zeros(shape[-1], "f")]
    labels = np.random.default_rng(0).integers(0, 10, (4, batch))
    return weights, list(zip(normal(9, 4, batch, side, side, depths[0]), labels, strict=True))


def transformer(blocks: int, width: int, heads: int, length: int, batch: int) -> tuple[Any, ...]:
    """A language model: embeddings, blocks with causal attention and relu, and a dense layer.

    Each pair of sizes is a kernel and has a bias. Layer norms start as the identity.
    """
    block = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    shapes = [*block * blocks, (width, VOCABULARY)]
    kernels = [normal(seed, *shape) / shape[0] ** 0.5 for seed, shape in enumerate(shapes)]
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (8, 2, batch, length))
    return heads, normal(98, VOCABULARY, width), normal(99, length, width), kernels, list(tokens)


def initial_kernel(number: int, shape: tuple[int, ...]) -> np.ndarray:
    return normal(number, *shape) / np.float32(math.prod(shape[:-1]) ** 0.5)


def model(name: str, sizes: list[Any], shape: list[int]) -> tuple[Any, ...]:
    """The name and the arguments of a function in `models_in_*`, and batches of this shape."""
    rng = np.random.default_rng(0)
    if name in ("gpt", "recurrent"):
        return name, sizes, list(rng.integers(0, VOCABULARY, (4, 2, *shape)))
    if name == "graph":
        sizes = [sizes[0], rng.integers(0, shape[0], (2, sizes[1]))]
    return (
        name,
        sizes,
        list(zip(normal(9, 4, *shape), rng.integers(0, 10, (4, shape[0])), strict=True)),
    )


def varying(name: str, sizes: list[Any], batch: int, steps: int) -> tuple[Any, ...]:
    """As `model`, with a batch for each step, of one of 60 lengths.

    The label is the token before. That can be learnt, so the loss shows whether training worked.
    """
    rng = np.random.default_rng(0)
    texts = [rng.integers(0, VOCABULARY, (batch, n + 1)) for n in rng.integers(5, 65, steps)]
    return name, sizes, [(text[:, 1:].copy(), text[:, :-1].copy()) for text in texts]


def neural_ode(sizes: tuple[int, ...], batch: int, steps: int) -> tuple[Any, ...]:
    """A tanh network gives the velocity of points, which should reach their goals at time 1."""
    weights, batches = mlp(sizes, batch)
    return steps, weights, [(x, np.roll(x, 1, axis=1)) for x, _ in batches]


def hmc(rows: int, columns: int, leaps: int) -> tuple[Any, ...]:
    """Bayesian logistic regression, with a standard normal prior.

    Draws differ between frameworks, so they compare how far a trajectory leads from `start`, with
    `push` as its momentum. Its energy would show little, since leapfrog conserves that.
    """
    # The chain starts from the true coefficients: far from them, nearly everything is rejected.
    x, start, push = normal(0, rows, columns), normal(1, columns) / columns**0.5, normal(2, columns)
    labels = (x @ start + np.random.default_rng(3).logistic(size=rows) > 0).astype(np.float32)
    stride = 1.2 / rows**0.5  # long enough that some proposals are rejected
    return x, labels, leaps, stride, start, push


def decoding(blocks: int, width: int, heads: int, length: int, batch: int) -> tuple[Any, ...]:
    """A language model with layer norm before each part, relu, and no biases or gains.

    Each block has four kernels: for queries, keys and values together, out of attention, up and
    down. The first tokens change from call to call, so that a stale cache gives other results.
    """
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    kernels = [
        [initial_kernel(4 * block + n, shape) for n, shape in enumerate(shapes)]
        for block in range(blocks)
    ]
    table, places = normal(98, VOCABULARY, width), normal(99, length, width)
    weights = table, places, kernels, initial_kernel(97, (width, VOCABULARY))
    return (
        heads,
        weights,
        list(np.random.default_rng(0).integers(0, VOCABULARY, (8, batch), np.int32)),
    )


def lora(folder: str, rank: int, batch: int, length: int) -> tuple[Any, ...]:
    """The folder of a GPT-2, the `down` matrix of each adapter, and batches of random tokens."""
    config = json.loads(Path(folder, "config.json").read_text())
    downs = [initial_kernel(n, (config["n_embd"], rank)) for n in range(2 * config["n_layer"])]
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], (2, 2, batch, length))
    return folder, downs, list(tokens)


def adam(size: int) -> tuple[Any, ...]:
    return normal(0, size), normal(1, size)


addition = adam


def sparse_adagrad(height: int, width: int, count: int) -> tuple[Any, ...]:
    # Each step takes other rows, so that none of them is in a cache.
    rows = np.random.default_rng(0).integers(0, height, (256, count))
    return normal(0, height, width), list(rows), normal(1, count, width)


def matmul_flops(sizes: tuple[int, ...], batch: int) -> int:
    """Three products for each layer, less the gradient for the first one's input."""
    layers = [2 * batch * rows * columns for rows, columns in itertools.pairwise(sizes)]
    return 3 * sum(layers) - layers[0]


# For each raw op: its slots, and its hyperparameters.
_ADAM = {"beta1_power": 0.9, "lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7}
_RMS = {"lr": 1e-3, "rho": 0.9, "momentum": 0.5, "epsilon": 1e-3}
_L1_L2 = {"l1": 1e-3, "l2": 1e-3}
_SIGN = {"lr": 1e-3, "sign_decay": 0.9, "beta": 0.9}
RAW_OPS: dict[str, tuple[str, dict[str, float]]] = {
    "GradientDescent": ("", {"alpha": 1e-3}),
    "ProximalGradientDescent": ("", {"alpha": 1e-3, **_L1_L2}),
    "Momentum": ("accum", {"lr": 1e-3, "momentum": 0.9}),
    "KerasMomentum": ("accum", {"lr": 1e-3, "momentum": 0.9}),
    "Adagrad": ("accum", {"lr": 1e-3}),
    "AdagradV2": ("accum", {"lr": 1e-3, "epsilon": 1e-7}),
    "ProximalAdagrad": ("accum", {"lr": 1e-3, **_L1_L2}),
    "AdagradDA": (
        "gradient_accumulator gradient_squared_accumulator",
        {"lr": 1e-3, **_L1_L2, "global_step": 5},
    ),
    "Adadelta": ("accum accum_update", {"lr": 1e-3, "rho": 0.95, "epsilon": 1e-7}),
    "RMSProp": ("ms mom", _RMS),
    "CenteredRMSProp": ("mg ms mom", _RMS),
    "Ftrl": ("accum linear", {"lr": 1e-3, **_L1_L2, "lr_power": -0.5}),
    "FtrlV2": ("accum linear", {"lr": 1e-3, **_L1_L2, "l2_shrinkage": 1e-3, "lr_power": -0.5}),
    "Adam": ("m v", {**_ADAM, "beta2_power": 0.999}),
    "AdamWithAmsgrad": ("m v vhat", {**_ADAM, "beta2_power": 0.999}),
    "AdaMax": ("m v", _ADAM),
    "AddSign": ("m", {**_SIGN, "alpha": 1.0}),
    "PowerSign": ("m", {**_SIGN, "logbase": 1.0}),
}
SPARSE_RAW_OPS = list(RAW_OPS)[1:13]
ROW_WIDTH = 64


def raw_op(kind: str, size: int, rows: int) -> tuple[Any, ...]:
    """`size` weights; or, with `rows`, that many distinct rows of a table of `size` weights."""
    if not rows:
        return kind, normal(0, size), normal(1, size), [None]
    height = size // ROW_WIDTH
    order = np.random.default_rng(0).permutation(height)
    batches = list(order[: height - height % rows].reshape(-1, rows))
    return kind, normal(0, height, ROW_WIDTH), normal(1, rows, ROW_WIDTH), batches


def lazy_adam(height: int, width: int, count: int) -> tuple[Any, ...]:
    return sparse_adagrad(height, width, count)


# For Keras: the kind of model, its sizes, the shape of an example, the batch, and the steps.
FITS = {
    "MLP": ("mlp", [128, 64], [784], 32, 500),
    "wide MLP": ("mlp", [1024, 1024], [500], 256, 40),
    "CNN": ("cnn", [32, 64], [28, 28, 1], 64, 30),
    "deep CNN": ("cnn", [24, 48, 96], [40, 40, 3], 48, 20),
    "LSTM": ("lstm", [64, 128], [50], 32, 30),
    "short LSTM": ("lstm", [48, 200], [23], 80, 20),
}


def fit(*args: Any) -> tuple[Any, ...]:
    return args
