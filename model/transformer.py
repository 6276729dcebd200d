"""The decoder-only transformer. Backends lower this definition; none holds a copy of it."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tenfold.model import operations
from tenfold.model.cache import LayerCache
from tenfold.model.config import ModelConfig
from tenfold.model.operations import PLAIN, Attend, Operations, Stream

Rotary = tuple[Tensor, Tensor]


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.width, eps=config.norm_eps)
    return nn.LayerNorm(config.width, eps=config.norm_eps, bias=config.bias)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.split = [config.width] + 2 * [config.key_heads * config.head_dim]
        self.qkv = nn.Linear(config.width, config.qkv_width, bias=config.bias)
        self.out = nn.Linear(config.width, config.width, bias=config.bias)
        self.query_norm = nn.RMSNorm(config.head_dim, eps=config.norm_eps) if config.qk_norm else None
        self.key_norm = nn.RMSNorm(config.head_dim, eps=config.norm_eps) if config.qk_norm else None

    def mix(
        self,
        qkv: Tensor,
        positions: Tensor,
        rotary: Rotary | None,
        cache: LayerCache | None,
        attend: Attend = PLAIN.attend,
    ) -> Tensor:
        """All that lies between the two linear layers."""
        parts = qkv.split(self.split, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        if self.query_norm is not None and self.key_norm is not None:
            dtype = self.query_norm.weight.dtype
            query, key = self.query_norm(query.to(dtype)), self.key_norm(key.to(dtype))
        if rotary is not None:
            query, key = operations.rotate(query, *rotary), operations.rotate(key, *rotary)
        query, key = query.to(value.dtype), key.to(value.dtype)
        visible = None
        if cache is not None:
            cache.write(positions, key, value)
            key, value = cache
            visible = torch.arange(key.size(2), device=qkv.device) <= positions[:, None, :, None]
        return attend(query, key, value, visible).transpose(1, 2).flatten(2)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.up_width, bias=config.bias)
        self.activation = operations.ACTIVATIONS[config.mlp]
        self.down = nn.Linear(config.hidden_width, config.width, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)

    def compute(
        self, stream: Stream, positions: Tensor, rotary: Rotary | None, cache: LayerCache | None, ops: Operations
    ) -> Stream:
        stream, qkv = ops.norm_linear(stream, self.attention_norm, self.attention.qkv)
        stream = ops.add_linear(stream, ops.mix(qkv, self.attention, positions, rotary, cache), self.attention.out)
        stream, hidden = ops.norm_linear(stream, self.mlp_norm, self.mlp.up, self.mlp.activation)
        return ops.add_linear(stream, hidden, self.mlp.down)

    def forward(
        self, x: Stream, positions: Tensor, rotary: Rotary | None, cache: LayerCache | None, ops: Operations = PLAIN
    ) -> Stream:
        """`compute`, by way of `ops`, which may compile it."""
        if ops.recomputes:
            return checkpoint(
                ops.block, self, x, positions, rotary, cache, use_reentrant=False, preserve_rng_state=False
            )
        return ops.block(self, x, positions, rotary, cache)


class Transformer(nn.Module):
    """Tokens and positions are (batch, time), hidden states (batch, time, width), logits (batch, time, vocab)."""

    def __init__(self, config: ModelConfig, ops: Operations = PLAIN) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = make_norm(config)
        # A tied head has no parameter of its own, so nothing can be saved twice or come back untied.
        self.head = None if config.tied_embeddings else nn.Linear(config.width, config.vocab_size, bias=False)

    def using(self, ops: Operations) -> "Transformer":
        """The same parameters on other operations."""
        model = copy.copy(self)
        model.ops = ops
        return model

    def recomputing(self) -> "Transformer":
        """With activation checkpointing."""
        return self.using(replace(self.ops, recomputes=True))

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Rotary | None]:
        x = self.embedding(tokens)
        if self.position_embedding is not None:
            return x + self.position_embedding(positions), None
        dtype = torch.promote_types(x.dtype, torch.float32)
        return x, operations.rotary_angles(positions, self.config.head_dim, self.config.rotary_base, dtype)

    def hidden(
        self, tokens: Tensor, positions: Tensor | None = None, cache: Sequence[LayerCache] | None = None
    ) -> Stream:
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        x, rotary = self.embed(tokens, positions)
        for index, block in enumerate(self.blocks):
            x = block(x, positions, rotary, None if cache is None else cache[index], self.ops)
        return x

    def _tied_head(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.embedding.weight)

    def logits(self, hidden: Stream) -> Tensor:
        return self.ops.logits(hidden, self.final_norm, self.head or self._tied_head)

    def summed_loss(self, hidden: Stream, targets: Tensor) -> Tensor:
        return self.ops.summed_loss(hidden, self.final_norm, self.head or self._tied_head, targets)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.hidden(tokens))
