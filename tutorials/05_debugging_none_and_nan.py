# %% [markdown]
# # 5. Debugging None and NaN
#
# A gradient of `None` means that the tape found no path from the source to the target. A NaN means
# that it found one, and the arithmetic failed on the way. Here are four bugs, each with its fix.

# %%
import numpy as np

import eagerflow as tf

w, b = tf.Variable(1.5, name="w"), tf.Variable(0.5, name="b")

# %% [markdown]
# ## None: the last op ran too late
#
# The mean is taken after the block has ended, so the tape never saw it. Do not guess: `explain`
# takes the same arguments as `gradient`, and gives the cause and the fix.

# %%
with tf.GradientTape() as tape:
    errors = (w * tf.constant([1.0, 3.0])) ** 2
loss = tf.reduce_mean(errors)
assert tape.gradient(loss, w) is None
print(tape.explain(loss, w))
assert tape.explain(loss, w).causes == {"outside the tape"}

with tf.GradientTape() as tape:
    loss = tf.reduce_mean((w * tf.constant([1.0, 3.0])) ** 2)
assert tape.gradient(loss, w) == 15

# %% [markdown]
# ## None: a detour through NumPy
#
# A tape cannot see what NumPy does, so the result comes back as a constant. To trace that, it must
# remember more than usual: pass `debug=True`. The fix is `tf.exp` in place of `np.exp`.

# %%
with tf.GradientTape(debug=True) as tape:
    loss = b * np.exp((2 * w).numpy())
assert tape.gradient(loss, w) is None
print(tape.explain(loss, w))
assert tape.explain(loss, w).causes == {"numpy"}

with tf.GradientTape() as tape:
    loss = b * tf.exp(2 * w)
assert np.isclose(tape.gradient(loss, w), np.exp(3))

# %% [markdown]
# ## None: an op without a slope
#
# `round` is a staircase, and has no gradient. In the picture, the gradient reaches `b`, but the
# path to `w` is cut.

# %%
with tf.GradientTape(debug=True) as cut_tape:
    loss = tf.square(tf.round(3 * w) + b)
by_w, by_b = cut_tape.gradient(loss, [w, b])
assert by_w is None and by_b == 9
assert cut_tape.explain(loss, w).causes == {"no gradient"}
cut_tape

# %% [markdown]
# If you must round, a common trick is to round on the way forward and to pretend, on the way back,
# that you did not. And to hear of the next None at once, ask `gradient` to raise its explanation.

# %%
with tf.GradientTape() as tape:
    rounded = 3 * w + tf.stop_gradient(tf.round(3 * w) - 3 * w)
    loss = tf.square(rounded + b)
assert rounded == 4 and tape.gradient(loss, w, unconnected_gradients="raise") == 27

# %% [markdown]
# ## NaN: the branch not taken
#
# This function takes a square root only where `x` is positive. Its values are fine, but its
# gradient at 0 is NaN.


# %%
def root_or_zero(x):
    return tf.where(x > 0, tf.sqrt(x), 0.0)


def gradient_of(f):
    x = tf.Variable([0.0, 4.0])
    with tf.GradientTape() as tape:
        y = f(x)
    assert np.array_equal(y, [0, 2])
    return tape.gradient(y, x)


assert np.isnan(gradient_of(root_or_zero)[0])

# %% [markdown]
# `enable_check_numerics` stops at the first op that makes a NaN or an infinity, forward or
# backward. Here it is the backward pass of `sqrt`. `where` sends the unused branch a gradient of 0,
# but the slope of the root at 0 is infinite, and 0 times infinity is NaN.

# %%
message = ""
tf.debugging.enable_check_numerics()
try:
    gradient_of(root_or_zero)
except tf.errors.InvalidArgumentError as error:
    message = str(error)
finally:
    tf.debugging.disable_check_numerics()
print(message)
assert "backward pass of Sqrt" in message and "unused branch" in message
assert np.isinf(gradient_of(tf.sqrt)[0]) and np.isnan(0 * np.inf)

# %% [markdown]
# The fix is a second `where`, which keeps the bad input away from `sqrt` altogether.


# %%
def safe_root_or_zero(x):
    harmless = tf.where(x > 0, x, 1.0)
    return tf.where(x > 0, tf.sqrt(harmless), 0.0)


assert np.array_equal(gradient_of(safe_root_or_zero), [0, 0.25])

# %% [markdown]
# **Try it.** Write `w = w - 0.1` where `w.assign_sub(0.1)` belongs. What does `explain` say about
# the next gradient for `w`?
