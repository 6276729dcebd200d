"""The facts about a machine that its known faults can be told from."""

import os
import platform
import shutil
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tenfold.backends.hardware.device import GIB, kernel_switches
from tenfold.experiments.records.provenance import versions

# Radeons that share the processor's memory. An APU such as gfx1151 is worth training on, and is left out.
INTEGRATED = ("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx1150", "gfx1152")


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    memory_gib: float


@dataclass(frozen=True)
class Machine:
    system: str
    versions: dict[str, str]  # with `cuda` or `rocm` if torch is built for that
    visible_gpus: list[Gpu] = field(default_factory=list)  # as torch sees them
    amd_architectures: list[str] = field(default_factory=list)  # as the kernel's driver sees them
    built_for: list[str] = field(default_factory=list)  # the architectures that torch has kernels for
    kfd: str = "absent"  # or usable, forbidden
    environment: dict[str, str] = field(default_factory=dict)
    has_compiler: bool = True
    has_python_headers: bool = True


def amd_architectures(root: Path) -> list[str]:
    """The driver writes gfx1201 as 120001: two digits each for the minor version and the stepping."""
    found = []
    for path in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        with suppress(OSError, KeyError, ValueError):
            version = int(dict(line.split() for line in path.read_text().splitlines())["gfx_target_version"])
            found += [f"gfx{version // 10_000}{version // 100 % 100:x}{version % 100:x}"] if version else []
    return found


def describe(root: Path = Path("/")) -> Machine:
    gpus, kfd = [], root / "dev/kfd"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        architecture = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        gpus.append(Gpu(card.name, architecture, round(card.total_memory / GIB, 1)))
    hiding = {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if name in os.environ}
    return Machine(
        f"{platform.system()} {platform.release()} {platform.machine()}",
        versions(),
        gpus,
        amd_architectures(root),
        torch.cuda.get_arch_list(),
        "absent" if not kfd.exists() else "usable" if os.access(kfd, os.R_OK | os.W_OK) else "forbidden",
        kernel_switches() | hiding,
        shutil.which(os.environ.get("CXX") or "g++") is not None,
        Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists(),
    )
