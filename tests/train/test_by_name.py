import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import eagerflow as tf


def test_saved_tensors_are_plain_safetensors(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {"view": tf.transpose(x), "a/b": tf.Variable(3), "array": x > 2, "none": x[:0]}
    tf.train.save_tensors(path := tmp_path / "weights.bin", given)
    with safe_open(path, "numpy") as file:
        assert file.metadata() is None
    for loaded in (load_file(path), tf.train.load_tensors(path)):
        assert loaded.keys() == given.keys()
        for name, value in given.items():
            np.testing.assert_array_equal(loaded[name], value, strict=True)


def test_bfloat16_stays(tmp_path):
    tf.train.save_tensors(tmp_path / "w", {"w": tf.constant([1.5], tf.bfloat16)})
    loaded = tf.train.load_tensors(tmp_path / "w")["w"]
    assert loaded.dtype is tf.bfloat16 and float(loaded[0]) == 1.5


@pytest.mark.parametrize("bad", [[1.0], {0: 1.0}, {"z": 1j}, {"__metadata__": 1}, {"s": "text"}])
def test_what_cannot_be_saved_leaves_the_old_file(bad, tmp_path):
    tf.train.save_tensors(tmp_path / "w", {"w": 1})
    with pytest.raises((TypeError, ValueError)):
        tf.train.save_tensors(tmp_path / "w", bad)
    assert tf.train.list_variables(tmp_path / "w") == [("w", [])]


def test_load_checkpoint(tmp_path):
    tf.train.Checkpoint(w=tf.Variable([[1.0, 2.0]])).save(tmp_path / "run")
    reader = tf.train.load_checkpoint(tmp_path)
    assert reader.get_variable_to_shape_map()["w"] == [1, 2]
    assert reader.get_variable_to_dtype_map()["save_counter"] is tf.int64
    assert reader.has_tensor("w") and not reader.has_tensor("v")
    assert reader.get_tensor("w").tolist() == [[1, 2]]
    with pytest.raises(tf.errors.NotFoundError):
        reader.get_tensor("v")
    with pytest.raises(tf.errors.NotFoundError):
        tf.train.load_checkpoint(tmp_path / "other")
