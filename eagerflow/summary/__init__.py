"""Logs that TensorBoard shows. Writing them needs the `tensorboard` extra."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.summary import experimental
from eagerflow.summary.values import histogram, image, scalar, text
from eagerflow.summary.writers import (
    SummaryWriter,
    create_file_writer,
    create_noop_writer,
    flush,
    record_if,
    should_record_summaries,
)

__all__ = [
    "SummaryWriter",
    "create_file_writer",
    "create_noop_writer",
    "experimental",
    "flush",
    "histogram",
    "image",
    "record_if",
    "scalar",
    "should_record_summaries",
    "text",
]


explain_missing_names(__name__)
