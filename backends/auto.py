"""backend=auto is no backend of its own. `experiments/auto.py` puts the fastest one in its place."""

from dataclasses import dataclass

from tenfold.backends.device import Device
from tenfold.backends.interface import Backend
from tenfold.errors import UnsupportedError, require


@dataclass(frozen=True)
class Options:
    among: str = "eager compile triton max onnx"  # simplest first, which wins a tie
    again: bool = False  # measure anew

    def __post_init__(self) -> None:
        names = self.among.split()
        require(bool(names) and "auto" not in names, "backend.among must name other backends, with spaces between.")


def create(options: Options, device: Device, precision: str) -> Backend:
    raise UnsupportedError("backend=auto is chosen for a stage. Use experiments.runner.run_cell, or name a backend.")
