"""Prefill and decode, traced as a few programs that every layer reuses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max.traces import layout
from tenfold.backends.max.traces.operations import attend_cache, write_cache
from tenfold.backends.max.traces.parts import TOKENS, Part, Tensors, hidden_states, placement
from tenfold.backends.max.traces.tracing import Input, Program, trace
from tenfold.backends.pytorch.decoder import store_matrices_as
from tenfold.model.config import ModelConfig
from tenfold.model.operations import Operations


@dataclass
class _TracedCache:
    """What `Attention` needs of a `LayerCache`, for positions that run on from `start`."""

    keys: Tensor
    values: Tensor
    start: Any = None

    def write(self, positions: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys, self.values = write_cache(self.keys, key, self.start), write_cache(self.values, value, self.start)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.keys, self.values))


class _MojoCache(_TracedCache):
    """The write waits for `attend`, since one kernel does both. It reads each row's position on the device."""

    def write(self, positions: Tensor, key: Tensor, value: Tensor) -> None:
        self.new = key, value, positions

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None) -> Tensor:
        return attend_cache(keys, values, query, *self.new)


@torch.no_grad()
def decoding_programs(config: ModelConfig, precision: str, fused: bool) -> list[Program]:
    """`block` takes any number of new tokens, and `block_one` a single one."""
    part, dtype = Part(config, precision), DTYPES[precision]
    store_matrices_as(part.model, dtype)
    first, middle, last = (
        layout.embedding_names(config),
        layout.block_names(config, 0),
        layout.head_names(config, False),
    )

    def embed(weights: Tensors, given: Tensors) -> list[Tensors]:
        x, rotary = part.run(first, weights, part.model.embed, *given)
        return [[x, *(rotary or ())]]

    def block(weights: Tensors, given: Tensors, slots: Tensors) -> list[Tensors]:
        (x, positions, *rotary), cache, ops = given, _TracedCache(*slots), part.model.ops
        if fused and x.size(1) == 1:
            cache = _MojoCache(*slots)
            ops = Operations(cache.attend)
        return [[part.run(middle, weights, part.model.blocks[0], x, positions, tuple(rotary) or None, cache, ops)]]

    def logits(weights: Tensors, hidden: Tensors) -> list[Tensors]:
        return [[part.run(last, weights, part.model.logits, hidden[0][:, -1]).float()]]

    def program(name: str, function: Callable[..., Any], *groups: list[Input]) -> Program:
        inputs, (outputs,) = trace(function, groups, part.sizes)
        return Program(name, part.sizes, [node for group in inputs for node in group], outputs)

    slots = Input(("rows", config.key_heads, config.context, config.head_dim), dtype)
    cache, given = (
        [slots, slots, Input((), torch.int64, on_host=True)],
        [hidden_states(config), *placement(config, "rows")],
    )
    programs = [
        program("embed", embed, part.inputs(first), [TOKENS, given[1]]),
        program("block", block, part.inputs(middle), given, cache),
    ]
    if fused:
        one = [item._replace(shape=tuple(1 if size == "length" else size for size in item.shape)) for item in given]
        programs.append(program("block_one", block, part.inputs(middle), one, cache[:2]))
    return [*programs, program("logits", logits, part.inputs(last), given[:1])]
