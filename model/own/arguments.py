"""Which class in the user's file is the whole model, and how `own.arguments` reach it."""

import ast
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from tenfold.errors import UserError, require

_CONFIG_NAMES = ("config", "cfg", "conf", "args", "params", "hparams", "model_args", "model_config")


def find_factory(module: ModuleType, path: Path, asked: str) -> Callable[..., Any]:
    own = {name: item for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__}
    classes = [name for name, item in own.items() if isinstance(item, type) and issubclass(item, nn.Module)]
    nodes = (node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef))
    used = {
        name.id
        for node in nodes
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and node.name in classes and name.id != node.name
    }
    outermost = [name for name in classes if name not in used]
    name = asked or (outermost[0] if len(outermost) == 1 else "")
    require(
        callable(getattr(module, name, None)),
        f"Set own.factory to the class or function in {path.name} that makes the whole model. "
        f"It defines: {', '.join(own) or 'none'}.",
    )
    return getattr(module, name)


def parsed(text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        call = ast.parse(f"call({text})", mode="eval").body
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        named = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
        return [*map(ast.literal_eval, call.args)], named
    except (SyntaxError, ValueError, AssertionError):
        raise UserError(
            f'own.arguments={text} cannot be read. Give plain values, as in "own.arguments=width=512, layers=20", '
            "or write a function that makes the model."
        ) from None


def _spare(factory: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
    """Those that the factory does not take."""
    taken = inspect.signature(factory).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
    return {} if takes_all else {name: value for name, value in named.items() if name not in taken}


def _config_parameter(factory: Callable[..., Any]) -> inspect.Parameter | None:
    first = next(iter(inspect.signature(factory).parameters.values()), None)
    is_one = first and first.kind in (first.POSITIONAL_OR_KEYWORD, first.KEYWORD_ONLY)
    return (
        first
        if first and is_one and (first.name in _CONFIG_NAMES or dataclasses.is_dataclass(first.annotation))
        else None
    )


def constants_among(module: ModuleType, factory: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that stand for values at the top of the file."""
    spare = {} if _config_parameter(factory) else _spare(factory, named)
    return {name: value for name, value in spare.items() if isinstance(vars(module).get(name), int | float | str)}


class _Keys(dict[str, Any]):
    """A config that is read either way."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"own.arguments has no {name}")
        return self[name]

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"own.arguments has no {name}")


def _config(module: ModuleType, parameter: inspect.Parameter, values: dict[str, Any]) -> Any:
    classes = {
        name: item
        for name, item in vars(module).items()
        if isinstance(item, type) and (dataclasses.is_dataclass(item) or name.endswith(("Config", "Args")))
    }
    annotated = getattr(parameter.annotation, "__name__", parameter.annotation)
    if annotated in classes or len(classes) == 1:
        kind = classes.get(annotated) or next(iter(classes.values()))
        if vars(kind).get("__init__"):
            return kind(**values)
        if unknown := [name for name in values if not hasattr(kind, name)]:
            raise TypeError(f"{kind.__name__} has no {unknown[0]}")
        return type(kind.__name__, (kind,), values)()
    tables = [
        item
        for name, item in vars(module).items()
        if isinstance(item, dict) and ("config" in name.lower() or "cfg" in name.lower())
    ]
    defaults = tables[0] if len(tables) == 1 else {}
    if unknown := [name for name in values if defaults and name not in defaults]:
        raise TypeError(f"its config has no {unknown[0]}")
    return _Keys(defaults | values)


def with_config(
    module: ModuleType, factory: Callable[..., Any], given: list[Any], named: dict[str, Any]
) -> dict[str, Any]:
    """For a factory that takes a config, the arguments that it does not take itself go into one."""
    parameter, spare = _config_parameter(factory), _spare(factory, named)
    if parameter is None or given or parameter.name in named or not (spare or parameter.default is parameter.empty):
        return named
    return {name: named[name] for name in named.keys() - spare.keys()} | {
        parameter.name: _config(module, parameter, spare)
    }
