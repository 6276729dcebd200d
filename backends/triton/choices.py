"""Timed choices that hold for as long as Triton and our kernels stay the same."""

from pathlib import Path

import triton

from tenfold.backends import choices
from tenfold.backends.device import Device


class Choices(choices.Choices):
    def __init__(self, device: Device) -> None:
        code = [path.read_text() for path in sorted(Path(__file__).parent.rglob("*.py"))]
        super().__init__(device, "triton", [triton.__version__, code])
