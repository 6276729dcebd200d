"""What was found out about a user's model, kept in the cache folder for as long as the model does the same."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tenfold import storage
from tenfold.errors import UserError
from tenfold.model.own.modes import _EagerMode
from tenfold.model.own.widening import constants_of

_VERSION = 1


class _Listing(_EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        self.calls.append(f"{function}{tree_map_only(Tensor, lambda x: tuple(x.shape), (given, named))}")
        return function(*given, **named or {})


def plain_attributes(module: nn.Module) -> dict[str, object]:
    parts = module.named_modules()
    return {
        f"{name}.{key}": value
        for name, part in parts
        for key, value in vars(part).items()
        if type(value) in (int, float, bool)
    }


def constants_digest(module: nn.Module) -> list[int]:
    tensors = [holder[name] for holder, name in constants_of(module)]
    tensors += [parameter for parameter in module.parameters() if not parameter.requires_grad]
    return [zlib.crc32(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data) for tensor in tensors]


@torch.no_grad()
def behaviour(module: nn.Module, run: Callable[[], object]) -> str:
    """Its source is not enough, since it may read its sizes from a file or the environment."""
    made = [constants_digest(module), plain_attributes(module), [p.requires_grad for p in module.parameters()]]
    with _Listing() as listing:
        run()
    return storage.digest([made, listing.calls, torch.__version__, storage.code_digest("model")])


def path_of(signature: str, suffix: str) -> Path:
    return storage.cache_folder() / "own" / f"{signature}.{suffix}"


def recall(signature: str, kind: str) -> dict[str, Any] | None:
    with suppress(UserError, OSError):  # missing or damaged: it is found out again
        stored = storage.read_versioned(path_of(signature, f"{kind}.json"), kind, _VERSION, fix="")
        return stored["found"] if stored.get("digest") == storage.digest(stored.get("found")) else None
    return None


def remember(signature: str, kind: str, found: dict[str, Any]) -> None:
    with suppress(OSError):
        content = {"found": found, "digest": storage.digest(found)}
        storage.write_versioned(path_of(signature, f"{kind}.json"), kind, _VERSION, content)
