"""Exports a function, and compares onnxruntime's results with eagerflow's."""

import numpy as np
import onnxruntime

import eagerflow as tf


def spec(*shape, dtype=tf.float32, name=None):
    return tf.TensorSpec(shape, dtype, name)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def tokens(count, *shape):
    return np.random.default_rng(sum(shape)).integers(count, size=shape).astype(np.int32)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run(session, *arguments):
    names = [each.name for each in session.get_inputs()]
    arrays = map(np.asarray, tf.nest.flatten(arguments))
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_same(session, f, *arguments, tolerance=2e-5):
    results = tf.nest.flatten(f(*tf.nest.map_structure(tf.constant, arguments)))
    expected = [tf.convert_to_tensor(y).numpy() for y in results if y is not None]
    for actual, wanted in zip(run(session, *arguments), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, wanted)


def check(folder, f, signature, *calls):
    """Each call is a tuple of arguments, or the only one."""
    tf.export.to_onnx(f, signature, folder / "model.onnx")
    session = session_of(folder / "model.onnx")
    for call in calls:
        assert_same(session, f, *(call if isinstance(call, tuple) else (call,)))
    return session
