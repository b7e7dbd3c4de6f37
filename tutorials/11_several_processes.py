# %% [markdown]
# # Several processes
#
# The gradient of a mean is the mean of the gradients. So each process, or *rank*, can take a part
# of the batch. If they average their gradients, all make the step that one process would have made.
#
# A script needs four changes: `init`, a part of the data for each rank, equal starting weights, and
# a `DistributedGradientTape`.

# %%
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

SCRIPT = """
import numpy as np
import eagerflow as tf
from eagerflow import distributed

distributed.init()
rank, size = distributed.rank(), distributed.size()

x = np.linspace(-3, 3, 64, dtype="float32")[rank::size, None]
tf.random.set_seed(rank)
model = tf.keras.Sequential(
    [tf.keras.Input((1,)), tf.keras.layers.Dense(16, "tanh"), tf.keras.layers.Dense(1)]
)
distributed.broadcast_variables(model.variables, root_rank=0)
optimizer = tf.optimizers.SGD(0.05, momentum=0.8)

@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - np.sin(x)) ** 2)
    tape = distributed.DistributedGradientTape(tape)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return distributed.allreduce(loss)

losses = [float(step()) for _ in range(100)]
if rank == 0:
    print(losses)
"""

# %% [markdown]
# Alone, it needs no MPI. For several ranks, start it with `mpiexec`, which
# `pip install ".[mpi]" mpich` puts beside Python.

# %%
command = [sys.executable, "-c", SCRIPT]
launcher = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]
alone, together = (json.loads(subprocess.check_output(c)) for c in (command, launcher + command))
assert np.allclose(alone, together, rtol=1e-3)
assert together[-1] < together[0] / 10

# %%
plt.semilogy(alone, label="one process, 64 points", linewidth=5, alpha=0.4)
plt.semilogy(together, "k--", label="two ranks, 32 points each")
plt.gca().set(xlabel="step", ylabel="loss")
plt.legend()
plt.show()

# %% [markdown]
# The curves are the same up to rounding. A model this small gains no speed: that takes steps whose
# arithmetic lasts much longer than sending their gradients.
