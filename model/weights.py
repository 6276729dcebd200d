"""Weights by parameter name: made from a seed, checked against a config, read from safetensors."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tenfold.errors import UserError
from tenfold.model.config import ModelConfig
from tenfold.model.operations import PLAIN, Operations
from tenfold.model.own.config import AnyConfig, OpaqueConfig
from tenfold.model.own.module import OpaqueModel
from tenfold.model.own.weights import initial_own_weights
from tenfold.model.parameters import Parameter, roles_in
from tenfold.model.transformer import Transformer

Weights = Mapping[str, Tensor]


def _skeleton(config: ModelConfig) -> Transformer:
    """With no values. Drawing an embedding's, even on the meta device, would import Dynamo."""
    with torch.device("meta"), patch.object(torch.nn.Embedding, "reset_parameters", lambda self: None):
        return Transformer(config)


def parameters_of(config: AnyConfig) -> Mapping[str, Parameter]:
    """The one description of them, from which every backend and estimate works."""
    return config.facts.parameters if isinstance(config, OpaqueConfig) else _our_parameters(config)


@functools.lru_cache
def _our_parameters(config: ModelConfig) -> Mapping[str, Parameter]:
    model = _skeleton(config)
    roles = roles_in(model, model.head)
    if config.positions == "fixed":
        roles["position_embedding.weight"] = "fixed"
    return {name: Parameter(parameter.shape, roles[name]) for name, parameter in model.named_parameters()}


def parameter_shapes(config: AnyConfig) -> dict[str, torch.Size]:
    """Of those that train, which are the ones that are stored."""
    return {name: parameter.shape for name, parameter in parameters_of(config).items() if parameter.is_trained}


def split_name(name: str) -> tuple[str, ...]:
    """`blocks.3.mlp.up.bias` gives `3`, `mlp.up` and `.bias`. Outside the blocks, the first is empty."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.*)(\.\w+)", name)
    assert match is not None
    return match.groups("")


def parameter_count(config: AnyConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def initial_weights(config: AnyConfig, seed: int) -> dict[str, Tensor]:
    """GPT-2's scheme, drawn on the CPU so that every device starts from the same weights."""
    if isinstance(config, OpaqueConfig):
        return initial_own_weights(config, seed)
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, (shape, role, _) in parameters_of(config).items():
        if role in ("bias", "norm"):
            weights[name] = torch.zeros(shape) if role == "bias" else torch.ones(shape)
        elif role == "fixed":
            weights[name] = _sinusoids(*shape)
        else:
            adds_to_residual = name.endswith((".out.weight", ".down.weight"))
            deviation = 0.02 / (2 * config.layers) ** 0.5 if adds_to_residual else 0.02
            if adds_to_residual and config.zero_init:
                weights[name] = torch.zeros(shape)
            else:
                weights[name] = torch.empty(shape).normal_(0, deviation, generator=generator)
    return weights


def _sinusoids(context: int, width: int) -> Tensor:
    angles = torch.arange(context)[:, None] * 10_000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].float().contiguous()


def check_weights(config: AnyConfig, weights: Weights) -> None:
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
    config: AnyConfig,
    weights: Weights,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    ops: Operations = PLAIN,
) -> Transformer:
    """A model with its own copy of the weights. An opaque one names no operations, and runs as it is written."""
    check_weights(config, weights)
    if isinstance(config, OpaqueConfig):
        return cast(Transformer, OpaqueModel(config, weights, device, dtype))
    model = _skeleton(config)
    model.load_state_dict({name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}, assign=True)
    return model.using(ops)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read as safetensors ({error}). Restore it from a copy.") from None
