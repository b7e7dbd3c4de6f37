"""Input pipelines: see `Dataset`."""

from eagerflow.data import experimental
from eagerflow.data.dataset import AUTOTUNE, Dataset
from eagerflow.data.specs import DatasetSpec
from eagerflow.data.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY
from eagerflow.namespaces import explain_missing_names

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "Dataset",
    "DatasetSpec",
    "experimental",
]


explain_missing_names(__name__)
