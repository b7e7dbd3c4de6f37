# %% [markdown]
# # 14. Meta-learning
#
# MAML (Finn et al., 2017) looks for starting weights from which a step or two of training fits a
# new task. Here a task is a sine wave with its own height and phase, seen at ten points.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf
from eagerflow.autodiff import grad, vmap

tf.random.set_seed(0)
layers = tf.keras.layers
model = tf.keras.Sequential(
    [tf.keras.Input((1,)), layers.Dense(40, "relu"), layers.Dense(40, "relu"), layers.Dense(1)]
)


def wave(task, x):
    height, phase = task
    return height * tf.sin(x + phase)


def random_tasks(count):
    return tf.random.uniform([count], 0.1, 5), tf.random.uniform([count], 0, np.pi)


def random_points():
    return tf.random.uniform([10, 1], -5, 5)


# %% [markdown]
# ## A step as a function
#
# No gradient flows through a write to a variable. So the inner steps write nothing:
# `stateless_call` runs the model on given weights, and `stateless_apply` returns the new ones.

# %%
inner = tf.optimizers.SGD(0.01)
inner.build(model.trainable_variables)


def loss(weights, task, x):
    predictions, _ = model.stateless_call(weights, [], x)
    return tf.reduce_mean((predictions - wave(task, x)) ** 2)


def adapted(task, x, steps=1):
    weights, state = [w.read_value() for w in model.trainable_variables], inner.variables
    for _ in range(steps):
        weights, state = inner.stateless_apply(state, grad(loss)(weights, task, x), weights)
    return weights


def loss_after_adapting(task):
    return loss(adapted(task, random_points()), task, random_points())


# %% [markdown]
# ## The outer loop
#
# `vmap` runs 25 tasks at once, each with its own points and its own adapted weights. The tape
# follows all of it back to the starting weights, and `function` replays the whole step.

# %%
outer = tf.optimizers.Adam(0.003)


@tf.function
def meta_step():
    with tf.GradientTape() as tape:
        mean = tf.reduce_mean(vmap(loss_after_adapting)(random_tasks(25)))
    gradients = tape.gradient(mean, model.trainable_variables)
    outer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return mean


losses = [float(meta_step()) for _ in range(1000 if os.environ.get("TUTORIAL_QUICK") else 3000)]
print(f"Loss after one inner step: from {np.mean(losses[:20]):.2f} to {np.mean(losses[-100:]):.2f}")
assert np.mean(losses[-100:]) < 0.5 * np.mean(losses[:20])

# %% [markdown]
# ## A new wave

# %%
task, seen, line = (4.0, 1.0), random_points(), tf.linspace([-5.0], [5.0], 100)
plt.plot(line, wave(task, line), "k:", label="the wave")
plt.plot(seen, wave(task, seen), "ko")
for steps in (0, 1, 5):
    fitted, _ = model.stateless_call(adapted(task, seen, steps), [], line)
    plt.plot(line, fitted, label=f"{steps} steps")
plt.legend()
plt.show()
assert loss(adapted(task, seen, 5), task, line) < loss(adapted(task, seen, 0), task, line)

# %% [markdown]
# **Try it.** The inner learning rate is `inner.variables[1]`. Watch it, and train it too.
