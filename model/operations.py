"""The operations that the model names, in plain PyTorch. A backend supplies its own as a subclass of `Operations`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # a target that takes no part in the loss

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
Layer = Callable[[Tensor], Tensor]
Stream = (
    Any  # the residual stream. Only operations touch it, so a backend may keep it as a sum that is still to be made
)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Query (batch, heads, time, head_dim); key and value (batch, kv_heads, keys, head_dim).

    `visible` (batch, 1, time, keys) says which keys each query may see. Without it, attention is causal.
    """
    grouped = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, enable_gqa=grouped)


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """The same result the textbook way, which stores every score."""
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    if visible is None:
        visible = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
    scores = (query * query.size(-1) ** -0.5) @ key.transpose(-2, -1)
    return scores.masked_fill(~visible, float("-inf")).softmax(dim=-1) @ value


def rotary_angles(positions: Tensor, head_dim: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines (batch, 1, time, head_dim / 2) for positions (batch, time)."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=dtype) / head_dim
    angles = positions[:, None, :, None] * base**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs channel i with channel i + head_dim / 2, as Llama checkpoints do."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")  # GPT-2's form


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def relu2(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive  # autocast would lift a power to fp32


ACTIVATIONS = {"gelu": gelu, "swiglu": swiglu, "relu2": relu2}


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """A sum, because only the caller knows how many targets the whole step has."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="sum")


@dataclass(frozen=True, eq=False)
class Operations:
    """The larger ones are the units that a fast backend fuses, and are made of the smaller ones."""

    attend: Attend = fused_attention
    recomputes: bool = False  # each block, in the backward pass

    def norm(self, x: Tensor, norm: Layer) -> Tensor:
        return norm(x)

    def linear(self, x: Tensor, layer: Layer) -> Tensor:
        return layer(x)

    def norm_linear(
        self, stream: Stream, norm: Layer, layer: Layer, activation: Layer | None = None
    ) -> tuple[Stream, Tensor]:
        """The stream to go on with, and what the layer makes of its norm."""
        made = self.linear(self.norm(stream, norm), layer)
        return stream, made if activation is None else activation(made)

    def add_linear(self, stream: Stream, x: Tensor, layer: Layer) -> Stream:
        return stream + self.linear(x, layer)

    def mix(self, qkv: Tensor, attention: Any, positions: Tensor, rotary: Any, cache: Any) -> Tensor:
        return attention.mix(qkv, positions, rotary, cache, self.attend)

    def block(self, block: Any, *inputs: Any) -> Stream:
        return block.compute(*inputs, self)

    def logits(self, stream: Stream, norm: Layer, head: Layer) -> Tensor:
        return self.norm_linear(stream, norm, head)[1]

    def summed_loss(self, stream: Stream, norm: Layer, head: Layer, targets: Tensor) -> Tensor:
        return summed_cross_entropy(self.logits(stream, norm, head), targets)


PLAIN = Operations()
