"""Timed choices that hold for as long as Triton and our kernels stay the same."""

import triton

from tenfold import storage
from tenfold.backends.hardware import choices
from tenfold.backends.hardware.device import Device


class Choices(choices.Choices):
    def __init__(self, device: Device) -> None:
        super().__init__(device, "triton", [triton.__version__, storage.code_digest("backends/triton")])
