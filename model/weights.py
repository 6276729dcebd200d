"""Weights by parameter name: initialising them, checking them against a config, and reading them from safetensors."""

import fnmatch
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tenfold.errors import UserError, require
from tenfold.model.config import ModelConfig
from tenfold.model.lazy_weights import shapes_of
from tenfold.model.operations import PLAIN, Operations
from tenfold.model.parameters import Parameter, roles_in
from tenfold.model.transformer import FAST_ROLE, Transformer
from tenfold.model.user.config import AnyConfig, OpaqueConfig
from tenfold.model.user.opaque import OpaqueModel, stored_tensors

Weights = Mapping[str, Tensor]

# The stored first values of the scales that do not start at 1, by the end of their names.
_FIRST_SCALES = {"skip_scale": 0.1 / FAST_ROLE, "previous_scale": 0.0}
_FIRST_VALUE_SCALE = 3.0  # Starting the value embeddings this much larger lowered the loss slightly.


class _NoSampling(TorchFunctionMode):
    """Skips random initialisation, since initialising an embedding, even on the meta device, would import Dynamo."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if function is torch.nn.init.normal_ else function(*args, **kwargs or {})


def skeleton(config: ModelConfig) -> Transformer:
    """Return the model on the meta device, with no values."""
    with torch.device("meta"), _NoSampling():
        return Transformer(config)


def parameters_of(config: AnyConfig) -> Mapping[str, Parameter]:
    """Return the description of each parameter, which every backend and memory estimate works from."""
    return config.facts.parameters if isinstance(config, OpaqueConfig) else _built_in_parameters(config)


@functools.lru_cache
def _built_in_parameters(config: ModelConfig) -> Mapping[str, Parameter]:
    model = skeleton(config)
    roles = roles_in(model, model.head)
    if config.positions == "fixed":
        roles["position_embedding.weight"] = "fixed"
    frozen: set[str] = set()
    for pattern in config.frozen.split():
        frozen.update(names := fnmatch.filter(roles, pattern))
        # The gate's model has fewer blocks.
        is_of_a_block = fnmatch.filter(roles, re.sub(r"^blocks\.\d+\.", "blocks.0.", pattern))
        require(bool(names or is_of_a_block), f"model.frozen names {pattern}, and the model has no such parameter.")
    return {
        name: Parameter(p.shape, roles[name], p.requires_grad, name in frozen and p.requires_grad)
        for name, p in model.named_parameters()
    }


def parameter_shapes(config: AnyConfig) -> dict[str, torch.Size]:
    """Return the shapes of the weights that a model is built from. A user's code supplies those that never train."""
    is_built_in = isinstance(config, ModelConfig)
    return {name: found.shape for name, found in parameters_of(config).items() if found.is_trained or is_built_in}


def split_name(name: str) -> tuple[str, ...]:
    """Split `blocks.3.mlp.up.bias` into `3`, `mlp.up` and `.bias`. Outside the blocks, the first part is empty."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.*)(\.\w+)", name)
    assert match is not None
    return match.groups("")


def parameter_count(config: AnyConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())


def trained_count(config: AnyConfig) -> int:
    return sum(parameter.shape.numel() for parameter in parameters_of(config).values() if parameter.is_trained)


def first_scale(name: str) -> float | None:
    """Return the first value of a scale that is stored `FAST_ROLE` times smaller than it is used, or else None."""
    return _FIRST_SCALES.get(name.removesuffix(".weight").rpartition(".")[2])


def initial_weights(config: AnyConfig, seed: int) -> dict[str, Tensor]:
    """Initialise weights as GPT-2 does, on the CPU, so that every device starts from the same ones."""
    if isinstance(config, OpaqueConfig):
        return stored_tensors(config, config.code.build(seed))
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, (shape, role, *_) in parameters_of(config).items():
        if (first := first_scale(name)) is not None:
            weights[name] = torch.full(shape, first)
        elif name.endswith(".value_scale.weight"):
            weights[name] = torch.full(shape, _FIRST_VALUE_SCALE)
        elif name.startswith("value_embeddings."):
            weights[name] = torch.empty(shape).normal_(0, config.width**-0.5 / FAST_ROLE, generator=generator)
        elif role in ("bias", "norm"):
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
    # Checkpoints before version 4 lack these, and the user's code then supplies them.
    if isinstance(config, OpaqueConfig):
        expected |= {name: torch.Size(shape) for name, shape in config.facts.carried.items()}
    for name, shape in shapes_of(weights).items():
        if name not in expected:
            problems.append(f"{name} is not part of the model")
        elif shape != expected[name]:
            problems.append(f"{name} is {tuple(shape)}, not {tuple(expected[name])}")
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
    matrix_dtype: torch.dtype | None = None,
) -> Transformer:
    """Return a model with a copy of the weights. An opaque model ignores the last two arguments.

    `matrix_dtype` is for matrices that will not be updated: LoRA's base with its tables, or else the linear layers'.
    They never reach the device in fp32, where a large model would not fit.
    """
    check_weights(config, weights)
    if isinstance(config, OpaqueConfig):
        return cast(Transformer, OpaqueModel(config, weights, device, dtype))
    model, copies = skeleton(config), {}
    for name, (shape, role, is_trained, _) in parameters_of(config).items():
        is_matrix = len(shape) == 2 and (not is_trained if config.lora_rank else role in ("matrix", "head"))
        copies[name] = weights[name].to(device, matrix_dtype or dtype if is_matrix else dtype, copy=True)
    model.load_state_dict(copies, assign=True)
    return model.using(ops)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read as safetensors ({error}). Restore it from a copy.") from None
