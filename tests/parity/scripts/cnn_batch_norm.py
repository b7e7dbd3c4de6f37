"""A Sequential CNN with batch normalisation tells four textures apart."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow.keras import layers, models, regularizers

rng = np.random.default_rng(0)
labels = rng.integers(0, 4, 160)
textures = np.tile(rng.normal(size=(4, 3, 3, 1)), (1, 4, 4, 1))
images = (textures[labels] + 0.5 * rng.normal(size=(160, 12, 12, 1))).astype("float32")
train_ds = tf.data.Dataset.from_tensor_slices((images[:128], labels[:128])).batch(32)

model = models.Sequential(
    [
        layers.Input(shape=(12, 12, 1)),
        layers.Conv2D(6, 3, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.8),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Conv2D(8, (3, 3), use_bias=False, kernel_regularizer=regularizers.l2(1e-3)),
        layers.BatchNormalization(momentum=0.8),
        layers.Activation("tanh"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(4, activation="softmax"),
    ]
)
seed_weights(model, rng)
loss_object = tf.keras.losses.SparseCategoricalCrossentropy()
optimizer = tf.keras.optimizers.SGD(learning_rate=0.03, momentum=0.9)
accuracy = tf.keras.metrics.SparseCategoricalAccuracy(name="accuracy")


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        predictions = model(x, training=True)
        loss = loss_object(y, predictions) + tf.add_n(model.losses)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    accuracy.update_state(y, predictions)
    return loss


curve = []
for epoch in range(5):
    accuracy.reset_state()
    curve.extend(float(train_step(x, y)) for x, y in train_ds)
    # The held-out loss brings the moving statistics into the curve.
    curve.append(float(loss_object(labels[128:], model(images[128:], training=False))))
    print(f"epoch {epoch}: accuracy {accuracy.result().numpy():.3f}")
print(json.dumps(curve))
