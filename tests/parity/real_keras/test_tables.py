"""Every op and layer of Keras gives on eagerflow what it gives on TensorFlow."""

import functools
import inspect
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.parity.real_keras.tables import VARIANTS, rows_of

TOLERANCES = {"float32": 2e-4, "float64": 2e-6, "int32": 2e-4, "bfloat16": 6e-2}
TOLERANCES["mixed_bfloat16"] = 0.1
WITHOUT_A_ROW = {
    "it needs strings, or TensorFlow's tables": """HashedCrossing Hashing IntegerLookup StringLookup
        TextVectorization""",
    "it wraps another framework": "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper",
    "it computes nothing": "InputLayer Layer Wrapper",
}


@functools.cache
def results_of(table):
    """On eagerflow and on TensorFlow. A process can have only one back end."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, backend) for backend in ("eagerflow", "tensorflow")]
        for path in paths:
            settings = {"KERAS_BACKEND": path.name, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
            command = [sys.executable, "-m", "tests.parity.real_keras.evaluate", table, path]
            subprocess.run(command, env=os.environ | settings, check=True)
        return [pickle.loads(path.read_bytes()) for path in paths]


def assert_same(ours, theirs, variant, differences):
    assert not isinstance(ours, str), ours
    if "slopes" in ours:
        np.testing.assert_allclose(*ours["slopes"], rtol=1e-2, atol=1e-3)
    for part in {"values", "gradients"} - {*differences}:
        if isinstance(theirs[part], str):
            assert variant != "float32", f"TensorFlow: {theirs[part]}"
            continue
        assert not isinstance(ours[part], str), ours[part]
        for (our_type, a), (their_type, b) in zip(ours[part], theirs[part], strict=True):
            assert our_type == their_type, f"{part}: {our_type} {their_type}"
            assert a.shape == b.shape, f"{part}: {a.shape} {b.shape}"
            if b.dtype.kind not in "fc":
                np.testing.assert_array_equal(a, b, part)
                continue
            tolerance = max(TOLERANCES[variant], 2e-3 if their_type == "float16" else 0)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, 0, tolerance * scale, err_msg=part)


def faults_in(table, ours, theirs):
    for row, differences in rows_of(table).items():
        for variant in {*ours.get(row, ())} - {*differences}:
            expected = theirs[row][variant]
            try:
                if isinstance(expected, str):
                    assert variant != "float32", f"TensorFlow: {expected}"
                else:
                    assert_same(ours[row][variant], expected, variant, differences)
            except (AssertionError, ValueError) as error:
                yield row, variant, str(error)


@pytest.mark.parametrize("table", VARIANTS)
def test_values_dtypes_and_gradients(table):
    assert list(faults_in(table, *results_of(table))) == []


def names_in(table):
    return set(re.findall(r"([\w.]+)\(", " ".join(rows_of(table))))


def test_every_op_has_a_row():
    namespaces = keras.ops, keras.ops.image, keras.ops.linalg, keras.ops.nn, keras.ops.numpy
    functions = {f for each in namespaces for f in vars(each).values() if inspect.isfunction(f)}
    used = {
        eval(name, vars(keras.ops))
        for name in names_in("ops") | {"map", "select"}
        if name != "np.arange"
    }
    assert {f.__name__ for f in functions - used} == set()


def test_every_layer_has_a_row_or_a_reason():
    layers = {
        x for x in vars(keras.layers).values() if inspect.isclass(x) and issubclass(x, keras.Layer)
    }
    names = names_in("layers") | set(" ".join(WITHOUT_A_ROW.values()).split())
    assert {
        x.__name__ for x in layers - {getattr(keras.layers, name, None) for name in names}
    } == set()
