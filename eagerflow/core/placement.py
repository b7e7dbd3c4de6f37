"""Where ops run: the `device` scope, and copies between devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagerflow import dtypes
from eagerflow.core import devices
from eagerflow.core.devices import Device
from eagerflow.core.op import Op
from eagerflow.core.recording import Mode, threads
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor, wrap

# Its second input is an empty tensor on the device to copy to: see `Op._device_for`.
COPY = Op(
    "Copy",
    lambda x, anchor: x,
    [dtypes.ANY, dtypes.BOOL],
    [lambda g, source: copy_to(g, source), None],
    lambda inputs, output: (inputs[0]._kind.device,),
    linear=True,
)


def copy_to(x: Tensor, target: Device) -> Tensor:
    """`x` on a device. Its gradient is copied back."""
    if x._kind.device is target:
        return x
    anchor = target.backend.zeros((0,), dtypes.numpy_dtype(dtypes.bool))
    return COPY.run((x, wrap(anchor, target.kinds[anchor.dtype])))


def off_the_host(x: Tensor) -> Tensor:
    """For the few integers from which an op builds something large: on the current device."""
    return copy_to(x, devices.current_device()) if devices.stays_on_host(x._array) else x


class _Placing:
    """The mode inside a `device` block: it copies operands and results to the thread's device."""

    def __init__(self, outer: Mode | None) -> None:
        self.outer = outer

    def __call__(self, op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
        run, target = self.outer or Op.run, threads.state.device
        if target is None or op is COPY or any(map(is_handle, inputs)):
            return run(op, inputs, attrs)

        def placed(x: Tensor) -> Tensor:
            return x if devices.stays_on_host(x._array) else copy_to(x, target)

        output = run(op, tuple(map(placed, inputs)), attrs)
        return placed(output) if type(output) is Tensor else output


def only_places(mode: Mode | None) -> bool:
    """Whether a mode is nothing but `device` blocks, under which `function` can replay."""
    return mode is None or (type(mode) is _Placing and only_places(mode.outer))


@contextmanager
def device(device_name: str | None) -> Iterator[None]:
    """Runs this thread's ops, and makes its tensors and variables, on `"/CPU:0"` or `"/GPU:0"`.

    Operands are copied there as needed. An op on a variable always runs where that is.
    """
    thread = threads.state
    outer = thread.device, thread.mode
    thread.device = devices.find(device_name)
    if len(devices.available()) > 1:
        thread.mode = _Placing(thread.mode)
    try:
        yield
    finally:
        thread.device, thread.mode = outer
