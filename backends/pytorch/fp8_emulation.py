"""Eager PyTorch with its matmul inputs rounded to FP8, which is the baseline for the error of FP8 kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tenfold.model.operations import CappedHead, Layer, Operations, Stream
from tenfold.model.transformer import Transformer

_FORMAT = torch.float8_e4m3fn
_Rounding = Callable[[Tensor], Tensor]


def _rounded(tensor: Tensor) -> Tensor:
    """Return the tensor rounded to FP8, as bf16. The scale is a power of two, so bf16 holds the result exactly."""
    scale = (tensor.abs().amax().float().clamp(min=1e-30) / torch.finfo(_FORMAT).max).log2().ceil().exp2()
    return ((tensor.float() / scale).to(_FORMAT).float() * scale).to(torch.bfloat16)


def _rounded_logit_gradient(gradient: Tensor) -> Tensor:
    """Return the logits' gradient rounded to e5m2, as bf16. A target that was given no probability stays exact.

    e4m3 would flush every probability under 2e-6 to zero, and most of a trained model's are that small.
    """
    scale = gradient.abs().amax().float().clamp(min=1e-30) / 2**15
    return ((gradient.float() / scale).to(torch.float8_e5m2).float() * scale).to(torch.bfloat16)


class _RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, all_matmuls: bool, round_gradient: _Rounding) -> Tensor:
        """Without `all_matmuls`, only the matmul for the input's gradient is in FP8."""
        narrow, x = _rounded(weight), _rounded(x) if all_matmuls else x.bfloat16()
        ctx.save_for_backward(x, narrow)
        ctx.all_matmuls, ctx.round_gradient = all_matmuls, round_gradient
        return F.linear(x, narrow if all_matmuls else weight.bfloat16())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), narrow = ctx.saved_tensors, ctx.round_gradient(gradient)
        d_weight = (narrow if ctx.all_matmuls else gradient).flatten(0, -2).T @ x.flatten(0, -2)
        return narrow @ weight, d_weight, None, None


def _rounded_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, all_matmuls: bool, round_gradient: _Rounding
) -> Tensor:
    output = _RoundedLinear.apply(x, weight, all_matmuls, round_gradient)
    return output if bias is None else output + bias.bfloat16()


@dataclass(frozen=True, eq=False)
class _RoundedOperations(Operations):
    all_matmuls: Mapping[object, bool] = field(default_factory=dict)  # for each of the blocks' layers
    head: tuple[Tensor, Tensor | None] | None = None  # its weight and bias, if it is rounded too

    def linear(self, x: Tensor, layer: Any) -> Tensor:
        if layer not in self.all_matmuls or not torch.is_grad_enabled():
            return layer(x)
        return _rounded_linear(x, layer.weight, layer.bias, self.all_matmuls[layer], _rounded)

    def logits(self, stream: Stream, norm: Layer | None, head: Layer) -> Tensor:
        if self.head is None or not torch.is_grad_enabled():
            return super().logits(stream, norm, head)
        normed = stream if norm is None else self.norm(stream, norm)
        weight, bias = self.head
        rounded = partial(
            _rounded_linear, weight=weight, bias=bias, round_gradient=_rounded_logit_gradient, all_matmuls=True
        )
        return (CappedHead(rounded, head.cap) if isinstance(head, CappedHead) else rounded)(normed)


def with_emulated_fp8(model: Transformer, all_fp8: bool = False) -> Transformer:
    """Return a model that shares these parameters. `all_fp8` also rounds the head and the layer after attention."""
    layers = (named for named in model.blocks.named_modules() if isinstance(named[1], nn.Linear))
    all_matmuls: dict[object, bool] = {layer: all_fp8 or not name.endswith(".out") for name, layer in layers}
    head = (model.head.weight, model.head.bias) if model.head else (model.embedding.weight, model.tied_bias)
    return model.using(_RoundedOperations(model.ops.attend, all_matmuls=all_matmuls, head=head if all_fp8 else None))
