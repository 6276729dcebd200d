"""Backends lower the one model. Each is a module here that defines `Options` and `create`; see `interface`."""

import importlib
from typing import TYPE_CHECKING, Any

from tenfold.errors import UserError

if TYPE_CHECKING:
    from tenfold.backends.device import Device
    from tenfold.backends.interface import Backend


def backend_module(name: str) -> Any:
    """Imported on demand, so that one backend's dependencies never burden another."""
    path = f"{__name__}.{name}"
    try:
        module = importlib.import_module(path) if name.isidentifier() else None
    except ModuleNotFoundError as error:
        if error.name != path:
            raise
        module = None
    if not hasattr(module, "create"):
        raise UserError(f"There is no backend named {name}. `tenfold --help` lists them.")
    return module


def create_backend(name: str, device: "Device", precision: str = "auto", **options: Any) -> "Backend":
    module = backend_module(name)
    return module.create(module.Options(**options), device, precision)
