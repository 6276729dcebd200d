"""Whose kernel is fastest for a piece of work on this device: timed once, and remembered in the cache folder."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import triton

from tenfold import storage
from tenfold.backends.device import Device
from tenfold.errors import UserError

_MARGIN = 0.97  # a later candidate must win clearly


class Choices:
    def __init__(self, device: Device) -> None:
        code = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
        machine = [device.name, torch.__version__, triton.__version__, code]
        self.path = storage.cache_folder() / "triton" / f"{storage.digest(machine)}.json"
        self.chosen: dict[str, str] = {}
        with suppress(UserError, KeyError):  # missing or damaged: everything is timed again
            self.chosen = dict(storage.read_versioned(self.path, "choices", 1, fix="")["chosen"])

    def fastest(self, work: str, timers: Mapping[str, Callable[[], float]]) -> str:
        """A timer gives infinity for a kernel that cannot run."""
        if self.chosen.get(work) not in timers:
            best = math.inf
            self.chosen[work] = next(iter(timers))
            for name, timer in timers.items():
                if (seconds := timer()) < _MARGIN * best:
                    self.chosen[work], best = name, seconds
            with suppress(OSError):  # a read-only cache only costs the timing
                storage.write_versioned(self.path, "choices", 1, {"chosen": self.chosen})
        return self.chosen[work]
