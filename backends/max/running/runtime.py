"""Runs compiled programs on a device, on memory that torch owns. This needs MAX's runtime, and not its compiler."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from max import driver, engine
from max.driver import Buffer
from max.dtype import DType
from torch import Tensor

from tenfold.backends.hardware.device import Device
from tenfold.errors import UnavailableError, UserError

Result = TypeVar("Result")
_LEAST_POOL_BYTES = 2**29


def size_memory_pool(device: Device, captures: bool, torch_bytes: int = 0) -> None:
    """Set the variables that MAX reads when it first opens a GPU. `torch_bytes` is what torch has yet to allocate.

    Only on NVIDIA can MAX's pool map pages on demand, and not during a capture. Otherwise the pool grows in chunks, and
    by default a single chunk is the whole pool.
    """
    if not device.is_gpu or _session.cache_info().currsize:
        return
    room = max(_LEAST_POOL_BYTES, replace(device, outside_torch=False).free_bytes() - torch_bytes)
    for name, value in ({"SIZE": room, "CHUNK_PERCENT": 1} | ({"VMM": 0} if captures else {})).items():
        os.environ.setdefault(f"MODULAR_DEVICE_CONTEXT_MEMORY_MANAGER_{name}", str(value))


@functools.cache
def _session(index: int | None) -> tuple[driver.Device, engine.InferenceSession]:
    # MAX makes its copy of OpenTelemetry global. If pyarrow, which pandas uses, loads later, it takes that and crashes.
    with contextlib.suppress(ImportError):
        import pyarrow  # noqa: F401
    if index is not None and index >= driver.accelerator_count():
        raise UnavailableError(f"MAX does not see GPU {index}, which torch does. stage=doctor looks for the cause.")
    device = driver.CPU() if index is None else driver.Accelerator(index)
    Buffer(DType.uint8, [1], device)  # a first allocation above one chunk would take the whole pool
    return device, engine.InferenceSession(devices=[device])


class Runtime:
    def __init__(self, path: Path, device: Device) -> None:
        size_memory_pool(device, captures=False)
        self.torch = device.torch
        self.device, session = _session(device.torch.index if device.is_gpu else None)
        self.programs = session.init_all(engine.read(path))
        self.host_inputs: dict[str, Buffer] = {}  # every program of the build takes these last
        handle = self.device.default_queue.native_stream_handle
        self.stream = torch.cuda.ExternalStream(handle, self.torch) if handle else None

    def __call__(self, name: str, *inputs: Buffer) -> list[Buffer]:
        try:
            return self.programs[name].execute(*inputs, *self.host_inputs.values())
        except (RuntimeError, ValueError) as error:
            if re.search(r"out.of.memory", str(error), re.IGNORECASE):
                raise MemoryError(str(error)) from None
            if raised := re.search(r"Your kernel raised an error: .*", str(error)):
                raise UserError(raised[0]) from None
            raise

    def set_host_input(self, name: str, words: Tensor) -> None:
        """Set one of the build's host inputs. The first calls must come in the order in which it takes them."""
        self.host_inputs[name] = Buffer.from_dlpack(words)

    def inputs_of(self, name: str) -> list[tuple[list[int | None], torch.dtype]]:
        """Return the shape and type of each input of a program. A dynamic size is None."""
        return [(spec.shape, getattr(torch, spec.dtype.name)) for spec in self.programs[name].input_metadata]

    def joined(self, calls: Callable[[], Result]) -> Result:
        """Run MAX's calls in order with torch's work. On a GPU only the two streams wait, and not the host."""
        if self.stream is None:
            result = calls()
            self.device.synchronize()
            return result
        torch_stream = torch.cuda.current_stream(self.torch)
        self.stream.wait_stream(torch_stream)
        try:
            return calls()
        finally:
            torch_stream.wait_stream(self.stream)

    def share(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        """Return MAX buffers over the tensors' own memory."""
        self.hand_over()
        return [Buffer.from_dlpack(tensor) for tensor in tensors]

    def send(self, tensor: Tensor) -> Buffer:
        """Return a copy on the device, aligned as MAX's kernels expect."""
        return self.share([tensor.to(self.torch, copy=True, memory_format=torch.contiguous_format)])[0]

    def read(self, buffer: Buffer) -> Tensor:
        self.hand_over()
        return torch.from_dlpack(buffer)

    def hand_over(self) -> None:
        """Wait until both MAX and torch have finished, since they queue their work on different streams."""
        self.device.synchronize()
        if self.torch.type == "cuda":
            torch.cuda.synchronize(self.torch)
