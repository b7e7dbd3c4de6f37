# %% [markdown]
# # 4. Ops and gradients of your own, and testing them
#
# When a tape cannot work out a derivative, you can supply it. Then you can also get it wrong, so
# test it.

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy import special

import eagerflow as tf
from eagerflow.autodiff import grad

# %% [markdown]
# ## An op of your own
#
# NumPy has a cube root. A tape cannot see inside NumPy, so the value is right but has no gradient.

# %%
x = tf.Variable(8.0, name="x")
with tf.GradientTape() as tape:
    root = tf.constant(np.cbrt(x.numpy()))
assert np.isclose(root, 2) and tape.gradient(root, x) is None

# %% [markdown]
# We know the slope, though: from $r^3 = x$ follows $dr/dx = 1 / (3r^2)$.
#
# `define_op` makes an op of a NumPy function and its gradient. The gradient gets `upstream`, which
# is the gradient of the output, then the output, then the input. It multiplies `upstream` by the
# slope. Ours is written in ops, so it can be differentiated in turn.

# %%
cube_root = tf.define_op(np.cbrt, lambda upstream, root, x: upstream / (3 * root**2))

assert np.isclose(grad(cube_root)(8.0), 1 / 12)
assert np.isclose(grad(grad(cube_root))(8.0), -1 / 144)

# %% [markdown]
# It is an op like any other. It works in forward mode, and `function` replays it. With several
# inputs, return a gradient for each. SciPy's and Numba's functions serve as well as NumPy's.

# %%
xlogy = tf.define_op(special.xlogy, lambda g, output, x, y: (g * tf.math.log(y), g * x / y))
entropy = tf.function(lambda p: -tf.reduce_sum(xlogy(p, p)))

assert np.isclose(entropy(tf.constant([0.5, 0.5])), np.log(2))
assert entropy(tf.constant([0.0, 1.0])) == 0
print(entropy.explain())

# %% [markdown]
# ## A gradient of your own, for a function that is made of ops
#
# Sometimes the tape can follow a function, but you want another slope. Rounding has the slope 0, so
# nothing before it learns. A `custom_gradient` function returns its value and a function for the
# way back. This one pretends that nothing was rounded, which is the straight-through estimator.


# %%
@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda upstream: upstream


assert rounded(tf.constant(2.3)) == 2 and grad(rounded)(2.3) == 1

# %% [markdown]
# ## Test it
#
# `check_gradients` nudges the inputs, and compares the change in the result with your derivative.
# `order=2` checks the second derivative too. In a test suite, use `assert_gradients`, which raises
# unless all is well.

# %%
points = tf.constant([0.5, 2.0, 8.0])
assert tf.test.check_gradients(cube_root, [points], order=2).verdict == "correct"
tf.test.assert_gradients(cube_root, [points])

# %% [markdown]
# Here is a classic slip: `upstream` is forgotten. A spot check passes, because `upstream` is 1 when
# the function comes last. Inside a longer function the gradient is wrong, and the checker names the
# culprit among the other ops.

# %%
hasty_root = tf.define_op(np.cbrt, lambda upstream, root, x: 1 / (3 * root**2), name="hasty_root")


def model(x, root=hasty_root):
    return tf.sin(3 * root(x + 1))


assert np.isclose(grad(hasty_root)(8.0), 1 / 12)
report = tf.test.check_gradients(model, [points])
print(report)
assert report.verdict == "wrong" and report.culprit.name == "hasty_root"

# %% [markdown]
# You can see what the checker saw. The measured slopes lie on one curve, and far from the other.

# %%
xs = tf.linspace(0.0, 20.0, 100)
measured = (model(xs + 0.01) - model(xs - 0.01)) / 0.02
good = grad(lambda x: tf.reduce_sum(model(x, cube_root)))(xs)
bad = grad(lambda x: tf.reduce_sum(model(x, hasty_root)))(xs)
assert np.abs(good - measured).max() < 0.001 and np.abs(bad - measured).max() > 1

figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
axes.plot(xs, good, label="gradient with cube_root")
axes.plot(xs, bad, color="tab:red", label="gradient with hasty_root")
axes.plot(xs[::4], measured[::4], "k.", label="measured by nudging x")
axes.set(xlabel="x", ylabel="slope of the model", title="Only one gradient matches the function")
axes.legend()
plt.show()

# %% [markdown]
# ## Not every disagreement is a bug
#
# At a corner there are two slopes, and at a jump there is none. The checker calls neither "wrong".

# %%
corner = tf.test.check_gradients(tf.nn.leaky_relu, [tf.constant(0.0)])
print(corner)
assert corner.verdict == "kink" and np.allclose(corner.slopes, [0.2, 1])
assert tf.test.check_gradients(tf.floor, [tf.constant(4.0)]).verdict == "discontinuous"

# %% [markdown]
# **Try it.** Change the 3 in the gradient of `cube_root` to 3.001. Does the checker notice?
