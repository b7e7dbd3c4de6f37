"""python -m tests.parity.real_keras.evaluate TABLE FILE: pickles a table's results."""

import collections
import pickle
import sys
import traceback
import warnings
from pathlib import Path

import keras
import numpy as np
from keras import ops

from tests.parity.real_keras.same_draws import draw_from_numpy
from tests.parity.real_keras.tables import VARIANTS, rows_of

tf = __import__(keras.backend.backend())
_random = np.random.default_rng(0)
_SHAPES = {"x": (3, 4), "y": (3, 4), "v": (4,), "t": (2, 3, 4), "wave": (2, 32)}
_SHAPES |= {"vol": (2, 4, 4, 5, 2), "kernel": (3, 3, 3, 4), "kernel3": (2, 2, 2, 2, 4)}
_SHAPES |= {"heads": (2, 5, 2, 3)}
FLOATS = {name: _random.normal(size=shape) for name, shape in _SHAPES.items()} | {
    "p": _random.uniform(0.1, 0.9, (3, 4)),
    "im": _random.uniform(0.05, 0.95, (2, 7, 5, 3)),
    "spd": np.array([[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]]),
}
CONSTANTS = {
    "i": np.array([[0, 3, 1, 2], [2, 2, 0, 1], [1, 3, 0, 0]], "int32"),
    "labels": np.array([2, 0, 3], "int32"),
    "mask": np.arange(12).reshape(3, 4) % 3 == 1,
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0, 1.5], "float32"),
    "warp": np.array([[0.9, 0.2, -1.37, 0.1, 1.4, 0.63, 0.01, 0.02]] * 2, "float32"),
    "corners": np.array([[[0, 0], [4, 0], [0, 6], [4, 6]]] * 2, "float32"),
}


def waves(shape):
    return np.cos(np.arange(np.prod(shape))).reshape(shape)


class Inputs(dict):
    """Makes each input when an expression first names it, and has the tape watch it."""

    def __init__(self, tape, dtype, nudge):
        super().__init__(vars(ops), np=np)
        self.tape, self.dtype, self.nudge, self.watched = tape, dtype, nudge, []

    def __missing__(self, name):
        if name in CONSTANTS:
            value = ops.convert_to_tensor(CONSTANTS[name])
        elif name == "masked":  # one sequence has a gap, and the other starts late
            kept = np.array([[1, 0, 1], [0, 1, 1]])[..., None]
            value = keras.layers.Masking(dtype=self.dtype)(self["t"] * ops.cast(kept, self.dtype))
        elif self.dtype == "int32":
            value = ops.convert_to_tensor(np.rint(FLOATS[name] * 2).astype("int32"))
        else:
            value = ops.cast(FLOATS[name] + self.nudge * waves(FLOATS[name].shape), self.dtype)
            self.tape.watch(value)
            self.watched.append(value)
        self[name] = value
        return value


def plain(x):
    if isinstance(x, tf.IndexedSlices | keras.Variable):
        x = ops.convert_to_tensor(x)
    if not ops.is_tensor(x):
        return type(x).__name__, np.array(x)
    array = ops.convert_to_numpy(x)
    return ops.dtype(x), np.array(array, "float32" if ops.dtype(x) == "bfloat16" else None)


def results_of(row, variant, nudge=0.0):
    """The values, and the gradients of a weighted sum of them."""
    row = row.split(" => ")[-(tf.__name__ == "tensorflow")]
    layer, _, call = row.partition(" @ ")
    keras.config.set_dtype_policy(variant if call else "float32")
    draw_from_numpy()
    with tf.GradientTape() as tape:
        inputs = Inputs(tape, variant.replace("mixed_bfloat16", "float32"), nudge)
        if call:
            layer = inputs["layer"] = eval(layer, dict(vars(keras.layers)))
            mode = "" if "training" in call else ", training=True"
            eval(f"layer({call}{mode})", inputs)  # the weights are made, and then filled
            for number, weight in enumerate(layer.trainable_weights):
                weight.assign(np.random.default_rng(number).normal(0, 0.5, weight.shape))
            output = eval(f"layer({call}{mode})", inputs)
            masks = [getattr(x, "_keras_mask", None) for x in keras.tree.flatten(output)]
            output = output, masks, layer.losses, layer.non_trainable_weights
            inputs.watched += layer.trainable_weights
        else:
            output = eval(row, inputs)
        leaves = keras.tree.flatten(output)
        terms = [
            ops.sum(x * ops.cast(waves(x.shape), x.dtype))
            for x in leaves
            if ops.is_tensor(x) and "float" in ops.dtype(x)
        ]
    results = {"values": list(map(plain, leaves)), "sum": sum(map(float, terms))}
    try:
        gradients = tape.gradient(terms, inputs.watched) if terms else []
        pairs = zip(gradients, inputs.watched, strict=False)
        results["gradients"] = [plain(ops.zeros_like(x) if g is None else g) for g, x in pairs]
    except Exception:
        results["gradients"] = traceback.format_exc()
    return results


def with_slopes(row):
    """In float64, and with the sum's slope along `waves`: by its gradients, and by differences."""
    results, above, below = [results_of(row, "float64", nudge) for nudge in (0.0, 1e-4, -1e-4)]
    slope = sum((x * waves(x.shape)).sum() for _, x in results["gradients"])
    return results | {"slopes": (slope, (above["sum"] - below["sum"]) / 2e-4)}


def main(table, path, *only):
    warnings.simplefilter("ignore")
    results = collections.defaultdict(dict)
    for row, differences in rows_of(table).items():
        for variant in VARIANTS[table] if not only or any(x in row for x in only) else ():
            try:
                needs_slopes = variant == "float64" and "gradients" in differences
                results[row][variant] = (
                    with_slopes(row) if needs_slopes else results_of(row, variant)
                )
            except Exception:
                results[row][variant] = traceback.format_exc()
    Path(path).write_bytes(pickle.dumps(dict(results)))


main(*sys.argv[1:])
