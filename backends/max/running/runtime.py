"""Compiled programs on a device, and torch's memory as MAX sees it. This needs MAX's runtime, and not its compiler."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from max import driver, engine
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.hardware.device import DTYPES, Device
from tenfold.backends.max.compiler.builds import Build, compiled_file
from tenfold.backends.max.targets import target_of


def size_memory_pool(device: Device, captures: bool) -> None:
    """Capturing makes MAX claim its whole pool, which is most of the card. It reads these as it first opens a GPU."""
    settings = {"VMM": "0", "CHUNK_PERCENT": "1"} if captures else {}
    settings |= {"SIZE": str(device.memory_cap)} if device.memory_cap else {}
    for name, value in settings.items() if device.is_gpu and not _session.cache_info().currsize else ():
        os.environ.setdefault(f"MODULAR_DEVICE_CONTEXT_MEMORY_MANAGER_{name}", value)


@functools.cache
def _session(index: int | None) -> tuple[driver.Device, engine.InferenceSession]:
    device = driver.CPU() if index is None else driver.Accelerator(index)
    return device, engine.InferenceSession(devices=[device])


class Runtime:
    def __init__(self, path: Path, device: Device) -> None:
        self.torch = device.torch
        self.device, session = _session(device.torch.index if device.is_gpu else None)
        self.programs = session.init_all(engine.read(path))

    def __call__(self, name: str, *inputs: Buffer) -> list[Buffer]:
        try:
            return self.programs[name].execute(*inputs)
        except (RuntimeError, ValueError) as error:
            if re.search(r"out.of.memory", str(error), re.IGNORECASE):
                raise MemoryError(str(error)) from None
            raise

    def capture(self, replays: list[Callable[[], None]], name: str, *inputs: Buffer) -> list[Buffer]:
        """Records the call as a CUDA graph, whose replay it adds to `replays`. Each replay fills these outputs."""
        program, key = self.programs[name], len(replays)
        replays.append(functools.partial(program.replay, key, *inputs))
        return program.capture(key, *inputs)

    def for_torch(self, name: str, tensors: list[Tensor]) -> list[Tensor]:
        """A call amid PyTorch's work. On a GPU the two streams wait for each other, and the host for neither."""
        if not (handle := self.device.default_queue.native_stream_handle):
            return [self.read(buffer) for buffer in self(name, *self.share(tensors))]
        ours, theirs = torch.cuda.ExternalStream(handle, self.torch), torch.cuda.current_stream(self.torch)
        ours.wait_stream(theirs)
        results = self(name, *map(Buffer.from_dlpack, tensors))
        theirs.wait_stream(ours)
        return [torch.from_dlpack(buffer) for buffer in results]

    def share(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        """The same memory, with no copy."""
        self.hand_over()
        return [Buffer.from_dlpack(tensor) for tensor in tensors]

    def send(self, tensor: Tensor) -> Buffer:
        """A copy on the device, aligned as MAX's kernels expect."""
        return Buffer.from_dlpack(tensor.cpu().contiguous().clone()).to(self.device)

    def read(self, buffer: Buffer) -> Tensor:
        self.hand_over()
        return torch.from_dlpack(buffer)

    def hand_over(self) -> None:
        """MAX and torch queue their work on different streams."""
        self.device.synchronize()
        if self.torch.type == "cuda":
            torch.cuda.synchronize(self.torch)


@functools.cache
def attention_runtime(dtype: torch.dtype, place: torch.device) -> Runtime:
    """The Mojo attention on its own, for every shape."""
    precision, device = next(name for name, known in DTYPES.items() if known == dtype), Device(place, str(place))
    return Runtime(compiled_file(Build(None, "attention", precision, target_of(device), mojo_attention=True)), device)
