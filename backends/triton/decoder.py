"""Decoding on the fused one-token kernels, after an eager prefill."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton.testing import do_bench

from tenfold.backends.choices import Choices
from tenfold.backends.device import Device
from tenfold.backends.torch_decoder import FixedShapeDecoder
from tenfold.backends.triton.kernels.decoding import LAYOUTS, PORTABLE, Layout, Matrix, attend, matvec
from tenfold.backends.triton.kernels.norm import Norm
from tenfold.backends.triton.operations import norm_of, shapings
from tenfold.model.cache import LayerCache
from tenfold.model.transformer import Attention, Rotary, Transformer


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each output."""
    scales = weight.abs().amax(dim=1).clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round().to(torch.int8), scales


def round_to_int8(model: Transformer) -> dict[str, tuple[Tensor, Tensor]]:
    """Leaves the model with the rounded values, so that all its paths compute the same function.

    The head is left as it is: a few huge channels reach it, and rounding it costs GPT-2 over 1% in loss.
    """
    layers = model.blocks.named_modules(prefix="blocks")
    stored = {name: to_int8(layer.weight.detach()) for name, layer in layers if isinstance(layer, nn.Linear)}
    for name, (values, scales) in stored.items():
        model.get_submodule(name).weight = nn.Parameter(values * scales[:, None], requires_grad=False)
    return stored


class _Normed(NamedTuple):
    """The product that reads it does the norm."""

    norm: Norm
    x: Tensor


@dataclass
class _Branch:
    """Its product waits for the residual that it is added to."""

    matrix: Matrix
    layout: Layout
    x: Tensor

    def __radd__(self, residual: Tensor) -> Tensor:
        return matvec(self.x, self.matrix, residual=residual, layout=self.layout)


def _project(matrix: Matrix, kind: str, layout: Layout, normed: _Normed) -> Tensor:
    return matvec(normed.x.contiguous(), matrix, normed.norm, kind, layout=layout)


def _mix(attention: Attention, qkv: Tensor, positions: Tensor, rotary: Rotary | None, cache: LayerCache) -> Tensor:
    query, key = shapings(attention, rotary)
    return attend(qkv, query, key, positions, cache)


def _lower(int8: dict[str, tuple[Tensor, Tensor]], layout: Layout, model: Transformer) -> Transformer:
    twin: Any = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    matrices = {
        layer: Matrix(*int8[name], layer.bias) if name in int8 else Matrix(layer.weight, None, layer.bias)
        for name, layer in twin.named_modules()
        if isinstance(layer, nn.Linear)
    }
    for norm in (twin.final_norm, *(norm for block in twin.blocks for norm in (block.attention_norm, block.mlp_norm))):
        norm.forward = partial(_Normed, norm_of(norm))
    for layer in (twin.head, *(block.attention.qkv for block in twin.blocks)):
        layer.forward = partial(_project, matrices[layer], "", layout)
    for block in twin.blocks:
        attention, mlp = block.attention, block.mlp
        attention.mix = partial(_mix, attention)
        mlp.up.forward, mlp.activation = partial(_project, matrices[mlp.up], model.config.mlp, layout), lambda x: x
        attention.out.forward, mlp.down.forward = (
            partial(_Branch, matrices[x], layout) for x in (attention.out, mlp.down)
        )
    return twin


class TritonDecoder(FixedShapeDecoder):
    def __init__(
        self,
        model: Transformer,
        batch: int,
        device: Device,
        precision: str,
        int8: bool,
        captured: bool,
        choices: Choices | None = None,
        work: str = "",
    ) -> None:
        self.padding = torch.zeros(batch, 1, dtype=torch.long, device=device.torch)
        self.int8 = round_to_int8(model) if int8 else {}
        super().__init__(model, batch, device, precision, partial(_lower, self.int8, PORTABLE), captured)
        if captured and choices:
            layouts = {"portable": PORTABLE} | LAYOUTS
            timers = {name: partial(self._seconds, layout) for name, layout in layouts.items()}
            self._use(layouts[choices.fastest(work or f"decoding {precision} {int8} {batch} {model.config}", timers)])

    def _use(self, layout: Layout) -> None:
        self.lowered = _lower(self.int8, layout, self.model)
        self._capture()

    def _seconds(self, layout: Layout) -> float:
        self._use(layout)
        self.positions.fill_(self.model.config.context // 4)
        return float(do_bench(self.step, warmup=5, rep=20, return_mode="median")) / 1e3

    def prefill(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`lengths` (batch,) is for prompts that are padded on the right. Each row goes on from its own end."""
        if lengths is None:
            self.padding.zero_()
            return super().prefill(tokens)
        if not bool(((lengths >= 1) & (lengths <= tokens.size(1))).all()):
            raise ValueError(f"Each length must be between 1 and {tokens.size(1)}.")
        self.length, lengths = 0, lengths.to(self.device.torch)
        self.padding.copy_(tokens.size(1) - lengths[:, None])
        positions = torch.arange(self._advance(tokens.size(1)), self.length, device=self.device.torch)
        filled = [layer.first(self.length) for layer in self.cache]
        with torch.no_grad(), self.device.autocast(self.precision):
            hidden = self.model.hidden(tokens.to(self.device.torch), positions.expand(self.batch, -1), filled)
            return self.model.logits(hidden[torch.arange(self.batch), lengths - 1]).float()

    def _step(self) -> None:
        self.next_logits.copy_(self._last_logits(self.lowered, self.tokens, self.positions - self.padding, self.cache))
