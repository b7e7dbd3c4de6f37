"""GPT-2 with frozen weights and LoRA adapters: the model that tutorial 12 fine-tunes.

The weights are those of DistilGPT2, which Hugging Face publishes under the Apache 2.0 licence at
https://huggingface.co/distilbert/distilgpt2.
"""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download

import eagerflow as tf

NAME = "distilbert/distilgpt2"


def download():
    """The folder with the model's files. Only the first call fetches them: 355 MB."""
    files = "config.json", "tokenizer.json", "model.safetensors"
    paths = [hf_hub_download(NAME, file) for file in files]
    return Path(paths[0]).parent


class Frozen:
    """A dense layer that cannot change: it holds tensors, which no tape watches unasked."""

    def __init__(self, weights, name):
        self.kernel, self.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def __call__(self, x):
        return x @ self.kernel + self.bias


class LoRA(tf.Module):
    """A frozen layer, plus a trainable detour through only `rank` numbers."""

    def __init__(self, frozen, rank):
        super().__init__()
        self.frozen = frozen
        inputs, outputs = frozen.kernel.shape
        self.down = tf.Variable(tf.random.normal([inputs, rank], stddev=inputs**-0.5))
        # Zeros, so that training starts from the published model. If `down` were zero too,
        # neither would ever get a gradient.
        self.up = tf.Variable(tf.zeros([rank, outputs]))

    def __call__(self, x):
        # From left to right: `down @ up` would be as large as the kernel.
        return self.frozen(x) + x @ self.down @ self.up


def frozen_norm(weights, name, epsilon):
    scale, offset = weights[f"{name}.weight"], weights[f"{name}.bias"]
    layer = tf.keras.layers.LayerNormalization(epsilon=epsilon, trainable=False)
    layer.build(scale.shape)
    layer.set_weights([scale, offset])
    return layer


class Block(tf.Module):
    """Attention mixes each token with those before it. Then two dense layers work on each alone."""

    def __init__(self, weights, name, config, rank):
        super().__init__()
        self.heads, epsilon = config["n_head"], config["layer_norm_epsilon"]
        self.attention_norm = frozen_norm(weights, f"{name}.ln_1", epsilon)
        self.attention_in = LoRA(Frozen(weights, f"{name}.attn.c_attn"), rank)
        self.attention_out = LoRA(Frozen(weights, f"{name}.attn.c_proj"), rank)
        self.dense_norm = frozen_norm(weights, f"{name}.ln_2", epsilon)
        self.dense_in = Frozen(weights, f"{name}.mlp.c_fc")
        self.dense_out = Frozen(weights, f"{name}.mlp.c_proj")

    def __call__(self, x):
        batch, length, _ = x.shape
        # One product gives the heads of the queries, then of the keys, then of the values.
        heads = self.attention_in(self.attention_norm(x))
        heads = tf.reshape(heads, [batch, length, 3 * self.heads, -1])
        query, key, value = tf.split(heads, 3, axis=2)
        mixed = tf.nn.dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(tf.reshape(mixed, x.shape))
        hidden = tf.nn.gelu(self.dense_in(self.dense_norm(x)), approximate=True)
        return x + self.dense_out(hidden)


class GPT2(tf.Module):
    """From tokens `[batch, length]` to the logits of each next one, `[batch, length, vocabulary]`.

    It has no dropout, so it computes the same in training and afterwards.
    """

    def __init__(self, folder, rank=8):
        super().__init__()
        config = json.loads(Path(folder, "config.json").read_text())
        # The layers use these very tensors. A variable would be a copy.
        weights = tf.train.load_tensors(Path(folder, "model.safetensors"))
        self.token_table = weights["transformer.wte.weight"]
        self.place_table = weights["transformer.wpe.weight"]
        names = [f"transformer.h.{number}" for number in range(config["n_layer"])]
        self.blocks = [Block(weights, name, config, rank) for name in names]
        self.last_norm = frozen_norm(weights, "transformer.ln_f", config["layer_norm_epsilon"])

    def features(self, tokens):
        """What the model makes of the text up to each token: `[batch, length, width]`."""
        x = tf.gather(self.token_table, tokens)
        x = x + tf.gather(self.place_table, tf.range(x.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.last_norm(x)

    def logits(self, features):
        """The table that reads tokens also scores them. `transpose_b` makes no copy of it."""
        return tf.matmul(features, self.token_table, transpose_b=True)

    def __call__(self, tokens):
        return self.logits(self.features(tokens))
