# %% [markdown]
# # `function`: record a step once, and replay it
#
# A small step spends its time in Python, not in arithmetic: each op looks up a kernel, wraps a
# tensor and tells the tape. Yet every step runs the same ops. `function` records them once.

# %%
import timeit

import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf

tf.random.set_seed(0)
x = tf.random.normal([32, 8])
y = tf.sin(x[:, :1])
start = [tf.random.normal(shape, stddev=0.3) for shape in [(8, 16), (16,), (16, 1)]]


def make_step():
    weights = w1, b1, w2 = [tf.Variable(each) for each in start]
    optimizer = tf.optimizers.Adam(0.01)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(x @ w1 + b1) @ w2 - y) ** 2)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return step


eager, replayed = make_step(), tf.function(make_step())
curves = [[float(step(x, y)) for _ in range(50)] for step in (eager, replayed)]
assert np.allclose(*curves, rtol=1e-3)

# %% [markdown]
# The losses agree. `explain` shows what ran. The first recording was discarded, because that call
# made Adam's slots, which no later call does. In the second, the backward pass is ops like any
# other, and each `fused` line is one loop over memory in place of the ops below it. After 20
# replays, all of it was compiled into one call of machine code.

# %%
print(replayed.explain())
assert "discarded" in replayed.explain() and "fused(" in replayed.explain()

# %% [markdown]
# What is left is mostly the kernels.

# %%
times = {
    name: 1e4 * min(timeit.repeat(lambda step=step: step(x, y), number=100, repeat=20))
    for name, step in [("eager", eager), ("function", replayed)]
}
assert times["function"] < times["eager"]
figure, panel = plt.subplots(figsize=(5, 1.8), layout="constrained")
panel.bar_label(panel.barh(list(times), list(times.values())), fmt="%.0f µs", padding=3)
panel.set(xlabel="time of one step", xlim=(0, 1.2 * times["eager"]))
plt.show()

# %% [markdown]
# ## Python runs only while it records
#
# A Python value that the function captures is frozen. What must change belongs in a variable, or
# in an argument.

# %%
factor, variable = 2.0, tf.Variable(2.0)
both = tf.function(lambda x: (x * factor, x * variable))
both(tf.constant(1.0))
factor = 3.0
variable.assign(3.0)
assert [float(each) for each in both(tf.constant(1.0))] == [2, 3]

# %% [markdown]
# ## Branches and loops
#
# `cond` and `while_loop` become ops that hold programs. So one recording serves both branches, and
# any number of turns.


# %%
@tf.function
def collatz_steps(n):
    def turn(n, steps):
        return tf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return tf.while_loop(lambda n, steps: n > 1, turn, (n, 0))[1]


assert [int(collatz_steps(tf.constant(n))) for n in (6, 7, 27)] == [8, 16, 111]
assert collatz_steps.experimental_get_tracing_count() == 1
print(collatz_steps.explain())

# %% [markdown]
# Python's own `if` works too. Each branch gets a recording, with a guard that checks the condition
# before anything is written.


# %%
@tf.function
def counted_size(x):
    variable.assign_add(1.0)
    return x if x > 0 else -x


assert [counted_size(tf.constant(each)) for each in (1.0, -2.0, 3.0, -4.0)] == [1, 2, 3, 4]
assert variable == 7
print(counted_size.explain())
