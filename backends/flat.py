"""Many parameters in one buffer, so that one kernel updates them all."""

import math

from torch import Size, Tensor

from tenfold.backends.update import OptimizerConfig
from tenfold.model.config import round_up
from tenfold.model.weights import Weights

CHUNK = (256, 256)  # a flat buffer is a row of these, so that the gradient's norm is three short sums
_ALIGNMENT = 64  # elements; kernels load whole vectors
_STACK = 2**26  # elements that Muon takes at once: enough to fill a GPU, and 256 MiB for each temporary


class FlatGroup:
    """Parameters that share an update rule. One program then updates any number of layers."""

    def __init__(self, weights: Weights) -> None:
        self.places, end = {}, 0
        for name, weight in weights.items():
            self.places[name] = (end, weight.shape)
            end += round_up(weight.numel(), _ALIGNMENT)
        self.shape = (math.ceil(end / math.prod(CHUNK)), *CHUNK)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat.view(-1)[at : at + shape.numel()].view(shape) for name, (at, shape) in self.places.items()}

    def stacked(self, flat: Tensor) -> Tensor:
        """One view of them all, for matrices of one shape."""
        _, shape = next(iter(self.places.values()))
        return flat.as_strided((len(self.places), *shape), (round_up(shape.numel(), _ALIGNMENT), shape[1], 1))


def groups_by_decay(weights: Weights, config: OptimizerConfig) -> dict[float, FlatGroup]:
    """Of the parameters that AdamW updates."""
    members: dict[float, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        if not config.takes_muon(name, weight):
            members.setdefault(config.decay_for(weight), {})[name] = weight
    return {decay: FlatGroup(group) for decay, group in members.items()}


def muon_stacks(weights: Weights, config: OptimizerConfig) -> list[list[str]]:
    """Muon's matrices, in lists of one shape that share each batched product."""
    by_shape: dict[Size, list[str]] = {}
    for name, weight in weights.items():
        if config.takes_muon(name, weight):
            by_shape.setdefault(weight.shape, []).append(name)
    stacks = []
    for shape, names in by_shape.items():
        count = min(len(names), math.ceil(len(names) * shape.numel() / _STACK))
        stacks += [names[start::count] for start in range(count)]
    return stacks
