"""The kernels as autograd functions. Each adds its parameters' gradients to their `.grad` itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.residual import DeferredAdd, Norm, as_deferred_add
from tenfold.backends.triton.kernels.activation import activate, activate_backward
from tenfold.backends.triton.kernels.attention import Destination, attend, attend_backward
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, output_arguments
from tenfold.backends.triton.kernels.heads import HeadTransform, transform_heads, transform_heads_backward
from tenfold.backends.triton.kernels.lookups import ScaledRows
from tenfold.backends.triton.kernels.norm import Mix, MixGradients, add_norm, add_norm_backward
from tenfold.backends.triton.linear import Linear
from tenfold.model.dropout import Dropout
from tenfold.model.masks import KeyMask
from tenfold.model.transformer import Attention, Rotary


def _grad(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.grad


def head_transforms(attention: Attention, rotary: Rotary | None) -> list[HeadTransform]:
    """Return the transforms of the query and of the key."""
    norms: tuple[Any, ...] = attention.query_norm, attention.key_norm
    return [HeadTransform(*((norm.weight, norm.eps) if norm else (None, 0.0)), *(rotary or ())) for norm in norms]


def add_and_norm(stream: Tensor | DeferredAdd, norm: Norm, next_layer: Linear | None) -> tuple[Tensor, Tensor]:
    """Return the stream's sum and its norm. The norm is in the precision of `next_layer`, or else of the stream."""
    fp8_copy = next_layer.input_copy() if next_layer else None
    if isinstance(stream, Tensor):
        return stream, _AddNorm.apply(stream, None, None, norm, next_layer, fp8_copy, None)[1]
    return _AddNorm.apply(stream.x, stream.branch, stream.layer, norm, next_layer, fp8_copy, stream.dropout)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        layer: Linear | None,
        norm: Norm,
        next_layer: Linear | None,
        fp8_copy: Fp8Copy | None,
        dropout: Dropout | None,
    ) -> tuple[Tensor, Tensor]:
        dtype = next_layer.weight.dtype if next_layer else x.dtype
        total, normed = add_norm(x, branch, layer.bias if layer else None, norm, dtype, fp8_copy, dropout)
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        ctx.layer, ctx.norm, ctx.dropout = layer, norm, dropout
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_backward(ctx, d_total, d_normed), *[None] * 5


def _norm_backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor, **mix: Any) -> tuple[Tensor, Tensor | None]:
    (total,), layer, norm = ctx.saved_tensors, ctx.layer, ctx.norm
    parameter_gradients = tuple(map(_grad, (norm.weight, norm.bias, layer and layer.bias)))
    branch_arguments = (True, layer.gradient_copy(), ctx.dropout, layer.weight.dtype) if layer else (False,)
    return add_norm_backward(d_normed, d_total, total, norm, parameter_gradients, *branch_arguments, **mix)


@dataclass
class SkipGradient:
    """The embedding's gradient from all the blocks' skips. Their kernels add to it, which saves autograd's adds."""

    first_weight: Tensor | None = None  # the first block's skip weight, whose backward pass comes last
    total: Tensor | None = None


def mix_and_norm(
    stream: Tensor | DeferredAdd, mix: Mix, norm: Norm, next_layer: Linear, skip_gradient: SkipGradient
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the stream's sum, that sum after the mix, and the norm of the latter."""
    added, fp8_copy = as_deferred_add(stream), next_layer.input_copy()
    settings = added.layer, added.dropout, mix, norm, next_layer.weight.dtype, fp8_copy, skip_gradient
    total, mixed, normed = _MixNorm.apply(added.x, added.branch, mix.embedded, *settings)
    return added.x if total is None else total, mixed, normed


class _MixNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, _: Tensor, *settings: Any) -> tuple[Tensor | None, ...]:
        ctx.layer, ctx.dropout, ctx.mix, ctx.norm, dtype, fp8_copy, ctx.skip_gradient = settings
        mixed, bias = torch.empty_like(x), ctx.layer.bias if ctx.layer else None
        total, normed = add_norm(x, branch, bias, ctx.norm, dtype, fp8_copy, ctx.dropout, ctx.mix, mixed)
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        return None if branch is None else total, mixed, normed

    @staticmethod
    def backward(ctx: Any, _: None, d_mixed: Tensor | None, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        mix, shared, d_embedded = ctx.mix, ctx.skip_gradient, None
        if ctx.needs_input_grad[2] and shared.total is None:
            shared.total = torch.zeros_like(mix.embedded)
        gradients = MixGradients(shared.total, mix.stream_weight.grad, mix.skip_weight.grad)
        d_x, d_branch = _norm_backward(ctx, d_mixed, d_normed, mix=mix, mix_gradients=gradients)
        if mix.skip_weight is shared.first_weight:
            d_embedded, shared.total = shared.total, None
        return d_x, d_branch, d_embedded, *[None] * 7


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Linear, kind: str, fp8_copy: Fp8Copy | None, dropout: Dropout | None = None
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.up, ctx.kind, ctx.dropout = up, kind, dropout
        return activate(x, up.bias, kind, fp8_copy, dropout)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,), up = ctx.saved_tensors, ctx.up
        d_x = activate_backward(d_out, x, up.bias, ctx.kind, _grad(up.bias), up.gradient_copy(), ctx.dropout)
        return d_x, *[None] * 4


class Heads(torch.autograd.Function):
    """Splits the packed projection into the transformed query, key and value, each (rows, time, heads, head_dim)."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        attention: Attention,
        rotary: Rotary | None,
        fp8_copy: Fp8Copy | None,
        added: ScaledRows | None,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(qkv)
        ctx.fp8_copy = fp8_copy
        ctx.attention, ctx.head_transforms = (
            attention,
            [*head_transforms(attention, rotary), HeadTransform(added=added)],
        )
        return tuple(map(transform_heads, split_heads(qkv, attention), ctx.head_transforms))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (qkv,), attention = ctx.saved_tensors, ctx.attention
        packed = torch.empty_like(qkv)
        parts = zip(
            gradients,
            split_heads(qkv, attention),
            ctx.head_transforms,
            _destinations(packed, attention, ctx.fp8_copy),
            strict=True,
        )
        for gradient, x, transform, to in parts:
            transform_heads_backward(
                gradient, x, transform, to.values, _grad(transform.norm_weight), to.d_bias, (to.fp8_values, to.state)
            )
        return packed, None, None, None, None


class PackedAttention(torch.autograd.Function):
    """Attention straight on the packed projection. The backward kernels write its gradient and the bias's."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        attention: Attention,
        fp8_copy: Fp8Copy | None,
        dropout: Dropout | None,
        mask: KeyMask | None,
    ) -> Tensor:
        out, lse = attend(*split_heads(qkv, attention), dropout=dropout, mask=mask)  # type: ignore[misc]
        ctx.save_for_backward(qkv, out, lse)
        ctx.attention, ctx.fp8_copy, ctx.dropout, ctx.mask = attention, fp8_copy, dropout, mask
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (qkv, *results), attention = ctx.saved_tensors, ctx.attention
        packed = torch.empty_like(qkv)
        destinations = _destinations(packed, attention, ctx.fp8_copy)
        attend_backward(d_out, (*split_heads(qkv, attention), *results), destinations, ctx.dropout, ctx.mask)
        return packed, None, None, None, None


def _destinations(packed: Tensor, attention: Attention, fp8_copy: Fp8Copy | None) -> list[Destination]:
    """Return where the gradients of the query, the key and the value are written."""
    *written, state = output_arguments(packed, fp8_copy)
    values, copies = ([None] * 3 if tensor is None else split_heads(tensor, attention) for tensor in written)
    d_bias = _grad(attention.qkv.bias)
    d_biases = [None] * 3 if d_bias is None else d_bias.split(attention.split)
    return [Destination(part, fp8, state, bias) for part, fp8, bias in zip(values, copies, d_biases, strict=True)]


def split_heads(packed: Tensor, attention: Attention) -> list[Any]:
    return [part.unflatten(-1, (-1, attention.head_dim)) for part in packed.split(attention.split, dim=-1)]


class Lookup(torch.autograd.Function):
    """An embedding whose gradient touches only the rows that were used. PyTorch's fills and adds a whole table."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, table: Any, tokens: Tensor) -> Tensor:
        """The first argument is the table's weight, which tells autograd that the result needs a gradient."""
        ctx.table, ctx.tokens = table, tokens.flatten()
        return table(tokens)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[None, ...]:
        table, rows = ctx.table, d_output.flatten(0, -2)
        if table.padding_idx is not None:
            rows = rows.masked_fill((ctx.tokens == table.padding_idx)[:, None], 0)
        table.weight.grad.index_add_(0, ctx.tokens, rows)
        return None, None, None
