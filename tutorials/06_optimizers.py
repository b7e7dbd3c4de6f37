# %% [markdown]
# # 6. The optimizers compared, and your own
#
# The gradient says which way is down. An optimizer decides how far to go. Our test is a long,
# narrow valley with its lowest point at (0, 0), 100 times more curved across than along.

# %%
import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf


def valley(x, y):
    return (x**2 + 100 * y**2) / 2


def descend(optimizer, loss_factor=1.0):
    point = tf.Variable([-4.0, 1.0])
    path = [point.numpy()]
    for _ in range(150):
        optimizer.minimize(lambda: loss_factor * valley(point[0], point[1]), [point])
        path.append(point.numpy())
    return np.array(path)


def final_loss(path):
    return valley(*path[-1].astype(float))


# %% [markdown]
# ## Plain descent
#
# `SGD` steps by the learning rate times the gradient. The steep direction limits that rate: above
# 2/100, each step overshoots by more than the last. Just below, the path zigzags across the valley
# and crawls along it, by under 2% of the remaining way per step.

# %%
assert final_loss(descend(tf.optimizers.SGD(0.021))) > 1e6
paths = {"SGD": descend(tf.optimizers.SGD(0.018))}
x, y = paths["SGD"].T
assert np.all(y[1:20] * y[:19] < 0) and np.all(x[1:] / x[:-1] > 0.98)

# %% [markdown]
# ## Two remedies
#
# **Momentum** keeps a running sum of past steps, in which zigzags cancel and steady progress adds
# up. At the same rate, it ends more than 1000 times lower.

# %%
paths["Momentum"] = descend(tf.optimizers.SGD(0.018, momentum=0.8))
assert final_loss(paths["Momentum"]) < final_loss(paths["SGD"]) / 1000

# %% [markdown]
# **Scaling** divides each weight's step by the size of its past gradients. `Adagrad` uses all of
# them, `RMSprop` the recent ones, and `Adam` adds momentum. So Adam's first step is the learning
# rate in both directions, steep or flat, and a loss 1000 times larger gives the same path.

# %%
paths["Adagrad"] = descend(tf.optimizers.Adagrad(0.6))
paths["RMSprop"] = descend(tf.optimizers.RMSprop(0.1))
paths["Adam"] = descend(tf.optimizers.Adam(0.2))
assert np.allclose(paths["Adam"][1] - paths["Adam"][0], [0.2, -0.2], atol=1e-4)
assert np.allclose(descend(tf.optimizers.Adam(0.2), loss_factor=1000), paths["Adam"], atol=1e-3)

# %% [markdown]
# ## Your own
#
# Write the rule for *one* weight, and eagerflow compiles it into a single loop over the variable: a
# *fused* kernel. Parameters before `grad` are *slots*, which each weight keeps between steps.
#
# This rule, a form of Rprop, uses only the gradient's sign. It lengthens its stride while the sign
# holds, and halves it after an overshoot. In this valley it ends lowest of all.


# %%
class Rprop(tf.optimizers.Optimizer):
    @staticmethod
    def update_rule(var, stride, last_sign, grad, learning_rate, step, growth=1.2):
        sign = np.sign(grad)
        stride = stride * np.where(sign * last_sign < 0, 0.5, growth)  # `where`, never `if`
        stride = np.where(step == 1, learning_rate, stride)
        return var - stride * sign, stride, sign


paths["Rprop (ours)"] = descend(Rprop(0.1))
assert np.allclose(np.diff(paths["Rprop (ours)"][:4, 0]), [0.1, 0.12, 0.144], atol=1e-5)
assert min(paths, key=lambda name: final_loss(paths[name])) == "Rprop (ours)"

# %% [markdown]
# The rule's own settings become keywords, and the usual options work without more code. Here,
# weight decay takes 0.1 x 0.5 of the weight off before the first stride.

# %%
assert np.allclose(np.diff(descend(Rprop(0.1, growth=2.0))[:4, 0]), [0.1, 0.2, 0.4], atol=1e-5)
assert np.isclose(descend(Rprop(0.1, weight_decay=0.5))[1, 1], 1 - 0.05 - 0.1)

# %%
grid = np.meshgrid(np.linspace(-4.4, 1.4, 100), np.linspace(-1.1, 1.1, 100))
figure, panels = plt.subplots(2, 3, figsize=(9, 4.4), sharex=True, sharey=True, layout="tight")
for axes, (name, path) in zip(panels.flat, paths.items(), strict=True):
    axes.contour(*grid, valley(*grid), [0.3, 2, 6, 15, 30, 50], colors="lightgray", linewidths=1)
    axes.plot(*path.T, ".-", markersize=3, linewidth=0.8)
    axes.plot(0, 0, "+", color="tab:red", markersize=12)
    axes.set_title(f"{name}: loss {final_loss(path):.0e}", fontsize=11)
figure.suptitle("150 steps from (-4, 1) towards the cross")
plt.show()

# %% [markdown]
# One valley, with one learning rate for each rule, is no ranking.
#
# **Try it.** This valley lies along the axes, and its gradients are exact. Turn it by 45 degrees,
# or add noise to the gradient. Which rule wins then?
