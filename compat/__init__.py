"""Released paths and names that the code has left behind. Nothing else imports this, and newcomers can pass it by.

`table` says where each has gone, and the other modules hold those that have lost their last caller.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from tenfold.compat.table import MODULES, NAMES

_PREFIX = "tenfold."


def _target(module: str, target: str) -> Any:
    return pkgutil.resolve_name(_PREFIX + (target if ":" in target else f"{module}:{target}"))


class _Moved:
    """Loads an old path as the very module at the new one, so that there is one of each class."""

    def __init__(self, new: str) -> None:
        self.new = new

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.new)

    def get_code(self, name: str) -> Any:
        """For `python -m`."""
        spec: Any = find_spec(self.new)
        return spec.loader.get_code(self.new)


class _Attribute:
    """A class's old attribute, looked up when it is used."""

    def __init__(self, name: str, module: str, target: str) -> None:
        self.name, self.place = name, (module, target)

    def __get__(self, instance: Any, owner: type) -> Any:
        if self.name in getattr(instance, "__dict__", ()):
            return vars(instance)[self.name]
        return _target(*self.place).__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        if isinstance(found := _target(*self.place), property):
            found.__set__(instance, value)
        else:
            vars(instance)[self.name] = value


class _WithOldNames:
    """A module's usual loader, after which its old names are added."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        self.loader.exec_module(module)
        short = module.__name__.removeprefix(_PREFIX)
        for name, target in NAMES[short].items():
            if "." in name:
                owner, attribute = name.split(".")
                setattr(getattr(module, owner), attribute, _Attribute(attribute, short, target))

        def old_name(name: str) -> Any:
            if name not in NAMES[short]:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return _target(short, NAMES[short][name])

        module.__getattr__ = old_name


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        short = name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None
        if short in MODULES:
            moved: Any = _Moved(_PREFIX + MODULES[short])
            return ModuleSpec(name, moved)
        if short in NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _WithOldNames(spec.loader)  # type: ignore[assignment]
            return spec
        return None


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
