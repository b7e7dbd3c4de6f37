"""What TensorFlow keeps under this name."""

from eagerflow.experimental import dlpack

__all__ = ["dlpack"]
