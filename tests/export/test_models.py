"""Whole models in onnxruntime, at sizes at which they were not recorded."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import eagerflow as tf
from benchmarks import models_in_tensorflow as models
from eagerflow.keras import layers
from tests.export.runtime import check, normal, run, spec, tokens

TOKENS = [spec(None, None, dtype=tf.int32)]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(models, "VOCABULARY", 11)
    tf.random.set_seed(0)
    yield
    tf.random.set_seed(None)


def shaken(model):
    """Biases and statistics start as zeros and ones, which would hide a mistake."""
    for weight in model.weights:
        weight.assign_add(tf.random.uniform(weight.shape, 0, 0.2, weight.dtype))
    return model


def test_mlp(tmp_path):
    dense = [layers.Dense(64, "relu"), layers.Dropout(0.5), layers.Dense(3, "softmax")]
    model = shaken(tf.keras.Sequential([tf.keras.Input([6]), *dense]))
    check(tmp_path, model, [spec(None, 6)], normal(1, 6), normal(3001, 6), normal(0, 6))
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = [onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer]
    assert sorted(stored, key=str) == sorted([w.numpy().tolist() for w in model.weights], key=str)


def test_resnet(tmp_path):
    model = shaken(models.resnet(tf, [4, 6, 8], 1, normal(1, 8, 8, 3)))
    images = normal(9, 10, 23, 3), normal(1, 37, 18, 3), normal(6, 1, 6, 3)
    check(tmp_path, model, [spec(None, None, None, 3)], *images)


def test_separable_convolutions(tmp_path):
    model = shaken(models.separable(tf, [4, 6], normal(1, 8, 8, 3)))
    check(tmp_path, model, [spec(2, None, 9, 3)], normal(2, 10, 9, 3), normal(2, 23, 9, 3))


def test_pooling_and_upsampling(tmp_path):
    steps = [
        layers.MaxPooling2D(3, 2, "same"),
        layers.AveragePooling2D(3, 1, "same"),
        layers.Conv2D(2, 3, dilation_rate=2, padding="same"),
        layers.MaxPooling2D(),
        layers.Conv2DTranspose(2, 3, 2, "same"),
    ]
    model = shaken(tf.keras.Sequential([tf.keras.Input([None, None, 1]), *steps]))
    check(tmp_path, model, [spec(1, None, None, 1)], normal(1, 10, 23, 1), normal(1, 45, 14, 1))


def test_gpt(tmp_path):
    """The benchmark's model always takes the whole table of positions, so it has one length."""
    model = shaken(models.gpt(tf, 2, 8, 2, tokens(11, 1, 6)))
    check(tmp_path, model, [spec(None, 6, dtype=tf.int32)], tokens(11, 9, 6), tokens(11, 1, 6))


def test_gpt_of_any_length(tmp_path):
    words, places = layers.Embedding(11, 8), layers.Embedding(100, 8)
    attention, norm, head = (
        layers.MultiHeadAttention(2, 4),
        layers.LayerNormalization(),
        layers.Dense(64, "gelu"),
    )

    def model(ids):
        x = words(ids) + places(tf.range(tf.shape(ids)[1]))
        is_token = (ids != 0)[:, None, :]
        return head(x + attention(norm(x), x, attention_mask=is_token, use_causal_mask=True))

    model(tf.constant(tokens(11, 1, 3)))
    calls = tokens(11, 9, 21), tokens(11, 1, 1), tokens(11, 1, 100)
    session = check(tmp_path, model, TOKENS, *calls)
    assert session.get_outputs()[0].shape == ["ids_axis_0", "ids_axis_1", 64]
    recorded = json.loads(session.get_modelmeta().custom_metadata_map["recorded_sizes"])
    assert max(recorded["ids_axis_1"]) == 65 and 21 not in recorded["ids_axis_1"]
    with pytest.raises(Exception, match="out of data bounds"):
        run(session, tokens(11, 1, 101))


def test_the_gpt2_of_the_tutorials(tmp_path):
    pytest.importorskip("huggingface_hub")
    gpt2 = runpy.run_path(str(Path(__file__).parents[2] / "tutorials" / "gpt2.py"))
    weights = {"wte.weight": normal(11, 8), "wpe.weight": normal(30, 8)}
    for name, shape in {
        **dict.fromkeys(["ln_f", "h.0.ln_1", "h.0.ln_2"], (8,)),
        **{"h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)},
        **{"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)},
    }.items():
        weights |= {f"{name}.weight": normal(*shape) / 3, f"{name}.bias": normal(shape[-1])}
    named = {f"transformer.{name}": x for name, x in weights.items()}
    tf.train.save_tensors(tmp_path / "model.safetensors", named)
    config = {"n_layer": 1, "n_head": 2, "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check(tmp_path, gpt2["GPT2"](tmp_path), TOKENS, tokens(11, 6, 30), tokens(11, 1, 9))


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_recurrent(cell, tmp_path):
    model = shaken(models.recurrent(tf, cell, 5, tokens(11, 2, 3)))
    check(tmp_path, model, TOKENS, tokens(11, 9, 21), tokens(11, 1, 1))


@pytest.mark.parametrize(("cell", "count"), [(layers.LSTM, 2), (layers.GRU, 1)])
def test_states_and_masks(cell, count, tmp_path):
    layer = cell(3, return_sequences=count == 2, return_state=True, go_backwards=count == 1)
    layer.build((None, None, 2))
    shaken(layer)

    def f(x, mask, states):
        return layer(x, initial_state=states, mask=mask)

    signature = [spec(None, None, 2), spec(None, None, dtype=tf.bool), [spec(None, 3)] * count]
    call = normal(6, 9, 2), normal(6, 9) > 0, [normal(6, 3) + i for i in range(count)]
    session = check(tmp_path, f, signature, call)
    assert session.get_inputs()[1].shape == ["x_axis_0", "x_axis_1"]


def test_a_functional_model_with_two_inputs(tmp_path):
    left, right = tf.keras.Input([2]), tf.keras.Input([3])
    model = tf.keras.Model([left, right], layers.Dense(2)(layers.Concatenate()([left, right])))
    signature = [spec(None, 2), spec(None, 3)]
    check(tmp_path, model, [signature], ([normal(9, 2), normal(9, 3)],))
    with pytest.raises(ValueError, match=r"\[\[spec, other_spec\]\]"):
        tf.export.to_onnx(model, signature, tmp_path / "other.onnx")


def test_float64_keeps_its_digits(tmp_path):
    layer, x = layers.Dense(2, "tanh", dtype="float64"), normal(9, 3).astype(np.float64)
    expected = layer(x)
    session = check(tmp_path, layer, [spec(None, 3, dtype=tf.float64)])
    np.testing.assert_allclose(run(session, x)[0], expected, rtol=1e-13)
