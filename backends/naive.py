"""The assumed starting point, and the 1x of every table: eager fp32, written-out attention, default AdamW."""

from dataclasses import dataclass

from tenfold.backends.device import Device
from tenfold.backends.eager import EagerBackend
from tenfold.backends.interface import Backend
from tenfold.backends.torch_trainer import StepStyle


@dataclass(frozen=True)
class Options:
    """None: a baseline stays put. `eager` has the switches."""


def create(options: Options, device: Device, precision: str) -> Backend:
    precision = "fp32" if precision == "auto" else precision
    return EagerBackend("naive", device, precision, "written_out", StepStyle(fused_optimizer=False))
