"""Finding the config under which our model computes what a user's does, and the map between their weights."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tenfold import storage
from tenfold.console import say
from tenfold.errors import UserError
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.remembering import path_of, recall, remember
from tenfold.model.own.source import construct, explained
from tenfold.model.own.widening import convert, in_fp64
from tenfold.model.recognition.proof import prove
from tenfold.model.recognition.proposal import propose
from tenfold.model.recognition.trace import MismatchError, Subject
from tenfold.model.recognition.weight_map import POSITIONS, Recognition, Source
from tenfold.model.weights import parameter_count, read_tensors

__all__ = ["Recognition", "recognize"]


def recognize(config: OpaqueConfig) -> Recognition | str:
    """Or else what did not match, with its line."""
    return _recognize(config, config.facts.signature)


@functools.lru_cache
def _recognize(config: OpaqueConfig, signature: str) -> Recognition | str:
    if (stored := recall(signature, "recognition")) and (known := _from_json(config, stored)):
        return known
    scores = 32 * config.heads * config.context * bool(config.unfused_at)
    needed, free = (
        28 * parameter_count(config) + config.context * (24 * config.vocab_size + scores),
        psutil.virtual_memory().available,
    )
    if needed > free:
        return f"the proof needs {needed / 2**30:.1f} GiB of RAM, and {free / 2**30:.1f} GiB is free"
    say(f"Comparing {config.name} with our model in fp64. This is done once.")
    found = _compare(config)
    with suppress(OSError, SafetensorError):
        remember(signature, "recognition", _to_json(found, signature))
    return found


def _compare(config: OpaqueConfig) -> Recognition | str:
    try:
        with torch.random.fork_rng([]), explained(config.recipe.path, "in fp64", "It stays opaque."):
            try:
                subject = _subject(config)
                prove(subject, proposal := propose(subject))
            except MismatchError as mismatch:
                return str(mismatch)
    except UserError as error:
        return (
            str(error).removeprefix("Your model ").removesuffix(". It stays opaque.").replace("failed", "it failed", 1)
        )
    return proposal.recognition


def _subject(config: OpaqueConfig) -> Subject:
    torch.backends.mha.set_fastpath_enabled(False)
    module = construct(config.recipe, 0, config.facts.draws_only_weights)
    convert(
        module,
        "cpu",
        torch.float64,
        in_fp64()(lambda: config.facts.calling.logits(module, torch.ones(1, 3, dtype=torch.long))),
    )
    weights: dict[str, Tensor] = {name: module.get_parameter(name) for name in config.facts.shapes}

    def draw(seed: int, name: str) -> None:
        weight, is_bias = weights[name].detach(), name.endswith(("bias", "shift", "beta"))  # which only conditions it
        middle, reach = (0, (3 / weight.size(-1)) ** 0.5) if weight.ndim > 1 else (0 if is_bias else 1, 0.3)
        weight.uniform_(middle - reach, middle + reach, generator=torch.Generator().manual_seed(seed))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(draw, range(len(weights)), weights))
    return Subject(config, module, weights)


def _to_json(found: Recognition | str, signature: str) -> dict[str, Any]:
    if isinstance(found, str):
        return {"mismatch": found}
    path = path_of(signature, "safetensors")
    if found.fixed_table is not None:
        with storage.atomic(path) as draft:
            save_file({POSITIONS: found.fixed_table}, draft)
    table = None if found.fixed_table is None else storage.checksum(path)
    return {"config": asdict(found.config), "sources": dict(found.sources), "table": table}


def _from_json(config: OpaqueConfig, stored: dict[str, Any]) -> Recognition | str | None:
    if "mismatch" in stored:
        return stored["mismatch"]
    path = path_of(config.facts.signature, "safetensors")
    if stored["table"] and not (path.is_file() and storage.checksum(path) == stored["table"]):
        return None
    sources = {
        name: Source(tuple(names), turned, tuple(order)) for name, (names, turned, order) in stored["sources"].items()
    }
    table = read_tensors(path)[POSITIONS].clone() if stored["table"] else None
    return Recognition(config, ModelConfig(**stored["config"]), sources, table)
