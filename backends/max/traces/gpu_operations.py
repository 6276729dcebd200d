"""The norm, loss and attention that a GPU trains on, as operations to trace. `gpu_rules` lowers them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from tenfold.model.operations import Layer, Operations
from tenfold.model.transformer import Transformer

_library = torch.library.Library("tenfold_max", "FRAGMENT")
ours: Any = torch.ops.tenfold_max


def _define(schema: str, shapes: Any) -> None:
    torch.library.register_fake(f"tenfold_max::{_library.define(schema)}", shapes, lib=_library)


def _rounded(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape or like.shape, dtype=torch.bfloat16)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


_define(
    "norm(Tensor x, Tensor gain, Tensor? bias, float eps, bool centred) -> (Tensor, Tensor)",
    lambda x, *rest: (_rounded(x), _floats(x, *x.shape[:-1], 2)),
)
_define(
    "norm_backward(Tensor gradient, Tensor x, Tensor figures, Tensor gain, bool centred, Tensor? added) -> Tensor[]",
    lambda gradient, x, figures, gain, *rest: [_floats(x, *like.shape) for like in (x, gain, gain)],
)
_define("summed_loss(Tensor logits, Tensor targets) -> Tensor", lambda logits, targets: _floats(logits))
_define("loss_backward(Tensor logits, Tensor targets, Tensor weight) -> Tensor", lambda logits, *rest: _rounded(logits))
_define(
    "packed_attention(Tensor qkv, int heads, int dim) -> (Tensor, Tensor)",
    lambda qkv, heads, dim: (_rounded(qkv, *qkv.shape[:2], heads, dim), _floats(qkv, len(qkv), heads, qkv.size(1))),
)
_define(
    "packed_attention_backward(Tensor gradient, Tensor qkv, Tensor output, Tensor log_sums) -> Tensor",
    lambda gradient, qkv, *rest: _rounded(qkv),
)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        output, figures = ours.norm(x, gain, bias, eps, centred)
        ctx.save_for_backward(x, figures, gain)
        ctx.centred = centred
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_gain, d_bias = ours.norm_backward(gradient, *ctx.saved_tensors, ctx.centred, None)
        return d_x, d_gain, d_bias if ctx.needs_input_grad[2] else None, None, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        return ours.summed_loss(logits, targets)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        return ours.loss_backward(*ctx.saved_tensors, weight), None


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, dim: int) -> Tensor:
        output, log_sums = ours.packed_attention(qkv, heads, dim)
        ctx.save_for_backward(qkv, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ours.packed_attention_backward(gradient, *ctx.saved_tensors), None, None


@dataclass(frozen=True, eq=False)
class _GpuOperations(Operations):
    reads_projection: bool = False  # attention takes it where it lies

    def norm(self, x: Tensor, norm: Any) -> Tensor:
        return _Norm.apply(x, norm.weight, getattr(norm, "bias", None), norm.eps, isinstance(norm, nn.LayerNorm))

    def mix(self, qkv: Tensor, attention: Any, *placement: Any, **named: Any) -> Tensor:
        if not self.reads_projection:
            return super().mix(qkv, attention, *placement, **named)
        return _PackedAttention.apply(qkv, attention.split[0] // attention.head_dim, attention.head_dim).flatten(2)

    def summed_loss(self, stream: Tensor, norm: Layer | None, head: Layer, targets: Tensor) -> Tensor:
        return _SummedLoss.apply(self.logits(stream, norm, head), targets)


def swap_operations(model: Transformer, mojo_attention: bool) -> None:
    """For training in bf16."""
    model.ops = _GpuOperations(model.ops.attend, reads_projection=mojo_attention and model.config.reads_projection)


def fold_residual_gradients(graph: Graph) -> None:
    """A norm's backward pass also adds the gradient that went round it, which was known before."""
    node: Any
    for node in graph.find_nodes(op="call_function", target=ours.norm_backward.default):
        (d_x,) = (user for user in node.users if user.args[1] == 0)
        if len(d_x.users) == 1 and (total := next(iter(d_x.users))).target is torch.ops.aten.add.Tensor:
            node.update_arg(5, next(other for other in total.args if other is not d_x))
            total.replace_all_uses_with(d_x)
