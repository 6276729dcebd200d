"""A model is resolved once: into ours, with the way from its weights to ours, or into an opaque module."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tenfold.model import huggingface
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import AnyConfig, OpaqueConfig, OwnSettings
from tenfold.model.own.inspection import facts_of
from tenfold.model.own.source import Recipe, name_file
from tenfold.model.own.weights import _read_state_dict, matched_weights
from tenfold.model.weights import Weights, check_weights


class Resolved(NamedTuple):
    config: AnyConfig
    read_weights: Callable[[Path], Weights]  # from where its makers keep them, under the names that `config` has


def resolve_own(own: OwnSettings) -> Resolved:
    """Imports the file, and lets checkpoints of that name use it."""
    path = name_file(own.file or "")
    recipe = Recipe(path, own.factory or "", own.arguments or "")
    facts = facts_of(recipe, own.context)
    sizes = facts.layers, facts.width, facts.heads, facts.context, facts.vocab_size
    return resolve_opaque(
        OpaqueConfig(
            path.stem if facts.name == "Sequential" else facts.name, *sizes, path.name, *recipe[1:], facts.multiplied
        )
    )


def resolve_opaque(config: OpaqueConfig) -> Resolved:
    def read_weights(path: Path) -> Weights:
        weights = matched_weights(config, _read_state_dict(path), str(path))
        check_weights(config, weights)
        return weights

    return Resolved(config, read_weights)


def resolve_huggingface(config: ModelConfig) -> Resolved:
    """`config` is a folder's, with its own context or a shorter one."""
    return Resolved(config, partial(huggingface.read_weights, config=config))


def stored_config(stored: Mapping[str, Any]) -> AnyConfig:
    """Before checkpoint version 3, an opaque model also stored our switches and a `dropout`, which are left out."""
    if "file" not in stored:
        return ModelConfig(**stored)
    return OpaqueConfig(**{key.name: stored[key.name] for key in fields(OpaqueConfig) if not key.kw_only})
