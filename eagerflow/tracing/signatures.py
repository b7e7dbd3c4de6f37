"""Converts and checks arguments against an `input_signature`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

from eagerflow import nest
from eagerflow.core.conversion import convert_to_tensor
from eagerflow.nest import Structure


def _is_nested_alike(spec: Structure, value: Structure) -> bool:
    if isinstance(spec, Mapping):
        return isinstance(value, Mapping) and spec.keys() == value.keys()
    return nest.is_nested(value) and len(spec) == len(value)


def fitted(
    signature: Sequence[Structure],
    function: Callable[..., object],
    args: tuple[Structure, ...],
    kwargs: dict[str, Structure],
) -> tuple[tuple[Structure, ...], dict[str, Structure]]:
    """The arguments as tensors that fit an `input_signature`."""
    if kwargs or len(args) != len(signature):
        bound = inspect.signature(function).bind(*args, **kwargs)
        has_extra = len(bound.args) > len(signature) or bool(bound.kwargs)
        bound.apply_defaults()
        if len(bound.args) < len(signature) or has_extra:
            raise TypeError(f"The input_signature is for {len(signature)} positional arguments.")
        args = bound.args[: len(signature)]

    def fit(spec: Structure, value: Structure) -> Structure:
        if nest.is_nested(spec):
            if not _is_nested_alike(spec, value):
                raise TypeError(f"{value!r:.80} is not nested as the input_signature's {spec}.")
            return nest._rebuild(value, list(map(fit, nest._children(spec), nest._children(value))))
        try:
            tensor = convert_to_tensor(value, spec.dtype)
            tensor.shape.assert_is_compatible_with(spec.shape)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"An argument does not fit the input_signature's {spec}: {error}"
            ) from None
        return tensor

    return tuple(map(fit, signature, args)), {}
