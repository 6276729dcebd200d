"""Decoding one new token for each row, in five launches a layer.

`matvec` fuses a matmul with the norm before it and the bias, activation and residual add after it, and reads int8
weights directly. `attend` fuses QK-norm, rotary positions, the write to the KV cache and attention over the filled
slots, whose number may differ by row. Each row reads the weights again, at best from the GPU's cache, so this suits
small batches. The embedding skip and the logits' cap are part of `matvec`, and a value embedding is part of `attend`.

Each kernel first loads the data that the kernel before it does not write. Where launches overlap, it does so while that
kernel still runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tenfold.backends.residual import Norm
from tenfold.backends.triton.kernels.activation import apply_activation
from tenfold.backends.triton.kernels.heads import HeadTransform, load_rows, load_transformed
from tenfold.backends.triton.kernels.launch import (
    Tiling,
    Value,
    amd_card,
    is_interpreted,
    launch,
    overlaps_launches,
    tile_rows,
    warps_for,
)
from tenfold.backends.triton.kernels.lookups import ScaledRows, rows_arguments
from tenfold.backends.triton.kernels.loss import capped
from tenfold.backends.triton.kernels.norm import Mix, load_scale, mix_arguments, normalized
from tenfold.model.cache import LayerCache

_ATTEND, _ATTEND_MANY = Tiling(16384, 8), Tiling(4096, 4)  # a batch fills the card, and is 19% faster on small tiles


class Layout(NamedTuple):
    """The tiling of `matvec`. Its launches are so brief that the best one varies by card and by weights."""

    normed: Tiling  # for a matmul with a norm before it
    plain: Tiling
    # Adjacent weights for each thread. Four matches the fp32 input's layout; more load faster, but need a layout
    # conversion.
    run: int


LAYOUTS = {
    "small blocks": Layout(Tiling(4096, 1), Tiling(4096, 4), 4),
    "small blocks, wide loads": Layout(Tiling(4096, 1), Tiling(8192, 4), 8),
    "large blocks": Layout(Tiling(8192, 4), Tiling(8192, 8), 4),
    "large blocks, wide loads": Layout(Tiling(8192, 2), Tiling(16384, 8), 8),
}
PORTABLE = Layout(Tiling(4096, 4), Tiling(4096, 4), 4)
_MOST_OUTPUTS = 8  # for each block, so that a small matrix still fills the card


class Matrix(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    scales: Tensor | None  # one for each output, if the weight is int8
    bias: Tensor | None


@triton.jit
def _wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def _overlap_options(like: Tensor) -> dict[str, bool]:
    if not is_interpreted(like) and overlaps_launches():
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def _load_or(values: Value, index: Value, mask: Value, default: tl.constexpr) -> Value:
    if values is None:
        return default
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return tl.load(values + index, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _to_fp32(weights: Value) -> Value:
    """Convert weights to fp32.

    An int8 is put into the low bits of 1.5 x 2^23, which is then subtracted, since a GPU adds faster than it converts.
    """
    if weights.dtype == tl.int8:
        weights = (weights.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return weights.to(tl.float32)


@triton.jit
def _matvec(
    x: Value, norm_weight: Value, norm_bias: Value, weight: Value, scales: Value, bias: Value, residual: Value,
    out: Value, rows: Value, outputs: Value, size: Value, eps: Value, CENTRED: tl.constexpr, KIND: tl.constexpr,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr, CAP: tl.constexpr,
    mixed: Value, embedded: Value, stream_weight: Value, skip_weight: Value, stream_factor: Value, skip_factor: Value,
) -> None:  # fmt: skip
    row, output = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows * OUTPUTS + tl.arange(0, OUTPUTS)
    column, inside = tl.max_contiguous(tl.arange(0, SIZE), RUN)[None, :], output < outputs
    pointers, mask = weight + output.to(tl.int64)[:, None] * size + column, inside[:, None] & (column < size)
    weights = tl.load(pointers, mask=mask, other=0)
    scale, offset = _load_or(scales, output, inside, 1.0), _load_or(bias, output, inside, 0.0)
    if KIND == "swiglu":
        value_weights = tl.load(pointers + tl.cast(outputs, tl.int64) * size, mask=mask, other=0)
    gamma, beta = _load_or(norm_weight, column, column < size, 1.0), _load_or(norm_bias, column, column < size, 0.0)
    if embedded is not None:
        stream_scale = load_scale(stream_weight, stream_factor, column, size)
        skip_scale = load_scale(skip_weight, skip_factor, column, size)
    _wait_for_inputs(OVERLAP)
    values = tl.load(x + row * size + column, mask=column < size, other=0.0).to(tl.float32)
    if embedded is not None:
        skip = tl.load(embedded + row * size + column, mask=column < size, other=0.0).to(tl.float32)
        values = values * stream_scale + skip * skip_scale
        tl.store(mixed + row * size + column, values, mask=(column < size) & (tl.program_id(0) < rows))
    stream = _load_or(residual, row * outputs + output, inside, 0.0)
    if norm_weight is not None:
        values, _ = normalized(values, column < size, size, eps, CENTRED)
        values = values * gamma + beta
    result = tl.sum(_to_fp32(weights) * values, 1) * scale + offset
    if KIND != "":
        result, _derivative = apply_activation(result, KIND)
    if KIND == "swiglu":
        scale, offset = _load_or(scales, output + outputs, inside, 1.0), _load_or(bias, output + outputs, inside, 0.0)
        result *= tl.sum(_to_fp32(value_weights) * values, 1) * scale + offset
    tl.store(out + row * outputs + output, capped(result, CAP)[0] + stream, mask=inside)


def matvec(
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None = None,
    kind: str = "",
    residual: Tensor | None = None,
    layout: Layout = PORTABLE,
    cap: float = 0.0,
    mix: Mix | None = None,
    mixed: Tensor | None = None,
) -> Tensor:
    """Return `activation(linear(norm(x))) + residual` in fp32, for `x` (..., inputs). `kind` names the activation.

    A `mix` is applied to `x` first, and that result is written to `mixed`. A `cap` bounds the result, as for logits.
    """
    rows, size, tuned = x.numel() // x.size(-1), x.size(-1), layout.normed if norm else layout.plain
    outputs, padded = matrix.weight.size(0) // (2 if kind == "swiglu" else 1), triton.next_power_of_2(size)
    out, tile = torch.empty(*x.shape[:-1], outputs, device=x.device), tile_rows(x, size, tuned.values)
    tile = tile if is_interpreted(x) else min(tile, _MOST_OUTPUTS)
    norm_weight, norm_bias, eps, centred = norm or Norm()
    warps = tuned.warps if padded <= tuned.values else warps_for(padded)
    tiling = {"OUTPUTS": tile, "SIZE": padded, "RUN": min(layout.run, padded), "num_warps": warps}
    arguments = x, norm_weight, norm_bias, *matrix, residual, out, rows, outputs, size, eps
    grid = (rows * triton.cdiv(outputs, tile),)
    shortcuts = {"CAP": float(cap), "mixed": mixed} | mix_arguments(mix)
    launch(_matvec, grid, *arguments, CENTRED=centred, KIND=kind, **tiling | shortcuts | _overlap_options(x))
    return out


@triton.jit
def _load_filled(cache: Value, slot: Value, position: Value, channel: Value, DIM: tl.constexpr) -> Value:
    """Load some slots of the cache, with zeros for those that are not yet filled."""
    return tl.load(cache + slot[:, None] * DIM + channel, mask=(slot[:, None] < position) & (channel < DIM), other=0.0)


@triton.jit
def _attend(
    qkv: Value, query_norm_weight: Value, key_norm_weight: Value, cos: Value, sin: Value, positions: Value, keys: Value,
    values: Value, out: Value, heads: Value, group: Value, slots: Value, eps: Value, scale: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr, SLOTS: tl.constexpr, OVERLAP: tl.constexpr, table: Value, table_rows: Value,
    row_scale: Value, row_factor: Value,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_heads, channel = heads // group, tl.arange(0, CHANNELS)[None, :]
    inside, packed = channel < DIM, qkv + row * (heads + 2 * key_heads) * DIM
    position, first = tl.load(positions + row).to(tl.int32), (row * key_heads + head // group) * slots * DIM
    seen_keys = _load_filled(keys + first, tl.arange(0, SLOTS), position, channel, DIM)
    seen_values = _load_filled(values + first, tl.arange(0, SLOTS), position, channel, DIM)
    _wait_for_inputs(OVERLAP)
    query = load_transformed(packed + head * DIM, query_norm_weight, cos, sin, row, channel, DIM, inside, eps) * scale
    new_key = packed + (heads + head // group) * DIM
    key = load_transformed(new_key, key_norm_weight, cos, sin, row, channel, DIM, inside, eps)
    new_value = packed + (heads + key_heads + head // group) * DIM
    result = tl.load(new_value + channel, mask=inside, other=0.0).to(tl.float32)
    if table is not None:
        column = head // group * DIM + channel
        added, added_scale, _ = load_rows(
            table, table_rows, row_scale, row_factor, row, row >= 0, column, inside, key_heads * DIM
        )
        result += added_scale * added
    if head % group == 0:  # the group's other heads have the new token in registers, and read only earlier slots
        tl.store(keys + first + position * DIM + channel, key, mask=inside)
        tl.store(values + first + position * DIM + channel, result, mask=inside)
    row_max, row_sum = tl.sum(query * key), tl.full((), 1.0, tl.float32)
    for start in range(0, position, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        scores = tl.where(slot < position, tl.sum(seen_keys.to(tl.float32) * query, 1), -1e30)
        seen_keys = _load_filled(keys + first, slot + SLOTS, position, channel, DIM)
        new_max = tl.maximum(row_max, tl.max(scores))
        weights, rescale = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        weighted = tl.sum(weights[:, None] * seen_values.to(tl.float32), 0)
        seen_values = _load_filled(values + first, slot + SLOTS, position, channel, DIM)
        row_max, row_sum, result = new_max, row_sum * rescale + tl.sum(weights), result * rescale + weighted[None, :]
    tl.store(out + (row * heads + head) * DIM + channel, result / row_sum, mask=inside)


def attend(
    qkv: Tensor,
    query: HeadTransform,
    key: HeadTransform,
    positions: Tensor,
    cache: LayerCache,
    query_scale: float = 1.0,
    added: ScaledRows | None = None,
) -> Tensor:
    """Append one token to the cache, and return its attention output (rows, 1, heads x head_dim).

    `qkv` is (rows, 1, width), and the rotary angles are (rows, head_dim / 2). `added` is added to the value.
    """
    rows, key_heads, slots, dim = cache.keys.shape
    heads = qkv.size(-1) // dim - 2 * key_heads
    tuned = _ATTEND_MANY if rows > 2 else _ATTEND
    out, tile = qkv.new_empty(rows, 1, heads * dim), tile_rows(qkv, dim, tuned.values // (2 if amd_card() else 1))
    tensors = qkv, query.norm_weight, key.norm_weight, query.cos, query.sin, positions, *cache, out
    tiling = {
        "DIM": dim,
        "CHANNELS": triton.next_power_of_2(dim),
        "SLOTS": tile,
        "num_warps": tuned.warps,
        **_overlap_options(qkv),
        **rows_arguments(added),
    }
    launch(
        _attend, (rows, heads), *tensors, heads, heads // key_heads, slots, query.eps, query_scale * dim**-0.5, **tiling
    )
    return out
