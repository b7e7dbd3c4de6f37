"""The older spellings of names in `data`."""

from eagerflow.core.tensor import Tensor
from eagerflow.data.dataset import AUTOTUNE, Dataset
from eagerflow.data.stage import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

__all__ = ["AUTOTUNE", "INFINITE_CARDINALITY", "UNKNOWN_CARDINALITY", "cardinality"]


def cardinality(dataset: Dataset) -> Tensor:
    """The same as `dataset.cardinality()`."""
    return dataset.cardinality()
