# %% [markdown]
# # 15. Write your own tape
#
# Reverse mode needs three things: a number for each value, a list of the ops that ran, and for each
# op a way to pass a gradient from its output to its inputs. Here they are, on NumPy.

# %%
import itertools

import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf

numbers = itertools.count()
recording = []  # the tapes whose `with` blocks are open


class Value:
    def __init__(self, array):
        self.array, self.number = np.asarray(array, float), next(numbers)


# %% [markdown]
# ## Ops
#
# An op computes with NumPy, and tells each open tape. Its derivatives take the gradient `g` of the
# output, the output and the inputs. They are written in ops too, which will matter below.


# %%
def op(kernel, *derivatives):
    def run(*inputs):
        output = Value(kernel(*[x.array for x in inputs]))
        for tape in recording:
            tape.records.append((derivatives, inputs, output))
        return output

    return run


add = op(np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
multiply = op(np.multiply, lambda g, y, a, b: multiply(g, b), lambda g, y, a, b: multiply(g, a))
transpose = op(np.transpose, lambda g, y, x: transpose(g))
matmul = op(
    np.matmul,
    lambda g, y, a, b: matmul(g, transpose(b)),
    lambda g, y, a, b: matmul(transpose(a), g),
)
tanh = op(np.tanh, lambda g, y, x: add(g, multiply(multiply(g, y), multiply(y, Value(-1)))))

# %% [markdown]
# If NumPy broadcast an input, each copy of it has a gradient, and those add up. Summing back to a
# shape and stretching to one are each other's derivatives.


# %%
def sum_to(x, shape):
    def kernel(array):
        array = array.sum(tuple(range(array.ndim - len(shape))))
        return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)

    return op(kernel, lambda g, y, x: stretch(g, x.array.shape))(x)


def stretch(x, shape):
    return op(lambda array: np.broadcast_to(array, shape), lambda g, y, x: g)(x)


# %% [markdown]
# ## The tape
#
# The backward pass walks the records from last to first. By the time it reaches an op, every use
# of that op's output has been seen, so the output's gradient is complete.


# %%
class Tape:
    def __enter__(self):
        self.records = []
        recording.append(self)
        return self

    def __exit__(self, *exception):
        recording.remove(self)

    def gradient(self, target, sources):
        gradients = {target.number: Value(np.ones_like(target.array))}
        for derivatives, inputs, output in reversed(self.records):
            if output.number not in gradients:  # the target does not depend on this op
                continue
            for x, derivative in zip(inputs, derivatives, strict=True):
                g = sum_to(derivative(gradients[output.number], output, *inputs), x.array.shape)
                gradients[x.number] = add(gradients[x.number], g) if x.number in gradients else g
        return [gradients.get(source.number) for source in sources]


# %% [markdown]
# ## Is it right?
#
# Compare it with eagerflow's, on a layer with a bias. An outer tape records the ops of the inner
# backward pass, so second derivatives come for free.

# %%
rng = np.random.default_rng(0)
arrays = [rng.normal(size=shape) for shape in [(5, 3), (3, 4), (4,)]]

x, w, b = map(Value, arrays)
with Tape() as outer:
    with Tape() as inner:
        y = tanh(add(matmul(x, w), b))
    (slopes,) = inner.gradient(y, [x])
    penalty = multiply(slopes, slopes)
ours = [slopes, *outer.gradient(penalty, [w, b])]

x, w, b = map(tf.Variable, arrays)
with tf.GradientTape() as outer:
    with tf.GradientTape() as inner:
        y = tf.tanh(x @ w + b)
    slopes = inner.gradient(y, x)
    penalty = slopes * slopes
theirs = [slopes, *outer.gradient(penalty, [w, b])]

for mine, expected in zip(ours, theirs, strict=True):
    assert np.allclose(mine.array, expected)

# %% [markdown]
# And to any order:


# %%
def derivative(f):
    def slope(x):
        with Tape() as tape:
            y = f(x)
        return tape.gradient(y, [x])[0]

    return slope


f, points = tanh, np.linspace(-3, 3, 200)
for order in range(4):
    plt.plot(points, f(Value(points)).array, label=f"derivative {order}")
    f = derivative(f)
plt.legend()
plt.show()
assert np.isclose(derivative(derivative(derivative(tanh)))(Value(0)).array, -2)

# %% [markdown]
# eagerflow's tape is this loop, in `autodiff/backward.py`. It also records only what depends on a
# watched tensor, keeps only the values that a derivative needs, and frees each when it is used.
#
# **Try it.** Add `exp`, whose derivative is its own output.
