"""Matching a backend to a model: the switches of ours that it takes, and its form for an opaque one."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tenfold.backends.interface import Backend
from tenfold.backends.opaque import OpaqueBackend
from tenfold.backends.registry import backend_info
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OpaqueConfig

_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def adapted(backend: Backend, config: object, fuse_attention: bool | None = False) -> Backend:
    """The backend for this model, or for none. It refuses by name a switch that it has not declared."""
    if isinstance(config, OpaqueConfig):
        return (backend_info(backend.name).for_opaque or OpaqueBackend)(backend, fuse_attention)
    if isinstance(config, ModelConfig):
        backend_info(backend.name).require_switches(config)
    return backend


def lowering(
    method: Callable[Concatenate[Any, ModelConfig, _Rest], _Result],
) -> Callable[Concatenate[Any, Any, _Rest], _Result]:
    """For a backend's method that is written for our model. Any other model goes to `adapted`'s backend."""

    @functools.wraps(method)
    def call(self: Any, config: Any, *given: _Rest.args, **named: _Rest.kwargs) -> _Result:
        if (chosen := adapted(self, config)) is self:
            return method(self, config, *given, **named)
        return getattr(chosen, method.__name__)(config, *given, **named)

    return call
