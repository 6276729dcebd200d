"""Running the user's file. Only a file that the user has named is ever imported: a checkpoint holds just its name."""

import ast
import functools
import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tenfold.errors import UserError, require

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


def fingerprint(path: Path) -> str:
    """Of the file and the ones beside it, which it may import."""
    return hashlib.sha256(
        b"".join(other.read_bytes() for other in sorted(path.parent.glob("*.py")) if other.is_file())
    ).hexdigest()[:16]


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


@functools.cache
def _imported(path: Path, version: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"own_model_{version}_{len(sys.modules)}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with explained(
        path, "as it was imported", 'Fix that, or move a training script\'s work under `if __name__ == "__main__":`.'
    ):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not from a cached .pyc, which an edit may outrun
    return module


def _factory(recipe: Recipe) -> Any:
    module = _imported(recipe.path, fingerprint(recipe.path))
    own = {name: item for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__}
    classes = [name for name, item in own.items() if isinstance(item, type) and issubclass(item, nn.Module)]
    name = recipe.factory or (classes[0] if len(classes) == 1 else "")
    require(
        callable(getattr(module, name, None)),
        f"Set own.factory to the class or function in {recipe.path.name} that makes the whole model. "
        f"It defines: {', '.join(own) or 'none'}.",
    )
    return getattr(module, name)


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(f"call({text})", mode="eval").body
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        return [*map(ast.literal_eval, call.args)], {
            str(word.arg): ast.literal_eval(word.value) for word in call.keywords
        }
    except (SyntaxError, ValueError, AssertionError):
        raise UserError(
            f'own.arguments={text} cannot be read. Give plain values, as in "own.arguments=width=512, layers=20", '
            "or write a function that makes the model."
        ) from None


def construct(recipe: Recipe, seed: int) -> nn.Module:
    """On the CPU, in fp32."""
    factory, (given, named) = _factory(recipe), _arguments(recipe.arguments)
    with torch.random.fork_rng([]), explained(recipe.path, "as it was made", "Check own.factory and own.arguments."):
        torch.default_generator.manual_seed(seed)
        module = factory(*given, **named)
    require(
        isinstance(module, nn.Module),
        f"{factory.__name__} gives a {type(module).__name__}. Name one that gives an nn.Module.",
    )
    if hasattr(getattr(module, "config", None), "use_cache"):  # transformers would fill a cache that nothing reads
        module.config.use_cache = False
    return module.to("cpu", torch.float32)
