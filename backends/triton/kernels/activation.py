"""Bias, the MLP's activation and its dropout, in one pass each way.

Backward also sums the bias's gradient, which spares reading the model's widest tensor once more.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.dropout import drop, dropout_arguments, keys_at
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, fp8_factor, note_largest, outputs, store
from tenfold.backends.triton.kernels.launch import (
    Tiling,
    Value,
    launch,
    stages_for,
    tile_rows,
    tiles_in_turn,
    tiling_of,
)
from tenfold.model.dropout import Dropout

_COLUMNS = 256
_FORWARD = Tiling(2048, 4, 8, 3), Tiling(2048, 8, 4), Tiling(1024, 4, 16)
_BACKWARD = Tiling(1024, 4, 32, 3), Tiling(2048, 8, 16), Tiling(512, 2, 32)


@triton.jit
def curve(x: Value, KIND: tl.constexpr) -> tuple[Value, Value]:
    """The function and its derivative. For SwiGLU, those of its gate."""
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2 * positive
    if KIND == "relu":
        return tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    if KIND == "gelu_exact":  # Abramowitz and Stegun's 26.2.17, within 7.5e-8, whose exponential the derivative shares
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
    """A whole tile: Triton would give one row another layout, and convert it through shared memory."""
    if bias is None:
        return 0.0
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return tl.load(bias + tl.broadcast_to(column, (ROWS, COLUMNS)), mask=mask, other=0.0)


@triton.jit
def _activation_forward(
    x: Value, bias: Value, out: Value, twin: Value, state: Value, rows: Value, width: Value, stride: Value,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, STAGES: tl.constexpr,
    token_keys: Value, channel_keys: Value, threshold: Value, boost: Value,
) -> None:  # fmt: skip
    column = (tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    first = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64) * TILES * ROWS
    shift = _bias_tile(bias, column, column < width, ROWS, COLUMNS)
    if KIND == "swiglu":
        value_shift = _bias_tile(bias, column + width, column < width, ROWS, COLUMNS)
    factor, largest = fp8_factor(state), tl.zeros((ROWS, COLUMNS), tl.float32)
    channels = keys_at(channel_keys, tl.broadcast_to(column, (ROWS, COLUMNS)), width)
    for tile in tl.range(TILES, num_stages=STAGES):
        row = (first + tile * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * stride + column, (row < rows) & (column < width)
        values, _ = curve(tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) + shift, KIND)
        if KIND == "swiglu":
            values *= tl.load(x + offsets + width, mask=mask, other=0.0).to(tl.float32) + value_shift
        values = drop(values, token_keys, row, rows, channels, threshold, boost)
        largest = tl.maximum(largest, store(out, twin, factor, row * width + column, values, mask, tile))
    note_largest(state, largest)


@triton.jit
def _activation_backward(
    d_out: Value, x: Value, bias: Value, d_x: Value, twin: Value, state: Value, d_bias: Value, rows: Value,
    width: Value, stride: Value, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
    STAGES: tl.constexpr, token_keys: Value, channel_keys: Value, threshold: Value, boost: Value,
) -> None:  # fmt: skip
    channel = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    column, first = channel[None, :], (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64) * TILES * ROWS
    shift = _bias_tile(bias, column, column < width, ROWS, COLUMNS)
    if KIND == "swiglu":
        value_shift = _bias_tile(bias, column + width, column < width, ROWS, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    value_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    factor, largest = fp8_factor(state), tl.zeros((ROWS, COLUMNS), tl.float32)
    channels = keys_at(channel_keys, tl.broadcast_to(column, (ROWS, COLUMNS)), width)
    for tile in tl.range(TILES, num_stages=STAGES):
        row = (first + tile * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * stride + column, (row < rows) & (column < width)
        gradient = tl.load(d_out + row * width + column, mask=mask, other=0.0).to(tl.float32)
        gradient = drop(gradient, token_keys, row, rows, channels, threshold, boost)
        gate, derivative = curve(tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) + shift, KIND)
        if KIND == "swiglu":
            largest = tl.maximum(largest, store(d_x, twin, factor, offsets + width, gradient * gate, mask, tile))
            value_sums += gradient * gate
            gradient *= tl.load(x + offsets + width, mask=mask, other=0.0).to(tl.float32) + value_shift
        gradient *= derivative
        largest = tl.maximum(largest, store(d_x, twin, factor, offsets, gradient, mask, tile))
        sums += gradient
    note_largest(state, largest)
    if d_bias is not None:
        tl.atomic_add(d_bias + channel, tl.sum(sums, 0), mask=channel < width, sem="relaxed")
        if KIND == "swiglu":
            tl.atomic_add(d_bias + width + channel, tl.sum(value_sums, 0), mask=channel < width, sem="relaxed")


def _start(kernel: Any, tiling: Tiling, kind: str, x: Tensor, dropout: Dropout | None, *tensors: Tensor | None) -> None:
    rows, width = x.numel() // x.size(-1), x.size(-1) // (2 if kind == "swiglu" else 1)
    tile = tile_rows(x, _COLUMNS, tiling.values)
    tiles, stages = tiles_in_turn(x, tiling, rows * width // tiling.values), stages_for(tiling, _COLUMNS)
    grid = (triton.cdiv(rows, tile * tiles) * triton.cdiv(width, _COLUMNS),)
    sizes = {"ROWS": tile, "COLUMNS": _COLUMNS, "TILES": tiles, "STAGES": stages, "num_warps": tiling.warps}
    launch(kernel, grid, *tensors, rows, width, x.size(-1), KIND=kind, **sizes | dropout_arguments(dropout))


def activate(
    x: Tensor, bias: Tensor | None, kind: str, twin: Fp8Copy | None = None, dropout: Dropout | None = None
) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.size(-1) // (2 if kind == "swiglu" else 1))
    _start(_activation_forward, tiling_of("activation", _FORWARD), kind, x, dropout, x, bias, *outputs(out, twin))
    return out


def activate_backward(
    d_out: Tensor,
    x: Tensor,
    bias: Tensor | None,
    kind: str,
    d_bias: Tensor | None,
    twin: Fp8Copy | None = None,
    dropout: Dropout | None = None,
) -> Tensor:
    """The bias's gradient is added to `d_bias`."""
    d_x = x.new_empty(x.shape)
    _start(
        _activation_backward,
        tiling_of("activation backward", _BACKWARD),
        kind,
        x,
        dropout,
        d_out,
        x,
        bias,
        *outputs(d_x, twin),
        d_bias,
    )
    return d_x
