"""Checkpoints."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.train.checkpoint import Checkpoint, list_variables, load_tensors, load_variable
from eagerflow.train.index import latest_checkpoint
from eagerflow.train.manager import CheckpointManager

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "latest_checkpoint",
    "list_variables",
    "load_tensors",
    "load_variable",
]


explain_missing_names(__name__)
