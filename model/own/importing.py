"""Importing the user's file as they have it: alone, inside a package, or as a script that trains when it is run."""

import ast
import functools
import importlib.util
import sys
from contextlib import chdir, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any


def package_of(path: Path) -> Path | None:
    """The outermost folder of the package that holds it."""
    found = None
    for folder in path.parents:
        if not (folder / "__init__.py").is_file() or folder == Path(__file__).resolve().parents[2]:
            break
        found = folder
    return found


def _imports_its_folder(tree: ast.Module, path: Path) -> bool:
    """As a package with no __init__.py does."""
    name = path.parent.name
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return any(node.level or (node.module or "").startswith(f"{name}.") for node in imports)


def _trains(statement: ast.stmt) -> bool:
    attributes = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
    return isinstance(statement, ast.For | ast.While) and "backward" in attributes


def _run(module: ModuleType, path: Path, tree: ast.Module, constants: dict[str, Any]) -> None:
    is_script = any(map(_trains, tree.body))
    classes = [index for index, node in enumerate(tree.body) if isinstance(node, ast.ClassDef)]
    end = 1 + max(classes, default=0) if is_script else len(tree.body)
    kept = [node for index, node in enumerate(tree.body) if index < end or isinstance(node, ast.FunctionDef)]
    body: list[ast.stmt] = []
    for node in filter(lambda node: not _trains(node), kept):
        body.append(node)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
            body += ast.parse("\n".join(f"{name} = {constants[name]!r}" for name in names & constants.keys())).body
    with chdir(path.parent) if is_script else nullcontext():  # where it looks for its text
        exec(compile(ast.Module(body, []), path, "exec"), vars(module))


@functools.cache
def imported(path: Path, version: str, constants: str = "{}") -> ModuleType:
    """Never from a cached .pyc, which an edit may outrun. `constants` replace values that the file sets."""
    tree = ast.parse(path.read_bytes(), path)
    package = package_of(path) or (path.parent if _imports_its_folder(tree, path) else None)
    prefix = "".join(f"{part}." for part in path.parent.relative_to(package.parent).parts) if package else ""
    spec = importlib.util.spec_from_file_location(f"{prefix}own_model_{version}_{len(sys.modules)}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path += [
        str(folder) for folder in (path.parent, package and package.parent) if folder and str(folder) not in sys.path
    ]
    _run(module, path, tree, ast.literal_eval(constants))
    return module
