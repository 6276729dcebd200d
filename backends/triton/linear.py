"""A linear layer on weights that are already cast, whose backward pass adds straight into the fp32 gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.triton.adapter import Adapter
from tenfold.backends.triton.gradients import WeightGradients
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, is_fp8_only, transposed
from tenfold.backends.triton.kernels.matmul import Factors
from tenfold.backends.triton.matmuls import Matmuls

Recompute = Callable[[Fp8Copy | None], Tensor]  # computes a layer's input again, and fills its FP8 copy


@dataclass
class Fp8Layer:
    """The FP8 copies of one linear layer.

    The forward matmul runs in FP8 if there is an `input` copy, the input's gradient if there is a `gradient` copy, and
    the weight's gradient if there are both.
    """

    weight: Fp8Copy
    transposed: Tensor
    input: Fp8Copy | None
    gradient: Fp8Copy | None
    overwrites_gradient: bool = False  # true in a step's first micro-batch, which need not add to the gradient


@dataclass
class Linear:
    multiply: Matmuls
    weight: Tensor  # in the matmuls' precision
    weight_grad: Tensor | None  # in fp32, or None if the weight does not train
    bias: Tensor | None = None  # the fp32 parameter, which the next kernel adds unless `cast_bias` is set
    cast_bias: Tensor | None = None
    fp8: Fp8Layer | None = None
    gradients: WeightGradients = field(default_factory=WeightGradients)
    adapter: Adapter | None = None

    def input_copy(self) -> Fp8Copy | None:
        """Return the FP8 copy of the input, in training only, so that a validation loss measures the weights alone."""
        return self.fp8.input if self.fp8 and torch.is_grad_enabled() else None

    def gradient_copy(self) -> Fp8Copy | None:
        return self.fp8.gradient if self.fp8 else None

    def __call__(self, x: Tensor, recompute: Recompute | None = None) -> Tensor:
        """With `recompute`, `x` is not kept, and the backward pass computes it again."""
        return _Matmul.apply(x, self, self.input_copy(), recompute)

    def forward_factors(self, x: Tensor, fp8_copy: Fp8Copy | None) -> Factors:
        if not (self.fp8 and fp8_copy):
            x = x.reshape(-1, x.size(-1))
            return Factors(x, self.weight.T, low_rank=self.adapter.forward_factors(x) if self.adapter else None)
        weight = self.fp8.weight
        assert fp8_copy.values is not None and weight.values is not None
        return Factors(fp8_copy.values.flatten(0, -2), weight.values.T, (fp8_copy.scale, weight.scale))

    def backward_factors(self, d_out: Tensor, saved_input: Tensor, reduced: Tensor | None) -> Factors:
        """Launch the matmuls for the weights' gradients, and return the factors of the input's gradient.

        `reduced` is that of the forward pass's factors.
        """
        d_out, fp8_copy, fp8, gradients = d_out.flatten(0, -2), self.gradient_copy(), self.fp8, self.gradients
        if self.adapter and reduced is not None:
            low_rank = self.adapter.backward_factors(d_out, saved_input, reduced, gradients)
            return Factors(d_out, self.weight, low_rank=low_rank)
        values = fp8_copy.take().flatten(0, -2) if fp8_copy else d_out
        if is_fp8_only(fp8_copy, d_out):
            assert fp8 and fp8.input and fp8_copy and self.weight_grad is not None
            factors = Factors(values.T, saved_input.T, (fp8_copy.scale, fp8.input.scale))
            work: partial[Any] = partial(fp8_weight_gradient, self.weight_grad, factors, fp8.overwrites_gradient)
        else:
            work = partial(
                self.multiply, d_out.T, saved_input, add_to=self.weight_grad, overwrites=gradients.overwrites
            )
        gradients.run(work, writes=self.weight_grad)
        if fp8 and fp8_copy:
            return Factors(values, fp8.transposed.T, (fp8_copy.scale, fp8.weight.scale))
        return Factors(d_out, self.weight)

    def product(self, factors: Factors, is_forward: bool = False) -> Tensor:
        """Return the factors' product in the weight's type. A forward one includes `cast_bias`."""
        (left, right, scales, low_rank), bias = factors, self.cast_bias if is_forward else None
        if self.adapter and low_rank:
            return self.multiply(left, right, add_to=self.adapter.multiply(low_rank.left, low_rank.right, bias))
        if scales is None:
            return self.multiply(left, right, bias)
        is_fast = is_forward and left.is_cuda
        return torch._scaled_mm(left, right, *scales, bias, out_dtype=self.weight.dtype, use_fast_accum=is_fast)


def for_weight_gradient(x: Tensor, fp8_copy: Fp8Copy | None) -> Tensor:
    """Return the form of the input that the matmul for the weight's gradient takes."""
    if fp8_copy and is_fp8_only(fp8_copy, x):
        return fp8_copy.take_transposed()
    if fp8_copy:
        fp8_copy.take()
    return x.reshape(-1, x.size(-1))


def fp8_weight_gradient(weight_grad: Tensor, factors: Factors, overwrites: bool) -> None:
    """Add the product to `weight_grad`, or store it there. `factors.left` is a transposed view, which is copied."""
    assert factors.scales
    operands = transposed(factors.left.T), factors.right, *factors.scales
    if overwrites:
        torch._scaled_mm(*operands, out_dtype=torch.float32, out=weight_grad)
    else:
        weight_grad += torch._scaled_mm(*operands, out_dtype=torch.float32)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear, fp8_copy: Fp8Copy | None, recompute: Recompute | None) -> Tensor:
        ctx.layer, ctx.shape, ctx.fp8_copy, ctx.recompute = layer, x.shape, fp8_copy, recompute
        factors = layer.forward_factors(x, fp8_copy)
        out = layer.product(factors, is_forward=True)
        ctx.save_for_backward(None if recompute else for_weight_gradient(x, fp8_copy), factors.reduced)
        if recompute and fp8_copy:
            fp8_copy.take()
        return out.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        (x, reduced), layer = ctx.saved_tensors, ctx.layer
        x = for_weight_gradient(ctx.recompute(ctx.fp8_copy), ctx.fp8_copy) if x is None else x
        ctx.recompute = None  # this frees the tensors that it would compute from
        return layer.product(layer.backward_factors(d_out, x, reduced)).view(ctx.shape), None, None, None
