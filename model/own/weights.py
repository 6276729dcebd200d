"""A user's own weights file, matched to their model's parameters."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from tenfold.errors import UserError, require
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.source import construct

_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict", "model_state")


def initial_own_weights(config: OpaqueConfig, seed: int) -> dict[str, Tensor]:
    made = dict(construct(config.recipe, seed).named_parameters())
    return {name: made[name].detach() for name in config.facts.shapes}


def _read_state_dict(path: Path) -> Mapping[str, Tensor]:
    """From safetensors or torch.save, where it may lie inside a training checkpoint."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        content: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # an unpickler raises whatever the bytes lead it to
        held = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"it holds a {held[1]}, and only tensors and plain values are unpickled" if held else type(error).__name__
        )
        raise UserError(
            f"{path} cannot be read as weights ({cause}). Save them with torch.save(model.state_dict(), FILE)."
        ) from None

    def is_state_dict(value: object) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())

    if is_state_dict(content):
        return content
    found = [key for key, value in content.items() if is_state_dict(value)] if isinstance(content, Mapping) else []
    found = [key for key in found if key in _STATE_DICT_KEYS] or found
    require(
        len(found) == 1,
        f"{path} holds {'several state dicts: ' + ', '.join(map(str, found)) if found else 'no state dict'}. "
        "Save one with torch.save(model.state_dict(), FILE).",
    )
    return content[found[0]]


def matched_weights(config: OpaqueConfig, stored: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """Takes off the prefixes of DataParallel and torch.compile, and finds a tied matrix under either of its names."""
    module, shapes = construct(config.recipe, 0, config.facts.draws_only_weights), config.facts.shapes
    made, weights = module.state_dict(keep_vars=True) | dict(module.named_buffers()), {}
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    for key, tensor in stored.items():
        key = key if key in made else re.sub(r"^(module\.|_orig_mod\.)+", "", key)
        if (name := first_names.get(id(made.get(key)), key)) in shapes or key not in made:
            weights[name] = tensor.float().contiguous()
        elif not made[key].requires_grad:  # a buffer or a frozen parameter, which the model makes anew each time
            same = tensor.shape == made[key].shape and torch.allclose(
                tensor.to(made[key].dtype) + 0.0, made[key] + 0.0, rtol=1e-2, atol=1e-2
            )
            require(
                same,
                f"{key} in {origin} does not train, and is not what your model makes. "
                "Make it an nn.Parameter, or check own.arguments.",
            )
    return weights
