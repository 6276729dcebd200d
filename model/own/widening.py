"""A user's module in another precision, and wholly in fp64 however it casts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tenfold.model.own.modes import _EagerMode

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


def constants_of(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where each is kept: its buffers, and the tensors that were never registered as such."""
    for part in module.modules():
        for holder in (part._buffers, vars(part)):
            yield from ((holder, name) for name, value in holder.items() if isinstance(value, Tensor))


def convert(module: nn.Module, device: torch.device | str, dtype: torch.dtype, trial: Callable[[], object]) -> None:
    """In place. Its constants keep their type if `trial` shows that the model insists on it."""
    module.to(device)
    before = [(holder, name, holder[name].to(device)) for holder, name in constants_of(module)]
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    for holder, name, value in before:
        holder[name] = value.to(dtype) if value.is_floating_point() else value
    for part in module.modules():
        if isinstance(part, nn.RMSNorm) and part.eps is None:  # which would follow the precision
            part.eps = torch.finfo(torch.float32).eps
    if any(holder[name] is not value for holder, name, value in before):
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                trial()
        except (AssertionError, TypeError, ValueError, RuntimeError):
            for holder, name, value in before:
                holder[name] = value


def call_widened(function: Any, given: Any, named: Any) -> Any:
    if (named := dict(named or {})).get("dtype") in _NARROW:
        named["dtype"] = torch.float64
    if not (function.is_view or function._schema.is_mutable):
        given = tree_map_only(Tensor, lambda x: x.double() if x.dtype in _NARROW else x, given)
    return function(*given, **named)


class Widened(_EagerMode):
    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        return call_widened(function, given, named)


@contextmanager
def in_fp64(mode: TorchDispatchMode | None = None) -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with mode or Widened():
            yield
    finally:
        torch.set_default_dtype(usual)
