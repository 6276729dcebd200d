"""QK-norm with rotary positions, read straight from the packed projection.

Backward writes the gradients of query, key and value into one packed tensor and sums the bias's, so that nothing is
concatenated. Every row of a batch has the same positions.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.fp8 import fp8_factor, note_largest, store
from tenfold.backends.triton.kernels.launch import Tiling, Value, is_interpreted, launch, tile_rows

_FORWARD, _BACKWARD = Tiling(2048), Tiling(2048, 8, 8)


class Shaping(NamedTuple):
    """What happens to a head between the projection and attention."""

    gain: Tensor | None = None
    eps: float = 0.0
    cos: Tensor | None = None  # (time, head_dim / 2)
    sin: Tensor | None = None


@triton.jit
def _turned(
    own: Value, partner: Value, cos: Value, sin: Value, position: Value, channel: Value, dim: Value, mask: Value,
    direction: Value,
) -> Value:  # fmt: skip
    angle = position * (dim // 2) + channel % (dim // 2)
    sign = tl.where(channel < dim // 2, -direction, direction)
    return own * tl.load(cos + angle, mask=mask, other=0.0) + sign * partner * tl.load(
        sin + angle, mask=mask, other=0.0
    )


@triton.jit
def shaped(
    head: Value, gain: Value, cos: Value, sin: Value, position: Value, channel: Value, dim: Value, mask: Value,
    eps: Value,
) -> Value:  # fmt: skip
    """`head` points at each token's first channel, (tokens, 1). The result is (tokens, channels) in fp32."""
    other = (channel + dim // 2) % dim
    own = tl.load(head + channel, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(head + other, mask=mask, other=0.0).to(tl.float32)
    if gain is not None:
        inverse = (1 / tl.sqrt(tl.sum(own * own, 1) / dim + eps))[:, None]
        own *= inverse * tl.load(gain + channel, mask=channel < dim, other=0.0)
        partner *= inverse * tl.load(gain + other)
    if cos is not None:
        own = _turned(own, partner, cos, sin, position, channel, dim, mask, 1.0)
    return own


@triton.jit
def _heads_forward(
    x: Value, gain: Value, cos: Value, sin: Value, out: Value, tokens: Value, time: Value, heads: Value, stride: Value,
    eps: Value, DIM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring blocks take the same tokens' heads, which lie together in memory."""
    token = (tl.program_id(0) // heads * TOKENS + tl.arange(0, TOKENS))[:, None]
    head, channel = tl.program_id(0) % heads, tl.arange(0, CHANNELS)[None, :]
    position, mask, token = token % time, (token < tokens) & (channel < DIM), token.to(tl.int64)
    values = shaped(x + token * stride + head * DIM, gain, cos, sin, position, channel, DIM, mask, eps)
    tl.store(out + (token * heads + head) * DIM + channel, values, mask=mask)


@triton.jit
def _heads_backward(
    d_out: Value, x: Value, gain: Value, cos: Value, sin: Value, d_x: Value, twin: Value, state: Value, d_gain: Value,
    d_bias: Value, tokens: Value, time: Value, heads: Value, stride: Value, row_stride: Value, time_stride: Value,
    head_stride: Value, eps: Value, DIM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:  # fmt: skip
    head, first = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads * TILES
    channels = tl.arange(0, CHANNELS)
    channel = channels[None, :]
    gain_sums = tl.zeros((TOKENS, CHANNELS), tl.float32)
    bias_sums = tl.zeros((TOKENS, CHANNELS), tl.float32)
    factor, largest = fp8_factor(state), tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tile in range(TILES):
        token = ((first + tile) * TOKENS + tl.arange(0, TOKENS))[:, None]  # 64-bit division is slow
        row, position = (token // time).to(tl.int64), (token % time).to(tl.int64)
        offsets, mask = token.to(tl.int64) * stride + head * DIM + channel, (token < tokens) & (channel < DIM)
        source = d_out + row * row_stride + position * time_stride + head * head_stride
        gradient = tl.load(source + channel, mask=mask, other=0.0).to(tl.float32)
        if cos is not None:
            partner = tl.load(source + (channel + DIM // 2) % DIM, mask=mask, other=0.0).to(tl.float32)
            gradient = _turned(gradient, partner, cos, sin, position, channel, DIM, mask, -1.0)
        if gain is not None:
            values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
            inverse = (1 / tl.sqrt(tl.sum(values * values, 1) / DIM + eps))[:, None]
            unit = values * inverse
            gain_sums += gradient * unit
            gradient *= tl.load(gain + channel, mask=channel < DIM, other=0.0)
            gradient = (gradient - unit * (tl.sum(gradient * unit, 1) / DIM)[:, None]) * inverse
        largest = tl.maximum(largest, store(d_x, twin, factor, offsets, gradient, mask, tile))
        bias_sums += gradient
    note_largest(state, largest)
    if gain is not None:
        tl.atomic_add(d_gain + channels, tl.sum(gain_sums, 0), mask=channels < DIM, sem="relaxed")
    if d_bias is not None:
        tl.atomic_add(d_bias + head * DIM + channels, tl.sum(bias_sums, 0), mask=channels < DIM, sem="relaxed")


def shape_heads(x: Tensor, shaping: Shaping) -> Tensor:
    """`x` is a view (rows, time, heads, head_dim) of the projection. With nothing to do, it is also the result."""
    if shaping.gain is None and shaping.cos is None:
        return x
    (rows, time, heads, dim), out, tile = x.shape, x.new_empty(x.shape), tile_rows(x, x.size(-1), _FORWARD.values)
    given = x, shaping.gain, shaping.cos, shaping.sin, out, rows * time, time, heads, x.stride(1), shaping.eps
    tiling = {"TOKENS": tile, "CHANNELS": triton.next_power_of_2(dim), "num_warps": _FORWARD.warps}
    launch(_heads_forward, (triton.cdiv(rows * time, tile) * heads,), *given, DIM=dim, **tiling)
    return out


def shape_heads_backward(
    d_out: Tensor,
    x: Tensor,
    shaping: Shaping,
    d_x: Tensor | None,
    d_gain: Tensor | None,
    d_bias: Tensor | None,
    twin: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Fills `d_x` and its FP8 copy, which are views that lie as `x` does, and adds to `d_gain` and `d_bias`."""
    d_out = d_out if d_out.stride(-1) == 1 else d_out.contiguous()
    (rows, time, heads, dim), tile = x.shape, tile_rows(x, x.size(-1), _BACKWARD.values)
    tiles = 1 if is_interpreted(x) else _BACKWARD.tiles
    tensors = d_out, x, shaping.gain, shaping.cos, shaping.sin, d_x, *twin, d_gain, d_bias
    sizes = rows * time, time, heads, x.stride(1), *d_out.stride()[:3], shaping.eps
    tiling = {"TOKENS": tile, "CHANNELS": triton.next_power_of_2(dim), "TILES": tiles, "num_warps": _BACKWARD.warps}
    launch(_heads_backward, (triton.cdiv(rows * time, tile * tiles) * heads,), *tensors, *sizes, DIM=dim, **tiling)
