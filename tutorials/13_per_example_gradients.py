# %% [markdown]
# # 13. Per-example gradients, and private training
#
# A tape gives the sum of the examples' gradients. Some methods need each one. Write the gradient
# for a single example, and `vectorized_map` runs each of its ops once, for the whole batch.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import eagerflow as tf

tf.random.set_seed(0)
pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype("float32")
train, test = (pixels[:1400], digits[:1400]), (pixels[1400:], digits[1400:])
layers = tf.keras.layers
model = tf.keras.Sequential([tf.keras.Input((64,)), layers.Dense(32, "tanh"), layers.Dense(10)])


def gradients_of_one(example):
    image, digit = example
    with tf.GradientTape() as tape:
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(digit[None], model(image[None]))
    return tape.gradient(loss, model.trainable_variables)


each = tf.vectorized_map(gradients_of_one, train)
assert each[0].shape == [1400, 64, 32]
assert np.allclose(each[0][7], gradients_of_one((train[0][7], train[1][7]))[0], atol=1e-6)

# %% [markdown]
# ## DP-SGD
#
# Differentially private SGD (Abadi et al., 2016) limits what a model can learn of any one example.
# It clips each example's gradient to a norm, adds them up, and adds noise in proportion to that
# norm. Each example joins a batch with a fixed chance, as the privacy analysis assumes. To turn the
# noise and the number of steps into a guarantee, use a privacy accountant.

# %%
CLIP, NOISE, BATCH = 1.0, 1.5, 200
optimizer, rng = tf.optimizers.Adam(0.02), np.random.default_rng(0)


def clipped_gradients(example):
    return tf.clip_by_global_norm(gradients_of_one(example), CLIP)


def private_step(batch):
    clipped, norms = tf.vectorized_map(clipped_gradients, batch)
    sums = [tf.reduce_sum(gradients, 0) for gradients in clipped]
    noisy = [(total + tf.random.normal(total.shape, 0, NOISE * CLIP)) / BATCH for total in sums]
    optimizer.apply_gradients(zip(noisy, model.trainable_variables, strict=True))
    return norms


history = []
for _ in range(100):
    joins = rng.random(1400) < BATCH / 1400
    history.append(private_step((train[0][joins], train[1][joins])).numpy())

accuracy = np.mean(tf.argmax(model(test[0]), 1) == test[1])
print(f"Accuracy: {accuracy:.0%}")
assert accuracy > 0.8

# %% [markdown]
# Late in training most examples have a small gradient, and the clip bites only on the hard ones.

# %%
plt.hist([history[0], history[-1]], 20, label=["first step", "last step"])
plt.axvline(CLIP, color="black")
plt.xlabel("norm of an example's gradient")
plt.legend()
plt.show()
assert np.median(history[-1]) < np.median(history[0])

# %% [markdown]
# **Try it.** Put `if digit == 3:` into `gradients_of_one`. Why can it not work, and what does the
# error suggest?
