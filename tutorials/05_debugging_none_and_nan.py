# %% [markdown]
# # 5. Debugging None and NaN
#
# A gradient of `None` means that the tape found no path from the source to the target. A NaN means
# that it found one, and the arithmetic failed on the way. Here are five bugs, each with its fix.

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
# ## Worse than None: a part is missing
#
# Here `w` has a second path, which is whole. So there is a gradient, and it is wrong. A tape with
# `strict=True` raises in its place.

# %%
with tf.GradientTape() as tape:
    loss = w * np.exp(w)
assert np.isclose(tape.gradient(loss, w), np.exp(1.5))  # it should be 2.5 times that

message = ""
with tf.GradientTape(strict=True) as tape:
    loss = w * np.exp(w)
try:
    tape.gradient(loss, w)
except ValueError as error:
    message = str(error)
print(message)
assert "loses a part of its gradient" in message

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
# `where` computes both branches, and the unused one gets a gradient of 0. But the slope of `1 / x`
# at 0 is infinite, and 0 times infinity is NaN. To avoid that, the tape carries the mask of the
# `where` back through elementwise ops, and puts in the zeros afterwards.


# %%
def gradient_of(f):
    x = tf.Variable([0.0, 2.0])
    with tf.GradientTape() as tape:
        y = f(x)
    assert np.array_equal(y, [0, 0.5])
    return tape.gradient(y, x)


assert np.array_equal(gradient_of(lambda x: tf.where(x > 0, 1 / x, 0.0)), [0, -0.25])

# %% [markdown]
# The mask stops at any op that moves or combines elements, such as this sum. The values are still
# fine, but the gradient at 0 is NaN.


# %%
def inverse_or_zero(x):
    halves = tf.stack([0.5 / x, 0.5 / x])
    return tf.where(x > 0, tf.reduce_sum(halves, 0), 0.0)


assert np.isnan(gradient_of(inverse_or_zero)[0])

# %% [markdown]
# `enable_check_numerics` stops at the first op that makes a NaN or an infinity, forward or
# backward, and names your line.

# %%
message = ""
tf.debugging.enable_check_numerics()
try:
    gradient_of(inverse_or_zero)
except tf.errors.InvalidArgumentError as error:
    message = str(error)
finally:
    tf.debugging.disable_check_numerics()
print(message)
assert "RealDiv made 1 Inf" in message and "branch of the `where`" in message

# %% [markdown]
# The fix is a second `where`, which keeps the bad input away from the division altogether.


# %%
def safe_inverse_or_zero(x):
    harmless = tf.where(x > 0, x, 1.0)
    halves = tf.stack([0.5 / harmless, 0.5 / harmless])
    return tf.where(x > 0, tf.reduce_sum(halves, 0), 0.0)


assert np.array_equal(gradient_of(safe_inverse_or_zero), [0, -0.25])

# %% [markdown]
# **Try it.** Write `w = w - 0.1` where `w.assign_sub(0.1)` belongs. What does `explain` say about
# the next gradient for `w`?
