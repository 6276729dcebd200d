"""Bias, dropout, residual add, LayerNorm or RMSNorm, and the cast for the next matmul, in one pass each way.

The forward kernel moves 12 bytes a value in 16-bit training, or 8 with a 16-bit stream, where separate kernels move 24.
The backward kernel also computes the gradients of the norm weight and both biases. A row must fit in a block's
registers, so the width is at most 16,384.

A block's mix of the stream and the embedding joins both passes, and adds 8 bytes a value forward and 12 backward.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.residual import Norm
from tenfold.backends.triton.kernels.dropout import drop, dropout_arguments, keys_at
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, fp8_factor, output_arguments, record_amax, store
from tenfold.backends.triton.kernels.launch import (
    Tiling,
    Value,
    launch,
    stages_for,
    tile_rows,
    tiles_per_block,
    tiling_of,
    warps_for,
)
from tenfold.model.dropout import Dropout

MAX_WIDTH = 16_384
_FORWARD = Tiling(2048, 8), Tiling(1024, 4), Tiling(4096, 8)
_BACKWARD = Tiling(1024, 2, 32, 3), Tiling(1024, 4, 16), Tiling(1024, 8, 32)
_BACKWARD_WITH_FP8 = Tiling(2048, 8, 32, 3), *_BACKWARD[1:]
_BACKWARD_WITH_MIX = Tiling(1024, 8, 32, 3), Tiling(1024, 8, 16), Tiling(2048, 8, 16)  # it sums two more gradients


class Mix(NamedTuple):
    """Turns the stream into `stream_factor * stream_weight * stream + skip_factor * skip_weight * embedded`."""

    embedded: Tensor
    stream_weight: Tensor
    skip_weight: Tensor
    stream_factor: float
    skip_factor: float


class MixGradients(NamedTuple):
    """The tensors that the backward kernel adds a `Mix`'s gradients to."""

    d_embedded: Tensor | None = None
    d_stream_weight: Tensor | None = None
    d_skip_weight: Tensor | None = None


def mix_arguments(mix: Mix | None) -> dict[str, Any]:
    """Return the five arguments of a mix, which a kernel takes by name."""
    return dict(zip(Mix._fields, mix or (None, None, None, 1.0, 1.0), strict=True))


@triton.jit
def load_scale(weight: Value, factor: Value, column: Value, width: Value) -> Value:
    return factor * tl.load(weight + column, mask=column < width, other=0.0).to(tl.float32)


@triton.jit
def normalized(values: Value, mask: Value, width: Value, eps: Value, CENTRED: tl.constexpr) -> tuple[Value, Value]:
    """Return the normalised tile (rows, channels) and 1 / its deviation. Values outside the mask must be zero."""
    if CENTRED:
        values = tl.where(mask, values - (tl.sum(values, 1) / width)[:, None], 0.0)
    rstd = (1 / tl.sqrt(tl.sum(values * values, 1) / width + eps))[:, None]
    return values * rstd, rstd


@triton.jit
def _norm_forward(
    x: Value, branch: Value, branch_bias: Value, total: Value, weight: Value, bias: Value, out: Value, fp8_out: Value,
    state: Value, rows: Value, width: Value, eps: Value, CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value, mixed: Value, embedded: Value,
    stream_weight: Value, skip_weight: Value, stream_factor: Value, skip_factor: Value,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.broadcast_to(tl.arange(0, WIDTH)[None, :], (ROWS, WIDTH))  # so that the weights get the rows' layout
    offsets, mask = row * width + column, (row < rows) & (column < width)
    factor, values = fp8_factor(state), tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + offsets, mask=mask, other=0.0).to(tl.float32)
        if branch_bias is not None:
            added += tl.load(branch_bias + column, mask=column < width, other=0.0)
        values += drop(added, token_keys, row, rows, keys_at(channel_keys, column, width), threshold, keep_scale)
        values = values.to(total.dtype.element_ty).to(tl.float32)  # rounded as the backward pass will read it
        tl.store(total + offsets, values, mask=mask)
    if embedded is not None:
        skip = tl.load(embedded + offsets, mask=mask, other=0.0).to(tl.float32)
        values *= load_scale(stream_weight, stream_factor, column, width)
        values += skip * load_scale(skip_weight, skip_factor, column, width)
        if mixed is not None:
            tl.store(mixed + offsets, values, mask=mask)
    if weight is not None:
        values, _ = normalized(values, mask, width, eps, CENTRED)
        values *= tl.load(weight + column, mask=column < width, other=0.0)
    if bias is not None:
        values += tl.load(bias + column, mask=column < width, other=0.0)
    record_amax(state, store(out, fp8_out, factor, offsets, values, mask))


@triton.jit
def _means(first: Value, second: Value, width: Value) -> tuple[Value, Value]:
    """Return the row means of two tiles, with one exchange between the block's warps."""
    one, other = tl.split(tl.sum(tl.join(first, second), 1) / width)
    return one[:, None], other[:, None]


@triton.jit
def _norm_backward(
    d_out: Value, d_total: Value, total: Value, weight: Value, d_x: Value, d_branch: Value, fp8_out: Value,
    state: Value, d_weight: Value, d_bias: Value, d_branch_bias: Value, rows: Value, width: Value, eps: Value,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILES: tl.constexpr, STAGES: tl.constexpr,
    token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value, embedded: Value, stream_weight: Value,
    skip_weight: Value, stream_factor: Value, skip_factor: Value, d_embedded: Value, d_stream_weight: Value,
    d_skip_weight: Value,
) -> None:  # fmt: skip
    """`total` is the sum before any mix, and `d_total` is the gradient of the stream after it."""
    channel = tl.arange(0, WIDTH)
    column = tl.broadcast_to(channel[None, :], (ROWS, WIDTH))
    channels = keys_at(channel_keys, column, width)
    if weight is not None:
        weights = tl.load(weight + column, mask=column < width, other=0.0)
    if embedded is not None:
        stream_scale = load_scale(stream_weight, stream_factor, column, width)
        skip_scale = load_scale(skip_weight, skip_factor, column, width)
    stream_gradient, skip_gradient = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    weight_gradient = tl.zeros((ROWS, WIDTH), tl.float32)
    bias_gradient = tl.zeros((ROWS, WIDTH), tl.float32)
    branch_bias_gradient = tl.zeros((ROWS, WIDTH), tl.float32)
    factor, amax = fp8_factor(state), tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in tl.range(TILES, num_stages=STAGES):
        row = ((tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * width + column, (row < rows) & (column < width)
        # Every load starts before the first sum, which stalls the block.
        gradient = tl.load(d_out + offsets, mask=mask, other=0.0).to(tl.float32)
        if d_total is not None:
            residual_gradient = tl.load(d_total + offsets, mask=mask, other=0.0).to(tl.float32)
        if weight is not None or embedded is not None:
            values = tl.load(total + offsets, mask=mask, other=0.0).to(tl.float32)
        if embedded is not None:
            unmixed, skip = values, tl.load(embedded + offsets, mask=mask, other=0.0).to(tl.float32)
            values = unmixed * stream_scale + skip * skip_scale
        if d_embedded is not None:
            earlier = tl.load(d_embedded + offsets, mask=mask, other=0.0)
        if weight is not None:
            scaled = gradient * weights
            if CENTRED:
                mean, scaled_mean = _means(values, scaled, width)
                values, scaled = tl.where(mask, values - mean, 0.0), scaled - scaled_mean
            variance, covariance = _means(values * values, scaled * values, width)
            rstd = tl.rsqrt(variance + eps)
            weight_gradient += gradient * values * rstd
            bias_gradient += gradient
            gradient = (scaled - values * (covariance * rstd * rstd)) * rstd
        if d_total is not None:
            gradient += residual_gradient
        if d_embedded is not None:
            tl.store(d_embedded + offsets, earlier + gradient * skip_scale, mask=mask)
        if embedded is not None:
            stream_gradient += gradient * unmixed
            skip_gradient += gradient * skip
            gradient *= stream_scale
        tl.store(d_x + offsets, gradient, mask=mask)
        gradient = drop(gradient, token_keys, row, rows, channels, threshold, keep_scale)
        branch_bias_gradient += gradient
        amax = tl.maximum(amax, store(d_branch, fp8_out, factor, offsets, gradient, mask, tile))
    record_amax(state, amax)
    if d_stream_weight is not None:
        stream_sum, skip_sum = stream_factor * tl.sum(stream_gradient, 0), skip_factor * tl.sum(skip_gradient, 0)
        tl.atomic_add(d_stream_weight + channel, stream_sum, mask=channel < width, sem="relaxed")
        tl.atomic_add(d_skip_weight + channel, skip_sum, mask=channel < width, sem="relaxed")
    if d_weight is not None:
        tl.atomic_add(d_weight + channel, tl.sum(weight_gradient, 0), mask=channel < width, sem="relaxed")
    if d_bias is not None:
        tl.atomic_add(d_bias + channel, tl.sum(bias_gradient, 0), mask=channel < width, sem="relaxed")
    if d_branch_bias is not None:
        tl.atomic_add(d_branch_bias + channel, tl.sum(branch_bias_gradient, 0), mask=channel < width, sem="relaxed")


def _tiling(x: Tensor, norm: Norm, tiling: Tiling) -> dict[str, Any]:
    width, rows = triton.next_power_of_2(x.size(-1)), tile_rows(x, x.size(-1), tiling.values)
    warps = tiling.warps if width <= tiling.values else warps_for(2 * width)
    return {"CENTRED": norm.centred, "ROWS": rows, "WIDTH": width, "num_warps": warps}


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    norm: Norm,
    dtype: torch.dtype,
    fp8_copy: Fp8Copy | None = None,
    dropout: Dropout | None = None,
    mix: Mix | None = None,
    mixed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `x + dropout(branch + branch_bias)` in the type of `x`, and the norm of that sum in `dtype`.

    With a `mix`, it is the mixed sum that is normed, and that is written to `mixed`.
    """
    total, out = x if branch is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype)
    rows, tiling = x.numel() // x.size(-1), _tiling(x, norm, tiling_of("norm", _FORWARD)) | dropout_arguments(dropout)
    tiling |= {"mixed": mixed} | mix_arguments(mix)
    tensors = x, branch, branch_bias, total, norm.weight, norm.bias, *output_arguments(out, fp8_copy)
    launch(_norm_forward, (triton.cdiv(rows, tiling["ROWS"]),), *tensors, rows, x.size(-1), norm.eps, **tiling)
    return total, out


def add_norm_backward(
    d_out: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    norm: Norm,
    parameter_gradients: tuple[Tensor | None, ...],
    with_branch: bool,
    fp8_copy: Fp8Copy | None = None,
    dropout: Dropout | None = None,
    branch_dtype: torch.dtype | None = None,
    mix: Mix | None = None,
    mix_gradients: MixGradients | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of `x` and of the branch.

    Those of the norm's weight, its bias and the branch's bias are added to `parameter_gradients`, in that order.
    """
    d_x, d_branch = torch.empty_like(total), torch.empty_like(d_out, dtype=branch_dtype) if with_branch else None
    tuned = tiling_of("norm backward", _BACKWARD_WITH_MIX if mix else _BACKWARD_WITH_FP8 if fp8_copy else _BACKWARD)
    rows, tiling = total.numel() // total.size(-1), _tiling(total, norm, tuned) | dropout_arguments(dropout)
    tiles, stages = tiles_per_block(total, tuned, triton.cdiv(rows, tiling["ROWS"])), stages_for(tuned, tiling["WIDTH"])
    tiling |= mix_arguments(mix) | (mix_gradients or MixGradients())._asdict()
    written = output_arguments(d_branch, fp8_copy)
    if d_branch is not None and d_branch.dtype == d_x.dtype and not dropout:  # the two gradients are equal
        d_branch, written = d_x, (None, *written[1:])
    tensors = d_out, d_total, total, norm.weight, d_x, *written, *parameter_gradients
    grid = (triton.cdiv(rows, tiles * tiling["ROWS"]),)
    launch(_norm_backward, grid, *tensors, rows, total.size(-1), norm.eps, TILES=tiles, STAGES=stages, **tiling)
    return d_x, d_branch
