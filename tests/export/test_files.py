"""Names, errors, and what an export leaves alone."""

import collections
import inspect
import sys

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.export import protos
from eagerflow.interrupts import imported
from tests.export.runtime import check, normal, run, spec

COUNTER = tf.Variable(0.0, name="counter")
LIMIT = 4096
Pair = collections.namedtuple("Pair", "low high")

REFUSED = {
    "an op": ("uses Lgamma", lambda x: tf.math.lgamma(x)),
    "a dtype": ("float16 cannot", lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32)),
    "a kernel": ("no Erf for float64", lambda x: tf.math.erf(tf.cast(x, tf.float64))),
    "a write": ("writes to the variable 'counter", lambda x: x * COUNTER.assign_add(1.0)),
    "a hidden write": (
        "writes to",
        lambda x: tf.cond(x[0] > 9, lambda: COUNTER.assign(1.0), float),
    ),
    "a draw": ("draws random", lambda x: x + tf.random.normal([])),
    "a seed": ("sets the global seed", lambda x: tf.random.set_seed(1)),
    "a variable": ("variable", lambda x: x * tf.Variable(1.0)),
    "a print": ("PrintV2 acts outside", lambda x: tf.print(x)),
    "an if": ("value of a tensor", lambda x: x if x[0] > 0 else -x),
    "numpy": ("value of a tensor", lambda x: np.sin(x.numpy())),
    "a mask": ("a shape depends", lambda x: x[x > 0]),
    "a loop": ("dynamic size", lambda x: tf.add_n([x[i] for i in range(len(x))])),
    "a branch": ("dynamic size", lambda x: tf.sin(x) if len(x) > 1000 else tf.cos(x)),
    "a length of one": ("dynamic size", lambda x: tf.sin(x) if len(x) > 1 else tf.cos(x)),
    "a length of one, for some values": ("dynamic size", lambda x: x if len(x) == 1 else abs(x)),
    "a far branch": ("dynamic size", lambda x: x * 2 if tf.shape(x)[0] > LIMIT else x),
    "a squeeze": ("dynamic size", lambda x: tf.squeeze(x)),
    "a step": ("dynamic size", lambda x: x * (2.0 if len(x) > 100 else 3.0)),
    "one special size": ("dynamic size", lambda x: -x if len(x) % 10 == 0 else x * 1.0),
    "a far limit": ("dynamic size", lambda x: x / min(len(x), 5000)),
    "a value as a size": ("value of a tensor", lambda x: tf.reshape(x, [tf.argmax(x) + 9])),
    "a limit": ("dynamic size", lambda x: x / min(len(x), 1024)),
    "a table": ("dynamic size", lambda x: x + np.sin(np.arange(len(x), dtype="float32"))),
    "a clock": ("anew in each call", lambda x: x + np.random.default_rng().random()),
    "one size": ("works only for [4]", lambda x: x + tf.ones([1]) * tf.reshape(x, [4])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_names_the_line_and_nothing_changes(name, tmp_path):
    words, f = REFUSED[name]
    path = tmp_path / "model.onnx"
    path.write_bytes(b"the old model")
    with pytest.raises(tf.errors.UnimplementedError) as caught:
        tf.export.to_onnx(f, [spec(None)], path)
    assert words in str(caught.value)
    assert f"{__file__}:{inspect.getsourcelines(f)[1]}:" in str(caught.value)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"the old model"
    assert COUNTER == 0


def test_the_users_except_does_not_hide_a_write(tmp_path):
    def f(x):
        try:
            COUNTER.assign(1.0)
        except Exception:
            return x

    with pytest.raises(tf.errors.UnimplementedError, match="writes to"):
        tf.export.to_onnx(f, [spec(2)], tmp_path / "m.onnx")


def test_no_random_stream_moves_and_no_layer_is_built(tmp_path):
    def after(action):
        tf.random.set_seed(3)
        action()
        return tf.random.normal([2]).numpy().tolist(), layer(tf.ones([1, 2])).numpy().tolist()

    def failed_exports():
        for f in layer, lambda x: tf.nn.dropout(x, 0.5):
            with pytest.raises(tf.errors.UnimplementedError, match="call the model once"):
                tf.export.to_onnx(f, [spec(None, 2)], tmp_path / "m.onnx")

    layer = tf.keras.layers.Dense(2)
    expected = after(list)
    layer = tf.keras.layers.Dense(2)
    assert after(failed_exports) == expected
    tf.random.set_seed(None)


def test_names(tmp_path):
    def f(features, pair, scale, other):
        low = features["a"] * scale + other
        return {"sum": features["b"] + pair[0], "pair": Pair(low, pair[1]), "a": low, "no": None}

    one = spec(2)
    signature = [{"b": one, "a": one}, [one, one], spec(name="factor"), one]
    call = {"a": normal(2), "b": normal(2) + 1}, [normal(2), -normal(2)], np.float32(3), normal(2)
    session = check(tmp_path, f, signature, call)
    assert [x.name for x in session.get_inputs()] == "a b pair_0 pair_1 factor other".split()
    assert [y.name for y in session.get_outputs()] == ["a_1", "pair_low", "pair_high", "sum"]


def test_what_depends_only_on_weights_is_frozen(tmp_path):
    matrix, is_on = tf.Variable([[2.0, 1.0], [1.0, 3.0]]), tf.Variable(True)

    def f(x):
        tf.math.lgamma(x)  # no result needs it
        return x @ tf.linalg.cholesky(matrix) if is_on else x

    check(tmp_path, f, [spec(None, 2)], normal(9, 2))


def test_assertions_are_part_of_the_model(tmp_path):
    def f(x):
        tf.debugging.assert_less(x, 0.0, "x must be negative")
        return tf.debugging.check_numerics(tf.math.log(x + 2), "the logarithm")

    session = check(tmp_path, f, [spec(None)], np.float32([-1, -0.5]))
    for x, words in (1, "x must be negative"), (-3, "the logarithm"):
        with pytest.raises(Exception, match=words):
            run(session, np.float32([-1, x]))


def test_a_tape_outside_sees_nothing(tmp_path):
    w = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        tf.export.to_onnx(lambda x: x * w, spec(2), str(tmp_path / "new" / "m.onnx"))
    assert not tape.watched_variables() and (tmp_path / "new" / "m.onnx").is_file()


@pytest.mark.parametrize(
    ("f", "signature", "error", "words"),
    [
        (None, [spec(2)], TypeError, "a model or a function"),
        (tf.sin, [(2, 3)], TypeError, "must list TensorSpecs"),
        (tf.sin, [tf.TensorSpec(None)], ValueError, "needs a rank"),
        (tf.sin, [spec(2, dtype=tf.complex64)], ValueError, "complex64"),
        (tf.add, [spec(2, name="x")] * 2, ValueError, "must differ"),
        (tf.add, [spec(None, 2), spec(None, 3)], tf.errors.InvalidArgumentError, "AddV2"),
        (lambda x: "text", [spec(2)], tf.errors.UnimplementedError, "returns a str"),
        (lambda x: None, [spec(2)], tf.errors.UnimplementedError, "returns no tensor"),
    ],
)
def test_bad_arguments(f, signature, error, words, tmp_path):
    with pytest.raises(error, match=words):
        tf.export.to_onnx(f, signature, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_too_many_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(protos, "MOST_BYTES", 1000)
    w = tf.Variable(tf.ones([251]))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="at most 2 GiB"):
        tf.export.to_onnx(lambda x: x * w, [spec(251)], tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    imported.cache_clear()
    with pytest.raises(ModuleNotFoundError, match="pip install onnx"):
        tf.export.to_onnx(tf.sin, [spec(2)], tmp_path / "m.onnx")
