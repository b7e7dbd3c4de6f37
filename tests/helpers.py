import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.core.interpreters import Recorder

FLOATS = ["float16", "bfloat16", "float32", "float64"]
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-10}


def numpy_dtype(name):
    return tf.as_dtype(name).as_numpy_dtype


def wide(value):
    """A tensor, variable or IndexedSlices of either framework as a double precision array."""
    if hasattr(value, "dense_shape"):
        dense = np.zeros(np.asarray(value.dense_shape), wide(value.values).dtype)
        np.add.at(dense, np.asarray(value.indices), wide(value.values))
        return dense
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_close(actual, expected, tolerance=1e-6):
    actual, expected = wide(actual), wide(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    assert_close(actual, expected, 0)


def gradient(function, *values, module=tf):
    tensors = [module.constant(value) for value in values]
    with module.GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    gradients = tape.gradient(result, tensors)
    return gradients[0] if len(values) == 1 else gradients


def address(variable):
    return np.asarray(variable).ctypes.data


class Listener(Recorder):
    def __init__(self):
        self.names, self.escapes = [], 0

    def record(self, op, inputs, output, attrs):
        self.names.append(op.name)

    def escaped(self, tensor):
        self.escapes += 1


listening = Listener


def peak_bytes(function):
    """The most memory that `function` holds at once, beyond what there was."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def downloaded_gpt2():
    """The folder of the tutorials' language model. Without it, the test is skipped."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    from tutorials import gpt2

    try:
        return gpt2.download()
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"it needs {gpt2.NAME} from the Hugging Face hub, which failed: {error}")


def in_threads(*functions):
    """Starts all at once, with frequent switches between them, and returns their results."""
    barrier, interval = Barrier(len(functions)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    pool = ThreadPoolExecutor(len(functions))
    try:
        futures = [pool.submit(lambda f=f: (barrier.wait(), f())[1]) for f in functions]
        return [future.result(timeout=120) for future in futures]
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(wait=False)


def start_python(source, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()


def run_python(source, **environment):
    return output_of(start_python(source, **environment))
