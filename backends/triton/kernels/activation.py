"""The MLP's bias, activation and dropout, in one forward pass and one backward pass over memory.

The backward kernel also computes the bias's gradient, which saves reading the model's widest tensor once more.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.dropout import drop, dropout_arguments, keys_at
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, fp8_factor, output_arguments, record_amax, store
from tenfold.backends.triton.kernels.launch import (
    Tiling,
    Value,
    amd_card,
    is_interpreted,
    launch,
    stages_for,
    tile_rows,
    tiles_per_block,
    tiling_of,
    tokens_to_tile_for,
)
from tenfold.model.dropout import Dropout

_COLUMNS = 256
_FORWARD = Tiling(2048, 4, 8, 3), Tiling(2048, 8, 4), Tiling(1024, 4, 16)
_BACKWARD = Tiling(1024, 4, 32, 3), Tiling(2048, 8, 16), Tiling(512, 2, 32)
# With few tokens, blocks that are narrow and tall fill the card with fewer atomic adds to the bias's gradient.
_FEW_TOKENS, _NARROW_COLUMNS, _NARROW_BACKWARD = 1024, 64, Tiling(1024, 4, 8, 3)


@triton.jit
def apply_activation(x: Value, KIND: tl.constexpr) -> tuple[Value, Value]:
    """Return the activation of `x` and its derivative. For SwiGLU, return those of its gate."""
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2 * positive
    if KIND == "relu":
        return tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    # This is Abramowitz and Stegun's 26.2.17, which is within 7.5e-8 and shares its exponential with the derivative.
    if KIND == "gelu_exact":
        density, t = tl.exp2(-0.7213475204444817 * x * x - 1.3257480647361595), tl.rsqrt(1 + 0.2316419 * tl.abs(x))
        t *= t
        tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (1.330274429 * t - 1.821255978))))
        gate = tl.where(x < 0, tail, 1 - tail)
        return x * gate, gate + x * density
    if KIND == "gelu":  # (1 + tanh(u)) / 2 is the sigmoid of 2u, here with the exponent in base two
        root = tl.rsqrt(1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
        gate = root * root  # a division takes three times the instructions
        return x * gate, gate + x * gate * (1 - gate) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    gate = tl.sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


@triton.jit
def _bias_tile(bias: Value, column: Value, mask: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """Load the bias as a whole tile. Triton would give one row another layout, and convert it in shared memory."""
    if bias is None:
        return 0.0
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return tl.load(bias + tl.broadcast_to(column, (ROWS, COLUMNS)), mask=mask, other=0.0)


@triton.jit
def _activation_forward(
    x: Value, bias: Value, out: Value, fp8_out: Value, state: Value, rows: Value, width: Value, stride: Value,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, STAGES: tl.constexpr,
    token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value,
) -> None:  # fmt: skip
    column = (tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64) * TILES * ROWS
    bias_tile = _bias_tile(bias, column, column < width, ROWS, COLUMNS)
    if KIND == "swiglu":
        value_bias_tile = _bias_tile(bias, column + width, column < width, ROWS, COLUMNS)
    factor, amax = fp8_factor(state), tl.zeros((ROWS, COLUMNS), tl.float32)
    channels = keys_at(channel_keys, tl.broadcast_to(column, (ROWS, COLUMNS)), width)
    for tile in tl.range(TILES, num_stages=STAGES):
        row = (first + tile * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * stride + column, (row < rows) & (column < width)
        values, _ = apply_activation(tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) + bias_tile, KIND)
        if KIND == "swiglu":
            values *= tl.load(x + offsets + width, mask=mask, other=0.0).to(tl.float32) + value_bias_tile
        values = drop(values, token_keys, row, rows, channels, threshold, keep_scale)
        amax = tl.maximum(amax, store(out, fp8_out, factor, row * width + column, values, mask, tile))
    record_amax(state, amax)


@triton.jit
def _activation_backward(
    d_out: Value, x: Value, bias: Value, d_x: Value, fp8_out: Value, state: Value, d_bias: Value, rows: Value,
    width: Value, stride: Value, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
    STAGES: tl.constexpr, token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value,
) -> None:  # fmt: skip
    channel = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    column, first = channel[None, :], (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64) * TILES * ROWS
    bias_tile = _bias_tile(bias, column, column < width, ROWS, COLUMNS)
    if KIND == "swiglu":
        value_bias_tile = _bias_tile(bias, column + width, column < width, ROWS, COLUMNS)
    bias_gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    value_bias_gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    factor, amax = fp8_factor(state), tl.zeros((ROWS, COLUMNS), tl.float32)
    channels = keys_at(channel_keys, tl.broadcast_to(column, (ROWS, COLUMNS)), width)
    for tile in tl.range(TILES, num_stages=STAGES):
        row = (first + tile * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * stride + column, (row < rows) & (column < width)
        gradient = tl.load(d_out + row * width + column, mask=mask, other=0.0).to(tl.float32)
        gradient = drop(gradient, token_keys, row, rows, channels, threshold, keep_scale)
        gate, derivative = apply_activation(tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) + bias_tile, KIND)
        if KIND == "swiglu":
            amax = tl.maximum(amax, store(d_x, fp8_out, factor, offsets + width, gradient * gate, mask, tile))
            value_bias_gradient += gradient * gate
            gradient *= tl.load(x + offsets + width, mask=mask, other=0.0).to(tl.float32) + value_bias_tile
        gradient *= derivative
        amax = tl.maximum(amax, store(d_x, fp8_out, factor, offsets, gradient, mask, tile))
        bias_gradient += gradient
    record_amax(state, amax)
    if d_bias is not None:
        tl.atomic_add(d_bias + channel, tl.sum(bias_gradient, 0), mask=channel < width, sem="relaxed")
        if KIND == "swiglu":
            tl.atomic_add(d_bias + width + channel, tl.sum(value_bias_gradient, 0), mask=channel < width, sem="relaxed")


def _launch_activation(
    kernel: Any, tiling: Tiling, columns: int, kind: str, x: Tensor, dropout: Dropout | None, *tensors: Tensor | None
) -> None:
    rows, width = x.numel() // x.size(-1), x.size(-1) // (2 if kind == "swiglu" else 1)
    tile = tile_rows(x, columns, tiling.values)
    tiles, stages = tiles_per_block(x, tiling, rows * width // tiling.values), stages_for(tiling, columns)
    grid = (triton.cdiv(rows, tile * tiles) * triton.cdiv(width, columns),)
    sizes = {"ROWS": tile, "COLUMNS": columns, "TILES": tiles, "STAGES": stages, "num_warps": tiling.warps}
    launch(kernel, grid, *tensors, rows, width, x.size(-1), KIND=kind, **sizes | dropout_arguments(dropout))


def activate(
    x: Tensor, bias: Tensor | None, kind: str, fp8_copy: Fp8Copy | None = None, dropout: Dropout | None = None
) -> Tensor:
    """Return `dropout(activation(x + bias))`, and fill the FP8 copy if there is one."""
    out = x.new_empty(*x.shape[:-1], x.size(-1) // (2 if kind == "swiglu" else 1))
    tensors = x, bias, *output_arguments(out, fp8_copy)
    _launch_activation(_activation_forward, tiling_of("activation", _FORWARD), _COLUMNS, kind, x, dropout, *tensors)
    return out


def activate_backward(
    d_out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    kind: str,
    d_bias: Tensor | None,
    fp8_copy: Fp8Copy | None = None,
    dropout: Dropout | None = None,
) -> Tensor:
    """Return the gradient of `x`, and add the bias's gradient to `d_bias`."""
    d_x = x.new_empty(x.shape)
    tensors = d_out, x, bias, *output_arguments(d_x, fp8_copy), d_bias
    tiling, columns = tiling_of("activation backward", _BACKWARD), _COLUMNS
    is_short = tokens_to_tile_for(x) <= _FEW_TOKENS and not (amd_card() or is_interpreted(x))
    if is_short and d_bias is not None and fp8_copy is None:
        tiling, columns = _NARROW_BACKWARD, _NARROW_COLUMNS
    _launch_activation(_activation_backward, tiling, columns, kind, x, dropout, *tensors)
    return d_x
