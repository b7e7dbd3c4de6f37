"""Activations, losses and lookups for neural networks."""

from eagerflow.math.exponentials import sigmoid, tanh
from eagerflow.nn.activations import log_softmax, relu, softmax
from eagerflow.nn.embeddings import embedding_lookup
from eagerflow.nn.losses import (
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
)

__all__ = [
    "embedding_lookup",
    "log_softmax",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
    "tanh",
]
