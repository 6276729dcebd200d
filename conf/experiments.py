"""A named experiment's `cells`: command lines, for a GPU and for a CPU, that together make one sweep."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tenfold.conf.arguments import Arguments, parse_arguments
from tenfold.errors import require


def command_lines(cells: Any, device: str, typed: Arguments) -> list[Arguments]:
    """`all` comes first, then a line of `each`, and what the user typed has the last word."""
    kind = "cpu" if device == "cpu" or (device == "auto" and not torch.cuda.is_available()) else "gpu"
    part = cells.get(kind) if isinstance(cells, Mapping) else None
    lines = part.get("each") if isinstance(part, Mapping) else None
    require(
        isinstance(lines, list) and bool(lines) and all(isinstance(line, str) for line in lines),
        f"This experiment has no cells.{kind}.each. Give it a list of settings, as conf/experiment/ladder.yaml does.",
    )
    assert part and lines
    merged = []
    for line in lines:
        own = parse_arguments(["-m", *shlex.split(f"{part.get('all', '')} {line}")])
        by_key = {_key(text): text for text in (*own.overrides, *typed.overrides)}
        if "own.file" in typed.texts:
            by_key = {
                key: text for key, text in by_key.items() if key.partition(".")[0] != "model" or text in typed.overrides
            }
        if any(_key(text) in ("train.tokens", "train.epochs") for text in typed.overrides):
            by_key.pop("train.steps", None)
        merged.append(replace(typed, overrides=list(by_key.values()), texts=own.texts | typed.texts, multirun=True))
    return merged


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]
