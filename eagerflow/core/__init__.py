"""Tensors, ops, resources and the interpreter stack: what every other layer stands on."""
