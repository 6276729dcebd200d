"""One new token for each row, in five launches a layer.

`matvec` fuses the norm before a product with the bias, activation and residual after it, and reads int8 weights as they
are. `attend` fuses QK-norm, rotary positions, the cache's write and attention over the filled slots, which may differ
by row. Each row reads the weights anew, from cache at best, so this suits small batches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.activation import curve
from tenfold.backends.triton.kernels.heads import Shaping, shaped
from tenfold.backends.triton.kernels.launch import Value, launch, tile_rows, warps_for
from tenfold.backends.triton.kernels.norm import Norm, normalized
from tenfold.model.cache import LayerCache


class Matrix(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    scales: Tensor | None  # of each output, for int8
    bias: Tensor | None


@triton.jit
def _outputs(
    x: Value, weight: Value, scales: Value, bias: Value, output: Value, inside: Value, column: Value, size: Value,
) -> Value:  # fmt: skip
    mask = inside[:, None] & (column < size)
    weights = tl.load(weight + output.to(tl.int64)[:, None] * size + column, mask=mask, other=0).to(tl.float32)
    sums = tl.sum(weights * x, 1)
    if scales is not None:
        sums *= tl.load(scales + output, mask=inside, other=0.0)
    if bias is not None:
        sums += tl.load(bias + output, mask=inside, other=0.0).to(tl.float32)
    return sums


@triton.jit
def _matvec(
    x: Value, gain: Value, shift: Value, weight: Value, scales: Value, bias: Value, residual: Value, out: Value,
    rows: Value, outputs: Value, size: Value, eps: Value, CENTRED: tl.constexpr, KIND: tl.constexpr,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, output = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows * OUTPUTS + tl.arange(0, OUTPUTS)
    column, inside = tl.arange(0, SIZE)[None, :], output < outputs
    values = tl.load(x + row * size + column, mask=column < size, other=0.0).to(tl.float32)
    if gain is not None:
        values, _ = normalized(values, column < size, size, eps, CENTRED)
        values *= tl.load(gain + column, mask=column < size, other=0.0)
        if shift is not None:
            values += tl.load(shift + column, mask=column < size, other=0.0)
    sums = _outputs(values, weight, scales, bias, output, inside, column, size)
    if KIND != "":
        sums, _slope = curve(sums, KIND)
    if KIND == "swiglu":
        sums *= _outputs(values, weight, scales, bias, output + outputs, inside, column, size)
    if residual is not None:
        sums += tl.load(residual + row * outputs + output, mask=inside, other=0.0)
    tl.store(out + row * outputs + output, sums, mask=inside)


def matvec(
    x: Tensor, matrix: Matrix, norm: Norm | None = None, kind: str = "", residual: Tensor | None = None
) -> Tensor:
    """`x` is (..., inputs), and `kind` names an activation. The result is in fp32."""
    rows, size = x.numel() // x.size(-1), x.size(-1)
    outputs, padded = matrix.weight.size(0) // (2 if kind == "swiglu" else 1), triton.next_power_of_2(size)
    out, tile = torch.empty(*x.shape[:-1], outputs, device=x.device), tile_rows(x, size, 4096)
    gain, shift, eps, centred = norm or (None, None, 0.0, False)
    tiling = {"CENTRED": centred, "KIND": kind, "OUTPUTS": tile, "SIZE": padded, "num_warps": warps_for(tile * padded)}
    grid = (rows * triton.cdiv(outputs, tile),)
    launch(_matvec, grid, x, gain, shift, *matrix, residual, out, rows, outputs, size, eps, **tiling)
    return out


@triton.jit
def _attend(
    qkv: Value, query_gain: Value, key_gain: Value, cos: Value, sin: Value, positions: Value, keys: Value,
    values: Value, out: Value, heads: Value, group: Value, slots: Value, eps: Value, scale: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_heads, channel = heads // group, tl.arange(0, CHANNELS)[None, :]
    inside, own = channel < DIM, qkv + row * (heads + 2 * key_heads) * DIM
    query = shaped(own + head * DIM, query_gain, cos, sin, row, channel, DIM, inside, eps) * scale
    key = shaped(own + (heads + head // group) * DIM, key_gain, cos, sin, row, channel, DIM, inside, eps)
    result = tl.load(own + (heads + key_heads + head // group) * DIM + channel, mask=inside, other=0.0)
    position, first = tl.load(positions + row).to(tl.int32), (row * key_heads + head // group) * slots * DIM
    if head % group == 0:  # the others hold the new token in registers, and read only earlier slots
        tl.store(keys + first + position * DIM + channel, key, mask=inside)
        tl.store(values + first + position * DIM + channel, result, mask=inside)
    top, total = tl.sum(query * key), tl.full((), 1.0, tl.float32)
    for start in range(0, position, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        offsets, mask = first + slot[:, None] * DIM + channel, (slot[:, None] < position) & inside
        scores = tl.sum(tl.load(keys + offsets, mask=mask, other=0.0).to(tl.float32) * query, 1)
        scores = tl.where(slot < position, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores))
        weights, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        mixed = tl.sum(weights[:, None] * tl.load(values + offsets, mask=mask, other=0.0).to(tl.float32), 0)
        top, total, result = new_top, total * shrink + tl.sum(weights), result * shrink + mixed[None, :]
    tl.store(out + (row * heads + head) * DIM + channel, result / total, mask=inside)


def attend(qkv: Tensor, query: Shaping, key: Shaping, positions: Tensor, cache: LayerCache) -> Tensor:
    """`qkv` is (rows, 1, width) in fp32, and the angles are (rows, head_dim / 2)."""
    rows, key_heads, slots, dim = cache.keys.shape
    heads = qkv.size(-1) // dim - 2 * key_heads
    out, tile = qkv.new_empty(rows, 1, heads * dim), tile_rows(qkv, dim, 8192)
    tensors = qkv, query.gain, key.gain, query.cos, query.sin, positions, *cache, out
    tiling = {"DIM": dim, "CHANNELS": triton.next_power_of_2(dim), "SLOTS": tile, "num_warps": 8}
    launch(_attend, (rows, heads), *tensors, heads, heads // key_heads, slots, query.eps, dim**-0.5, **tiling)
    return out
