"""The runner's flag, and how the back end reaches Keras."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import eagerflow as tf
from keras_eagerflow.src import private

SCRIPT = """
import sys, eagerflow, keras, tensorflow as tf
import tensorflow.keras.backend as K
from tensorflow.data import Dataset
from tensorflow.keras.layers import Bidirectional
from tensorflow.keras.optimizers.schedules import CosineDecay
from tensorflow.keras.preprocessing.sequence import pad_sequences
assert Bidirectional is keras.layers.Bidirectional and K.backend() == "eagerflow"
assert tf.optimizers.Adam is keras.optimizers.Adam is not eagerflow.optimizers.Adam
assert tf.losses.Huber is keras.losses.Huber and tf.metrics.AUC is keras.metrics.AUC
assert tf.initializers.Ones is keras.initializers.Ones and tf.Variable is eagerflow.Variable
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
logging = keras.callbacks.TensorBoard(__file__ + ".logs", histogram_freq=1)
model.fit(tf.ones([4, 1]), tf.ones([4, 1]), verbose=0, callbacks=[logging])
print(sys.argv[1:], tf.__version__[:2])
"""


def test_the_flag(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "eagerflow", "--keras", script, "--keras"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "['--keras'] 2.\n", done.stderr
    assert any(b"epoch_loss" in x.read_bytes() for x in tmp_path.rglob("events*"))


def test_each_name_that_our_own_layers_lack_names_the_flag():
    for part in (
        "layers",
        "losses",
        "metrics",
        "optimizers",
        "initializers",
        "regularizers",
        "utils",
    ):
        ours = getattr(tf.keras, part)
        for name in {x for x in dir(getattr(keras, part)) if x[0] != "_"} - set(dir(ours)):
            with pytest.raises(AttributeError, match="--keras"):
                getattr(ours, name)
    with pytest.raises(AttributeError, match="--keras"):
        _ = tf.keras.callbacks
    with pytest.raises(tf.errors.UnimplementedError, match="--keras"):
        tf.keras.Sequential().fit()


def test_an_untested_version_gets_a_message(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.17.0")
    with pytest.warns(UserWarning, match=r"this is Keras 3\.17\.0"):
        private.set_up()


def test_only_one_file_imports_keras():
    files = Path(private.__file__).parents[1].rglob("*.py")
    pattern = re.compile(r"keras\.src|keras\._|^\s*(from|import) keras\b", re.MULTILINE)
    assert {file.name for file in files if pattern.search(file.read_text())} == {"private.py"}


@pytest.mark.parametrize("name", ["DataParallel", "list_devices", "get_device_count", "initialize"])
def test_distribution_says_that_it_is_left_out(name):
    with pytest.raises(NotImplementedError, match=r"no keras\.distribution"):
        getattr(keras.distribution, name)()
