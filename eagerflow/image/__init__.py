"""Resizing, cropping, augmenting and comparing images."""

from eagerflow.namespaces import explain_missing_names

__all__: list[str] = []

explain_missing_names(__name__)
