"""Trains a classifier on scikit-learn's 8x8 handwritten digits: `make demo`."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import eagerflow as tf

EPOCHS, BATCH = 40, 32

images, labels = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = map(
    tf.constant, train_test_split(images.astype("float32") / 16, labels, random_state=0)
)

tf.random.set_seed(0)
w1, b1 = tf.Variable(tf.random.normal([64, 128], stddev=0.15)), tf.Variable(tf.zeros([128]))
w2, b2 = tf.Variable(tf.random.normal([128, 10], stddev=0.1)), tf.Variable(tf.zeros([10]))
weights = [w1, b1, w2, b2]
optimizer = tf.optimizers.Adam(0.003)


def logits_of(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(x @ w1 + b1) @ w2 + b2


start = time.perf_counter()
for _ in (progress := trange(EPOCHS, unit="epoch")):
    order = tf.random.shuffle(tf.range(len(train_x)))
    for first in range(0, len(order), BATCH):
        rows = order[first : first + BATCH]
        x, y = tf.gather(train_x, rows), tf.gather(train_y, rows)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits_of(x)))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    progress.set_postfix(loss=f"{loss:.4f}")

is_right = tf.argmax(logits_of(test_x), axis=1) == tf.cast(test_y, tf.int64)
accuracy = float(tf.reduce_mean(tf.cast(is_right, tf.float32)))
print(f"{int(optimizer.iterations)} steps in {time.perf_counter() - start:.1f} s")
print(f"Accuracy on {len(test_x)} held-out images: {accuracy:.1%}")
