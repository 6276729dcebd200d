"""Whose kernel is fastest for a piece of work on this device: timed once, and remembered in the cache folder."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch

from tenfold import storage
from tenfold.backends.device import Device, kernel_switches
from tenfold.errors import UserError

_MARGIN = 0.97  # a later candidate must win clearly


class Choices:
    def __init__(self, device: Device, owner: str = "pytorch", version: object = None) -> None:
        machine = [device.name, torch.__version__, kernel_switches(), version]
        self.path = storage.cache_folder() / owner / f"{storage.digest(machine)}.json"
        self.chosen = self._stored()

    def _stored(self) -> dict[str, str]:
        with suppress(UserError, KeyError, TypeError, ValueError):  # missing or damaged: everything is timed again
            return dict(storage.read_versioned(self.path, "choices", 1, fix="")["chosen"])
        return {}

    def fastest(self, work: str, timers: Mapping[str, Callable[[], float]]) -> str:
        """A timer gives infinity for a kernel that cannot run. If all do, it is the first."""
        if self.chosen.get(work) not in timers:
            best = math.inf
            self.chosen[work] = next(iter(timers))
            for name, timer in timers.items():
                if (seconds := timer()) < _MARGIN * best:
                    self.chosen[work], best = name, seconds
            with suppress(OSError):  # a read-only cache only costs the timing
                storage.write_versioned(self.path, "choices", 1, {"chosen": self.chosen | self._stored()})
        return self.chosen[work]
