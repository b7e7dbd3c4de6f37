"""Matrix factorisation beside a small tower, on weighted clicks, with sparse gradients."""

import json

import numpy as np
import tensorflow as tf
from _weights import seed_weights
from tensorflow.keras import Input, Model
from tensorflow.keras.layers import Add, Concatenate, Dense, Embedding, Lambda
from tensorflow.keras.losses import BinaryCrossentropy
from tensorflow.keras.metrics import BinaryAccuracy, Mean
from tensorflow.keras.optimizers import SGD

USERS, ITEMS = 20, 15
rng = np.random.default_rng(4)
users, items = rng.integers(0, USERS, 512), rng.integers(0, ITEMS, 512)
affinity = rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, ITEMS)) + rng.normal(size=ITEMS)
clicks = (affinity[users, items] > 0).astype("float32")[:, None]
confidence = rng.uniform(0.5, 1.5, 512).astype("float32")
features = {"user": users.astype("int32"), "item": items.astype("int32")}
dataset = tf.data.Dataset.from_tensor_slices((features, clicks, confidence)).batch(128).cache()

user = Input(shape=(), dtype="int32", name="user")
item = Input(shape=(), dtype="int32", name="item")
user_vector = Embedding(USERS, 6, name="user_factors")(user)
item_vector = Embedding(ITEMS, 6, name="item_factors")(item)
dot = Lambda(lambda pair: tf.reduce_sum(pair[0] * pair[1], axis=1, keepdims=True))
tower = Dense(8, activation="tanh")(Concatenate()([user_vector, item_vector]))
logit = Add()([dot([user_vector, item_vector]), Dense(1)(tower), Embedding(ITEMS, 1)(item)])
model = Model(inputs={"user": user, "item": item}, outputs=logit)
seed_weights(model, rng)

optimizer = SGD(learning_rate=1.0)
bce = BinaryCrossentropy(from_logits=True)
mean_loss, accuracy = Mean(), BinaryAccuracy()
curve = []
for epoch in range(8):
    for batch, clicked, weight in dataset:
        with tf.GradientTape() as tape:
            logits = model(batch, training=True)
            loss = bce(clicked, logits, sample_weight=weight)
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
        mean_loss(loss)
        accuracy(clicked, tf.sigmoid(logits))
        curve.append(float(loss))
    curve.append(float(mean_loss.result()))
    print(f"epoch {epoch}: accuracy {float(accuracy.result()):.3f}")
    mean_loss.reset_state()
    accuracy.reset_state()
print("item factors:", model.get_layer("item_factors").get_weights()[0].shape)
print(json.dumps(curve))
