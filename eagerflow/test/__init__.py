"""Checks gradients against finite differences, and says whether there is a GPU."""

from eagerflow.namespaces import explain_missing_names
from eagerflow.test.case import TestCase, main
from eagerflow.test.checker import assert_gradients, check_gradients
from eagerflow.test.devices import gpu_device_name, is_gpu_available
from eagerflow.test.jacobians import compute_gradient

__all__ = [
    "TestCase",
    "assert_gradients",
    "check_gradients",
    "compute_gradient",
    "gpu_device_name",
    "is_gpu_available",
    "main",
]


explain_missing_names(__name__)
