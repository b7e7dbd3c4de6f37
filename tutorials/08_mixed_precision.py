# %% [markdown]
# # 8. Mixed precision and loss scaling
#
# A float16 number takes half the memory of a float32. It pays with fewer digits and a narrower
# range, and each of those can stop training without any error. There is a remedy for each.

# %%
import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf


def half(value):
    return tf.cast(value, tf.float16)


assert tf.float16.size == 2 and tf.float32.size == 4
assert half(1.0) + half(0.0001) == 1  # too few digits
assert half(1e-8) == 0 and tf.math.is_inf(half(70_000.0))  # too narrow a range

# %% [markdown]
# ## Few digits: keep a master copy
#
# A hundred steps of 0.0001 should take a weight from 1 to 0.99. In float16 each step is rounded
# away. A `MixedPrecisionVariable` *reads* as float16, but its updates go to a float32 master copy,
# where they add up.

# %%
plain = tf.Variable(half(1.0))
master = tf.Variable(1.0)
mixed = tf.MixedPrecisionVariable(master, tf.float16)
for weight in (plain, mixed):
    sgd = tf.optimizers.SGD(0.0001)
    for _ in range(100):
        sgd.minimize(weight.read_value, [weight])  # the loss is the weight, so its slope is 1
assert plain == 1 and np.isclose(master, 0.99, atol=1e-4)
assert mixed.read_value().dtype == tf.float16

# %% [markdown]
# ## Narrow range: scale the loss
#
# The backward pass runs in float16 too, where a tiny gradient becomes 0. Multiply the loss by a
# large number, and every gradient grows by that factor. Divide it out in float32, and the gradient
# has survived.

# %%
for scale, expected in ((1, 0), (2**15, 1e-8)):
    with tf.GradientTape() as tape:
        loss = tf.cast(mixed.read_value(), tf.float32) * 1e-8 * scale
    assert np.isclose(tape.gradient(loss, mixed) / scale, expected, rtol=0.01, atol=0)

# %% [markdown]
# Too large a scale overflows, so `LossScaleOptimizer` searches for a good one. If a gradient is not
# finite, it skips the step and halves the scale.

# %%
scaler = tf.optimizers.LossScaleOptimizer(tf.optimizers.SGD(0.1), initial_scale=1024)
before = master.read_value()
scaler.apply_gradients([(tf.constant(np.inf), mixed)])
assert master == before and scaler.loss_scale == 512

# %% [markdown]
# ## Both together
#
# We fit a linear model whose targets are around 0.001. The mean over 16,384 errors of that size
# gives each a gradient near 1e-7, at the very edge of float16, and they shrink as the fit improves.

# %%
tf.random.set_seed(0)
x = tf.random.normal([1024, 16])
y = x @ tf.random.normal([16, 16], stddev=0.00025) + tf.random.normal([1024, 16], stddev=1e-5)
assert 0.0005 < tf.math.reduce_std(y) < 0.002 and tf.size(y) == 16_384
assert 0 < half(2 * 0.001 / 16_384) < 2e-7 and half(2 * 0.0001 / 16_384) == 0


def train(dtype, optimizer):
    w = tf.MixedPrecisionVariable(tf.Variable(tf.zeros([16, 16])), dtype)
    inputs, losses, scales = tf.cast(x, dtype), [], []
    for _ in range(350):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.cast(inputs @ w, tf.float32) - y) ** 2)  # in float32
            scaled = optimizer.scale_loss(loss)  # a plain optimizer leaves it as it is
        optimizer.apply_gradients([(tape.gradient(scaled, w), w)])  # this divides the scale out
        losses.append(float(loss))
        scales.append(float(scaled / loss))
    return np.array(losses), np.array(scales)


full, _ = train(tf.float32, tf.optimizers.SGD(0.2))
unscaled, _ = train(tf.float16, tf.optimizers.SGD(0.2))
scaler = tf.optimizers.LossScaleOptimizer(tf.optimizers.SGD(0.2), dynamic_growth_steps=4)
scaled, scales = train(tf.float16, scaler)

# %% [markdown]
# Without scaling, float16 stalls more than 20 times too high. With it, the loss ends within
# 10% of float32's. The scale doubles after every 4 good steps (the default is a patient
# 2000), until a gradient overflows. From then on, it probes a limit that rises as the gradients
# shrink. Each failed probe costs a step, which is why the blue curve lags.

# %%
assert unscaled[-1] > 20 * full[-1] and unscaled[-1] > 0.9 * unscaled[-30]
assert scaled[-1] < 1.1 * full[-1]
assert scales[4] == 2 * scales[3] and np.any(np.diff(scales) < 0) and scaler.iterations < 350
assert scales[-1] > 4 * scales[100] and scaled[150] > full[150]
assert tf.optimizers.LossScaleOptimizer(tf.optimizers.SGD()).dynamic_growth_steps == 2000

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
left.semilogy(full, color="lightgray", linewidth=6, label="float32")
left.semilogy(unscaled, color="tab:red", label="float16")
left.semilogy(scaled, label="float16, loss scaled")
left.set(xlabel="step", ylabel="loss", title="Unscaled gradients vanish")
left.legend()
right.plot(scales, drawstyle="steps-post")
right.set_yscale("log", base=2)
right.set(xlabel="step", ylabel="loss scale", title="The scale follows the limit")
plt.show()

# %% [markdown]
# **Try it.** `tf.bfloat16` spends its 16 bits on range rather than digits. Which of the two
# remedies does it need?
