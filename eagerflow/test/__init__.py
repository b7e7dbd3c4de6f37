"""Checks gradients against finite differences."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.test.checker import assert_gradients, check_gradients
from eagerflow.test.jacobians import compute_gradient

__all__ = ["assert_gradients", "check_gradients", "compute_gradient"]


explain_missing_names(__name__)
