"""The model's operations on our Mojo training kernels, which add to their parameters' gradients in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenfold.backends.max.traces.schemas import ours, present
from tenfold.backends.residual import DeferredAdd, Norm, as_deferred_add, norm_of
from tenfold.model.dropout import Dropout
from tenfold.model.masks import KeyMask
from tenfold.model.operations import Layer, Operations, Stream

Gradients = Mapping[Tensor | None, Tensor]  # the buffer in which each parameter's gradient accumulates


def transform_arguments(attention: Any, rotary: Any) -> tuple[Any, ...]:
    """Return the arguments of a kernel that applies QK-norm, RoPE and the query's scale."""
    query, key = norm_of(attention.query_norm), norm_of(attention.key_norm)
    heads, key_heads, _ = (size // attention.head_dim for size in attention.split)
    sizes = heads, key_heads, attention.head_dim
    return query.weight, key.weight, *(rotary or (None, None)), *sizes, query.eps, float(attention.query_scale)


def dropout_arguments(dropout: Dropout | None) -> tuple[Any, ...]:
    return (dropout.tokens, dropout.channels, dropout.threshold()) if dropout else (None, None, 0)


class _AddNorm(torch.autograd.Function):
    """Also returns `x` where there is nothing to add, so that the backward kernel receives the residual gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Any, stream: DeferredAdd, norm: Norm, result_dtype: Any, ops: Any) -> Any:
        common = *dropout_arguments(stream.dropout), x.size(-1), ops.dtype
        total, normed, statistics = present(ours.add_norm(x, branch, stream.bias, *norm, *common, result_dtype))
        ctx.set_materialize_grads(False)
        ctx.gradients = [ops.gradients.get(parameter) for parameter in (norm.weight, norm.bias, stream.bias)]
        source = None if statistics is None else x if total is None else total
        ctx.arguments = source, statistics, norm.weight, norm.centred, *common, branch is not None
        return x if total is None else total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Any, d_normed: Any) -> Any:
        d_x, d_branch = present(ours.add_norm_backward(*ctx.gradients, d_total, d_normed, *ctx.arguments))
        return d_total if d_x is None else d_x, d_branch, *[None] * 4


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameters: tuple[Tensor, Any], gradients: Gradients) -> Tensor:
        ctx.gradients, ctx.arguments = (
            [gradients.get(parameter) for parameter in parameters],
            (x, parameters[0], len(parameters[0])),
        )
        return ours.linear(x, *parameters)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *ours.linear_backward(*ctx.gradients, gradient, *ctx.arguments), None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, kind: str, dropout: Dropout | None, gradients: Gradients) -> Tensor:
        ctx.gradients = gradients.get(layer.bias)
        ctx.arguments = x, layer.bias, kind, x.size(-1) // (2 if kind == "swiglu" else 1), *dropout_arguments(dropout)
        return ours.activate(*ctx.arguments)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *ours.activate_backward(ctx.gradients, gradient, *ctx.arguments), *[None] * 4


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, others: tuple[Tensor, ...], factors: tuple[float, ...], gradients: Gradients
    ) -> Tensor:
        ctx.gradients, ctx.arguments = [gradients.get(tensor) for tensor in others], (x, *others, *factors, x.size(-1))
        return ours.mix(*ctx.arguments)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return *ours.mix_backward(*ctx.gradients, gradient, *ctx.arguments), *[None] * 3


class TableRows(NamedTuple):
    """The rows of a value embedding, which are still to be looked up."""

    table: Tensor
    tokens: Tensor


class _AddedValues(NamedTuple):
    """The arguments of the kernels that add a value embedding."""

    table: Tensor
    tokens: Tensor
    weight: Tensor
    factor: float
    width: int


class Projection(NamedTuple):
    """The packed QKV projection, with any rows that are still to be added to its values."""

    qkv: Tensor
    added: _AddedValues | None = None

    @classmethod
    def of(cls, qkv: Any) -> "Projection":
        return qkv if isinstance(qkv, cls) else cls(qkv)

    def values(self) -> Tensor | None:
        """Return the values that attention reads, or None if they are the projection's own."""
        return ours.add_values(self.qkv, *self.added)[0] if self.added else None


class CopyRequest(NamedTuple):
    """Asks the attention to write a result in FP8 too. By default it asks for nothing."""

    states: Tensor | None = None
    state: int = 0  # the index of the copy's state
    padded_tokens: int = 0
    d_bias: Tensor | None = None  # this gets the result's column sums
    receive: Callable[[Tensor, Tensor], None] = lambda values, transposed: None


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        added: _AddedValues | None,
        transform: tuple[Any, ...],
        dropout: Dropout | None,
        mask: KeyMask | None,
        gradients: Gradients,
        of_output: CopyRequest,
        of_gradient: CopyRequest,
    ) -> Tensor:
        last_query, ctx.added = None if mask is None else mask.last_query, added
        ctx.added_gradients = added and (gradients.get(added.table), gradients.get(added.weight))
        arguments = qkv, *transform, *dropout_arguments(dropout), last_query, Projection(qkv, added).values()
        *results, values, transposed = present(
            ours.packed_attention(of_output.states, *arguments, of_output.state, of_output.padded_tokens)
        )
        of_output.receive(values, transposed)
        # The backward passes of a transform and of a value embedding need the gradient in 16 bits.
        ctx.request = of_gradient if results[2] is None and not added else CopyRequest()
        ctx.gradients, ctx.arguments = [gradients.get(weight) for weight in transform[:2]], (*results, *arguments)
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        states, state, padded_tokens, d_bias, receive = ctx.request
        sizes = state, 0 if d_bias is None else len(d_bias), padded_tokens
        d_qkv, *in_fp8 = ours.packed_attention_backward(
            states, d_bias, *ctx.gradients, gradient, *ctx.arguments, *sizes
        )
        receive(*in_fp8)
        if ctx.added:
            ours.add_values_backward(*ctx.added_gradients, d_qkv, *ctx.added)
        return d_qkv, *[None] * 7


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedAttention(Operations):
    """Runs attention on our kernel, and leaves all else to MAX's own operations."""

    fuses_attention: bool
    dtype: torch.dtype = torch.bfloat16  # the precision of the matmuls
    gradients: Gradients = field(default_factory=dict)

    def add_values(self, qkv: Tensor, rows: Any, scale: Any) -> Any:
        """`rows` is a `TableRows`."""
        if not self.fuses_attention:
            return super().add_values(qkv, torch.nn.functional.embedding(rows.tokens, rows.table), scale)
        return Projection(qkv, _AddedValues(rows.table, rows.tokens, scale.weight, scale.factor, len(scale.weight)))

    def attention(
        self, qkv: Tensor, layer: Any, positions: Tensor, rotary: Any, cache: Any, dropout: Dropout | None, mask: Any
    ) -> Tensor:
        if not self.fuses_attention:
            return super().attention(qkv, layer, positions, rotary, cache, dropout, mask)
        arguments = transform_arguments(layer, rotary), dropout, mask, self.gradients, *self.copy_requests(layer)
        return _PackedAttention.apply(*Projection.of(qkv), *arguments)

    def copy_requests(self, attention: Any) -> tuple[CopyRequest, CopyRequest]:
        """Return the requests for FP8 copies of the attention's output, and of its packed gradient."""
        return CopyRequest(), CopyRequest()


class FusedOperations(FusedAttention):
    """Runs every operation on our kernels.

    The weight matrices arrive in the precision of the matmuls. A layer's bias is added by the kernel that reads the
    layer's output, if there is one.
    """

    def normed(self, stream: Stream, norm: Layer | None, result_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        """Return the residual stream after its deferred add, and the norm of that."""
        stream = as_deferred_add(stream)
        return _AddNorm.apply(stream.x, stream.branch, stream, norm_of(norm), result_dtype, self)

    def norm_linear(
        self,
        stream: Stream,
        norm: Layer | None,
        layer: Any,
        activation: Layer | None = None,
        dropout: Dropout | None = None,
    ) -> tuple[Stream, Tensor]:
        stream, normed = self.normed(stream, norm, self.dtype)
        output = _Linear.apply(normed, (layer.weight, None if activation else layer.bias), self.gradients)
        return stream, _Activate.apply(
            output, layer, activation.__name__, dropout, self.gradients
        ) if activation else output

    def add_linear(self, stream: Stream, x: Tensor, layer: Any, dropout: Dropout | None = None) -> Stream:
        return DeferredAdd(stream, _Linear.apply(x, (layer.weight, None), self.gradients), layer, dropout)

    def mix(self, stream: Stream, stream_scale: Any, embedded: Tensor, skip_scale: Any) -> Stream:
        others, factors = (embedded, stream_scale.weight, skip_scale.weight), (stream_scale.factor, skip_scale.factor)
        return _Mix.apply(stream, others, factors, self.gradients)

    def norm_stream(self, stream: Stream, norm: Layer) -> Stream:
        return self.normed(stream, norm, torch.float32)[1]

    def block(self, block: Any, *inputs: Any) -> Stream:
        stream = block.compute(*inputs, self)
        return self.normed(stream, None, None)[0] if isinstance(stream, DeferredAdd) else stream
