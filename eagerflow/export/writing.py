"""`to_onnx`: records a function, merges the recordings, checks the model and writes the file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from eagerflow import errors
from eagerflow.export.comparing import reproduces
from eagerflow.export.graphs import DTYPES, Builder, Value
from eagerflow.export.merging import merged
from eagerflow.export.probing import Probe, Sample
from eagerflow.export.protos import Port, model_of, onnx_package
from eagerflow.export.refusals import Refusal
from eagerflow.export.signatures import Signature, unique
from eagerflow.nest import Structure
from eagerflow.train.atomic import PathLike, replacing

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(f: Callable[..., Structure], input_signature: Structure, path: PathLike) -> None:
    """Writes a model or a function, with its weights, as one ONNX file.

    `f` is called on made-up inputs, at several sizes of each dynamic axis. No variable and no
    random stream changes. If the export fails, `path` stays as it was.

    Args:
        f: A layer or a model, which runs with `training=False`; or any function of tensors.
        input_signature: A `TensorSpec`, or a structure of them, for each positional argument.
            None in a shape is a dynamic axis.

    Raises:
        errors.UnimplementedError: `f` uses an op that ONNX lacks, writes to a variable, draws
            random numbers, or has Python that depends on a value or on a dynamic size. The message
            names the line.
        errors.ResourceExhaustedError: The weights do not fit into the 2 GiB of an ONNX file.
    """
    onnx, signature, target = onnx_package(), Signature(f, input_signature), Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"to_onnx writes a file, and {str(target)!r} is a folder.")
    try:
        model = _model(signature, Probe(signature))
    except Refusal as refusal:
        raise errors.UnimplementedError(f"This cannot be exported, because {refusal}") from None
    content = model.SerializeToString()
    del model
    onnx.checker.check_model(content, full_check=True)
    with replacing(target) as draft:
        draft.write_bytes(content)


def _model(signature: Signature, probe: Probe) -> ModelProto:
    with_ones = [sample for sample in probe.samples if 1 in sample.sizes]
    try:
        for sample in with_ones:
            probe.require_same_ops(sample)
        return _model_for(signature, probe, probe.samples)
    except Refusal:
        if not with_ones:
            raise
        # Many functions take a short cut for an axis of length 1. That does no harm if the ops for
        # the other sizes give the same results there.
        model = _model_for(signature, probe, [x for x in probe.samples if 1 not in x.sizes])
        if not all(reproduces(model, signature, sample.sizes) for sample in with_ones):
            raise
        return model


def _model_for(signature: Signature, probe: Probe, samples: Sequence[Sample]) -> ModelProto:
    def require_equal_axes(g: Builder, inputs: list[Value]) -> None:
        for first, *others in probe.groups:
            for other in others:
                lengths = [g.size_of(inputs[position], axis) for position, axis in (first, other)]
                message = f"{signature.axis_name(other)} must equal {signature.axis_name(first)}"
                g.require(lengths[0].equals(lengths[1]), message)

    graph = merged([sample.graph for sample in samples], require_equal_axes)
    if not graph.outputs:
        raise Refusal("it returns no tensor", "Return what the model should compute.")
    for output in graph.outputs:
        if output.dtype not in DTYPES:
            raise Refusal(f"it returns a tensor of {output.dtype}", "Cast that to another dtype.")

    axis_names = {}  # by the lengths in all samples
    for position, axis in [group[0] for group in probe.groups]:
        lengths = tuple([sample.graph.inputs[position].shape[axis] for sample in samples])
        axis_names[lengths] = signature.axis_name((position, axis))

    def port(name: str, twins: Sequence[Value]) -> Port:
        axes = zip(*[value.shape for value in twins], strict=True)
        return Port(name, [x[0] if len(set(x)) == 1 else axis_names.get(x) for x in axes])

    taken = set(signature.names)
    output_names = [unique(name, taken) for name in samples[0].output_names]
    inputs = map(port, signature.names, zip(*[x.graph.inputs for x in samples], strict=True))
    outputs = map(port, output_names, zip(*[x.graph.outputs for x in samples], strict=True))
    model = model_of(graph, list(inputs), list(outputs))
    recorded = dict(zip(axis_names.values(), probe.accepted, strict=True))
    model.metadata_props.add(key="recorded_sizes", value=json.dumps(recorded))
    return model
