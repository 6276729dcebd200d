"""The rule for every operation in `traces/schemas.py`, which is to call the Mojo operation of the same name."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from max.dtype import DType
from max.graph import BufferType, DeviceRef, TensorType, TensorValue, ops
from torch.fx import Node

from tenfold.backends.max.compiler.rules import DTYPES
from tenfold.backends.max.traces.schemas import ABSENT, KERNEL_OPERATIONS, ours

_WITH_MATMULS = (
    *(ours.linear, ours.linear_backward, ours.fp8_matmul, ours.head_loss, ours.fp8_head_loss),
    *(ours.norm_linear, ours.add_linear, ours.muon),
)


class HostInput(NamedTuple):
    """A few words in the host's memory, which every graph of a build takes after its traced inputs."""

    words: int
    operations: tuple[Any, ...]  # these take it after their declared arguments, in the order of `HOST_INPUTS`


HOST_INPUTS = {
    # If this is set, a matmul for a weight's gradient replaces that gradient, and does not add to it.
    "overwrites": HostInput(1, (ours.linear_backward, ours.fp8_matmul, ours.head_loss, ours.fp8_head_loss)),
    # These are the entry points of a user's own kernels.
    "users": HostInput(
        3,
        (
            *(ours.linear, ours.linear_backward, ours.head_loss),
            *(ours.packed_attention, ours.packed_attention_backward, ours.users_kernel),
        ),
    ),
}


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def written_by(node: Any) -> Iterator[Node]:
    """Yield the inputs that this node's kernel writes to."""
    if node.target in KERNEL_OPERATIONS:
        pairs = zip(node.target._schema.arguments, node.args, strict=True)
        yield from (value for argument, value in pairs if value is not None and _is_written(argument))


def _parameter(value: Any) -> Any:
    if isinstance(value, float):  # MAX cannot pass a float as a parameter, so its bits go as an integer
        return struct.unpack("q", struct.pack("d", value))[0]
    return DTYPES[value] if isinstance(value, torch.dtype) else value


def _absent(device: DeviceRef) -> TensorValue:
    return ops.constant([[[[[0.0]]]]], DType.float32, device)


def call_kernel(
    operation: Any,
    arguments: Sequence[Any],
    results: Sequence[TensorType],
    device: DeviceRef,
    vendor: bool,
    host_inputs: Mapping[str, TensorValue],
) -> list[TensorValue]:
    tensors, parameters = [], {"vendor": vendor} if operation.overloadpacket in _WITH_MATMULS else {}
    for argument, value in zip(operation._schema.arguments, arguments, strict=True):
        if "Tensor" not in str(argument.type):
            parameters |= {} if argument.name.startswith("_") else {argument.name: _parameter(value)}
        elif value is not None:
            tensors.append(value)
        elif _is_written(argument):
            tensors.append(ops.buffer_create(BufferType(DType.float32, ABSENT, device)))
        else:
            tensors.append(_absent(device))
    for name, host_input in HOST_INPUTS.items():
        if operation.overloadpacket in host_input.operations:
            tensors.append(host_inputs[name] if name in host_inputs else _absent(device))
    call = ops.inplace_custom if any(map(_is_written, operation._schema.arguments)) else ops.custom
    return [result.tensor for result in call(f"tenfold_{operation._opname}", device, tensors, results, parameters)]
