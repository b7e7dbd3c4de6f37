"""Fourier transforms, frames and windows."""

from eagerflow.namespaces import explain_missing_names

__all__: list[str] = []

explain_missing_names(__name__)
