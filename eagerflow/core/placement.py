"""Where ops run: the `device` scope, and copies between devices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

from eagerflow import dtypes
from eagerflow.core import devices
from eagerflow.core.devices import Device
from eagerflow.core.interpreters import Interpreter, threads
from eagerflow.core.op import AnyOp, Attrs, Inputs, Location, Op, Output
from eagerflow.core.resource import is_handle
from eagerflow.core.tensor import Tensor, wrap
from eagerflow.interrupts import block

# Its second input is an anchor on the device to copy to.
COPY: Op[Tensor] = Op(
    "Copy",
    lambda x, anchor: x,
    [dtypes.ANY, dtypes.BOOL],
    [lambda g, source: copy_to(g, source), None],
    lambda inputs, output: (inputs[0]._kind.device,),
    location=Location.LAST_INPUT,
    linear=True,
    pointwise=True,
)


def anchor_on(target: Device) -> Tensor:
    """An empty tensor, as an input that only tells an op where to run."""
    anchor = target.backend.zeros((0,), dtypes.numpy_dtype(dtypes.bool))
    return wrap(anchor, target.kinds[anchor.dtype])


def copy_to(x: Tensor, target: Device) -> Tensor:
    """`x`, copied to a device if it is elsewhere. Its gradient is copied back."""
    return x if x._kind.device is target else COPY.run((x, anchor_on(target)))


def off_the_host(x: Tensor) -> Tensor:
    """Moves a small integer tensor to the current device, so that an op on it runs there."""
    return copy_to(x, devices.current_device()) if devices.stays_on_host(x._array) else x


class Placement(Interpreter):
    """Inside a `device` block, it copies operands and results to the thread's device."""

    adds_ops = takes_programs = True

    def process(self, op: AnyOp, inputs: Inputs, attrs: Attrs) -> Output:
        target = threads.state.device
        if target is None or op is COPY or any(map(is_handle, inputs)):
            return op.run(inputs, attrs)

        def placed(x: Tensor) -> Tensor:
            return x if devices.stays_on_host(x._array) else copy_to(x, target)

        kept, others = inputs[: op.host_inputs], inputs[op.host_inputs :]
        output = op.run((*kept, *map(placed, others)), attrs)
        return placed(output) if type(output) is Tensor else output


@block
def device(device_name: str | None) -> Iterator[None]:
    """Runs this thread's ops, and makes its tensors and variables, on `"/CPU:0"` or `"/GPU:0"`.

    Operands are copied there as needed. An op on a variable always runs where that is.
    """
    thread = threads.state
    outer, thread.device = thread.device, devices.find(device_name)
    try:
        with Placement() if len(devices.available()) > 1 else nullcontext():
            yield
    finally:
        thread.device = outer
