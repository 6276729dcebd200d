"""The sizes of a user's model, from wherever its author keeps them."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from tenfold.model.own.widening import constants_of

_CONTEXT_NAMES = (
    *("context", "context_length", "context_size", "block_size", "n_positions", "n_ctx", "max_position_embeddings"),
    *("max_seq_len", "max_seq_length", "max_len", "max_length", "seq_len"),
)
_RARER_NAMES = (
    "sequence_len",
    "sequence_length",
    "seq_length",
    "max_sequence_length",
    "context_len",
    "ctx_len",
    "maxlen",
)
_HEAD_NAMES = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")


def _attribute(module: nn.Module, names: tuple[str, ...]) -> int | None:
    holders = (
        holder
        for part in module.modules()
        for holder in (part, getattr(part, "config", None), getattr(part, "cfg", None))
    )
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if type(value) is int), None)


def heads_of(module: nn.Module) -> int:
    return _attribute(module, _HEAD_NAMES) or 1


def _named_lengths(module: nn.Module, arguments: Mapping[str, Any]) -> Iterator[object]:
    kept = [module, *vars(module).values(), arguments, *arguments.values(), sys.modules.get(type(module).__module__)]
    for holder in kept:
        values = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
        yield from (value for key, value in values.items() if str(key).lower() in (*_CONTEXT_NAMES, *_RARER_NAMES))


def _table_lengths(module: nn.Module) -> Iterator[int]:
    """Of a square mask, or else of a table with a row for each position."""
    embeddings = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    tables = [holder[name] for holder, name in constants_of(module)] + [part.weight for part in embeddings[1:]]
    tables += [parameter for parameter in module.parameters() if parameter.ndim == 3]
    shapes = [table.squeeze().shape for table in tables if table.squeeze().ndim == 2]
    yield from (rows for rows, columns in shapes if rows == columns)
    yield from (rows for rows, _ in shapes if not embeddings or rows != embeddings[0].num_embeddings)


def context_of(module: nn.Module, arguments: Mapping[str, Any]) -> int:
    """Zero if nothing says it."""
    found = (_attribute(module, _CONTEXT_NAMES), *_named_lengths(module, arguments), *_table_lengths(module))
    return next((length for length in found if type(length) is int and length >= 8), 0)


def repeated_layers(module: nn.Module) -> tuple[str, int]:
    lists = {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, nn.ModuleList | nn.Sequential) and len({type(child) for child in part}) == 1
    }
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()), default="")
    return name, len(lists[name]) if name else 1
