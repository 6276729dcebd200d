"""A linear layer on ready-cast weights, whose backward pass adds straight into the fp32 gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.triton.kernels.fp8 import Twin
from tenfold.backends.triton.products import Products


@dataclass
class Fp8Side:
    """For a layer's forward product and its input's gradient in FP8. The weight's gradient stays 16-bit."""

    weight: Twin
    transposed: Tensor
    input: Twin | None
    gradient: Twin | None


@dataclass
class Linear:
    multiply: Products
    weight: Tensor  # in the products' precision
    sums: Tensor | None  # its gradient; None where nothing trains
    bias: Tensor | None = None  # the fp32 parameter, which the next kernel adds unless `cast_bias` is set
    cast_bias: Tensor | None = None
    fp8: Fp8Side | None = None

    def input_twin(self) -> Twin | None:
        """Only training runs in FP8, so that a validation loss is that of the weights."""
        return self.fp8.input if self.fp8 and torch.is_grad_enabled() else None

    def gradient_twin(self) -> Twin | None:
        return self.fp8.gradient if self.fp8 else None

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self, self.input_twin())


def _fp8_product(x: Twin, weight: Tensor | None, side: Fp8Side, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert weight is not None
    return torch._scaled_mm(x.take().flatten(0, -2), weight.T, x.scale, side.weight.scale, bias, out_dtype=dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear, twin: Twin | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.layer = layer
        if layer.fp8 and twin:
            out = _fp8_product(twin, layer.fp8.weight.values, layer.fp8, layer.cast_bias, x.dtype)
        else:
            out = layer.multiply(x.reshape(-1, x.size(-1)), layer.weight.T, layer.cast_bias)
        return out.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        (x,), layer, d_out = ctx.saved_tensors, ctx.layer, d_out.flatten(0, -2)
        if twin := layer.gradient_twin():
            d_x = _fp8_product(twin, layer.fp8.transposed, layer.fp8, None, x.dtype)
        else:
            d_x = layer.multiply(d_out, layer.weight)
        layer.multiply(d_out.T, x.flatten(0, -2), add_to=layer.sums)
        return d_x.view(x.shape), None, None
