"""A CNN is trained with callbacks, loaded from its best checkpoint, and trained on."""

import tempfile

import keras
from _shared import report, rng, seed_weights
from keras import callbacks, layers

labels = rng.integers(0, 4, 96)
images = (rng.normal(size=(4, 8, 8, 2))[labels] + 2 * rng.normal(size=(96, 8, 8, 2))).astype("f")
targets = keras.utils.to_categorical(labels)
scaling = layers.Normalization()
scaling.adapt(images)
model = keras.Sequential(
    [
        keras.Input((8, 8, 2)),
        scaling,
        layers.Conv2D(6, 3, use_bias=False, kernel_regularizer="l2"),
        layers.BatchNormalization(momentum=0.8),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(4, activation="softmax"),
    ]
)
seed_weights(model)
model.compile(
    keras.optimizers.AdamW(0.003, clipnorm=1.0), "categorical_crossentropy", metrics=["AUC"]
)
options = {
    "batch_size": 20,
    "verbose": 0,
    "shuffle": False,
    "class_weight": {0: 2, 1: 1, 2: 1, 3: 0.5},
}
with tempfile.TemporaryDirectory() as folder:
    hooks = [
        callbacks.ModelCheckpoint(f"{folder}/best.keras", "loss", save_best_only=True),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.95),
        callbacks.EarlyStopping("loss", patience=3),
        callbacks.CSVLogger(f"{folder}/log.csv"),
    ]
    first = model.fit(images, targets, epochs=8, callbacks=hooks, **options).history
    model = keras.models.load_model(f"{folder}/best.keras")
second = model.fit(images, targets, epochs=8, **options).history
report(first["loss"], second["loss"], model.evaluate(images, targets, verbose=0))
