import os
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import tensorflow

    tensorflow.keras.optimizers.SGD()

# With its graph optimizer on, TensorFlow gives another curve in about one GAN run in ten.
tensorflow.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
