"""Tensors, ops, resources and the recorder stack: what every other layer stands on."""
