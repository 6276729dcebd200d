"""Many parameters in one buffer, so that one kernel updates them all."""

import math

from torch import Tensor

from tenfold.backends.update import OptimizerConfig
from tenfold.model.config import round_up
from tenfold.model.weights import Weights

CHUNK = (256, 256)  # a flat buffer is a row of these, so that the gradient's norm is three short sums
_ALIGNMENT = 64  # elements; kernels load whole vectors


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


def groups_by_decay(weights: Weights, config: OptimizerConfig) -> dict[float, FlatGroup]:
    members: dict[float, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        members.setdefault(config.decay_for(weight), {})[name] = weight
    return {decay: FlatGroup(group) for decay, group in members.items()}
