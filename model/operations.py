"""The operations that the model calls, in plain PyTorch. A backend overrides them in a subclass of `Operations`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Dropout, dropped
from tenfold.model.masks import KeyMask

IGNORE = -100  # a target that takes no part in the loss

# Which keys each query sees: a boolean (batch, 1, time, keys) tensor, causal with padding, or None for plain causal.
Visible = Tensor | KeyMask | None
Attend = Callable[[Tensor, Tensor, Tensor, Visible, Dropout | None], Tensor]  # the signature of `unfused_attention`
Layer = Callable[[Tensor], Tensor]
# The residual stream. Only operations touch it, so a backend may keep it as an add that is still to be computed.
Stream = Any


def fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Visible, dropout: Dropout | None) -> Tensor:
    """Run PyTorch's fused attention. It cannot apply our dropout masks, so with those the unfused one runs."""
    if dropout is not None:
        return unfused_attention(query, key, value, visible, dropout)
    mask, grouped = visible.pairs() if isinstance(visible, KeyMask) else visible, query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=grouped)


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Visible, dropout: Dropout | None) -> Tensor:
    """Compute attention the textbook way, which stores every score.

    The query is (batch, heads, time, head_dim), and key and value are (batch, kv_heads, keys, head_dim).
    """
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if visible is None:
        visible = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    mask = visible.pairs() if isinstance(visible, KeyMask) else visible
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-2, -1)
    weights = scores.masked_fill(~mask, float("-inf")).softmax(dim=-1)
    return (weights if dropout is None else dropout.of_attention(weights)) @ value


def scaled_frequencies(frequencies: Tensor, config: ModelConfig) -> Tensor:
    """Apply Llama 3's rotary scaling, which interpolates linearly between the low frequencies and the high ones."""
    turns = frequencies * (config.rotary_context / (2 * math.pi))
    rise = (turns - config.rotary_low) / (config.rotary_high - config.rotary_low)
    fast = 1 - F.relu(1 - F.relu(rise))
    return frequencies * (fast + (1 - fast) / config.rotary_factor)


def rotary_angles(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return cosines and sines (batch, 1, time, head_dim / 2) for positions (batch, time)."""
    pairs = torch.arange(0, config.head_dim, 2, device=positions.device, dtype=dtype)
    frequencies = config.rotary_base ** -(pairs / config.head_dim)
    if config.rotary_factor != 1:
        frequencies = scaled_frequencies(frequencies, config)
    angles = positions[:, None, :, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions, pairing channel i with channel i + head_dim / 2 as Llama checkpoints do."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")  # GPT-2's form


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def relu2(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive  # autocast would run a power in fp32


def gelu_exact(x: Tensor) -> Tensor:
    return F.gelu(x)


ACTIVATIONS: dict[str, Layer] = {
    function.__name__: function for function in (gelu, swiglu, relu2, gelu_exact, F.relu, F.silu)
}


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the sum of the losses, because only the caller knows how many targets the whole step has."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="sum")


@dataclass(frozen=True, eq=False)
class CappedHead:
    """A head whose logits are bounded by `cap`. A backend that fuses the head takes the two fields apart."""

    layer: Layer
    cap: float

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.layer(x)
        return self.cap * torch.tanh(logits.to(torch.promote_types(logits.dtype, torch.float32)) / self.cap)


@dataclass(frozen=True, eq=False)
class Operations:
    """The larger operations are the units that a fast backend fuses. By default they use the smaller ones."""

    attend: Attend = fused_attention
    recomputes: bool = False  # the backward pass recomputes each block (activation checkpointing)

    def norm(self, x: Tensor, norm: Layer) -> Tensor:
        return norm(x)

    def linear(self, x: Tensor, layer: Layer) -> Tensor:
        return layer(x)

    def norm_linear(
        self,
        stream: Stream,
        norm: Layer | None,
        layer: Layer,
        activation: Layer | None = None,
        dropout: Dropout | None = None,
    ) -> tuple[Stream, Tensor]:
        """Return the stream to continue with, and `dropout(activation(layer(norm(stream))))`."""
        output = self.linear(stream if norm is None else self.norm(stream, norm), layer)
        return stream, output if activation is None else dropped(activation(output), dropout)

    def add_linear(self, stream: Stream, x: Tensor, layer: Layer, dropout: Dropout | None = None) -> Stream:
        return stream + dropped(self.linear(x, layer), dropout)

    def norm_stream(self, stream: Stream, norm: Layer) -> Stream:
        """Return the normed stream. Unlike `norm`, the result must keep the stream's precision."""
        return norm(stream)

    def embed(self, table: Layer, tokens: Tensor) -> Tensor:
        return table(tokens)

    def embed_with_previous(
        self, table: Layer, tokens: Tensor, positions: Tensor, previous: Tensor, scale: Layer
    ) -> Tensor:
        """Return each token's embedding, plus the scaled one of the previous token after position 0."""
        return table(tokens) + scale(table(previous)) * (positions > 0)[..., None]

    def mix(self, stream: Stream, stream_scale: Layer, embedded: Tensor, skip_scale: Layer) -> Stream:
        """Return the stream that a block starts from. Each scale is a `Scale`."""
        return stream_scale(stream) + skip_scale(embedded)

    def add_values(self, qkv: Tensor, rows: Tensor, scale: Layer) -> Tensor:
        """Add the scaled rows of a value embedding to the values, which are the last columns of the projection."""
        queries_and_keys, values = qkv.split([qkv.size(-1) - rows.size(-1), rows.size(-1)], dim=-1)
        return torch.cat((queries_and_keys, (values + scale(rows)).to(qkv.dtype)), dim=-1)

    def attention(
        self,
        qkv: Tensor,
        layer: Any,
        positions: Tensor,
        rotary: Any,
        cache: Any,
        dropout: Dropout | None,
        mask: KeyMask | None,
    ) -> Tensor:
        return layer.attend(qkv, positions, rotary, cache, self.attend, dropout, mask)

    def block(self, block: Any, *inputs: Any) -> Stream:
        return block.compute(*inputs, self)

    def logits(self, stream: Stream, norm: Layer | None, head: Layer) -> Tensor:
        return self.norm_linear(stream, norm, head)[1]

    def summed_loss(self, stream: Stream, norm: Layer | None, head: Layer, targets: Tensor) -> Tensor:
        return summed_cross_entropy(self.logits(stream, norm, head), targets)


PLAIN = Operations()
