"""The built-in decoder-only transformer. Backends lower this definition, and none holds a copy of it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tenfold.model import operations
from tenfold.model.cache import LayerCache
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Dropout, Keys, block_dropouts, channel_keys, dropped, embedding_dropout
from tenfold.model.lora import block_linear, is_adapter
from tenfold.model.masks import KeyMask, key_mask
from tenfold.model.operations import PLAIN, Attend, CappedHead, Layer, Operations, Stream, Visible

Rotary = tuple[Tensor, Tensor]

# Adam moves every weight by about the learning rate. So a weight that is stored this much smaller than it is used
# learns this much faster, which gives a role its own learning rate on every backend with no change to the optimiser.
FAST_ROLE = 16.0


class Lookups(NamedTuple):
    """What a block takes straight from the tokens."""

    embedded: Tensor | None = None  # the first block's input, for the embedding skip
    values: Tensor | None = None  # the rows of this block's value embedding


NO_LOOKUPS = Lookups()


class Scale(nn.Module):
    """Multiplies each channel by `factor` times a learnt weight."""

    def __init__(self, channels: int, factor: float = 1.0) -> None:
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.ones(channels)), factor

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.factor * self.weight)


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.width, eps=config.norm_eps)
    return nn.LayerNorm(config.width, eps=config.norm_eps, bias=config.has_bias("norm"))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.query_scale = config.head_dim, config.query_scale
        self.split = [config.attention_width] + 2 * [config.key_heads * config.head_dim]
        self.qkv = block_linear(config.width, config.qkv_width, config.has_bias("qkv"), config.lora_rank)
        self.out = block_linear(
            config.attention_width, config.width, config.has_bias("attention_out"), config.lora_rank
        )
        self.query_norm = nn.RMSNorm(config.head_dim, eps=config.norm_eps) if config.qk_norm else None
        self.key_norm = nn.RMSNorm(config.head_dim, eps=config.norm_eps) if config.qk_norm else None

    def attend(
        self,
        qkv: Tensor,
        positions: Tensor,
        rotary: Rotary | None,
        cache: LayerCache | None,
        kernel: Attend = PLAIN.attend,
        dropout: Dropout | None = None,
        mask: KeyMask | None = None,
    ) -> Tensor:
        """Compute everything between the QKV projection and the output projection."""
        parts = qkv.split(self.split, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        if self.query_norm is not None and self.key_norm is not None:
            dtype = self.query_norm.weight.dtype
            query, key = self.query_norm(query.to(dtype)), self.key_norm(key.to(dtype))
        if rotary is not None:
            query, key = operations.rotate(query, *rotary), operations.rotate(key, *rotary)
        if self.query_scale != 1:
            query = query * self.query_scale
        query, key = query.to(value.dtype), key.to(value.dtype)
        visible: Visible = mask
        if cache is not None:
            cache.write(positions, key, value)
            key, value = cache
            visible = torch.arange(key.size(2), device=qkv.device) <= positions[:, None, :, None]
        return kernel(query, key, value, visible, dropout).transpose(1, 2).flatten(2)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = block_linear(config.width, config.up_width, config.has_bias("mlp"), config.lora_rank)
        self.activation = operations.ACTIVATIONS[config.mlp]
        self.down = block_linear(config.hidden_width, config.width, config.has_bias("mlp"), config.lora_rank)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        if config.embedding_skip:
            self.stream_scale, self.skip_scale = Scale(config.width), Scale(config.width, FAST_ROLE)
        if config.value_embeddings:
            self.value_scale = Scale(config.value_width, FAST_ROLE)

    def compute(
        self,
        stream: Stream,
        positions: Tensor,
        rotary: Rotary | None,
        cache: LayerCache | None,
        keys: Keys | None,
        mask: KeyMask | None,
        lookups: Lookups,
        ops: Operations,
    ) -> Stream:
        post = self.config.post_norm
        drop_weights, drop_attention, drop_hidden, drop_mlp = block_dropouts(self.config, keys)

        if lookups.embedded is not None:
            stream = ops.mix(stream, self.stream_scale, lookups.embedded, self.skip_scale)
        stream, qkv = ops.norm_linear(stream, None if post else self.attention_norm, self.attention.qkv)
        if lookups.values is not None:
            qkv = ops.add_values(qkv, lookups.values, self.value_scale)
        heads = ops.attention(qkv, self.attention, positions, rotary, cache, drop_weights, mask)
        stream = ops.add_linear(stream, heads, self.attention.out, drop_attention)
        stream = ops.norm_stream(stream, self.attention_norm) if post else stream

        norm = None if post else self.mlp_norm
        stream, hidden = ops.norm_linear(stream, norm, self.mlp.up, self.mlp.activation, drop_hidden)
        stream = ops.add_linear(stream, hidden, self.mlp.down, drop_mlp)
        return ops.norm_stream(stream, self.mlp_norm) if post else stream

    def forward(
        self,
        x: Stream,
        positions: Tensor,
        rotary: Rotary | None,
        cache: LayerCache | None,
        keys: Keys | None,
        mask: KeyMask | None,
        ops: Operations,
        lookups: Lookups = NO_LOOKUPS,
    ) -> Stream:
        """Call `compute` through `ops`, which may compile or checkpoint it."""
        inputs = x, positions, rotary, cache, keys, mask, lookups
        if ops.recomputes:
            return checkpoint(ops.block, self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return ops.block(self, *inputs)


class Transformer(nn.Module):
    """Tokens and positions are (batch, time), hidden states (batch, time, width), logits (batch, time, vocab)."""

    def __init__(self, config: ModelConfig, ops: Operations = PLAIN) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.embedding = nn.Embedding(config.vocab_size, config.width, config.padding_token)
        rows = config.position_rows or config.context
        self.position_embedding = nn.Embedding(rows, config.width) if config.positions != "rotary" else None
        self.previous_scale = Scale(config.width, FAST_ROLE) if config.previous_token else None
        self.value_embeddings = nn.ModuleList(
            nn.Embedding(config.vocab_size, config.value_width) for _ in range(config.value_tables)
        )
        self.embedding_norm = make_norm(config) if config.embedding_norm else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = make_norm(config) if config.final_norm else None
        # A tied head has no parameter of its own, so nothing can be saved twice or come back untied.
        self.head = None if config.tied_embeddings else nn.Linear(config.width, config.vocab_size, config.head_bias)
        self.tied_bias = nn.Parameter(torch.zeros(config.vocab_size)) if config.head_bias and not self.head else None
        for name, parameter in self.named_parameters() if config.lora_rank else ():
            parameter.requires_grad_(is_adapter(name))

    def using(self, ops: Operations) -> "Transformer":
        """Return a model that shares these parameters, and runs on other operations."""
        model = copy.copy(self)
        model.ops = ops
        return model

    def recomputing(self) -> "Transformer":
        """Return a model that shares these parameters, and uses activation checkpointing."""
        return self.using(replace(self.ops, recomputes=True))

    def untie(self) -> None:
        """Give a tied head its own layer, so that it can be stored in another type. The model must no longer train."""
        if self.head is None:
            self.head = nn.Linear(self.config.width, self.config.vocab_size, bias=False, device="meta")
            self.head.weight = nn.Parameter(self.embedding.weight.detach())
            self.head.bias, self.tied_bias = self.tied_bias, None  # type: ignore[assignment]

    def embed(
        self, tokens: Tensor, positions: Tensor, keys: Keys | None = None, previous: Tensor | None = None
    ) -> tuple[Tensor, Rotary | None]:
        config, rotary = self.config, None
        if self.previous_scale is None:
            x = self.ops.embed(self.embedding, tokens)
        else:
            previous = tokens.roll(1, dims=1) if previous is None else previous
            x = self.ops.embed_with_previous(self.embedding, tokens, positions, previous, self.previous_scale)
        if config.lora_rank:
            # The frozen table has 16 bits, and the stream must not. With a gradient, the first block is like the rest.
            x = x.to(torch.promote_types(x.dtype, torch.float32)).requires_grad_(torch.is_grad_enabled())
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if self.position_embedding is None:
            dtype = torch.promote_types(x.dtype, torch.float32)
            rotary = operations.rotary_angles(positions, config, dtype)
        else:
            rows = self.position_embedding(positions)
            # A fixed table's gradient is zero and it does not decay, so no optimiser needs a case for it.
            x = x + (rows.detach() + 0 * rows if config.positions == "fixed" and rows.requires_grad else rows)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        return dropped(x, embedding_dropout(config, keys)), rotary

    def mask_for(self, tokens: Tensor, visible_keys: Tensor | None) -> KeyMask | None:
        if self.config.masked_token is not None:
            is_text = tokens != self.config.masked_token
            visible_keys = is_text if visible_keys is None else is_text & visible_keys
        return None if visible_keys is None else key_mask(visible_keys, self.config.mask_keeps_diagonal)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        cache: Sequence[LayerCache] | None = None,
        token_keys: Tensor | None = None,
        visible_keys: Tensor | None = None,
        previous: Tensor | None = None,
    ) -> Stream:
        """Return the residual stream after the last block.

        Dropout acts only with `token_keys`. Attention hides the positions where `visible_keys` is false.
        `previous` has the token before each token. It is needed only if a row does not start at position 0.
        """
        mask = self.mask_for(tokens, visible_keys)
        assert mask is None or cache is None, "the KV cache does not hold a padding mask"
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        keys: list[Keys | None] = [None] * (1 + len(self.blocks))
        if token_keys is not None:
            keys = [Keys(token_keys, channels) for channels in channel_keys(self.config, tokens.device)]
        x, rotary = self.embed(tokens, positions, keys[0], previous)
        # This is a view, since torch.compile would compile the first block again if two inputs were one tensor.
        embedded = x.view_as(x) if self.config.embedding_skip else None
        values = [table(tokens) for table in self.value_embeddings] or [None]
        for index, block in enumerate(self.blocks):
            layer_cache, lookups = (
                None if cache is None else cache[index],
                Lookups(embedded, values[index % len(values)]),
            )
            x = block(x, positions, rotary, layer_cache, keys[1 + index], mask, self.ops, lookups)
        return x

    def _tied_head(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.embedding.weight, self.tied_bias)

    def _whole_head(self) -> Layer:
        head = self.head or self._tied_head
        return CappedHead(head, self.config.logit_cap) if self.config.logit_cap else head

    def logits(self, hidden: Stream) -> Tensor:
        return self.ops.logits(hidden, self.final_norm, self._whole_head())

    def summed_loss(self, hidden: Stream, targets: Tensor) -> Tensor:
        return self.ops.summed_loss(hidden, self.final_norm, self._whole_head(), targets)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.logits(self.hidden(tokens))
