"""A separable convolutional network from `tf.Module` and `tf.nn`, without Keras."""

import json

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(7)
labels = rng.integers(0, 3, 96)
images = rng.normal(size=(3, 8, 8, 2))[labels] + rng.normal(size=(96, 8, 8, 2))


def weight(*shape, name):
    value = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
    return tf.Variable(value.astype(np.float32), name=name)


class SeparableBlock(tf.Module):
    def __init__(self, inputs, outputs, name=None):
        super().__init__(name=name)
        self.depthwise = weight(3, 3, inputs, 2, name="depthwise")
        self.pointwise = weight(1, 1, 2 * inputs, outputs, name="pointwise")
        self.offset = tf.Variable(tf.zeros([outputs]), name="offset")
        self.scale = tf.Variable(tf.ones([outputs]), name="scale")

    def __call__(self, x):
        x = tf.nn.depthwise_conv2d(x, self.depthwise, strides=[1, 1, 1, 1], padding="SAME")
        x = tf.nn.conv2d(x, self.pointwise, strides=1, padding="VALID")
        mean, variance = tf.nn.moments(x, axes=[0, 1, 2])
        x = tf.nn.batch_normalization(x, mean, variance, self.offset, self.scale, 1e-3)
        return tf.nn.avg_pool2d(tf.nn.elu(x), ksize=2, strides=2, padding="VALID")


class Classifier(tf.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [SeparableBlock(2, 4), SeparableBlock(4, 6)]
        self.head = {"w": weight(24, 3, name="w"), "b": tf.Variable(tf.zeros(3), name="b")}
        self.steps = tf.Variable(0.0, trainable=False)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return tf.nn.bias_add(tf.matmul(tf.reshape(x, [-1, 24]), self.head["w"]), self.head["b"])

    @tf.function
    def learn(self, x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=self(x))
            decay = tf.add_n([tf.nn.l2_loss(v) for v in self.trainable_variables])
            loss = tf.reduce_mean(losses) + 1e-3 * decay
        rate = 0.3 / tf.sqrt(self.steps.assign_add(1.0))
        grads = tape.gradient(loss, self.trainable_variables)
        for variable, grad in zip(self.trainable_variables, grads, strict=True):
            variable.assign_sub(rate * grad)
        return loss


net = Classifier()
xs = tf.data.Dataset.from_tensor_slices(images).map(lambda x: tf.cast(x, tf.float32))
batches = tf.data.Dataset.zip((xs, tf.data.Dataset.from_tensor_slices(labels))).repeat().batch(40)
print(json.dumps([float(net.learn(x, y)) for x, y in batches.take(25)]))
