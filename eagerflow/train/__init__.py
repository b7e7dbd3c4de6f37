"""Checkpoints."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.train.by_name import (
    list_variables,
    load_checkpoint,
    load_tensors,
    load_variable,
    save_tensors,
)
from eagerflow.train.checkpoint import Checkpoint
from eagerflow.train.index import latest_checkpoint
from eagerflow.train.manager import CheckpointManager

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "latest_checkpoint",
    "list_variables",
    "load_checkpoint",
    "load_tensors",
    "load_variable",
    "save_tensors",
]


explain_missing_names(__name__)
