"""What a user's model does in one forward pass, noted operation by operation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tenfold.model.own.modes import _EagerMode
from tenfold.model.own.sizes import repeated_layers
from tenfold.model.own.source import Recipe, _place_here

_KINKED = ("relu", "leaky_relu", "_prelu_kernel", "hardtanh", "threshold")


class _Watcher(_EagerMode):
    def __init__(self, recipe: Recipe, length: int) -> None:
        super().__init__()
        self.path, self.length = recipe.path, length
        self.written_out: dict[str, None] = {}
        self.multiplied: dict[int, None] = {}  # the addresses of matmuls' operands, in order
        self.has_kinks, self.compares_tokens, self.attends_at = False, False, ""
        self.copies: dict[int, tuple[int, Tensor]] = {}  # a cast of a parameter stands for it
        self.open_blocks: list[int] = []
        self.attending_blocks: set[int] = set()

    @contextmanager
    def entering(self, module: nn.Module) -> Iterator[None]:
        """Notes which of its repeated blocks is running."""

        def run(index: int, forward: Any, *given: Any, **named: Any) -> Any:
            self.open_blocks = [index]
            result, self.open_blocks = forward(*given, **named), []
            return result

        name = repeated_layers(module)[0]
        with ExitStack() as stack:
            for index, block in enumerate(module.get_submodule(name).children() if name else ()):
                stack.enter_context(patch.object(block, "forward", partial(run, index, block.forward)))
            yield

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        name, result = function.overloadpacket.__name__.rstrip("_"), function(*given, **named or {})
        if name == "_softmax" and given[0].shape[-2:] == (self.length, self.length):
            self.written_out[_place_here(self.path)] = None
        if "softmax" in name or "attention" in name:
            self.attends_at = self.attends_at or _place_here(self.path)
            self.attending_blocks.update(self.open_blocks)
        if name == "_to_copy" and isinstance(given[0], nn.Parameter):
            self.copies[result.untyped_storage().data_ptr()] = given[0].untyped_storage().data_ptr(), result
        if name in ("mm", "addmm", "bmm"):
            for address in (operand.untyped_storage().data_ptr() for operand in given[-2:]):
                self.multiplied[self.copies.get(address, (address,))[0]] = None
        self.has_kinks |= name in _KINKED
        if name in ("eq", "ne", "gt", "ge", "lt", "le") and given[0].dtype == torch.long:
            self.compares_tokens |= given[0].numel() == 2 * self.length
        return result
