"""Bias with GELU, SwiGLU or ReLU², in one pass each way.

Backward also sums the bias's gradient, which spares reading the model's widest tensor once more.
"""

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.fp8 import Twin, note_largest, outputs, store
from tenfold.backends.triton.kernels.launch import Tiling, Value, is_interpreted, launch, tile_rows

_COLUMNS = 256
_FORWARD, _BACKWARD = Tiling(2048), Tiling(1024, 4, 16)


@triton.jit
def curve(x: Value, KIND: tl.constexpr) -> tuple[Value, Value]:
    """The function and its slope. For SwiGLU, those of its gate."""
    if KIND == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2 * positive
    if KIND == "gelu":  # (1 + tanh(u)) / 2 is the sigmoid of 2u, here with the exponent in base two
        gate = tl.fdiv(1.0, 1 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
        return x * gate, gate + x * gate * (1 - gate) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    gate = tl.sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


@triton.jit
def _biased(x: Value, bias: Value, row_start: Value, column: Value, mask: Value, inside: Value) -> Value:
    values = tl.load(x + row_start + column, mask=mask, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column, mask=inside, other=0.0)
    return values


@triton.jit
def _activation_forward(
    x: Value, bias: Value, out: Value, twin: Value, state: Value, rows: Value, width: Value, stride: Value,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (row < rows) & (column < width)
    values, _ = curve(_biased(x, bias, row * stride, column, mask, column < width), KIND)
    if KIND == "swiglu":
        values *= _biased(x, bias, row * stride, column + width, mask, column < width)
    note_largest(state, store(out, twin, state, row * width + column, values, mask))


@triton.jit
def _activation_backward(
    d_out: Value, x: Value, bias: Value, d_x: Value, twin: Value, state: Value, d_bias: Value, rows: Value,
    width: Value, stride: Value, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = channel[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    value_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = ((tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS))[:, None]
        offsets, mask = row * stride + column, (row < rows) & (column < width)
        gradient = tl.load(d_out + row * width + column, mask=mask, other=0.0).to(tl.float32)
        gate, slope = curve(_biased(x, bias, row * stride, column, mask, column < width), KIND)
        if KIND == "swiglu":
            largest = tl.maximum(largest, store(d_x, twin, state, offsets + width, gradient * gate, mask))
            value_sums += gradient * gate
            gradient *= _biased(x, bias, row * stride, column + width, mask, column < width)
        gradient *= slope
        largest = tl.maximum(largest, store(d_x, twin, state, offsets, gradient, mask))
        sums += gradient
    note_largest(state, largest)
    if d_bias is not None:
        tl.atomic_add(d_bias + channel, tl.sum(sums, 0), mask=channel < width, sem="relaxed")
        if KIND == "swiglu":
            tl.atomic_add(d_bias + width + channel, tl.sum(value_sums, 0), mask=channel < width, sem="relaxed")


def activate(x: Tensor, bias: Tensor | None, kind: str, twin: Twin | None = None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], x.size(-1) // (2 if kind == "swiglu" else 1))
    rows, width, tile = x.numel() // x.size(-1), out.size(-1), tile_rows(x, _COLUMNS, _FORWARD.values)
    grid = triton.cdiv(rows, tile), triton.cdiv(width, _COLUMNS)
    tiling = {"KIND": kind, "ROWS": tile, "COLUMNS": _COLUMNS, "num_warps": _FORWARD.warps}
    launch(_activation_forward, grid, x, bias, *outputs(out, twin), rows, width, x.size(-1), **tiling)
    return out


def activate_backward(
    d_out: Tensor, x: Tensor, bias: Tensor | None, kind: str, d_bias: Tensor | None, twin: Twin | None = None
) -> Tensor:
    """The bias's gradient is added to `d_bias`."""
    d_x, rows, width = x.new_empty(x.shape), x.numel() // x.size(-1), d_out.size(-1)
    tile, tiles = tile_rows(x, _COLUMNS, _BACKWARD.values), 2 if is_interpreted(x) else _BACKWARD.tiles
    grid = triton.cdiv(rows, tile * tiles), triton.cdiv(width, _COLUMNS)
    tiling = {"KIND": kind, "ROWS": tile, "COLUMNS": _COLUMNS, "TILES": tiles, "num_warps": _BACKWARD.warps}
    launch(_activation_backward, grid, d_out, x, bias, *outputs(d_x, twin), d_bias, rows, width, x.size(-1), **tiling)
    return d_x
