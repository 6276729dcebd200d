"""The files of a Hugging Face model's folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from tenfold.errors import UserError, require
from tenfold.model.weights import read_tensors

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """The file's content. A key that is missing or of the wrong type in the body is blamed on the file."""
    try:
        yield json.loads(path.read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{path} is not whole ({error!r}). Download the model again.") from None


def _end_ids(folder: Path) -> set[int]:
    """Those at which the model's makers stop it."""
    found: set[int] = set()
    for path in filter(Path.is_file, (folder / CONFIG, folder / "generation_config.json")):
        with reading(path) as theirs:
            ends = theirs.get("eos_token_id")
            found.update(end for end in (ends if isinstance(ends, list) else [ends]) if end is not None)
    return found


def require_supported(theirs: Mapping[str, Any], supported: Mapping[str, tuple[object, ...]], path: Path) -> None:
    """The first value of each key is also its default."""
    for key, values in supported.items():
        value = theirs.get(key, values[0])
        require(value in values, f"{path} sets {key}={value}, which has no equivalent here. Choose another model.")


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    require(
        (folder / INDEX).is_file(), f"{folder} has no {WEIGHTS}. Pickled weights are never read: save as safetensors."
    )
    with reading(folder / INDEX) as index:
        shards = sorted({folder / Path(name).name for name in index["weight_map"].values()})
    for shard in shards:
        require(shard.is_file(), f"{shard} is missing. Download the model again.")
    return shards


def read_all_tensors(folder: Path) -> dict[str, Tensor]:
    return {name: tensor for path in weight_files(folder) for name, tensor in read_tensors(path).items()}
