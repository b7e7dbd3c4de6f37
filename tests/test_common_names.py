"""The names that three or more of 165 public TensorFlow programs use."""

import operator
from pathlib import Path

import eagerflow as tf

NAMES = """
GradientTape Module Tensor TensorSpec Variable __version__ abs acos add argmax cast clip_by_value
concat config.experimental.list_physical_devices config.experimental.set_memory_growth
config.list_physical_devices constant convert_to_tensor cumsum data.Dataset.from_tensor_slices
device divide einsum equal exp expand_dims float32 floor function gather_nd
initializers.RandomNormal int32 int64 keras.Model keras.Sequential keras.backend.set_floatx
keras.datasets.fashion_mnist.load_data keras.datasets.mnist.load_data keras.layers.Activation
keras.layers.AvgPool2D keras.layers.BatchNormalization keras.layers.Conv2D
keras.layers.Conv2DTranspose keras.layers.Dense keras.layers.Dropout keras.layers.Embedding
keras.layers.Flatten keras.layers.GlobalAvgPool2D keras.layers.InputLayer keras.layers.LSTM
keras.layers.Lambda keras.layers.Layer keras.layers.MaxPool2D keras.layers.ReLU
keras.losses.SparseCategoricalCrossentropy keras.models.Sequential keras.optimizers.Adam
keras.optimizers.SGD keras.optimizers.schedules.PiecewiseConstantDecay linspace math.argmax math.exp
math.log math.reduce_mean math.reduce_std math.sqrt math.square matmul maximum meshgrid minimum
multiply nn.relu nn.sigmoid nn.softmax nn.sparse_softmax_cross_entropy_with_logits nn.tanh norm
one_hot ones optimizers.Adam optimizers.SGD pi pow random.normal random.set_seed random.uniform
random_normal_initializer range reduce_max reduce_mean reduce_min reduce_sum repeat reshape
saved_model.load saved_model.save shape size sqrt square squeeze stack stop_gradient
summary.create_file_writer summary.experimental.set_step summary.flush summary.image
summary.record_if summary.scalar tensordot tile train.Checkpoint train.CheckpointManager
train.latest_checkpoint transpose uint8 where zeros zeros_like
""".split()
PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"


def test_each_exists_or_is_listed_as_left_out():
    missing = []
    for name in NAMES:
        try:
            operator.attrgetter(name)(tf)
        except AttributeError:
            missing.append(name)
    assert missing == ["pi", "saved_model.load", "saved_model.save"]
    left_out = PAGE.read_text().partition("## Left out")[2].partition("## ")[0]
    assert all(f"`{name.partition('.')[0]}`" in left_out for name in missing)
