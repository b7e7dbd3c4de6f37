# %% [markdown]
# # A convolutional network on Fashion-MNIST
#
# Layers, a dataset, metrics and checkpoints, around the same tape as before.
# [Fashion-MNIST](https://github.com/zalandoresearch/fashion-mnist), by Zalando Research, has 70,000
# images of ten kinds of clothing. `load_data` downloads it once, unless Debian's package
# `dataset-fashion-mnist` is there. With `TUTORIAL_QUICK=1`, this trains on a tenth of it, briefly.

# %%
import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import eagerflow as tf
from eagerflow.keras import layers

QUICK = bool(os.environ.get("TUTORIAL_QUICK"))
EPOCHS, BATCH, COUNT = (2, 64, 6000) if QUICK else (5, 64, 60000)
NAMES = "T-shirt trousers pullover dress coat sandal shirt sneaker bag boot".split()

debian = Path("/usr/share/datasets/fashion-mnist")
(images, labels), (test_images, test_labels) = tf.keras.datasets.fashion_mnist.load_data(
    folder=debian if debian.is_dir() else None
)
images, test_images = (x[:COUNT, ..., None].astype("float32") / 255 for x in (images, test_images))
labels, test_labels = labels[:COUNT], test_labels[:COUNT]

tf.random.set_seed(0)
batches = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(COUNT).batch(BATCH)

# %% [markdown]
# Each convolution looks for small patterns everywhere in the image, and each pooling halves its
# height and width. Batch normalisation and dropout behave differently in training, so the loop
# must say `training=True`.

# %%
model = tf.keras.Sequential(
    [
        tf.keras.Input((28, 28, 1)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.BatchNormalization(momentum=0.9),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.BatchNormalization(momentum=0.9),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(10),
    ]
)
model.summary()

# %%
optimizer = tf.optimizers.Adam(tf.optimizers.schedules.CosineDecay(2e-3, EPOCHS * len(batches)))
cross_entropy = tf.losses.SparseCategoricalCrossentropy(from_logits=True)
mean_loss = tf.metrics.Mean()
folder = tempfile.TemporaryDirectory()
checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, batches=batches)
manager = tf.train.CheckpointManager(checkpoint, folder.name, max_to_keep=2)


def predictions():
    return model.predict(test_images, batch_size=250).argmax(1)


for epoch in range(EPOCHS):
    mean_loss.reset_state()
    for x, y in batches:
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        mean_loss(loss)
    manager.save()
    accuracy = np.mean(predictions() == test_labels)
    print(f"epoch {epoch + 1}: loss {mean_loss.result():.3f}, test accuracy {accuracy:.1%}")

assert accuracy >= (0.8 if QUICK else 0.9)

# %% [markdown]
# A checkpoint brings the model back, whatever happened to it since.

# %%
model.set_weights([np.zeros_like(w) for w in model.get_weights()])
checkpoint.restore(manager.latest_checkpoint).assert_consumed()
guesses = predictions()
assert np.mean(guesses == test_labels) == accuracy
folder.cleanup()

# %% [markdown]
# Shirts are the hardest class. Here are some of the mistakes, each under the guess and the truth.

# %%
is_wrong = guesses != test_labels
assert NAMES[np.bincount(test_labels[is_wrong]).argmax()] == "shirt"
figure, panels = plt.subplots(2, 6, figsize=(8, 3.6), layout="constrained")
for panel, index in zip(panels.flat, np.flatnonzero(is_wrong), strict=False):
    panel.imshow(test_images[index, ..., 0], cmap="gray_r")
    panel.set_title(f"{NAMES[guesses[index]]}?\n{NAMES[test_labels[index]]}", fontsize=9)
    panel.axis("off")
plt.show()
