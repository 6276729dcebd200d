"""Which parameters each program takes, and where they lie in the flat buffers that the optimiser updates."""

import math
from dataclasses import replace

from torch import Tensor

from tenfold.model.config import ModelConfig, round_up
from tenfold.model.weights import Weights, parameter_shapes

CHUNK = (256, 256)  # a flat buffer is a row of these, so that the gradient's norm is three short sums
_ALIGNMENT = 64  # elements; MAX's kernels load whole vectors


def embedding_names(config: ModelConfig) -> list[str]:
    return [name for name in parameter_shapes(replace(config, layers=1)) if name.endswith("embedding.weight")]


def block_names(config: ModelConfig, layer: int) -> list[str]:
    names = [name for name in parameter_shapes(replace(config, layers=1)) if name.startswith("blocks.")]
    return [name.replace("blocks.0.", f"blocks.{layer}.") for name in names]


def head_names(config: ModelConfig, tied: bool) -> list[str]:
    norm = [name for name in parameter_shapes(replace(config, layers=1)) if name.startswith("final_norm.")]
    return [*norm, "embedding.weight" if tied else "head.weight"]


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
