# %% [markdown]
# # Export a model to ONNX
#
# [ONNX](https://onnx.ai) is a file format for trained models, which runtimes in many languages
# read. Here we train a small network on scikit-learn's handwritten digits, write it to a file, and
# run that in onnxruntime.

# %%
import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import eagerflow as tf
from eagerflow.keras import layers

EPOCHS = 4 if os.environ.get("TUTORIAL_QUICK") else 12
digits = load_digits()
images, labels = digits.images[..., None].astype("float32") / 16, digits.target
test_images, test_labels = images[1500:], labels[1500:]

tf.random.set_seed(0)
model = tf.keras.Sequential(
    [
        tf.keras.Input((None, None, 1)),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(64, 5, strides=2, padding="same", activation="relu"),
        layers.GlobalMaxPooling2D(),
        layers.Dropout(0.1),
        layers.Dense(10),
    ]
)
batches = tf.data.Dataset.from_tensor_slices((images[:1500], labels[:1500])).shuffle(1500).batch(50)
optimizer = tf.optimizers.Adam(0.01)
for _ in range(EPOCHS):
    for x, y in batches:
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

# %% [markdown]
# `to_onnx` takes the model itself, or any function. A function can include what comes before and
# after the model, and the keys of its dict name the outputs. The signature has a `TensorSpec` for
# each argument. `None` is a dynamic axis: here the batch, the height and the width.


# %%
def classify(images):
    probabilities = tf.nn.softmax(model(images, training=False))
    return {"digit": tf.argmax(probabilities, 1), "probabilities": probabilities}


folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "digits.onnx")
tf.export.to_onnx(classify, [tf.TensorSpec([None, None, None, 1])], path)

# %% [markdown]
# The file holds the ops and the weights. Running it needs only onnxruntime and NumPy.

# %%
session = onnxruntime.InferenceSession(path)
for port in session.get_inputs() + session.get_outputs():
    print(port.name, port.shape)

predicted, probabilities = session.run(None, {"images": test_images})
print(f"accuracy {np.mean(predicted == test_labels):.1%}")
assert np.mean(predicted == test_labels) > 0.85
assert np.allclose(probabilities, classify(test_images)["probabilities"], atol=1e-5)

# %% [markdown]
# The network takes the maximum over all places, so it also reads a digit on a larger page. The
# file gives the same answers as eagerflow there.

# %%
pages = np.pad(test_images[:8], [(0, 0), (2, 3), (8, 2), (0, 0)])
predicted, probabilities = session.run(None, {"images": pages})
assert np.allclose(probabilities, classify(pages)["probabilities"], atol=1e-5)

figure, panels = plt.subplots(2, 4, figsize=(6, 2.8), layout="constrained")
for panel, page, digit, row in zip(panels.flat, pages, predicted, probabilities, strict=True):
    panel.imshow(page[..., 0], cmap="gray_r")
    panel.set(title=f"{digit} ({row[digit]:.0%})", xticks=[], yticks=[])
plt.show()

# %% [markdown]
# ## Python does not go into the file
#
# An `if` on a tensor would be frozen at one answer. So the export stops, names the line, and writes
# nothing. `tf.cond` becomes a branch in the file, and `tf.where` works too.


# %%
def with_python(images):
    if tf.reduce_max(images) > 1:  # pixels from 0 to 16
        images = images / 16
    return classify(images)


def with_cond(images):
    return classify(tf.cond(tf.reduce_max(images) > 1, lambda: images / 16, lambda: images))


signature, path = [tf.TensorSpec([None, 8, 8, 1])], Path(folder.name, "any_scale.onnx")
try:
    tf.export.to_onnx(with_python, signature, path)
except tf.errors.UnimplementedError as error:
    print(error)
assert not path.exists()

tf.export.to_onnx(with_cond, signature, path)
session = onnxruntime.InferenceSession(path)
small, large = (session.run(["digit"], {"images": test_images * scale})[0] for scale in (1, 16))
assert (small == large).all()
folder.cleanup()
