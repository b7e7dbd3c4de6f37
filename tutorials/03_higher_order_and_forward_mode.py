# %% [markdown]
# # 3. Higher order and forward mode
#
# Derivatives can be differentiated, and they can be computed forwards as well as backwards. With
# both, a network can learn the motion of a spring from its equation alone, without any data.

# %%
import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf
from eagerflow.autodiff import grad, jvp

# %% [markdown]
# ## A tape around a tape
#
# The backward pass is made of ordinary ops, so an outer tape can record it. At $x = 2$, the slope
# of $x^4$ is $4x^3 = 32$, and the slope of that is $12x^2 = 48$. `grad` does the same for a
# function, with less typing.

# %%
x = tf.Variable(2.0)
with tf.GradientTape() as outer:
    with tf.GradientTape() as inner:
        y = x**4
    slope = inner.gradient(y, x)  # inside the outer block, so that it is recorded
assert slope == 32 and outer.gradient(slope, x) == 48
assert grad(grad(lambda x: x**4))(2.0) == 48

# %% [markdown]
# ## Forward mode
#
# A tape tells how *one output* depends on every input. Forward mode tells how every output responds
# to *one nudge* of the inputs, the *tangent*. It carries the tangent along while the ops run. In
# the matrix of all slopes, the jacobian, a backward pass finds a row and a forward pass a column.

# %%
point = tf.constant([2.0, 3.0])
with tf.GradientTape(persistent=True) as tape:  # persistent: it can be asked more than once
    tape.watch(point)
    with tf.autodiff.ForwardAccumulator(point, [1.0, 0.0]) as accumulator:
        outputs = point * tf.reduce_sum(point)
    first_output = outputs[0]
assert np.array_equal(tape.jacobian(outputs, point), [[7, 2], [3, 8]])
assert np.array_equal(tape.gradient(first_output, point), [7, 2])
assert np.array_equal(accumulator.jvp(outputs), [7, 3])

# %% [markdown]
# `jvp` is forward mode for a function. If each output depends only on its own time `t`, a tangent
# of ones gives the slope at every time in one pass. Nest it, and you have the acceleration too.


# %%
def motion(f, t):
    ones = tf.ones_like(t)
    (position, velocity), (_, acceleration) = jvp(lambda t: jvp(f, (t,), (ones,)), (t,), (ones,))
    return position, velocity, acceleration


t = tf.linspace(0.0, 4.0, 48)[:, None]
assert np.allclose(motion(tf.sin, t), [np.sin(t), np.cos(t), -np.sin(t)], atol=1e-5)

# %% [markdown]
# ## A physics-informed network
#
# A damped spring obeys $u'' + u' + 9.25 u = 0$. Let go at $u = 1$ with no speed, it follows
# $e^{-t/2} (\cos 3t + \frac{1}{6} \sin 3t)$. Our loss asks how far a function is from obeying the
# equation and the start. For the exact solution, it is zero but for rounding.


# %%
def physics_loss(f):
    u, velocity, acceleration = motion(f, t)
    residual = (acceleration + velocity) / 9.25 + u
    return 10 * tf.reduce_mean(residual**2) + (u[0, 0] - 1) ** 2 + (velocity[0, 0] / 3) ** 2


def exact(t):
    return tf.exp(-t / 2) * (tf.cos(3 * t) + tf.sin(3 * t) / 6)


assert physics_loss(exact) < 1e-9

# %% [markdown]
# Now minimise that loss over the weights of a small network: a tape around two levels of forward
# mode. The network never sees the solution, yet ends within 0.02 of it at all 400 plotted times.

# %%
tf.random.set_seed(0)
w1, b1 = tf.Variable(tf.random.normal([1, 32], stddev=2.0)), tf.Variable(tf.random.normal([32]))
w2 = tf.Variable(tf.zeros([32, 1]))


def network(t):
    return tf.sin((t - 2) * w1 + b1) @ w2


times = tf.linspace(0.0, 4.0, 400)[:, None]
optimizer = tf.optimizers.Adam(tf.optimizers.schedules.CosineDecay(0.02, 1000))
guesses = {}
for step in range(1, 1001):
    optimizer.minimize(lambda: physics_loss(network), [w1, b1, w2])
    if step in (2, 10, 1000):
        guesses[step] = network(times)
worst = np.abs(network(times) - exact(times)).max()
print(f"Largest error: {worst:.4f}")
assert worst < 0.02

# %%
figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
axes.plot(times, exact(times), color="lightgray", linewidth=7, label="exact solution")
for step, guess in guesses.items():
    axes.plot(times, guess, label=f"network after {step} steps")
axes.set(xlabel="time t", ylabel="position u", title="A spring, learnt from its equation alone")
axes.legend()
plt.show()

# %% [markdown]
# **Try it.** Plot up to $t = 8$. How does the network do where the equation was never checked?
