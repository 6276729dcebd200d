"""A user's own weights file, matched to their model's parameters."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from tenfold.errors import require
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.source import construct


def initial_own_weights(config: OpaqueConfig, seed: int) -> dict[str, Tensor]:
    made = dict(construct(config.recipe, seed).named_parameters())
    return {name: made[name].detach() for name in config.facts.shapes}


def matched_weights(config: OpaqueConfig, stored: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Takes off the prefixes of DataParallel and torch.compile, and finds a tied matrix under either of its names."""
    module, shapes = construct(config.recipe, seed=0), config.facts.shapes
    made, weights = module.state_dict(keep_vars=True) | dict(module.named_buffers()), {}
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    for key, tensor in stored.items():
        key = key if key in made else re.sub(r"^(module\.|_orig_mod\.)+", "", key)
        if (name := first_names.get(id(made.get(key)), key)) in shapes or key not in made:
            weights[name] = tensor.float()
        elif not made[key].requires_grad:  # a buffer or a frozen parameter, which the model makes anew each time
            same = tensor.shape == made[key].shape and torch.allclose(
                tensor.float(), made[key].float(), rtol=1e-2, atol=1e-2
            )
            require(
                same,
                f"{key} in {origin} does not train, and is not what your model makes. "
                "Make it an nn.Parameter, or check own.arguments.",
            )
    return weights
