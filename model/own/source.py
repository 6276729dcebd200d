"""Running the user's file. Only a file that the user has named is ever imported: a checkpoint holds just its name."""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from tenfold.errors import UserError, require
from tenfold.model.own.arguments import constants_among, find_factory, parsed, with_config
from tenfold.model.own.importing import imported, package_of
from tenfold.model.own.modes import _EagerMode

_named: dict[str, Path] = {}


class Recipe(NamedTuple):
    path: Path
    factory: str  # empty if the file has only one candidate
    arguments: str  # as they would stand between the call's brackets


def name_file(file: str | Path) -> Path:
    path = Path(file).expanduser()
    require(
        path.is_file() and path.suffix == ".py",
        f"own.file={file} is not a Python file. Give the one that defines your model.",
    )
    _named[path.name] = path.resolve()
    return _named[path.name]


def named_file(name: str) -> Path:
    require(
        name in _named,
        f"This model's code is in {name}, and a checkpoint never runs code by itself. Set own.file to it.",
    )
    return _named[name]


def _sources_near(path: Path) -> list[Path]:
    """The file and those that it may import: the ones beside it, or its whole package."""
    package = package_of(path)
    return sorted(
        other for other in (package.rglob("*.py") if package else path.parent.glob("*.py")) if other.is_file()
    )


def fingerprint(path: Path) -> str:
    return hashlib.sha256(b"".join(other.read_bytes() for other in _sources_near(path))).hexdigest()[:16]


def _place_here(path: Path) -> str:
    """The user's line that is running now."""
    return place_in(path, traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)[::-1])


def place_in(path: Path, frames: list[traceback.FrameSummary]) -> str:
    """The innermost line in the folder of `path`, or else in one of transformers' models."""
    own = [frame for frame in frames if Path(frame.filename).parent == path.parent and not _is_ours(frame, path)]
    others = [frame for frame in frames if "/transformers/models/" in frame.filename]
    frame = next(reversed(own or others), None)
    return f"{Path(frame.filename).name}:{frame.lineno}" if frame else ""


def _is_ours(frame: traceback.FrameSummary, path: Path) -> bool:
    """A user's file may lie beside run.py."""
    return Path(frame.filename) != path and Path(frame.filename).parent == Path(__file__).parents[2]


@contextmanager
def explained(path: Path, doing: str, fix: str) -> Iterator[None]:
    """An error in the user's code, in one line. What that code prints stays off standard output."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        place = place_in(path, traceback.extract_tb(error.__traceback__)) or path.name
        cause = " ".join(str(error).split())[:250]
        raise UserError(f"Your model failed {doing} at {place} ({type(error).__name__}: {cause}). {fix}") from None


class _Undrawn(_EagerMode):
    """Zeros where a parameter would be drawn, which takes seconds for a large model."""

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        if function.overloadpacket.__name__ in ("uniform_", "normal_") and isinstance(given[0], nn.Parameter):
            return given[0].zero_()
        return function(*given, **named or {})


def _namespace(recipe: Recipe) -> tuple[ModuleType, dict[str, Any]]:
    """The file, and the arguments that are left for its factory."""
    version, named = fingerprint(recipe.path), parsed(recipe.arguments)[1]
    fix = 'Fix that, or move a training script\'s work under `if __name__ == "__main__":`.'
    with torch.random.fork_rng([]), explained(recipe.path, "as it was imported", fix):
        file = imported(recipe.path, version)
        constants = constants_among(file, find_factory(file, recipe.path, recipe.factory), named)
        file = imported(recipe.path, version, repr(constants)) if constants else file
    return file, {name: value for name, value in named.items() if name not in constants}


def construct(recipe: Recipe, seed: int, undrawn: bool = False) -> nn.Module:
    """On the CPU, with its parameters in fp32."""
    (file, named), given = _namespace(recipe), parsed(recipe.arguments)[0]
    factory = find_factory(file, recipe.path, recipe.factory)
    with torch.random.fork_rng([]), explained(recipe.path, "as it was made", "Check own.factory and own.arguments."):
        torch.default_generator.manual_seed(seed)
        with _Undrawn() if undrawn else nullcontext():
            module = factory(*given, **with_config(file, factory, given, named))
    require(
        isinstance(module, nn.Module),
        f"{factory.__name__} gives a {type(module).__name__}. Name one that gives an nn.Module.",
    )
    if hasattr(getattr(module, "config", None), "use_cache"):  # transformers would fill a cache that nothing reads
        module.config.use_cache = False
    is_fp32 = all(parameter.dtype == torch.float32 for parameter in module.parameters())
    return module.cpu() if is_fp32 else module.cpu().float()  # `to` would drop a complex table's imaginary part
