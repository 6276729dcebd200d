"""The FP8 copies of a whole model's weights, and the scales of those and of every other FP8 tensor."""

import torch
from torch import Tensor

from tenfold.backends.interface import Rounding
from tenfold.backends.max.traces.fp8 import LAYERS, ROLES, STATE_WORDS, all_weight_shapes
from tenfold.backends.optim.fp8_rules import MEMORY, misfits, next_scales
from tenfold.model.config import ModelConfig

_LIMIT = torch.finfo(torch.float8_e4m3fn).max


class Scales:
    """Each scale comes from earlier steps. If one turns out not to fit, the step changes no weight and is repeated."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.layers = [*(f"blocks.{number}.{layer}" for number in range(config.layers) for layer in LAYERS), "head"]
        self.states = torch.zeros(len(self.layers), len(ROLES), STATE_WORDS, device=device)
        # The kernels write the amax, and count the nonzero, saturated and flushed values of a sample.
        self.scale, self.amax = self.states[..., 0], self.states[..., 1]
        self.sample, self.counts = self.states.view(torch.int32)[..., 2:5], self.states[..., 2:5].long()
        self.weights = [  # each layer's copy, and its transpose
            [torch.zeros(each, dtype=torch.uint8, device=device) for each in (shape, shape[::-1])]
            for shape in all_weight_shapes(config)
        ]
        self.memory, self.is_settled = torch.zeros((), device=device), False
        self.requires_fit = torch.ones((), dtype=torch.bool, device=device)  # false accepts a step that does not fit
        self.refused = torch.zeros_like(self.requires_fit)  # true if the last step's scales did not fit
        self.forget()

    def forget(self) -> None:
        for tensor in (self.states, self.counts, self.refused):
            tensor.zero_()
        self.scale.fill_(1)

    def settle(self) -> None:
        """Start to smooth the scales. Until now, each followed the last step's values alone."""
        self.memory.fill_(MEMORY)
        self.is_settled = True

    def check_fit(self) -> Tensor:
        """Return whether this step must be refused, without waiting for the device."""
        found = misfits(self.scale, self.amax, _LIMIT, self.sample[..., 0], self.sample[..., 1])
        return self.refused.copy_(found.any() & self.requires_fit)

    def rescale(self) -> None:
        """Set each scale from the values that were seen since the last call. The weights must then be cast again."""
        self.scale.copy_(next_scales(self.scale, self.amax, _LIMIT, self.memory))
        self.counts += self.sample * ~self.refused
        self.states[..., 1:].zero_()

    def take_rounding(self) -> dict[str, Rounding]:
        counts = self.counts.tolist()
        self.counts.zero_()
        return {
            f"{layer}'s {role}": Rounding(*counted)
            for layer, copies in zip(self.layers, counts, strict=True)
            for role, counted in zip(ROLES, copies, strict=True)
            if (layer, role) != ("head", "gradient")  # whose scale is fixed
        }
