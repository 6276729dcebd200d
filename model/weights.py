"""Weights by parameter name: made from a seed, checked against a config, read from safetensors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tenfold.errors import UserError
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OwnConfig
from tenfold.model.own.module import OwnModel
from tenfold.model.own.weights import initial_own_weights
from tenfold.model.transformer import Transformer

Weights = Mapping[str, Tensor]


def _skeleton(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    if isinstance(config, OwnConfig):
        return dict(config.facts.shapes)
    return {name: parameter.shape for name, parameter in _skeleton(config).named_parameters()}


def split_name(name: str) -> tuple[str, ...]:
    """`blocks.3.mlp.up.bias` gives `3`, `mlp.up` and `.bias`. Outside the blocks, the first is empty."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.*)(\.\w+)", name)
    assert match is not None
    return match.groups("")


def parameter_count(config: ModelConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def initial_weights(config: ModelConfig, seed: int) -> dict[str, Tensor]:
    """GPT-2's scheme, drawn on the CPU so that every device starts from the same weights."""
    if isinstance(config, OwnConfig):
        return initial_own_weights(config, seed)
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in parameter_shapes(config).items():
        if len(shape) == 1:
            weights[name] = torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
        else:
            adds_to_residual = name.endswith((".out.weight", ".down.weight"))
            deviation = 0.02 / (2 * config.layers) ** 0.5 if adds_to_residual else 0.02
            if adds_to_residual and config.zero_init:
                weights[name] = torch.zeros(shape)
            else:
                weights[name] = torch.empty(shape).normal_(0, deviation, generator=generator)
    return weights


def check_weights(config: ModelConfig, weights: Weights) -> None:
    expected = parameter_shapes(config)
    problems = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            problems.append(f"{name} is not part of the model")
        elif tensor.shape != expected[name]:
            problems.append(f"{name} is {tuple(tensor.shape)}, not {tuple(expected[name])}")
    if problems:
        more = f" and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(
            f"The weights do not fit the model: {'; '.join(problems[:3])}{more}. Use the config they were saved with."
        )


def build_model(
    config: ModelConfig, weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Transformer:
    """A model with its own copy of the weights."""
    check_weights(config, weights)
    if isinstance(config, OwnConfig):
        return cast(Transformer, OwnModel(config, weights, device, dtype))
    model = _skeleton(config)
    model.load_state_dict({name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}, assign=True)
    return model


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read as safetensors ({error}). Restore it from a copy.") from None
