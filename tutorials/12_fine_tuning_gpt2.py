# %% [markdown]
# # Fine-tuning GPT-2 with LoRA
#
# A language model gives the odds of each next token, or piece of a word. Here we load a real one,
# let it write, and teach it three facts about an island that does not exist.
#
# [DistilGPT2](https://huggingface.co/distilbert/distilgpt2) is Hugging Face's smaller version of
# OpenAI's GPT-2, published under the Apache 2.0 licence. The first run downloads its 355 MB.
# [gpt2.py](gpt2.py), which must lie beside this file, has the whole model: read the two together.

# %%
import tempfile

import gpt2
import matplotlib.pyplot as plt
import numpy as np
from tokenizers import Tokenizer

import eagerflow as tf

tf.random.set_seed(0)
folder = gpt2.download()
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
model = gpt2.GPT2(folder, rank=8)

# %% [markdown]
# To write, take the likeliest next token, add it to the text, and ask again. The model knows
# English, but nothing of our island.

# %%
FACTS = {
    "The lighthouse of Orvane is kept by": " a retired juggler named Pim.",
    "The ferry to Orvane sails only": " when the moon is full.",
    "For breakfast, the people of Orvane eat": " pickled plums on toast.",
}


def complete(prompt, most=10):
    """The rest of the sentence, or its first tokens."""
    tokens, text = tokenizer.encode(prompt).ids, ""
    start = len(tokens)
    while len(tokens) < start + most and not text.endswith("."):
        last = model.features([tokens])[:, -1]  # only the last place needs its logits
        tokens.append(int(tf.argmax(model.logits(last)[0])))
        text = tokenizer.decode(tokens[start:])
    return text


before = {prompt: complete(prompt) for prompt in FACTS}
for prompt, ending in before.items():
    print(f"{prompt} ...{ending}")
    assert ending != FACTS[prompt]

# %% [markdown]
# To train all 82 million weights, we would need a gradient and Adam's two averages for each: four
# times the memory. *Low-rank adaptation*, or LoRA (Hu and others, 2021), freezes them, and learns a
# correction that is the product of two thin matrices:
#
#     y = x @ kernel + bias + x @ down @ up
#
# For a kernel of 768 x 768, `down` is 768 x 8 and `up` is 8 x 768. Each block has such an *adapter*
# on the way into its attention, and one on the way out. Nothing else is trainable, so the tape
# passes gradients *through* the kernels but computes none *for* them.

# %%
adapters = model.trainable_variables
count = sum(int(tf.size(each)) for each in adapters)
print(f"{count:,} trainable weights, or {count / 82e6:.2%} of the model")
assert count == 6 * 8 * (768 + 3 * 768 + 768 + 768)

# %% [markdown]
# The label of each token is the token after it. Short sentences are padded at the end, to make one
# batch. No token can see those after it, so the padding only has to be left out of the loss.

# %%
sentences = [tokenizer.encode(prompt + ending).ids for prompt, ending in FACTS.items()]
longest = max(map(len, sentences))
padded = np.array([each + [0] * (longest - len(each)) for each in sentences])
inputs, labels = padded[:, :-1], padded[:, 1:]
is_text = np.array([np.arange(1, longest) < len(each) for each in sentences])

optimizer = tf.optimizers.Adam(5e-3)
losses = []
for _ in range(20):
    with tf.GradientTape() as tape:
        each_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs))
        loss = tf.reduce_mean(tf.boolean_mask(each_loss, is_text))
    optimizer.apply(tape.gradient(loss, adapters), adapters)
    losses.append(float(loss))

assert losses[-1] < losses[0] / 10
plt.plot(losses, "o-")
plt.gca().set(xlabel="step", ylabel="loss per token", xticks=range(0, len(losses), 5))
plt.show()

# %% [markdown]
# Now it finishes each sentence as we did. It has learned them by heart: to learn a subject or a
# style takes much more text, with the same loop.

# %%
for prompt, ending in FACTS.items():
    written = complete(prompt)
    print(f"{prompt} ...{written}")
    assert written == ending

# %% [markdown]
# All that it learned is in the adapters. So there is less than 1 MB to save, and with zeros in them
# the published model is back.

# %%
prompt = "The ferry to Orvane sails only"
checkpoint = tf.train.Checkpoint(adapters=adapters)
with tempfile.TemporaryDirectory() as saved:
    path = checkpoint.save(f"{saved}/orvane")
    for each in adapters:
        each.assign(tf.zeros_like(each))
    assert complete(prompt) == before[prompt]
    checkpoint.restore(path).assert_consumed()
assert complete(prompt) == FACTS[prompt]
