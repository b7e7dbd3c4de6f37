# %% [markdown]
# # 2. Inside the tape
#
# One training step in slow motion: read the weights, record the ops, walk back, write the weights.
# The numbers are small enough to follow with a pencil.

# %%
import numpy as np

import eagerflow as tf

x, y = tf.constant([3.0, 1.0]), tf.constant(4.0)
w = tf.Variable([1.0, 2.0], name="w")

# %% [markdown]
# ## Read
#
# A variable is a *handle* to some memory. Arithmetic cannot use a handle, so each use of a variable
# first runs `ReadVariableOp`, which gives a tensor. That read is also how a tape comes to watch
# the variable. This loss, a squared error plus a penalty on large weights, reads `w` twice.

# %%
with tf.GradientTape(debug=True) as tape:
    assert not tape.watched_variables()
    error = tf.reduce_sum(w * x) - y
    assert tape.watched_variables()[0] is w
    loss = tf.square(error) + tf.nn.l2_loss(w)
assert error == 1 and loss == 1 + (1 + 4) / 2

# %% [markdown]
# ## Record
#
# The tape is a list. Each entry has an op's name, and the numbers of the tensors that went in and
# came out. Both reads take the same input: the handle.

# %%
for op in tape.operations():
    print(f"{op.name:15} {op.inputs} -> {op.outputs}")
first_read, second_read = [op for op in tape.operations() if op.name == "ReadVariableOp"]
assert first_read.inputs == second_read.inputs and first_read.outputs != second_read.outputs

# %% [markdown]
# ## Walk back
#
# `gradient` visits that list from last to first. Each op turns the gradient of its output into
# gradients of its inputs. We can do the same by hand. The two reads bring back `[6, 2]` and
# `[1, 2]`, and where paths meet, at the handle, their gradients add up.

# %%
by_loss = 1.0
by_square = by_penalty = by_loss  # an addition hands its gradient to both inputs
by_second_read = by_penalty * w  # the penalty is half the sum of squares
by_error = by_square * 2 * error
by_products = by_error * tf.ones([2])  # a sum hands its gradient to every term
by_first_read = by_products * x  # a product multiplies it by the other factor
assert np.array_equal([by_first_read, by_second_read], [[6, 2], [1, 2]])

gradient = tape.gradient(loss, w)
assert np.array_equal(gradient, by_first_read + by_second_read)
tape

# %% [markdown]
# ## Write
#
# An *apply op* takes the handle and a gradient, and updates the variable in one compiled loop, its
# *kernel*. The simplest computes `w - alpha * delta`. An optimizer runs such a kernel for you, so
# these three steps are the same.

# %%
by_hand, by_op, by_optimizer = (tf.Variable(w) for _ in range(3))
by_hand.assign_sub(0.1 * gradient)
tf.raw_ops.ResourceApplyGradientDescent(var=by_op.handle, alpha=0.1, delta=gradient)
tf.optimizers.SGD(0.1).apply_gradients([(gradient, by_optimizer)])
for stepped in (by_hand, by_op, by_optimizer):
    assert np.allclose(stepped, [1 - 0.7, 2 - 0.4])

# %% [markdown]
# ## What if a read is still in use?
#
# A read copies nothing: it shares the variable's memory. The kernel writes in place, so would it
# not spoil the read? No. If a read is still alive, the variable moves to a copy before the write.


# %%
def address(value):
    return np.asarray(value).ctypes.data


with tf.device("CPU:0"):
    v = tf.Variable([1.0, 2.0])
home = address(v)
tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=1.0, delta=[1.0, 1.0])
assert address(v) == home  # written in place

snapshot = v.read_value()
assert address(snapshot) == home  # shared
tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=1.0, delta=[1.0, 1.0])
assert address(v) != home  # moved
assert np.array_equal(snapshot, [0, 1]) and np.array_equal(v, [-1, 0])

# %% [markdown]
# So a gradient belongs to the values that the forward pass saw, whatever was written since.

# %%
u = tf.Variable(3.0)
with tf.GradientTape() as earlier_tape:
    square = u * u
u.assign(100.0)
assert earlier_tape.gradient(square, u) == 2 * 3

# %% [markdown]
# **Try it.** Write the penalty as `tf.reduce_sum(w * w) / 2`. How many reads are there now, and
# what does each bring back?
