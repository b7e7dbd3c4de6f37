# %% [markdown]
# # 1. Tensors, variables and the tape
#
# To train a model, you ask how its error would change if each weight moved a little, and then move
# the weights the way that helps. That takes three things: tensors, variables and a tape.
#
# Each `assert` checks what the text has just said. Change a number and see which one breaks.

# %%
import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf

# %% [markdown]
# ## Tensors are values
#
# A tensor is an array with a shape and a dtype. An operation on tensors, an *op*, runs at once and
# returns a new tensor. Shapes broadcast as in NumPy: here, one row is added to both rows.

# %%
a = tf.constant([[1.0, 2.0], [3.0, 4.0]])
total = a + tf.constant([10.0, 20.0])
assert total.shape == (2, 2) and total.dtype == tf.float32
assert total.numpy().tolist() == [[11, 22], [13, 24]]
assert a.numpy().tolist() == [[1, 2], [3, 4]]  # as it was

# %% [markdown]
# ## Variables are places
#
# A variable holds a value that you can replace, so it is the home of a weight. Change it with
# `assign`, `assign_add` or `assign_sub`. Arithmetic only reads it, and gives a tensor.

# %%
w = tf.Variable(1.0, name="w")
w.assign_add(2.0)
assert isinstance(w + 1, tf.Tensor) and w == 3

# %% [markdown]
# ## The tape gives slopes
#
# A `GradientTape` records the ops in its block. `gradient` then walks through them backwards with
# the chain rule. The slope of $(2w - 1)^2$ is $2 (2w - 1) \cdot 2$, which at $w = 3$ is 20.
#
# Read the picture downwards for the values and upwards for the gradients: 1 at the result, 10
# before the square, and 20 before the doubling. (`debug=True` keeps these numbers for it.)

# %%
with tf.GradientTape(debug=True) as first_tape:
    doubled = 2 * w
    result = tf.square(doubled - 1)
assert first_tape.gradient(result, [result, doubled, w]) == [1, 10, 20]
first_tape

# %% [markdown]
# A tape follows trainable variables by itself, and a tensor only if you `watch` it. The gradient
# for anything else is `None`.

# %%
watched, ignored = tf.constant(2.0), tf.constant(5.0)
with tf.GradientTape() as tape:
    tape.watch(watched)
    product = watched * ignored
by_watched, by_ignored = tape.gradient(product, [watched, ignored])
assert by_watched == 5 and by_ignored is None

# %% [markdown]
# ## Learning is a loop
#
# These points scatter around the line $y = 2x - 1$. To find that line, measure the error (the
# *loss*), take its gradient, and step against it. Each step has a new tape. The loss falls until
# only the noise is left, whose variance is $0.2^2 = 0.04$.

# %%
tf.random.set_seed(0)
x = tf.linspace(-1.0, 1.0, 200)
y = 2 * x - 1 + tf.random.normal([200], stddev=0.2)

slope, intercept = tf.Variable(0.0), tf.Variable(0.0)
losses, lines = [], []
for _ in range(60):
    with tf.GradientTape() as tape:
        line = slope * x + intercept
        loss = tf.reduce_mean((line - y) ** 2)
    by_slope, by_intercept = tape.gradient(loss, [slope, intercept])
    slope.assign_sub(0.2 * by_slope)
    intercept.assign_sub(0.2 * by_intercept)
    losses.append(float(loss))
    lines.append(line)

assert np.allclose([slope, intercept], [2, -1], atol=0.1)
assert losses[0] > 2 and 0.03 < losses[-1] < 0.05

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.plot(x, y, ".", color="silver")
for step in (0, 3, 10, 59):
    left.plot(x, lines[step], label=f"after {step} steps")
left.set(xlabel="x", ylabel="y", title="The line finds the points")
left.legend()
right.semilogy(losses, color="black", label="loss")
right.axhline(0.04, color="gray", linestyle=":", label="variance of the noise")
right.set(xlabel="step", title="The loss falls to the noise")
right.legend()
plt.show()

# %% [markdown]
# **Try it.** The factor 0.2 is the *learning rate*. What happens at 0.02? At 1.1?
