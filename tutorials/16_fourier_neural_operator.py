# %% [markdown]
# # 16. A Fourier neural operator
#
# A neural operator (Li et al., 2021) learns a map from functions to functions. This one takes the
# start of a flow under Burgers' equation, `u_t + u u_x = 0.1 u_xx`, to its state one second later.
# Its weights act on frequencies, so they are complex, and they fit a grid of any size.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf

tf.random.set_seed(0)
VISCOSITY, FINE = 0.1, 256


def complex_normal(shape, stddev):
    return tf.complex(tf.random.normal(shape, 0, stddev), tf.random.normal(shape, 0, stddev))


# %% [markdown]
# ## The data
#
# Each start is a sum of four random waves on a ring. The Cole-Hopf transform gives the exact end:
# with `u = -0.2 φ_x / φ`, the equation becomes the heat equation for `φ`. In frequencies, a
# derivative is a product with `i k`, and heat flow is one with `exp(-0.1 k² t)`.

# %%
rfft, irfft = tf.signal.rfft, tf.signal.irfft
k = np.arange(FINE // 2 + 1)


def flows(count):
    waves = tf.cast(complex_normal([count, 4], 0.25 * FINE), tf.complex128) / k[1:5]
    start = irfft(tf.pad(waves, [[0, 0], [1, 0]]), [FINE])  # missing frequencies count as zero
    integral = irfft(tf.pad(waves / (1j * k[1:5]), [[0, 0], [1, 0]]), [FINE])
    heat = rfft(tf.exp(-integral / (2 * VISCOSITY))) * np.exp(-VISCOSITY * k**2)
    end = -2 * VISCOSITY * irfft(heat * (1j * k)) / irfft(heat)
    return tf.cast(start, tf.float32), tf.cast(end, tf.float32)


starts, ends = flows(1000)
assert tf.reduce_all(tf.norm(ends, axis=1) < tf.norm(starts, axis=1))  # friction takes energy

# %% [markdown]
# ## The model
#
# A layer keeps the 12 lowest frequencies of its channels, and mixes the channels with one complex
# matrix for each frequency. A real matrix at each point carries the finer detail past that.

# %%
WIDTH, MODES = 16, 12


class FourierLayer(tf.Module):
    def __init__(self):
        super().__init__()
        self.spectral = tf.Variable(complex_normal([MODES, WIDTH, WIDTH], 1 / WIDTH))
        self.pointwise = tf.keras.layers.Dense(WIDTH)

    def __call__(self, x):  # [batch, point, channel]
        low = tf.signal.rfftnd(x, axes=[1])[:, :MODES]
        mixed = tf.einsum("bki,kio->bko", low, self.spectral)
        return tf.nn.gelu(tf.signal.irfftnd(mixed, [x.shape[1]], axes=[1]) + self.pointwise(x))


class Operator(tf.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.project = tf.keras.layers.Dense(WIDTH), tf.keras.layers.Dense(1)
        self.layers = [FourierLayer() for _ in range(3)]

    def __call__(self, u):
        x = self.lift(u[..., None])
        for layer in self.layers:
            x = layer(x)
        return self.project(x)[..., 0]


model = Operator()


def relative_error(start, end):
    return tf.reduce_mean(tf.norm(model(start) - end, axis=1) / tf.norm(end, axis=1))


# %% [markdown]
# ## Training
#
# It sees only every fourth point. One optimizer takes the real and the complex variables. For a
# complex weight, Adam's second moment is the squared magnitude of the gradient, which is real.

# %%
steps = 150 if os.environ.get("TUTORIAL_QUICK") else 2000
optimizer = tf.optimizers.Adam(tf.optimizers.schedules.CosineDecay(0.01, steps))


@tf.function
def train_step():
    batch = tf.random.uniform([32], 0, len(starts), tf.int32)
    with tf.GradientTape() as tape:
        loss = relative_error(tf.gather(starts, batch)[:, ::4], tf.gather(ends, batch)[:, ::4])
    variables = model.trainable_variables
    optimizer.apply(tape.gradient(loss, variables), variables)


for _ in range(steps):
    train_step()
weights = model.layers[0].spectral
assert weights.dtype == tf.complex64 and optimizer.get_slot(weights, "v").dtype == tf.float32

# %% [markdown]
# ## New flows, on a finer grid
#
# The same weights take 256 points, four times as many as they were trained on.

# %%
start, end = flows(100)
coarse, fine = relative_error(start[:, ::4], end[:, ::4]), relative_error(start, end)
print(f"Error on new flows: {coarse:.1%} at 64 points, and {fine:.1%} at 256")
assert coarse < 0.1 and fine < 1.2 * coarse

x = np.linspace(0, 2 * np.pi, FINE, endpoint=False)
plt.plot(x, start[0], "k:", label="the start")
plt.plot(x, end[0], "k", label="the exact end")
plt.plot(x, model(start)[0], "r--", label="the model")
plt.legend()
plt.show()

# %% [markdown]
# **Try it.** Set `MODES = 2`. Where does the model go wrong, and why there?
