"""Writes a model for another runtime.

writing.py      `to_onnx`
signatures.py   the inputs and outputs, and their names
probing.py      the sizes at which the function is called
recording.py    one call becomes a `Program`
translation.py  that becomes a graph, by the rules of elementwise.py, arrays.py and networks.py
limits.py       the sizes at which a slice, a minimum or a comparison changes course
merging.py      the graphs for several sizes become one, with sizes.py and patterns.py
protos.py       that becomes a model of the `onnx` package
comparing.py    the model stands in for a short cut only if it gives the same results

graphs.py       what those graphs are made of
refusals.py     why an export ends, and at which line
"""

from eagerflow.export.writing import to_onnx
from eagerflow.namespaces import explain_missing_names

__all__ = ["to_onnx"]

explain_missing_names(__name__)
