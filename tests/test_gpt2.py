"""The tutorials' GPT-2, with its published weights, against the formulas in NumPy's float64."""

import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import eagerflow as tf
from eagerflow.core.interpreters import Recorder
from tests.helpers import downloaded_gpt2, peak_bytes, run_python
from tutorials import gpt2

ROOT = Path(__file__).parents[1]
BLOCKS, HEADS, WIDTH, VOCABULARY = 6, 12, 768, 50257
TABLE_BYTES = 4 * VOCABULARY * WIDTH
TOKENS = np.array(
    [
        [464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286],  # of English
        [VOCABULARY - 1, 0, 31000, 7, 7, 7, 49999, 198, 220, 1234, 13],
    ]
)


@pytest.fixture(scope="module")
def folder():
    return downloaded_gpt2()


@pytest.fixture
def model(folder):
    return gpt2.GPT2(folder)


def expected_logits(folder, tokens, adapters=None):
    """It reads the file by itself. `adapters` has `down` and `up` for the names of some kernels."""

    def weight(name):
        with safe_open(folder / "model.safetensors", "numpy") as file:
            return file.get_tensor(f"transformer.{name}")

    def dense(x, name):
        kernel = weight(f"{name}.weight").astype(np.float64)
        if adapters and name in adapters:
            kernel += np.matmul(*adapters[name])
        return x @ kernel + weight(f"{name}.bias")

    def norm(x, name):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return standard * weight(f"{name}.weight") + weight(f"{name}.bias")

    def gelu(x):
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def attention(query, key, value):
        mixed, depth = np.empty_like(value), WIDTH // HEADS
        for row, place, head in np.ndindex(*tokens.shape, HEADS):
            columns = slice(head * depth, (head + 1) * depth)
            seen = row, slice(place + 1), columns
            scores = key[seen] @ query[row, place, columns] / np.sqrt(depth)
            odds = np.exp(scores - scores.max())
            mixed[row, place, columns] = odds @ value[seen] / odds.sum()
        return mixed

    table = weight("wte.weight")
    x = table[tokens].astype(np.float64) + weight("wpe.weight")[: tokens.shape[1]]
    for block in [f"h.{number}" for number in range(BLOCKS)]:
        parts = np.split(dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn"), 3, -1)
        x = x + dense(attention(*parts), f"{block}.attn.c_proj")
        hidden = gelu(dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
        x = x + dense(hidden, f"{block}.mlp.c_proj")
    x = norm(x, "ln_f")
    # In parts, because the whole table would take 300 MB in float64.
    return np.concatenate([x @ rows.T for rows in np.array_split(table, 16)], -1)


def loss_and_gradients(model, variables):
    with tf.GradientTape() as tape:
        logits = model(TOKENS[:, :-1])
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(TOKENS[:, 1:], logits))
    return loss, tape.gradient(loss, variables)


def test_the_logits_follow_the_formulas(folder, model):
    # Logits reach 100, so this is near float32's rounding. The exact gelu would be far outside.
    np.testing.assert_allclose(model(TOKENS), expected_logits(folder, TOKENS), rtol=0, atol=1e-3)


def test_the_adapters_gradients_match_finite_differences(folder, model):
    layers = {}
    for number, block in enumerate(model.blocks):
        layers[f"h.{number}.attn.c_attn"] = block.attention_in
        layers[f"h.{number}.attn.c_proj"] = block.attention_out
    rng = np.random.default_rng(0)
    for layer in layers.values():
        layer.down.assign(rng.normal(0, 0.03, layer.down.shape))
        layer.up.assign(rng.normal(0, 0.03, layer.up.shape))  # zeros would hide `down`
    variables = {name: (layer.down, layer.up) for name, layer in layers.items()}
    loss, gradients = loss_and_gradients(model, variables)

    # Along a random direction, in which each matrix adds as much to the slope as any other: 1.
    def direction(gradient):
        way = rng.normal(np.sign(gradient.numpy()), 1)
        return way / np.vdot(way, gradient.numpy())

    directions = tf.nest.map_structure(direction, gradients)

    def expected_loss(step):
        moved = tf.nest.map_structure(lambda v, d: v.numpy() + step * d, variables, directions)
        logits = expected_logits(folder, TOKENS[:, :-1], moved)
        of_labels = np.take_along_axis(logits, TOKENS[:, 1:, None], -1)[..., 0]
        return np.mean(np.logaddexp.reduce(logits, -1) - of_labels)

    above, below = expected_loss(1e-6), expected_loss(-1e-6)
    assert float(loss) == pytest.approx((above + below) / 2, rel=1e-5)
    assert len(model.trainable_variables) == 4 * BLOCKS
    assert (above - below) / 2e-6 == pytest.approx(4 * BLOCKS, rel=1e-4)


def test_no_gradient_is_computed_for_a_frozen_kernel(model):
    class Products(Recorder):
        def record(self, op, inputs, output, attrs):
            if "MatMul" in op.name:
                shapes.append(tuple(output.shape))

    shapes = []
    with Products():
        loss_and_gradients(model, model.trainable_variables)
    assert shapes.count((WIDTH, 8)) == 2 * BLOCKS  # the gradients of `down`
    assert max(map(min, shapes)) < WIDTH  # both sides of a frozen kernel are at least that


@pytest.mark.host_memory
def test_a_step_does_not_copy_the_table_to_transpose_it(model):
    def step():
        loss_and_gradients(model, model.trainable_variables)

    step()  # compiles the kernels
    assert peak_bytes(step) < TABLE_BYTES / 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_loading_holds_one_copy_of_the_weights(folder):
    source = f"""
        from tutorials import gpt2

        def peak():
            with open("/proc/self/status") as status:
                return next(1024 * int(line.split()[1]) for line in status if "VmHWM" in line)

        gpt2.tf.random.normal([768, 8])  # what Numba takes is not the model's
        before = peak()
        model = gpt2.GPT2({str(folder)!r})
        print(peak() - before)
    """
    grown = int(run_python(source, PYTHONPATH=str(ROOT)))
    assert 0.9 < grown / (folder / "model.safetensors").stat().st_size < 1.1


def test_offline_these_tests_are_skipped_with_a_reason(tmp_path):
    source = """
        import pytest
        from tests.helpers import downloaded_gpt2

        with pytest.raises(pytest.skip.Exception) as skipped:
            downloaded_gpt2()
        print(skipped.value.msg)
    """
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "PYTHONPATH": str(ROOT)}
    assert "distilgpt2 from the Hugging Face hub" in run_python(source, **offline)
