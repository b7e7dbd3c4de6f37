"""Where ops run: the `device` scope, and copies between devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagerflow import dtypes
from eagerflow.core import devices
from eagerflow.core.devices import Device
from eagerflow.core.op import Op
from eagerflow.core.recording import threads
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor, wrap

# Its second input is an empty tensor on the device to copy to: see `Op._plan`.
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


@contextmanager
def device(device_name: str | None) -> Iterator[None]:
    """Runs this thread's ops, and makes its tensors and variables, on `"/CPU:0"` or `"/GPU:0"`.

    Operands are copied there as needed. An op on a variable always runs where that is.
    """
    thread = threads.state
    outer = thread.device, thread.mode
    outer_mode, thread.device = thread.mode, devices.find(device_name)

    def placing(op: Op, inputs: tuple[Tensor, ...], attrs: tuple[Any, ...]) -> Any:
        run = Op.run if outer_mode is None else outer_mode
        target = thread.device
        if target is None or op is COPY or any(map(is_handle, inputs)):
            return run(op, inputs, attrs)

        def placed(x: Tensor) -> Tensor:
            return x if devices.stays_on_host(x._array) else copy_to(x, target)

        output = run(op, tuple(map(placed, inputs)), attrs)
        return placed(output) if type(output) is Tensor else output

    if outer_mode is None or hasattr(outer_mode, "only_places"):
        placing.only_places = True  # type: ignore[attr-defined]  # so `function` can replay it
    if len(devices.available()) > 1:
        thread.mode = placing
    try:
        yield
    finally:
        thread.device, thread.mode = outer
