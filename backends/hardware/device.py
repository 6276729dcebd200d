"""The device that runs the work: its name, its memory and its number formats."""

import gc
import os
import platform
import re
import resource
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tenfold.errors import UnavailableError, require

GIB = 2**30
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The driver's context, kernels and graphs live outside torch's allocator, and a memory cap has to cover them too.
_DRIVER_BYTES = GIB
_OTHER_RUNTIME_BYTES = 3 * GIB // 2  # another runtime's context and the slack in its pool; MAX's is 1.2 GiB on an H200
_KERNEL_SWITCHES = (
    "TORCH_",
    "PYTORCH_",
    "HSA_",
    "HIP",
    "ROCBLAS_",
    "NVIDIA_TF32",
    "CUBLAS",
    "DISABLE_ADDMM",
    "TENFOLD_PORTABLE",
)


@dataclass(frozen=True)
class Device:
    torch: torch.device
    name: str
    memory_cap: int | None = None  # bytes
    automatic: bool = False  # the user did not name it, so a backend with a separate runtime may choose another
    outside_torch: bool = False  # such a runtime holds the memory, and torch cannot measure it

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"  # ROCm builds of torch use this name too

    def free_bytes(self) -> int:
        if self.is_gpu:
            allocated = torch.cuda.memory_allocated(self.torch)
            free = torch.cuda.mem_get_info(self.torch)[0] + torch.cuda.memory_reserved(self.torch) - allocated
            other = _OTHER_RUNTIME_BYTES if self.outside_torch else 0
            allocated, free = allocated + _DRIVER_BYTES + other, max(0, free - other)
        else:
            allocated, free = psutil.Process().memory_info().rss, psutil.virtual_memory().available
        return free if self.memory_cap is None else max(0, min(free, self.memory_cap - allocated))

    def peak_bytes(self) -> int:
        """Return the most that torch reserved on a GPU since `reset_peak`, or on the CPU the peak resident size."""
        if self.is_gpu:
            return torch.cuda.max_memory_reserved(self.torch)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def reset_peak(self) -> None:
        self.release()
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats(self.torch)
        else:
            with suppress(OSError):  # only Linux can reset the peak
                Path("/proc/self/clear_refs").write_text("5")

    def release(self) -> None:
        """Free the memory of trainers and decoders that are no longer referenced."""
        gc.collect()
        if self.is_gpu:
            torch.cuda.empty_cache()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.torch)

    def has_tf32(self) -> bool:
        if not self.is_gpu:
            return False
        properties = torch.cuda.get_device_properties(self.torch)
        return properties.gcnArchName.startswith(("gfx94", "gfx95")) if torch.version.hip else properties.major >= 8

    def set_matmul_precision(self, precision: str) -> None:
        """Turn TF32 on or off. The setting is for the whole process, and has to stay through the backward pass."""
        if self.is_gpu:
            torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        self.set_matmul_precision(precision)
        # A cached cast would be baked into a captured graph.
        dtype = None if DTYPES[precision] == torch.float32 else DTYPES[precision]
        return torch.autocast(self.torch.type, dtype, enabled=dtype is not None, cache_enabled=False)


def open_device(asked: str = "auto", memory_gib: float | None = None) -> Device:
    match = re.fullmatch(r"auto|cpu|(?:cuda|rocm|gpu)(?::(\d+))?", asked)
    require(match is not None, f"device={asked} is not known. Use auto, cpu, cuda or cuda:N (also for a Radeon).")
    assert match is not None
    cap = None if memory_gib is None else int(memory_gib * GIB)
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return Device(torch.device("cpu"), _cpu_name(), cap, asked == "auto")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UnavailableError(
            f"device={asked} was asked for, but torch {torch.__version__} sees {count} GPUs. "
            "Install the CUDA or ROCm build of torch for your card, or use device=cpu."
        )
    if torch.version.hip and os.environ.get("TORCH_BLAS_PREFER_HIPBLASLT") == "0":  # torch 2.9 ignores this variable
        torch.backends.cuda.preferred_blas_library("cublas")
    torch.cuda.set_device(index)
    properties = torch.cuda.get_device_properties(index)
    allowed = properties.total_memory if cap is None else max(0, cap - _DRIVER_BYTES)
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / properties.total_memory), index)
    return Device(torch.device("cuda", index), properties.name, cap, asked == "auto")


def forces_portable_kernels() -> bool:
    """Return whether an NVIDIA card is to run the kernels and tiles that a Radeon gets, as a test."""
    return os.environ.get("TENFOLD_PORTABLE_KERNELS") == "1"


def kernel_switches() -> dict[str, str]:
    """Return the environment variables that decide which kernels run."""
    return {name: value for name, value in os.environ.items() if name.startswith(_KERNEL_SWITCHES)}


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or any of its causes, means out of memory.

    Allocators, BLAS libraries and the compiler each report it differently.
    """
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "bad_alloc")
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return False


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    return f"CPU: {name}, {torch.get_num_threads()} threads"
