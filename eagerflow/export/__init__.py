"""Writes a model as an ONNX file, for another runtime.

A recording holds only for the shapes of one call. So the function is recorded at several sizes,
and the graphs are merged into one for all sizes. The nodes or values that have the same place in
each of those graphs are called *twins*.

writing.py      `to_onnx`
signatures.py   the inputs and outputs, and their names
probing.py      the sizes at which the function is called
recording.py    one call becomes a `Program`
translation.py  that becomes a graph, by the rules of elementwise.py, arrays.py and networks.py
limits.py       the sizes at which a slice, a minimum or a comparison changes course
merging.py      the graphs for several sizes become one, with sizes.py and patterns.py
protos.py       that becomes a model of the `onnx` package
comparing.py    tests the model at a size for which the function ran other ops

graphs.py       what those graphs are made of
refusals.py     why an export ends, and at which line
"""

from eagerflow.export.writing import to_onnx
from eagerflow.namespaces import explain_missing_names

__all__ = ["to_onnx"]

explain_missing_names(__name__)
