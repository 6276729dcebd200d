"""The model's named operations. A backend may swap any of them for a kernel with the same signature."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100  # a target that takes no part in the loss

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def fused_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Query (batch, heads, time, head_dim); key and value (batch, kv_heads, keys, head_dim).

    `visible` (batch, 1, time, keys) says which keys each query may see. Without it, attention is causal.
    """
    grouped = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, enable_gqa=grouped)


def written_out_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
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
