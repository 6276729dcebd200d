"""The FP8 scales of a whole model, renewed together after each update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tenfold.backends.device import Device
from tenfold.backends.triton.kernels.fp8 import LIMIT, SCALE, SEEN, STATE, Twin, cast_both_ways
from tenfold.backends.triton.linear import Fp8Side

_HEADROOM = 2.0  # for the next step's values to grow into
_MEMORY = 0.9  # a scale rises at once, and falls by at most a tenth in a step


def fp8_formats(device: Device) -> tuple[torch.dtype, torch.dtype] | None:
    """For values and for gradients, or None without FP8 matrix units."""
    usual = torch.float8_e4m3fn, torch.float8_e5m2
    if not device.is_gpu:
        return usual
    properties = torch.cuda.get_device_properties(device.torch)
    if not torch.version.hip:
        return usual if (properties.major, properties.minor) >= (8, 9) else None
    if properties.gcnArchName.startswith("gfx942"):
        return torch.float8_e4m3fnuz, torch.float8_e4m3fnuz  # Triton 3.6 cannot compile a store to its e5m2
    return usual if properties.gcnArchName.startswith(("gfx95", "gfx12")) else None


class Scales:
    def __init__(self, layers: int, formats: tuple[torch.dtype, torch.dtype], device: Device) -> None:
        self.formats, self.states = formats, torch.ones(3 * layers, STATE, device=device.torch)
        self.states[:, SEEN] = 0
        self.unused, self.memory = list(self.states), torch.zeros((), device=device.torch)
        self.weights: list[tuple[Tensor, Fp8Side]] = []
        self.settled = False

    def _twin(self, dtype: torch.dtype) -> Twin:
        state = self.unused.pop()
        state[LIMIT] = torch.finfo(dtype).max
        return Twin(dtype, state)

    def side(self, weight: Tensor, with_input: bool, with_gradient: bool) -> Fp8Side:
        values, gradients = self.formats
        twins = self._twin(values) if with_input else None, self._twin(gradients) if with_gradient else None
        for twin in filter(None, twins):
            twin.serves_all = with_input and with_gradient
        side = Fp8Side(self._twin(values), weight.new_empty(weight.shape[::-1], dtype=values), *twins)
        side.weight.values = torch.empty_like(weight, dtype=values)
        cast_both_ways(weight, side.weight, side.transposed)
        self.weights.append((weight, side))
        return side

    @contextmanager
    def first_micro_batch(self) -> Iterator[None]:
        for _, side in self.weights:
            side.sums_are_zero = True
        try:
            yield
        finally:
            for _, side in self.weights:
                side.sums_are_zero = False

    def renew(self) -> None:
        scale, seen, limit = (self.states[:, column] for column in (SCALE, SEEN, LIMIT))
        wanted = torch.maximum(_HEADROOM * seen / limit, self.memory * scale)
        scale.copy_(torch.where(seen.isfinite() & (seen > 1e-30), wanted, scale))
        seen.zero_()
        for weight, side in self.weights:
            cast_both_ways(weight, side.weight, side.transposed)

    def settle(self) -> None:
        """Until now, each scale followed the last values alone."""
        self.memory.fill_(_MEMORY)
        self.settled = True
