"""QK-norm and rotary positions in one pass, read straight from the packed QKV projection.

The backward kernel writes the gradients of query, key and value into one packed tensor and computes the bias's
gradient, so nothing is concatenated. Every row of a batch must have the same positions.

The values go through the same kernels if a value embedding is added to them, whose rows are read from its table.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.fp8 import fp8_factor, record_amax, store
from tenfold.backends.triton.kernels.launch import Tiling, Value, is_interpreted, launch, tile_rows
from tenfold.backends.triton.kernels.lookups import ScaledRows, rows_arguments

_FORWARD, _BACKWARD = Tiling(2048), Tiling(2048, 8, 8)


class HeadTransform(NamedTuple):
    """The RMSNorm and the rotation that are applied to a head before attention. Either may be absent."""

    norm_weight: Tensor | None = None
    eps: float = 0.0
    cos: Tensor | None = None  # (time, head_dim / 2)
    sin: Tensor | None = None
    added: ScaledRows | None = None  # a value embedding, which comes with neither of the two


@triton.jit
def _rotate(
    values: Value, partner: Value, cos: Value, sin: Value, position: Value, channel: Value, dim: Value, mask: Value,
    direction: Value,
) -> Value:  # fmt: skip
    angle = position * (dim // 2) + channel % (dim // 2)
    sign = tl.where(channel < dim // 2, -direction, direction)
    cosine_term = values * tl.load(cos + angle, mask=mask, other=0.0)
    return cosine_term + sign * partner * tl.load(sin + angle, mask=mask, other=0.0)


@triton.jit
def load_transformed(
    head: Value, norm_weight: Value, cos: Value, sin: Value, position: Value, channel: Value, dim: Value, mask: Value,
    eps: Value,
) -> Value:  # fmt: skip
    """Load a head, and return it normed and rotated as (tokens, channels) in fp32.

    `head` is (tokens, 1), and points at each token's first channel.
    """
    other = (channel + dim // 2) % dim
    values = tl.load(head + channel, mask=mask, other=0.0).to(tl.float32)
    partner = tl.load(head + other, mask=mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        inverse_rms = (1 / tl.sqrt(tl.sum(values * values, 1) / dim + eps))[:, None]
        values *= inverse_rms * tl.load(norm_weight + channel, mask=channel < dim, other=0.0)
        partner *= inverse_rms * tl.load(norm_weight + other)
    if cos is not None:
        values = _rotate(values, partner, cos, sin, position, channel, dim, mask, 1.0)
    return values


@triton.jit
def load_rows(
    table: Value, table_rows: Value, row_scale: Value, row_factor: Value, token: Value, in_range: Value, column: Value,
    in_head: Value, width: Value,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Return one head's part of some tokens' rows of a table, their scale, and their offsets in the table."""
    offsets = tl.load(table_rows + token, mask=in_range, other=0) * width + column
    rows = tl.load(table + offsets, mask=in_range & in_head, other=0.0).to(tl.float32)
    return rows, row_factor * tl.load(row_scale + column, mask=in_head, other=0.0).to(tl.float32), offsets


@triton.jit
def _heads_forward(
    x: Value, norm_weight: Value, cos: Value, sin: Value, out: Value, tokens: Value, time: Value, heads: Value,
    stride: Value, eps: Value, DIM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, table: Value,
    table_rows: Value, row_scale: Value, row_factor: Value,
) -> None:  # fmt: skip
    """Neighbouring blocks take different heads of the same tokens, which are adjacent in memory."""
    token = (tl.program_id(0) // heads * TOKENS + tl.arange(0, TOKENS))[:, None]
    head, channel = tl.program_id(0) % heads, tl.arange(0, CHANNELS)[None, :]
    position, mask, token = token % time, (token < tokens) & (channel < DIM), token.to(tl.int64)
    values = load_transformed(x + token * stride + head * DIM, norm_weight, cos, sin, position, channel, DIM, mask, eps)
    if table is not None:
        rows, scale, _ = load_rows(
            table, table_rows, row_scale, row_factor, token, token < tokens, head * DIM + channel, channel < DIM,
            heads * DIM,
        )  # fmt: skip
        values += scale * rows
    tl.store(out + (token * heads + head) * DIM + channel, values, mask=mask)


@triton.jit
def _heads_backward(
    d_out: Value, x: Value, norm_weight: Value, cos: Value, sin: Value, d_x: Value, fp8_out: Value, state: Value,
    d_norm_weight: Value, d_bias: Value, tokens: Value, time: Value, heads: Value, stride: Value, row_stride: Value,
    time_stride: Value, head_stride: Value, eps: Value, DIM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
    TILES: tl.constexpr, table: Value, table_rows: Value, row_scale: Value, row_factor: Value, d_table: Value,
    d_row_scale: Value,
) -> None:  # fmt: skip
    head, first = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads * TILES
    channels = tl.arange(0, CHANNELS)
    channel = channels[None, :]
    weight_gradient = tl.zeros((TOKENS, CHANNELS), tl.float32)
    bias_gradient = tl.zeros((TOKENS, CHANNELS), tl.float32)
    factor, amax = fp8_factor(state), tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tile in range(TILES):
        token = ((first + tile) * TOKENS + tl.arange(0, TOKENS))[:, None]  # 64-bit division is slow
        row, position = (token // time).to(tl.int64), (token % time).to(tl.int64)
        offsets, mask = token.to(tl.int64) * stride + head * DIM + channel, (token < tokens) & (channel < DIM)
        source = d_out + row * row_stride + position * time_stride + head * head_stride
        gradient = tl.load(source + channel, mask=mask, other=0.0).to(tl.float32)
        if cos is not None:
            partner = tl.load(source + (channel + DIM // 2) % DIM, mask=mask, other=0.0).to(tl.float32)
            gradient = _rotate(gradient, partner, cos, sin, position, channel, DIM, mask, -1.0)
        if norm_weight is not None:
            values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
            inverse_rms = (1 / tl.sqrt(tl.sum(values * values, 1) / DIM + eps))[:, None]
            unit = values * inverse_rms
            weight_gradient += gradient * unit
            gradient *= tl.load(norm_weight + channel, mask=channel < DIM, other=0.0)
            gradient = (gradient - unit * (tl.sum(gradient * unit, 1) / DIM)[:, None]) * inverse_rms
        if d_table is not None:
            rows, scale, in_table = load_rows(
                table, table_rows, row_scale, row_factor, token, token < tokens, head * DIM + channel, channel < DIM,
                heads * DIM,
            )  # fmt: skip
            tl.atomic_add(d_table + in_table, scale * gradient, mask=mask, sem="relaxed")
            weight_gradient += gradient * rows
        amax = tl.maximum(amax, store(d_x, fp8_out, factor, offsets, gradient, mask, tile))
        bias_gradient += gradient
    record_amax(state, amax)
    if d_table is not None:
        scale_gradient = row_factor * tl.sum(weight_gradient, 0)
        tl.atomic_add(d_row_scale + head * DIM + channels, scale_gradient, mask=channels < DIM, sem="relaxed")
    if d_norm_weight is not None:
        tl.atomic_add(d_norm_weight + channels, tl.sum(weight_gradient, 0), mask=channels < DIM, sem="relaxed")
    if d_bias is not None:
        tl.atomic_add(d_bias + head * DIM + channels, tl.sum(bias_gradient, 0), mask=channels < DIM, sem="relaxed")


def transform_heads(x: Tensor, transform: HeadTransform) -> Tensor:
    """Norm and rotate `x`, a view (rows, time, heads, head_dim) of the projection. With nothing to do, return it."""
    if transform.norm_weight is None and transform.cos is None and transform.added is None:
        return x
    (rows, time, heads, dim), out, tile = x.shape, x.new_empty(x.shape), tile_rows(x, x.size(-1), _FORWARD.values)
    tensors = x, transform.norm_weight, transform.cos, transform.sin, out
    sizes = rows * time, time, heads, x.stride(1), transform.eps
    tiling = {"TOKENS": tile, "CHANNELS": triton.next_power_of_2(dim), "num_warps": _FORWARD.warps}
    tiling |= rows_arguments(transform.added)
    launch(_heads_forward, (triton.cdiv(rows * time, tile) * heads,), *tensors, *sizes, DIM=dim, **tiling)
    return out


def transform_heads_backward(
    d_out: Tensor,
    x: Tensor,
    transform: HeadTransform,
    d_x: Tensor | None,
    d_norm_weight: Tensor | None,
    d_bias: Tensor | None,
    fp8_copy: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Write the gradient to `d_x` and to its FP8 copy, and add to `d_norm_weight` and `d_bias`.

    `d_x` and the copy are views with the strides of `x`. `fp8_copy` is the copy's values and its state.
    """
    d_out = d_out if d_out.stride(-1) == 1 else d_out.contiguous()
    (rows, time, heads, dim), tile = x.shape, tile_rows(x, x.size(-1), _BACKWARD.values)
    tiles = 1 if is_interpreted(x) else _BACKWARD.tiles
    tensors = d_out, x, transform.norm_weight, transform.cos, transform.sin, d_x, *fp8_copy, d_norm_weight, d_bias
    sizes = rows * time, time, heads, x.stride(1), *d_out.stride()[:3], transform.eps
    tiling: dict[str, Any] = {"TOKENS": tile, "CHANNELS": triton.next_power_of_2(dim), "TILES": tiles}
    tiling["num_warps"] = _BACKWARD.warps
    added = transform.added if transform.added and transform.added.d_table is not None else None
    tiling |= rows_arguments(added) | {"d_table": added and added.d_table, "d_row_scale": added and added.scale.grad}
    launch(_heads_backward, (triton.cdiv(rows * time, tile * tiles) * heads,), *tensors, *sizes, DIM=dim, **tiling)
