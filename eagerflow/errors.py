"""The errors that ops raise, under TensorFlow's names."""

__all__ = [
    "DataLossError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "ResourceExhaustedError",
    "UnimplementedError",
]


class OpError(Exception):
    """An op failed. Takes a message, or TensorFlow's `(node_def, op, message)`."""

    def __init__(self, node_def: object, op: object = None, message: str | None = None) -> None:
        if message is None:
            node_def, message = None, str(node_def)
        super().__init__(message)
        self.node_def = node_def
        self.op = op
        self.message = message


class InvalidArgumentError(OpError):
    """An op got a shape, dtype, device or value that it cannot work with."""


class FailedPreconditionError(OpError):
    """An op needs a state that does not hold, such as an initialised variable."""


class NotFoundError(OpError):
    """A resource does not exist."""


class DataLossError(OpError):
    """A file is truncated or damaged."""


class OutOfRangeError(OpError):
    """A read went past the end of its input."""


class ResourceExhaustedError(OpError):
    """An allocation is too large for the machine."""


class UnimplementedError(OpError):
    """TensorFlow offers this, and eagerflow does not."""


class InternalError(OpError):
    """Something that should always hold does not."""


# What kernels raise on bad input. NumPy's AxisError and LinAlgError are among them.
KERNEL_ERRORS = (ValueError, IndexError, OverflowError, MemoryError)
_TOO_LARGE = ("too big", "too large", "Maximum allowed")


def from_kernel_error(error: Exception, context: str) -> OpError:
    """The `OpError` that stands for one of `KERNEL_ERRORS`."""
    reason = str(error).strip()
    if isinstance(error, MemoryError) or any(words in reason for words in _TOO_LARGE):
        return ResourceExhaustedError(f"{context}: out of memory. {reason}")
    return InvalidArgumentError(f"{context}: {reason}")
